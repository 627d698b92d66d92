// The ranks' collectives do not pair up, or pair up over different steps, parameters or buffers.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/blame/alignment.h"
#include "analyzer/blame/model_mismatch.h"
#include "analyzer/blame/parting.h"
#include "analyzer/blame/wrappers.h"
#include "analyzer/diagnoses/diagnoses.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

constexpr size_t kMostRoundsTried = 32;

// Ranks that did the same at the point in question.
struct Camp {
  const Lane* lane = nullptr;
  const Collective* call = nullptr;  // Null if they made no further call.
  std::vector<int> ranks{};

  const Process& process() const { return *lane->process; }
};

// A rank without an answer on this channel may be stuck on another.
const Collective* pending_call(const Lane& lane, uint64_t number) {
  if (const Collective* call = lane.call_number(number)) return call;
  const auto& all = lane.process->collectives;
  const bool is_waiting = !all.empty() && (lane.calls.empty() || lane.calls.back() != &all.back()) &&
                          lane.process->last_event_with_stack() <= all.back().ordinal + 2;
  return is_waiting ? &all.back() : nullptr;
}

std::vector<Camp> camps_at(const Channel& channel, uint64_t number) {
  std::vector<Camp> camps;
  std::map<std::string, size_t> by_conduct;
  for (const Lane& lane : channel.lanes) {
    const Collective* call = pending_call(lane, number);
    const std::string conduct =
        call == nullptr ? "" : signature_of(*lane.process, *call) + lane.process->code.line_key(call->stack);
    const auto [known, is_new] = by_conduct.try_emplace(conduct, camps.size());
    if (is_new) camps.push_back({&lane, call});
    camps[known->second].ranks.push_back(lane.process->rank);
  }
  std::stable_sort(camps.begin(), camps.end(),
                   [](const Camp& left, const Camp& right) { return left.ranks.size() > right.ranks.size(); });
  return camps;
}

Stretch stretch_to(const Lane& lane, uint64_t number, const Collective* call) {
  const Collective* agreed = number > 0 ? lane.call_number(number - 1) : nullptr;
  return {lane.process, agreed != nullptr ? agreed->ordinal : 1,
          call != nullptr ? call->ordinal : lane.process->trace.end(), call != nullptr ? call->stack : 0};
}

// Calls of equal size pair up even if they are different calls, so the ranks may have parted earlier.
uint64_t first_of_different_lines(const Lane& one, const Lane& other, uint64_t number) {
  for (; number > 0; --number) {
    const Collective *left = one.call_number(number - 1), *right = other.call_number(number - 1);
    if (left == nullptr || right == nullptr ||
        one.process->code.line_key(left->stack) == other.process->code.line_key(right->stack))
      break;
    if (left->bytes == 0 || left->peer >= 0) break;  // Barriers and rooted calls are often written once for each side.
  }
  return number;
}

struct Skip {
  Branch branch;
  uint64_t number;
};

// A rank that dropped a step long ago has been one step ahead ever since. It ran more between two calls back then.
std::optional<Skip> find_earlier_skip(const Lane& taker, const Lane& skipper, uint64_t end) {
  std::vector<std::pair<int64_t, uint64_t>> surpluses;
  for (uint64_t number = 1; number < std::min({end, taker.count(), skipper.count()}); ++number) {
    const Collective *ours = taker.call_number(number), *theirs = skipper.call_number(number);
    if (ours == nullptr || theirs == nullptr || taker.call_number(number - 1) == nullptr ||
        skipper.call_number(number - 1) == nullptr)
      continue;
    const auto surplus = static_cast<int64_t>(theirs->ordinal - skipper.call_number(number - 1)->ordinal) -
                         static_cast<int64_t>(ours->ordinal - taker.call_number(number - 1)->ordinal);
    if (surplus > 0) surpluses.emplace_back(-surplus, number);
  }
  std::sort(surpluses.begin(), surpluses.end());
  surpluses.resize(std::min(surpluses.size(), kMostRoundsTried));
  std::sort(surpluses.begin(), surpluses.end(),
            [](const auto& left, const auto& right) { return left.second < right.second; });
  for (const auto& [surplus, number] : surpluses) {
    const auto branch = find_skipped_round(stretch_to(taker, number, taker.call_number(number)),
                                           stretch_to(skipper, number, skipper.call_number(number)));
    if (branch) return Skip{*branch, number};
  }
  return std::nullopt;
}

