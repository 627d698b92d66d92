// Whether the same gradients move the weights in the same way, and if not, why.
#include <fmt/core.h>

#include <limits>

#include "analyzer/compare/stages.h"
#include "analyzer/ledger/median.h"

namespace gradblame::compare {
namespace {

constexpr double kRates = 1e-4, kUpdates = 1e-3;
// An update is the difference of two rounded weights, and so is known only to about this share of them.
constexpr double kWideRounding = 4 * std::numeric_limits<float>::epsilon(), kNarrowRounding = 4e-3;
// Adam's first updates are the gradients' signs. Gradients that differ by d change them by about the root of d, and in
// a single parameter by much more.
constexpr double kRootFactor = 3, kRootFactorOfFew = 10;
constexpr size_t kFewestWithoutReason = 3;
constexpr double kLeastShareWithoutReason = 0.1;

struct UpdateGap {
  const Gap* gradient;
  double distance, ratio;  // The first is beyond the weights' rounding.
  double of_gradient;      // The largest distance so far.

  bool exceeds(double root_factor) const { return distance > kUpdates + root_factor * std::sqrt(of_gradient); }
};

std::vector<UpdateGap> update_gaps(const RoundPair& pair) {
  std::map<TensorKey, std::array<const Gap*, 2>> weights;
  for (const Gap& each : pair.weights) weights[*each.key][0] = &each;
  for (const Gap& each : pair.updated) weights[*each.key][1] = &each;
  std::vector<UpdateGap> gaps;
  for (const Gap& gradient : pair.gradients_above_noise) {
    const auto [old, now] = weights[*gradient.key];
    if (old == nullptr || now == nullptr) continue;
    const Measured first = change_between(*old->first, *now->first),
                   second = change_between(*old->second, *now->second);
    const double length = std::max(first.sketch.length(), second.sketch.length());
    if (length == 0) continue;
    const bool is_narrow = old->first->sketch.is_narrow || old->second->sketch.is_narrow;
    const double rounding = (is_narrow ? kNarrowRounding : kWideRounding) * scale_of_sketch(*old->first) / length;
    const auto earlier = pair.drift.gradient_of.find(*gradient.key);
    // The state also holds the gradients of steps that were not sketched.
    const double of_gradient = std::max({gradient.distance, pair.drift.gradients, pair.weight_distance,
                                         earlier != pair.drift.gradient_of.end() ? earlier->second : 0});
    gaps.push_back({&gradient, std::fmax(distance_between(first, second) - rounding, 0),
                    second.sketch.length() / first.sketch.length(), of_gradient});
  }
  return gaps;
}

std::map<std::string, std::string> settings_of(const Round& round, uint32_t optimizer) {
  std::map<std::string, std::string> settings;
  const auto text = round.settings.find(optimizer);
  for (const std::string& each : split_lines(text != round.settings.end() ? text->second : "", "\n")) {
    const std::string_view line = without_ending(each), name = line.substr(0, line.find('='));
    if (name.size() < line.size() && !is_one_of(name, api::kUncomparedSettings))
      settings[std::string(name)] = line.substr(name.size() + 1);
  }
  return settings;
}

std::string other_settings(const RoundPair& pair, const Gap& gradient) {
  const auto second = settings_of(pair.second, gradient.second->optimizer);
  std::vector<std::string> found;
  for (const auto& [name, value] : settings_of(pair.first, gradient.first->optimizer)) {
    if (second.contains(name) && second.at(name) != value)
      found.push_back(fmt::format("`{}` is {} in the first run and {} in the second", name, value, second.at(name)));
  }
  return join(found, "; ");
}

const Optimizer& optimizer_of(const ParameterTensor& tensor) { return tensor.process->optimizers.at(tensor.optimizer); }

// What the optimizers were told, if that differs.
std::optional<ValueDifference> stated_reason(const RoundPair& pair, const Gap& gradient) {
  const Optimizer &first = optimizer_of(*gradient.first), &second = optimizer_of(*gradient.second);
  ValueDifference found{
      Stage::Update, DifferenceCause::Optimizer,
      fmt::format("the optimizer is {} in the first run, and {} in the second", first.type, second.type)};
  if (first.type == second.type) {
    std::optional<ValueDifference> rates =
        compare_rates({gradient.first->process, gradient.second->process},
                      {pair.first.point(gradient.first->optimizer), pair.second.point(gradient.second->optimizer)});
    if (rates) return rates;
    found = {Stage::Update, DifferenceCause::Settings, other_settings(pair, gradient)};
  }
  if (found.message.empty()) return std::nullopt;
  found.places = {{"It is built here", gradient.second->process->site(second.built_at)}};
  return found;
}

ValueDifference unstated_reason(const RoundPair& pair, const Gap& gradient) {
  ValueDifference found{.stage = Stage::Update, .message = "the optimizers' states differ, or their groups or code"};
  const std::array tensors = {gradient.first, gradient.second};
  size_t blamed = 1;
  for (const size_t run : {0U, 1U}) {
    const CurvePoint *own = pair.run(run).point(tensors.at(run)->optimizer),
                     *other = pair.run(1 - run).point(tensors.at(1 - run)->optimizer);
    if (own == nullptr || other == nullptr || own->made_by->number != 1 || other->made_by->number == 1) continue;
    blamed = run;
    found.cause = DifferenceCause::State;
    found.message = fmt::format("the optimizer of {} begins here, with another state than {} has after {}",
                                run_name(run), run_name(1 - run), counted(other->step - 1, "step"));
    found.fixes = {"save the optimizer's state with the weights, and load it after the optimizer is built"};
  }
  found.places = {
      {"It is built here", tensors.at(blamed)->process->site(optimizer_of(*tensors.at(blamed)).built_at), blamed == 0}};
  return found;
}

double median_over(const std::vector<UpdateGap>& gaps, double UpdateGap::*number) {
  std::vector<double> numbers;
  for (const UpdateGap& each : gaps) {
    if (!std::isnan(each.*number)) numbers.push_back(each.*number);
  }
  return median_of(std::move(numbers));
}

}  // namespace

std::optional<ValueDifference> compare_rates(const std::array<const Process*, 2>& processes,
                                             const std::array<const CurvePoint*, 2>& points) {
  if (points[0] == nullptr || points[1] == nullptr) return std::nullopt;
  const std::optional<float> first = points[0]->rate, second = points[1]->rate;
  if (!first || !second || distance_between(*first, *second) <= kRates) return std::nullopt;
  const Optimizer& optimizer = processes[1]->optimizers.at(points[1]->made_by->optimizer);
  const bool has_schedule = optimizer.scheduled_at != 0;
  ValueDifference found{
      Stage::Update, DifferenceCause::Rate,
      fmt::format("the learning rate is {:.5g} in the first run, and {:.5g} in the second", *first, *second)};
  found.places = {{has_schedule ? "The schedule is built here" : "The optimizer is built here",
                   processes[1]->site(has_schedule ? optimizer.scheduled_at : optimizer.built_at)}};
  if (points[0]->made_by->number != points[1]->made_by->number)
    found.fixes = {"save the schedule's state with the checkpoint, and load it"};
  return found;
}

UpdateComparison compare_updates(const RoundPair& pair) {
  const std::vector<UpdateGap> all = update_gaps(pair);
  std::vector<UpdateGap> other;
  std::ranges::copy_if(all, std::back_inserter(other), [](const UpdateGap& each) { return each.exceeds(kRootFactor); });
  const bool are_most = 2 * other.size() > all.size();
  if (!are_most) std::erase_if(other, [](const UpdateGap& each) { return !each.exceeds(kRootFactorOfFew); });
  if (other.empty()) return {median_over(all, &UpdateGap::distance)};
  const std::optional<ValueDifference> stated = stated_reason(pair, *other[0].gradient);
  const bool are_many = other.size() >= kFewestWithoutReason &&
                        static_cast<double>(other.size()) >= kLeastShareWithoutReason * static_cast<double>(all.size());
  const bool has_same_gradient =
      std::ranges::any_of(other, [](const UpdateGap& each) { return each.of_gradient == 0; });
  if (!are_most && !are_many && !has_same_gradient && !stated) return {median_over(all, &UpdateGap::distance)};
  ValueDifference found = stated ? *stated : unstated_reason(pair, *other[0].gradient);
  std::vector<Gap> gradients;
  gradients.reserve(other.size());
  for (const UpdateGap& each : other) gradients.push_back(*each.gradient);
  found.message = "the same gradients give another update: " + found.message;
  found.parameters = names_of(gradients);
  found.remarks = {fmt::format("The updates of {} differ by {}, and are {} times as long in the second run.",
                               spoken_names(pair.second.job, found.parameters),
                               percent(median_over(other, &UpdateGap::distance)),
                               figure(median_over(other, &UpdateGap::ratio)))};
  return {.difference = std::move(found)};
}

}  // namespace gradblame::compare
