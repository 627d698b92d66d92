// Walks the steps that both runs have, until one differs.
#include "analyzer/compare/value_comparison.h"

#include <fmt/core.h>

#include "analyzer/compare/curve_pair.h"
#include "analyzer/compare/pairing.h"

namespace gradblame {
namespace compare {
namespace {

// Runs that order their optimizers' steps in other ways are compared by whole steps.
std::vector<StoredRound> as_one_round(const std::vector<StoredRound>& rounds) {
  StoredRound all;
  for (const StoredRound& each : rounds) all.insert(all.end(), each.begin(), each.end());
  return {all};
}

class StepWalk {
 public:
  StepWalk(const Job& first, const Job& second)
      : first_(first), second_(second), sketched_{sketched_steps_of(first), sketched_steps_of(second)} {
    result_.shift = shift_between(first, sketched_[0], second, sketched_[1]);
    const bool have_same_optimizers = first.curves().size() == second.curves().size();
    for (size_t index = 0; index < (have_same_optimizers ? first.curves().size() : 1); ++index)
      curves_.emplace_back(first.curves()[index], second.curves()[index], result_.shift, have_same_optimizers);
    for (size_t run = 0; const Job* job : {&first, &second}) {
      if (!sketched_.at(run).empty()) starts_.at(run).emplace(*job, sketched_.at(run).begin()->second[0]);
      ++run;
    }
  }

  ValueComparison walk() && {
    const std::set<uint64_t> steps = common_steps();
    drift_.starts_midway = !steps.empty() && (*steps.begin() != 1 || result_.shift != 0);
    drift_.is_narrow = std::ranges::any_of(starts_, [](const auto& each) { return each && each->is_narrow; });
    for (const uint64_t step : steps) {
      const bool is_sketched = is_sketched_in_both(step) && can_judge_sketches_;
      const bool can_judge_curves =
          std::ranges::any_of(curves_, [&](const CurvePair& each) { return each.can_judge(drift_); });
      std::optional<ValueDifference>& found = result_.difference;
      if (is_sketched) found = compare_sketches(step);
      for (size_t index = 0; !found && index < curves_.size(); ++index)
        found = curves_[index].compare(step, is_sketched, drift_, result_.closeness);
      if (found) {
        found->step = step;
        if (!is_sketched && found->stage != Stage::Update) explain_by_later_step(*found);
        add_earlier_data(*found);
        break;
      }
      note_agreement(step, is_sketched && can_judge_sketches_, can_judge_curves);
    }
    if (last_judged_) {
      const Round one(first_, last_judged_->first), other(second_, last_judged_->second);
      result_.ratios = layer_ratios(RoundPair(one, other, last_judged_->drift, last_judged_->step));
    }
    return std::move(result_);
  }

 private:
  struct JudgedRounds {
    StoredRound first, second;
    Drift drift;  // Before them.
    uint64_t step;
  };

  uint64_t in_second(uint64_t step) const { return step - static_cast<uint64_t>(result_.shift); }
  bool is_sketched_in_both(uint64_t step) const {
    return sketched_[0].contains(step) && sketched_[1].contains(in_second(step));
  }

  std::set<uint64_t> common_steps() {
    std::set<uint64_t> steps;
    for (const CurvePair& pair : curves_) {
      for (const auto& [step, points] : pair.steps()) steps.insert(step);
    }
    const std::vector<CurvePoint>&first = first_.curves()[0].points, &second = second_.curves()[0].points;
    result_.steps_left_out = first.size() + second.size() - 2 * curves_[0].steps().size();
    if (steps.empty())
      result_.obstacles = {
          fmt::format("they have no step in common: the first run has steps {} to {}, and the second {} to {}",
                      first.front().step, first.back().step, second.front().step + static_cast<uint64_t>(result_.shift),
                      second.back().step + static_cast<uint64_t>(result_.shift))};
    return steps;
  }

  void note_agreement(uint64_t step, bool was_sketched, bool can_judge_curves) {
    if (result_.steps_past_rounding > 0 || (!was_sketched && !can_judge_curves)) {
      ++result_.steps_past_rounding;
      return;
    }
    if (result_.first_step == 0) result_.first_step = step;
    result_.last_step = step;
    if (was_sketched) result_.sketched_steps.push_back(step);
  }

  std::optional<ValueDifference> compare_sketches(uint64_t step) {
    std::vector<StoredRound> first = sketched_[0].at(step), second = sketched_[1].at(in_second(step));
    if (first.size() != second.size()) std::tie(first, second) = std::pair(as_one_round(first), as_one_round(second));
    for (size_t index = 0; index < first.size(); ++index) {
      if (std::optional<ValueDifference> found = compare_rounds(first[index], second[index], step)) return found;
    }
    return std::nullopt;
  }