// An armed backward that reached no parameter: a rank put a constant in the place of its loss.
std::optional<Skip> find_empty_backward(const Lane& taker, const Lane& skipper) {
  const Process& process = *skipper.process;
  for (size_t index = 0; index < process.backwards.size() && index < taker.process->backwards.size(); ++index) {
    const Backward &empty = process.backwards[index], &full = taker.process->backwards[index];
    if (!empty.completed() || empty.reached != 0 || full.reached == 0) continue;
    const ValueGraph graph = ValueGraph::leading_to(process, index);
    const std::vector<NodeId> losses = graph.losses(empty);
    if (losses.empty() || graph.inputs(losses[0]).empty() || graph.inputs(losses[0])[0].from == kNone)
      return std::nullopt;
    const Coverage usual(*taker.process, index > 0 ? taker.process->backwards[index - 1].end : 1, full.begin);
    const auto next = std::find_if(skipper.calls.begin(), skipper.calls.end(),
                                   [&](const Collective* call) { return call->ordinal > empty.end; });
    return Skip{find_branch(process, graph.node(graph.inputs(losses[0])[0].from).stack, usual),
                static_cast<uint64_t>(next - skipper.calls.begin())};
  }
  return std::nullopt;
}

bool made_call_before(const Camp& skipper, const Camp& taker) {
  const std::string key = taker.process().code.line_key(taker.call->stack);
  std::set<StackId> seen;
  return std::any_of(skipper.lane->calls.begin(), skipper.lane->calls.end(), [&](const Collective* call) {
    return (skipper.call == nullptr || call->ordinal < skipper.call->ordinal) && seen.insert(call->stack).second &&
           skipper.process().code.line_key(call->stack) == key;
  });
}

std::vector<std::string> parameters_in_dispute(const Camp& taker, const Camp& skipper, bool same_line) {
  const std::vector<std::string> ours = taker.process().names(taker.process().list(taker.call->payload));
  if (skipper.call == nullptr || taker.call->payload == 0 || skipper.call->payload == 0) return {};
  if (!same_line) return ours;
  const std::vector<std::string> theirs = skipper.process().names(skipper.process().list(skipper.call->payload));
  const std::set<std::string> left(ours.begin(), ours.end()), right(theirs.begin(), theirs.end());
  std::vector<std::string> disputed;
  std::set_symmetric_difference(left.begin(), left.end(), right.begin(), right.end(), std::back_inserter(disputed));
  return disputed;
}

void blame_branch(Finding& finding, const Branch& branch, std::string kind, std::string label, std::vector<int> ranks) {
  finding.cause = {std::move(kind), std::move(label), branch.site, std::move(ranks)};
  for (const Site& other : branch.other_guards)
    finding.story.insert(finding.story.begin(), {"guard", "This condition could also be the reason", other});
}

void blame_skip(Finding& finding, const Branch& branch, const std::vector<int>& ranks) {
  finding.message = fmt::format("{} left out a step that the other ranks took", rank_phrase(ranks));
  blame_branch(finding, branch, "backward-skipped", fmt::format("Here {} went another way", rank_phrase(ranks)), ranks);
  finding.fixes = {"let the ranks decide together: all_reduce the condition, so that all skip or none does",
                   "or run forward and backward on every rank, with the loss replaced by 0 * the model's output where "
                   "it must not count"};
}

