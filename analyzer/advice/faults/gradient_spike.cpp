#include "analyzer/advice/faults/gradient_spike.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

constexpr double kMostWhenHeld = 3;  // Times the usual norm.
constexpr size_t kMostStepsListed = 8;

bool is_held(const Spike& spike) { return spike.peak->applied_norm() <= kMostWhenHeld * spike.usual_norm; }

std::string clipping_of(const Spike& spike) {
  const std::optional<float> clipped = spike.peak->clipped_norm;
  if (!clipped) return spike.peak->is_from_clip ? "Clipping let it through." : "Nothing clipped it.";
  if (is_held(spike)) return fmt::format("Clipping held it to {}.", figure(*clipped));
  return fmt::format("Clipping did not hold it: the optimizer read a norm of {}.", figure(*clipped));
}

std::string origin_of_spike(const Job& job, const GradientSpikeFault& fault) {
  const size_t count = fault.backwards.size();
  if (fault.surge == nullptr || (count < 2 && job.world_size() == 1)) return "";
  const auto place = std::ranges::find(fault.backwards, fault.surge->backward) - fault.backwards.begin() + 1;
  const std::string ranks = job.world_size() == 1 ? "" : rank_phrase(fault.ranks);
  if (count < 2) return fmt::format("It came from {}. ", ranks);
  const std::string which =
      fault.surges == 1       ? fmt::format("micro-batch {} of {}", place, count)
      : fault.surges == count ? fmt::format("all {} micro-batches", count)
                              : fmt::format("{} of {} micro-batches, above all number {}", fault.surges, count, place);
  return fmt::format("It came from {}{}. ", which, ranks.empty() ? "" : " on " + ranks);
}

void add_onset(const Process& process, const Surge& surge, Finding& finding) {
  const Parameter& parameter = process.parameters[surge.onset];
  const ParameterList& arrivals = process.list(process.backwards[surge.backward].reached);
  const bool is_next_to_loss = !arrivals.empty() && process.parameters[arrivals[0]].module == parameter.module;
  const std::string module =
      parameter.module != 0 ? process.module_label(parameter.module) : process.spoken(parameter.name);
  const std::string_view type = parameter.module != 0 ? process.module(parameter.module).type : module;
  const std::string named = type == module ? fmt::format("`{}`", module) : fmt::format("the {} `{}`", type, module);
  finding.context += is_next_to_loss
                         ? fmt::format(" It begins at the loss: even {}, which is next to it, has it.", named)
                         : fmt::format(" Going back from the loss, it begins in {}.", named);
  const StackId read = process.backwards[surge.backward].has_ops()
                           ? first_read(ValueGraph::leading_to(process, surge.backward), surge.backward, surge.onset)
                           : 0;
  if (read != 0)
    finding.cause = {CauseKind::SpikeOnset, "That module is called here", process.site(read), finding.cause.ranks};
}

}  // namespace

Finding describe(const Job& job, const Process& process, const GradientSpikeFault& fault) {
  const Spike& spike = fault.largest;
  Finding finding{
      .kind = FindingKind::GradientSpike,
      .severity = Severity::Note,
      .message = fmt::format("the gradient's norm is {}, where about {} is usual{}", figure(spike.norm()),
                             figure(spike.usual_norm), job.curves().size() > 1 ? " for " + spike.curve->optimizer : ""),
      .context = origin_of_spike(job, fault) + clipping_of(spike),
      .ranks = fault.ranks,
      .step = spike.peak->step,
      .cause = {.ranks = fault.ranks}};
  if (!fault.backwards.empty()) {
    finding.focus.backward = fault.surge != nullptr ? fault.surge->backward : fault.backwards.back();
    finding.cause = {CauseKind::SpikeOnset, "The step's backward",
                     process.site(process.backwards[*finding.focus.backward].stack), fault.ranks};
  }
  if (fault.surge != nullptr && fault.surge->onset != kNone) add_onset(process, *fault.surge, finding);
  if (fault.steps.size() > 1) {
    std::vector<std::string> steps;
    for (const uint64_t step : fault.steps) steps.push_back(std::to_string(step));
    finding.context +=
        fmt::format(" It is the largest of {} spikes, at steps {}.", steps.size(), listed(steps, kMostStepsListed));
  }
  if (spike.peak->loss && spike.usual_loss)
    finding.remarks.push_back(fmt::format("That step's loss is {}, where about {} is usual.", figure(*spike.peak->loss),
                                          figure(*spike.usual_loss)));
  finding.fixes = {"look at that step's batch: a sample may be out of scale, mislabelled or nearly empty"};
  if (!is_held(spike))
    finding.fixes.push_back(
        say(process, "limit what one batch can do with {torch}nn{member}utils{member}clip_grad_norm_, at about {0}",
            {figure(kMostWhenHeld * spike.usual_norm)}));
  return finding;
}

}  // namespace gradblame
