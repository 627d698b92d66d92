#include "analyzer/advice/faults/gradient_weight.h"

#include <fmt/core.h>

#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

std::string relative_weights(const std::vector<double>& coefficients) {
  constexpr size_t kMostShown = 6;
  std::vector<std::string> shown;
  for (size_t index = 0; index < coefficients.size(); ++index) {
    if (index + 1 < kMostShown || index + 1 == coefficients.size()) {
      const double ratio = coefficients[index] / coefficients.back();
      shown.push_back(ratio < 2 * kLeastKnownShare ? "nearly 0" : fmt::format("{:.2g}", ratio));
    } else if (index + 1 == kMostShown) {
      shown.emplace_back("...");
    }
  }
  return join(shown, " : ");
}

}  // namespace

double spread_of(const std::vector<double>& weights) {
  const auto [least, most] = std::ranges::minmax(weights);
  return least > 0 ? most / least : 1;
}

Finding describe(const Process& process, const UnevenSum& fault, HabitOnset onset, bool is_large) {
  return {
      .kind = FindingKind::GradientWeight,
      .severity = is_large ? Severity::Warning : Severity::Note,
      .message = fmt::format("took the {} backward passes of a step with unequal weights", fault.coefficients.size()),
      .context = fmt::format("Nothing is raised, but in step {} they weigh {}.", fault.step->step,
                             relative_weights(fault.coefficients)),
      .parameters = process.names(fault.parameters),
      .step = onset.late_step(),
      .cause = {CauseKind::Rescaled,
                fault.adds_again ? "This adds gradients to a sum that has some of them already"
                                 : "This scales the sum so far, and later backward passes are then added to it",
                process.site(fault.stack)},
      .fixes = {fault.adds_again ? "clear the gradients once they are added here, before the next backward"
                                 : "do this once in each step, after the last backward"},
      .begins_late = onset.is_late};
}

Finding describe(const MeanOfMeans& fault, HabitOnset onset, bool is_large) {
  const bool has_ranks = fault.ranks.size() > 1;
  const char* parts = !has_ranks ? "micro-batch" : fault.has_micro_batches ? "micro-batch of each rank" : "rank";
  std::string fix = "sum the loss here, and divide it by the count of the whole step";
  if (has_ranks) fix += ": all_reduce the count, and multiply by the world size, as the gradients are averaged";
  const std::vector<int> ranks(fault.ranks.begin(), fault.ranks.end());
  return {
      .kind = FindingKind::GradientWeight,
      .severity = is_large ? Severity::Warning : Severity::Note,
      .message =
          fmt::format("some tokens or samples weigh {:.3g} times as much as others in the same step", fault.spread),
      .context = "Nothing is raised, but the step depends on how the batch is split.",
      .ranks = ranks,
      .step = onset.late_step(),
      .cause = {CauseKind::MeanOfMeans,
                fmt::format("Each {} divides by its own count here, from {:.0f} to {:.0f} in step {}", parts,
                            fault.fewest, fault.most, fault.step->step),
                fault.process->site(fault.stack), ranks},
      .remarks = {fmt::format("If each {} is meant to weigh the same, allow this finding in gradblame.toml.", parts)},
      .fixes = {std::move(fix)},
      .begins_late = onset.is_late};
}

Finding describe(const UndividedSum& fault) {
  const Process& process = *fault.process;
  Finding finding{
      .kind = FindingKind::GradientWeight,
      .severity = Severity::Note,
      .message = fmt::format("each step's gradient is {} times as long as that of the mean loss", fault.times),
      .context = "A rate, or an optimizer such as Adam, may make up for that. A limit for clipping does not.",
      .parameters = process.names(fault.parameters),
      .cause = {CauseKind::SumOfMeans, {}, process.site(fault.stack)}};
  switch (fault.of) {
    case UndividedSum::Of::MicroBatches:
      finding.cause.label =
          fmt::format("Each of {} micro-batches takes its mean here, and nothing divides by their number", fault.times);
      finding.fixes = {
          process.code.has_frame(fault.stack, FrameRole::TransformersTrainer)
              ? "divide a sum by num_items_in_batch, or set the Trainer's model_accepts_loss_kwargs to False"
              : fmt::format("divide each loss by {}", fault.times)};
      break;
    case UndividedSum::Of::MicroBatchesTwice:
      finding.message = fmt::format("each step's gradient is 1/{} as long as that of the mean loss", fault.times);
      finding.cause.kind = CauseKind::Rescaled;
      finding.cause.label = fmt::format("This divides the loss by the {} micro-batches", fault.times);
      finding.story = {{Role::Loss, "and so does this", process.site(fault.second_division)}};
      finding.fixes = {"divide only once"};
      break;
    case UndividedSum::Of::Ranks:
      finding.cause.label =
          fmt::format("The means of {} ranks are added up, and nothing divides by their number", fault.times);
      finding.fixes = {"divide the gradients by the world size"};
      break;
    case UndividedSum::Of::Group:
    case UndividedSum::Of::GroupDividedByLess:
      finding.message =
          fmt::format("got gradients that weigh {} times as much as those of the shared parameters", fault.times);
      finding.context = "They come from all ranks' losses, through the backward's own collectives.";
      finding.cause.kind = CauseKind::Rescaled;
      finding.cause.label = fault.of == UndividedSum::Of::Group
                                ? "This applies them without dividing by the number of ranks"
                                : "This divides them by less than the shared parameters' gradients";
      finding.fixes = {"divide their gradients by the same number of ranks as the others"};
      break;
  }
  return finding;
}

}  // namespace gradblame