// Both made the call at the same line, but for different parameters: the forwards used different modules.
void blame_different_use(const Job& job, Finding& finding, const Camp& one, const Camp& other) {
  finding.message = "the ranks' gradients were paired with those of other parameters";
  finding.cause = {.label = "The ranks reduce different parameters in this call",
                   .site = one.process().site(one.call->stack),
                   .ranks = other.ranks};
  finding.fixes = {
      "use every parameter on every rank, for example by adding 0 * the idle modules' outputs to the loss"};
  for (const auto& [user, idler] : {std::pair{&one, &other}, std::pair{&other, &one}}) {
    const Process& process = idler->process();
    const auto backward =
        std::find_if(process.backwards.rbegin(), process.backwards.rend(),
                     [&, call = idler->call](const Backward& each) { return each.begin < call->ordinal; });
    ParameterList idle;
    for (const std::string& name : finding.parameters) {
      const auto id = process.parameter_named(name);
      const ParameterList& carried = process.list(idler->call->payload);
      if (id && std::find(carried.begin(), carried.end(), *id) == carried.end()) idle.push_back(*id);
    }
    if (backward == process.backwards.rend() || idle.empty()) continue;
    const auto lost =
        explain_lost_gradients(job, process, static_cast<size_t>(process.backwards.rend() - backward - 1), idle);
    if (lost.empty() || lost[0].cut.cause.site.location() == nullptr) continue;
    finding.cause = lost[0].cut.cause;
    finding.cause.ranks = idler->ranks;
    return;
  }
}

class Divergence {
 public:
  Divergence(const Job& job, const Mismatch& mismatch)
      : job_(job), mismatch_(mismatch), number_(mismatch.number), camps_(camps_at(*mismatch.channel, number_)) {
    if (camps_.size() < 2 || mismatch.channel->is_point_to_point) return;
    number_ = first_of_different_lines(*camps_[0].lane, *camps_[1].lane, number_);
    camps_ = camps_at(*mismatch.channel, number_);
  }

  std::optional<Finding> explain() const {
    if (camps_.size() < 2) return std::nullopt;
    Finding finding = symptoms();
    const Camp &one = camps_[0], &other = camps_[1];
    if (one.call != nullptr && other.call != nullptr &&
        one.process().code.line_key(one.call->stack) == other.process().code.line_key(other.call->stack) &&
        is_same_module_call()) {
      explain_same_line(finding);
      return finding;
    }
    const Parting parting =
        find_parting(stretch_to(*one.lane, number_, one.call), stretch_to(*other.lane, number_, other.call));
    const Camp &taker = parting.first_is_taker ? one : other, &skipper = parting.first_is_taker ? other : one;
    if (taker.call == nullptr) return std::nullopt;
    finding.step = taker.call->step;
    if (parting.branch.guard && parting.branch.guard->type == Guard::Type::Loop) {
      explain_uneven(finding, parting.branch, taker, skipper);
    } else {
      explain_branch(finding, parting.branch, taker, skipper);
    }
    return finding;
  }

 private:
  // FSDP gathers a unit's weights from the line that calls it; `layers[index](x)` is one line for many units.
  bool is_same_module_call() const {
    return (camps_[0].call->flags & flag::kInBackward) != 0 || camps_[0].call->payload == 0 ||
           camps_[0].process().trace.text(camps_[0].call->purpose) != "weights";
  }

  Finding symptoms() const {
    Finding finding{
        .kind = "rank-divergence", .context = outcome(), .blocks_ranks = mismatch_.type != Mismatch::Type::Crossed};
    for (const Camp& camp : camps_) {
      const Process& process = camp.process();
      finding.ranks.insert(finding.ranks.end(), camp.ranks.begin(), camp.ranks.end());
      if (camp.call != nullptr) finding.step = camp.call->step;
      std::string who = rank_phrase(camp.ranks);
      who[0] = 'R';
      finding.story.push_back(
          camp.call != nullptr ? Evidence{"waits", fmt::format("{} called {}", who, describe_call(process, *camp.call)),
                                          process.site(camp.call->stack)}
                               : Evidence{"ended", fmt::format("{} made no further call, and was last seen here", who),
                                          process.site_of(process.last_event_with_stack())});
    }
    for (const Lane& lane : mismatch_.channel->lanes) {
      if (const Collective* call = lane.call_number(number_))
        finding.focus.divergence[lane.process->rank] = call->ordinal;
    }
    return finding;
  }

  std::string outcome() const {
    for (const auto& process : job_.processes) {
      if (process->trace.writer_alive() && mismatch_.type != Mismatch::Type::Crossed)
        return "These calls cannot pair up, so the job will hang or fail.";
    }
    for (const auto& process : job_.processes) {
      if (process->fatal_failure() != nullptr)
        return fmt::format("The error at {} on rank {} is only the consequence.",
                           process->site(process->fatal_failure()->stack).brief(), process->rank);
    }
    return mismatch_.type == Mismatch::Type::Crossed
               ? "The sizes happen to match, so nothing is raised, and the values are mixed."
               : "These calls cannot pair up, so the job hung or was aborted.";
  }