  std::optional<ValueDifference> compare_rounds(const StoredRound& first, const StoredRound& second, uint64_t step) {
    const Round one(first_, first), other(second_, second);
    const RoundPair pair(one, other, drift_, step);
    std::optional<ValueDifference> found = compare_weights(pair, starts_[0].value().frozen, starts_[1].value().frozen);
    if (!found) found = compare_gradients(pair);
    const UpdateComparison updates = found ? UpdateComparison{} : compare_updates(pair);
    if (!found) found = updates.difference;
    can_judge_sketches_ = pair.gradient_tolerance <= kLargestTolerance && !pair.gradients.all.empty();
    if (found || can_judge_sketches_) last_judged_ = {first, second, drift_, step};
    if (!found) note_drift(pair, updates.distance);
    return found;
  }

  void note_drift(const RoundPair& pair, double of_updates) {
    const auto raise = [](double& largest, double distance) { largest = std::max(largest, distance); };
    if (drift_.data != Agreement::Other) drift_.data = std::max(drift_.data, data_agreement(pair.first, pair.second));
    raise(drift_.weights, pair.weight_distance);
    raise(drift_.gradients, distance_of(pair.gradients.all));
    raise(drift_.updates, of_updates);
    for (const Gap& each : pair.gradients.all) raise(drift_.gradient_of[*each.key], each.distance);
    drift_.is_narrow = pair.is_narrow;
    drift_.last_step = pair.step;
    drift_.after_last_step = distance_of(pair.updated);
    ++drift_.rounds;
    if (!can_judge_sketches_) return;
    result_.closeness["weights"] = drift_.weights;
    result_.closeness["gradients"] = drift_.gradients;
  }

  // Data and dropout do not depend on the weights, so a later step still tells of them.
  void explain_by_later_step(ValueDifference& found) const {
    found.remarks.emplace_back(
        "Of this step only the loss, the norm and the rate are known, so the data or the last update may be what "
        "differs first.");
    found.fixes = {
        "for the stage and the line, save a checkpoint just before this step in both runs: the step after one is "
        "sketched"};
    auto later = sketched_[0].upper_bound(found.step);
    while (later != sketched_[0].end() && !is_sketched_in_both(later->first)) ++later;
    if (later == sketched_[0].end()) return;
    const Round one(first_, later->second[0]), other(second_, sketched_[1].at(in_second(later->first))[0]);
    const RoundPair pair(one, other, drift_, later->first);
    std::optional<ValueDifference> reason =
        drift_.data == Agreement::Same && data_agreement(one, other) == Agreement::Other ? describe_data(pair)
                                                                                         : by_random_numbers(pair);
    if (!reason) return;
    reason->remarks.insert(reason->remarks.begin(),
                           fmt::format("In this step {}. The reason was seen in step {}, the next that is sketched.",
                                       found.message, later->first));
    reason->step = found.step;
    found = std::move(*reason);
  }

  void add_earlier_data(ValueDifference& found) const {
    if (found.stage != Stage::Data || !drift_.starts_midway || drift_.rounds > 0 || !starts_[0] || !starts_[1]) return;
    const size_t resumed = sketched_[0].begin()->first == found.step ? 0 : 1;
    if (data_agreement(*starts_[0], *starts_[1]) == Agreement::Same)
      found.message +=
          fmt::format(": {} begins again with the first batch of {}", run_name(resumed), run_name(1 - resumed));
  }

  const Job &first_, &second_;
  std::array<StoredSteps, 2> sketched_;
  std::array<std::optional<Round>, 2> starts_;
  std::vector<CurvePair> curves_;
  Drift drift_;
  bool can_judge_sketches_ = true;
  std::optional<JudgedRounds> last_judged_;
  ValueComparison result_;
};

}  // namespace
}  // namespace compare

ValueComparison compare_values(const Job& first, const Job& second) try {
  if (std::vector<std::string> obstacles = compare::obstacles_between(first, second); !obstacles.empty())
    return {obstacles};
  ValueComparison comparison = compare::StepWalk(first, second).walk();
  if (comparison.outcome() == Outcome::Passed && comparison.closeness.empty())
    comparison.obstacles = {"neither their gradients nor their losses could be read"};
  return comparison;
} catch (const trace::FormatError& error) {
  return {{std::string("a trace is damaged: ") + error.what()}};
}

}  // namespace gradblame
