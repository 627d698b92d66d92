// For a step or a few, the gradient's norm is far above that of the steps before and after.
#include "analyzer/advice/faults/gradient_spike.h"

#include <cmath>
#include <span>

#include "analyzer/ledger/median.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

constexpr size_t kStepsAround = 32, kFewestBefore = 2, kFewestAround = 7, kLongestSpike = 5;
constexpr double kLeastSpike = 10, kLeastRaised = 3;  // Times the usual norm.
constexpr double kLeastDeviations = 5;                // Of the norms' logarithms.
constexpr double kDeviationsBetweenQuartiles = 1.349;
// A run that has converged may wake up a little, which does no harm.
constexpr double kLeastShareOfFirstNorms = 0.1;
constexpr size_t kFirstNorms = 8;
constexpr double kLeastRateJump = 1.5;
constexpr size_t kStepsAfterChange = 3;

using Points = std::span<const CurvePoint>;

double norm_at(const CurvePoint& point) { return point.norm && std::isfinite(*point.norm) ? *point.norm : 0; }

std::vector<double> known_norms(Points points) {
  std::vector<double> norms;
  for (const CurvePoint& each : points) {
    if (norm_at(each) > 0) norms.push_back(norm_at(each));
  }
  return norms;
}

std::optional<double> usual_loss(Points points) {
  std::vector<double> losses;
  for (const CurvePoint& each : points) {
    if (each.loss && std::isfinite(*each.loss)) losses.push_back(*each.loss);
  }
  return losses.empty() ? std::nullopt : std::optional(median_of(losses));
}

std::vector<size_t> backwards_of(const Process& process, uint64_t step) {
  std::vector<size_t> found;
  auto each = std::ranges::lower_bound(process.backwards, step, {}, &Backward::step);
  for (; each != process.backwards.end() && each->step == step; ++each) {
    if (each->accumulates()) found.push_back(each.index());
  }
  return found;
}

// The program does something else from here on, or in this step, so that the earlier norms are no measure.
bool follows_new_stage(const Curve& curve, size_t index) {
  const Process& process = *curve.process;
  const auto lines_of = [&](const CurvePoint& point) {
    std::multiset<StackId> lines;
    for (const size_t each : backwards_of(process, point.made_by->step)) lines.insert(process.backwards[each].stack);
    return lines;
  };
  const CurvePoint& now = curve.points[index];
  const CurvePoint& earlier = curve.points[index - std::min(index, kStepsAfterChange)];
  // A warm-up from zero has no ratio.
  const bool rate_jumps = earlier.rate > 0.0F && now.rate > kLeastRateJump * earlier.rate.value_or(0);
  return rate_jumps || now.made_by->trainable != earlier.made_by->trainable ||
         !std::ranges::includes(lines_of(curve.points[index - 1]), lines_of(now));
}

// The norms before and after are each taken relative to their own median, as a spike may leave another level.
double deviation_of_logarithms(const std::vector<double>& before, const std::vector<double>& after) {
  std::vector<double> ratios;
  for (const std::vector<double>* norms : {&before, &after}) {
    const double usual = median_of(*norms);
    for (const double norm : *norms) ratios.push_back(norm / usual);
  }
  std::ranges::sort(ratios);
  return std::log(ratios[ratios.size() * 3 / 4] / ratios[ratios.size() / 4]) / kDeviationsBetweenQuartiles;
}

std::optional<Spike> spike_from(const Curve& curve, size_t first) {
  const Points points = curve.points, before = points.first(first).last(std::min(first, kStepsAround));
  const auto is_far_below = [&](const CurvePoint& each) {
    return kLeastRaised * norm_at(each) <= norm_at(points[first]);
  };
  if (2 * std::ranges::count_if(before, is_far_below) < std::ssize(before)) return std::nullopt;
  const std::vector<double> earlier = known_norms(before);
  const double usual = median_of(earlier);
  if (usual == 0 || norm_at(points[first]) < kLeastRaised * usual || norm_at(before.back()) >= kLeastRaised * usual)
    return std::nullopt;
  const Points rest = points.subspan(first);
  const CurvePoint* peak = rest.data();
  size_t length = 1;
  for (; length < std::min(rest.size(), kLongestSpike + 1); ++length) {
    if (norm_at(rest[length]) < std::max(kLeastRaised * usual, norm_at(*peak) / kLeastSpike)) break;
    if (norm_at(rest[length]) > norm_at(*peak)) peak = &rest[length];
  }
  const std::vector<double> later = known_norms(rest.subspan(length, std::min(rest.size() - length, kStepsAround)));
  // One that never comes down is a divergence or another level. Of the last step alone that is not known.
  const bool comes_down = length <= kLongestSpike && (!later.empty() || rest.size() == 1);
  if (!comes_down || earlier.size() + later.size() < kFewestAround) return std::nullopt;
  const bool stands_out =
      norm_at(*peak) >= kLeastSpike * std::max(usual, median_of(later)) &&
      std::log(norm_at(*peak) / usual) >= kLeastDeviations * deviation_of_logarithms(earlier, later);
  if (!stands_out || follows_new_stage(curve, first)) return std::nullopt;
  return Spike{&curve, peak, usual, usual_loss(before)};
}

std::vector<Spike> spikes_in(const Curve& curve) {
  const double at_first =
      median_of(known_norms(Points(curve.points).first(std::min(curve.points.size(), kFirstNorms))));
  std::vector<Spike> spikes;
  for (size_t index = kFewestBefore; index < curve.points.size(); ++index) {
    const std::optional<Spike> spike = spike_from(curve, index);
    if (spike && spike->norm() >= kLeastShareOfFirstNorms * at_first) spikes.push_back(*spike);
  }
  return spikes;
}

// Beside a far larger surge, one that just passed the recorder's threshold is noise.
const Process& find_surge(const Job& job, GradientSpikeFault& fault) {
  const uint64_t step = fault.largest.peak->made_by->step;
  std::vector<std::pair<const Process*, const Surge*>> surges;
  for (const auto& process : job.processes) {
    for (const Surge& each : process->surges) {
      if (process->backwards[each.backward].step == step) surges.emplace_back(process.get(), &each);
    }
  }
  const Process* origin = fault.largest.curve->process;
  if (!surges.empty())
    std::tie(origin, fault.surge) = std::ranges::max(surges, {}, [](const auto& each) { return each.second->factor; });
  for (const auto& [process, surge] : surges) {
    if (surge->factor < std::sqrt(fault.surge->factor)) continue;
    if (fault.ranks.empty() || fault.ranks.back() != process->rank) fault.ranks.push_back(process->rank);
    fault.surges += process == origin ? 1 : 0;
  }
  for (size_t index = 0; surges.empty() && index < job.processes.size(); ++index)
    fault.ranks.push_back(job.processes[index]->rank);
  fault.backwards = backwards_of(*origin, step);
  return *origin;
}

}  // namespace

template <>
RuleResult check<FindingKind::GradientSpike>(const Job& job) {
  std::vector<Spike> spikes;
  for (const Curve& curve : job.curves()) std::ranges::copy(spikes_in(curve), std::back_inserter(spikes));
  if (spikes.empty()) return {};
  GradientSpikeFault fault{std::ranges::max(spikes, {}, &Spike::factor)};
  std::set<uint64_t> steps;
  for (const Spike& each : spikes) steps.insert(each.peak->step);
  fault.steps = {steps.begin(), steps.end()};
  const Process& origin = find_surge(job, fault);
  RuleResult result;
  result.add(origin, describe(job, origin, fault));
  return result;
}

}  // namespace gradblame