  void explain_same_line(Finding& finding) const {
    const Camp &one = camps_[0], &other = camps_[1];
    finding.parameters = parameters_in_dispute(one, other, true);
    if (!finding.parameters.empty()) return blame_different_use(job_, finding, one, other);
    finding.message = "the ranks passed tensors of different sizes to one collective";
    finding.cause = {"size-mismatch", "The sizes differ in this call", other.process().site(other.call->stack),
                     other.ranks};
    finding.fixes = {"pad the tensors to one size on every rank, or exchange the sizes first"};
  }

  void explain_uneven(Finding& finding, const Branch& loop, const Camp& taker, const Camp& skipper) const {
    std::optional<Skip> skip = find_empty_backward(*taker.lane, *skipper.lane);
    if (!skip) skip = find_earlier_skip(*taker.lane, *skipper.lane, number_);
    if (skip) {
      if (const Collective* call = taker.lane->call_number(skip->number)) finding.step = call->step;
      finding.remarks = {
          "From then on its gradients were averaged with those of another step, and the job stopped only when it ran "
          "out of steps."};
      return blame_skip(finding, skip->branch, skipper.ranks);
    }
    finding.message = fmt::format("{} ran fewer steps than {}", rank_phrase(skipper.ranks), rank_phrase(taker.ranks));
    blame_branch(finding, loop, "uneven-steps", "The number of steps differs here",
                 taker.ranks.size() < skipper.ranks.size() ? taker.ranks : skipper.ranks);
    finding.fixes = {
        "give every rank the same number of batches: drop or pad the remainder, as DistributedSampler does"};
    if (!taker.process().reducers.empty()) finding.fixes.emplace_back("or run the loop inside `with ddp.join():`");
  }

  void explain_branch(Finding& finding, const Branch& branch, const Camp& taker, const Camp& skipper) const {
    const Process& process = taker.process();
    const bool skipper_is_odd = skipper.ranks.size() != taker.ranks.size() ? skipper.ranks.size() < taker.ranks.size()
                                                                           : made_call_before(skipper, taker);
    const bool is_jump = branch.guard && branch.guard->type == Guard::Type::Jump;
    const bool in_backward = (taker.call->flags & flag::kInBackward) != 0;
    const bool skips_unit = !in_backward && taker.call->payload != 0 && skipper.call != nullptr &&
                            skipper.call->payload != 0 &&
                            (!is_jump || branch.site.stack[0].function.ends_with("forward"));
    if (!skips_unit && skipper_is_odd && (in_backward || (is_jump && taker.call->payload != 0)))
      return blame_skip(finding, branch, skipper.ranks);
    const std::string call = describe_call(process, *taker.call);
    const std::vector<int>& odd = skipper_is_odd ? skipper.ranks : taker.ranks;
    finding.message = skipper_is_odd ? fmt::format("{} left out the {}", rank_phrase(odd), call)
                                     : fmt::format("only {} called the {}", rank_phrase(odd), call);
    blame_branch(
        finding, branch, "branch",
        branch.guard ? "The ranks take different sides here" : "The ranks make this call a different number of times",
        odd);
    finding.fixes = {
        "make this call on every rank: move it out of the condition, or give it a neutral value (zeros) where a rank "
        "has nothing"};
    if (skips_unit) {
      finding.parameters = parameters_in_dispute(taker, skipper, false);
      finding.fixes = {
          "call the module on every rank, with a dummy input and its output times 0 where it is not needed",
          "or do not make it an FSDP unit of its own"};
    } else if (contains(call, "DDP's buffers") && !skipper_is_odd) {
      finding.story.insert(finding.story.begin(), {"guard", "It runs under this condition", branch.site});
      finding.cause = {"buffer-broadcast", "DDP's forward broadcasts the buffers, even under eval() and no_grad",
                       process.site(taker.call->stack), odd};
      finding.fixes = {"call the bare module here (ddp.module), not the wrapper", "or run this on every rank"};
    }
  }

  const Job& job_;
  const Mismatch& mismatch_;
  uint64_t number_;
  std::vector<Camp> camps_;
};

bool waits_unanswered(const Process& process, const std::vector<Mismatch>& mismatches) {
  return std::any_of(mismatches.begin(), mismatches.end(), [&](const Mismatch& mismatch) {
    return std::any_of(mismatch.channel->lanes.begin(), mismatch.channel->lanes.end(), [&](const Lane& lane) {
      return lane.process == &process && lane.count() > mismatch.number &&
             pending_call({&process}, 0) == lane.calls.back();
    });
  });
}

// A call without an answer proves nothing while the silent rank may still come, or if it died of something else.
// It does if that rank has finished, or waits in vain elsewhere itself and both have given up.
bool is_proven(const Mismatch& mismatch, const std::vector<Mismatch>& all) {
  if (mismatch.type != Mismatch::Type::Unanswered) return true;
  return std::all_of(mismatch.channel->lanes.begin(), mismatch.channel->lanes.end(), [&](const Lane& lane) {
    const Process& process = *lane.process;
    if (lane.count() > mismatch.number || (process.exited && process.fatal_failure() == nullptr)) return true;
    return waits_unanswered(process, all) && std::all_of(all.begin(), all.end(), [&](const Mismatch& other) {
             return std::all_of(other.channel->lanes.begin(), other.channel->lanes.end(), [&](const Lane& each) {
               return each.count() > other.number || waits_unanswered(*each.process, all);
             });
           });
  });
}

uint64_t step_of(const Mismatch& mismatch) {
  for (const Lane& lane : mismatch.channel->lanes) {
    if (const Collective* call = lane.call_number(mismatch.number)) return call->step;
  }
  return 0;
}

// Each rank dropped as many steps as the others, so the job ended well, but different ones.
void check_crossed_steps(const Channel& channel, Findings& findings) {
  const Lane& first = channel.lanes[0];
  for (size_t index = 0; index < first.calls.size() && !first.process->has_gaps; ++index) {
    for (size_t other = 1; first.calls[index]->purpose != 0 && other < channel.lanes.size(); ++other) {
      const Collective* call = channel.lanes[other].call_number(index);
      if (call == nullptr || call->purpose == 0 || call->forwards == first.calls[index]->forwards ||
          channel.lanes[other].process->has_gaps)
        continue;
      const bool first_skips = first.calls[index]->forwards > call->forwards;
      const Lane &skipper = first_skips ? first : channel.lanes[other],
                 &taker = first_skips ? channel.lanes[other] : first;
      const std::optional<Skip> skip = find_earlier_skip(taker, skipper, index + 1);
      if (!skip || skip->branch.guard->type != Guard::Type::Jump) return;
      Finding finding{.kind = "rank-divergence",
                      .severity = Severity::Warning,
                      .context =
                          "Its gradients were then averaged with those of another step. The job ended only because the "
                          "others left out as many.",
                      .step = call->step};
      blame_skip(finding, skip->branch, {skipper.process->rank});
      return findings.add(*skipper.process, std::move(finding));
    }
  }
}

}  // namespace

void diagnose_rank_divergence(const Job& job, Findings& findings) {
  if (job.processes.size() < 2) return;
  if (std::optional<Finding> finding = findings.has_error_by_step(0) ? std::nullopt : find_model_mismatch(job)) {
    return findings.add(*job.processes[finding->focus.process], *finding);
  }
  const std::vector<Channel> channels = channels_of(job);
  std::vector<Mismatch> mismatches;
  for (const Channel& channel : channels) {
    if (const std::optional<Mismatch> mismatch = first_mismatch(channel)) mismatches.push_back(*mismatch);
  }
  std::stable_sort(mismatches.begin(), mismatches.end(), [](const Mismatch& left, const Mismatch& right) {
    return std::pair(step_of(left), left.type) < std::pair(step_of(right), right.type);
  });
  for (const Mismatch& mismatch : mismatches) {
    if (findings.has_error_by_step(step_of(mismatch)) || !is_proven(mismatch, mismatches)) continue;
    if (std::optional<Finding> finding = Divergence(job, mismatch).explain())
      return findings.add(*mismatch.channel->lanes[0].process, *finding);
  }
  if (!mismatches.empty() || findings.has_error()) return;
  for (const Channel& channel : channels) check_crossed_steps(channel, findings);
}

}  // namespace gradblame
