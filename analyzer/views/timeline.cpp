#include "analyzer/views/timeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/collectives/alignment.h"
#include "analyzer/text/wording.h"
#include "analyzer/views/labels.h"
#include "analyzer/views/turns.h"

namespace gradblame {
namespace {

constexpr size_t kMostColumns = 6, kMostMoments = 1500, kBackwardsAfterDivergence = 1, kMostMicroBatches = 4;
constexpr Ordinal kLongestWindow = 2'000'000;

// The first backward that begins after `ordinal`.
size_t backward_after(const Process& process, Ordinal ordinal) {
  const auto found = std::partition_point(process.backwards.begin(), process.backwards.end(),
                                          [&](const Backward& each) { return each.begin <= ordinal; });
  return static_cast<size_t>(found - process.backwards.begin());
}

// Where the work for this backward begins: after the one before it, and after the optimizer's steps on that.
Ordinal start_of(const Process& process, size_t backward) {
  if (backward == 0) return 1;
  const Backward& before = process.backwards[backward - 1];
  const Ordinal limit = backward < process.backwards.size() ? process.backwards[backward].begin : process.trace.end();
  const auto after = std::partition_point(process.steps.begin(), process.steps.end(),
                                          [&](const Step& each) { return each.ordinal < limit; });
  return std::max({before.begin, before.end, after == process.steps.begin() ? 0 : std::prev(after)->ordinal}) + 1;
}

Ordinal end_before(const Process& process, size_t backward) {
  return backward < process.backwards.size() ? start_of(process, backward) - 1 : process.trace.end();
}

// Finds the same stretch of the run on every rank.
class Windows {
 public:
  Windows(const Job& job, const Finding* finding) : reference_(job.processes[0].get()) {
    if (finding != nullptr) {
      reference_ = job.processes[finding->focus.process].get();
      divergence = finding->focus.divergence;
    }
    if (finding != nullptr && divergence.empty() && finding->blocks_ranks) find_divergence(job);
    for (const auto& process : job.processes) {
      if (!divergence.empty() && process->rank == divergence.begin()->first) reference_ = process.get();
    }
    const size_t count = reference_->backwards.size();
    size_t backward = finding != nullptr ? finding->focus.backward.value_or(count) : count;
    // One step that went well is there to compare with.
    if (!divergence.empty())
      backward = std::max<size_t>(backward_after(*reference_, divergence.begin()->second), 2) - 2;
    if (count == 0) return;
    backward = std::min(backward, count - 1);
    const Round round = round_around(Turns(*reference_), backward);
    step = finding != nullptr && finding->step != 0 ? finding->step : reference_->backwards[backward].step;
    first_ = round.first;
    const Folded<Backward>& all = reference_->backwards;
    while (finding == nullptr && first_ > 0 && round.last - first_ + 1 < kMostMicroBatches &&
           all[first_ - 1].step == step)
      --first_;
    backwards_ = round.last - first_ + 1;
    const auto earlier = reference_->collectives_in(1, start_of(*reference_, first_) - 1);
    anchor_ = earlier.empty() ? nullptr : std::prev(earlier.end()).pin();
    if (anchor_ != nullptr) since_anchor_ = first_ - std::min(first_, backward_after(*reference_, anchor_->ordinal));
  }

  EventSpan of(const Process& process) const {
    size_t first = std::min(first_, process.backwards.size());
    Ordinal start = start_of(process, first);
    // A rank that skipped a backward is at another step when it makes the same call.
    if (const Collective* anchor = anchor_on(process); anchor != nullptr && &process != reference_) {
      first = backward_after(process, anchor->ordinal);
      const size_t furthest = std::min(first + since_anchor_, process.backwards.size());
      while (first < furthest && process.collectives_in(anchor->ordinal + 1, start_of(process, first + 1) - 1).empty())
        ++first;
      start = start_of(process, first);
      const auto between = process.collectives_in(anchor->ordinal + 1, start - 1);
      if (start <= anchor->ordinal || !between.empty()) start = anchor->ordinal + 1;
    }
    Ordinal last = divergence.empty() ? end_before(process, first + backwards_) : process.trace.end();
    if (const auto own = divergence.find(process.rank); own != divergence.end())
      last = end_before(process, backward_after(process, own->second) + kBackwardsAfterDivergence);
    return {std::max(start, last > kLongestWindow ? last - kLongestWindow : 1), last};
  }

  std::map<int, Ordinal> divergence;
  uint64_t step = 0;

 private:
  void find_divergence(const Job& job) {
    for (const Channel& channel : channels_of(job)) {
      const std::optional<Mismatch> mismatch = divergence.empty() ? first_mismatch(channel) : std::nullopt;
      for (const Lane& lane : channel.lanes) {
        if (const Collective* call = mismatch ? lane.call_number(mismatch->number) : nullptr)
          divergence[lane.process->rank] = call->ordinal;
      }
    }
  }

  const Collective* anchor_on(const Process& process) const {
    if (anchor_ == nullptr) return nullptr;
    const std::string& key = reference_->groups.at(anchor_->group).key;
    const auto found =
        std::find_if(process.collectives.rbegin(), process.collectives.rend(), [&](const Collective& each) {
          return each.number == anchor_->number && process.groups.at(each.group).key == key;
        });
    return found == process.collectives.rend() ? nullptr : std::prev(found.base()).pin();
  }

  const Process* reference_;
  const Collective* anchor_ = nullptr;  // The reference's last before the window.
  size_t first_ = 0, backwards_ = 1;
  size_t since_anchor_ = 0;  // Backwards without a collective before the window, as under no_sync.
};

// Cheap, since it reads no events: only one rank of each signature is expanded.
std::string signature_of(const Process& process, EventSpan window, const RankSummary& summary) {
  std::string signature = window.last >= process.trace.end() ? name_of(summary.state) + summary.last_seen.brief() : "";
  const auto add = [&](ListId id) {
    const ParameterList& list = process.list(id);
    signature += std::to_string(
        std::hash<std::string_view>{}({reinterpret_cast<const char*>(list.data()), list.size() * sizeof(ParameterId)}));
  };
  for (const Collective& call : process.collectives_in(window.first, window.last)) {
    signature += fmt::format(" {} {} {} ", process.trace.text(call.op), call.bytes, call.peer);
    add(call.payload);
  }
  for (size_t index = backward_after(process, window.first - 1); index < backward_after(process, window.last);
       ++index) {
    signature += fmt::format(" {} {} ", process.backwards[index].step, process.backwards[index].completed());
    add(process.backwards[index].reached);
  }
  return signature;
}

class Narrator {
 public:
  Narrator(const Process& process, const Finding* finding) : process_(process), finding_(finding) {}

  std::vector<Moment> tell(EventSpan window, const RankSummary& summary, const Windows& windows) && {
    const auto calls = process_.collectives_in(window.first, window.last);
    calls_.assign(calls.begin(), calls.end());
    const auto own = windows.divergence.find(process_.rank);
    divergence_ = own != windows.divergence.end() ? own->second : 0;
    process_.trace.visit(window.first, window.last, [&](Ordinal ordinal, const Event& event) { add(ordinal, event); });
    if (window.last < process_.trace.end()) return std::move(moments_);
    static const std::map<RankState, const char*> endings = {
        {RankState::Finished, "finished"},
        {RankState::Failed, "ended with an error"},
        {RankState::Interrupted, "was interrupted at"},
        {RankState::Running, "is still running, last seen at"},
        {RankState::Killed, "was killed or crashed, last seen at"}};
    push({"end", endings.contains(summary.state) ? endings.at(summary.state) : "its trace ends here", last_stack_});
    if (summary.state == RankState::Finished || summary.state == RankState::Failed) moments_.back().stack = 0;
    const bool takes_part =
        finding_ == nullptr || std::count(finding_->ranks.begin(), finding_->ranks.end(), process_.rank) > 0;
    moments_.back().diverges = !windows.divergence.empty() && divergence_ == 0 && takes_part;
    return std::move(moments_);
  }

  bool shows_focus = false;

 private:
  void push(Moment moment) {
    moment.slot = slot_;
    moments_.push_back(std::move(moment));
  }

  void add(Ordinal ordinal, const Event& event) {
    if (event.stack != 0) last_stack_ = event.stack;
    if (shows_focus && ordinal == finding_->focus.victim)
      push({"saved", "a tensor is saved for backward", event.stack});
    if (shows_focus && ordinal == finding_->focus.cause) push({"trouble", finding_->cause.label, event.stack});
    if (slot_ < calls_.size() && calls_[slot_].ordinal == ordinal) add_collective(calls_[slot_]);
    if (event.kind == Kind::Armed) push({"forward", "forward returns; DDP expects a backward", event.stack});
    if (event.kind == Kind::Gradient) add_gradient(event);
    if (event.kind == Kind::UnitState) add_state(event);
    if (event.kind == Kind::Step) push({"step", fmt::format("{} steps", process_.trace.text(event.name)), event.stack});
    if (event.kind == Kind::Failure && event.has(flag::kUncaught))
      push({"trouble", first_sentence(process_.trace.text(event.name)), event.stack});
    if ((event.kind != Kind::BackwardBegin && event.kind != Kind::BackwardEnd) || event.has(flag::kInBackward)) return;
    const size_t next = backward_after(process_, ordinal);
    if (next == 0) return;
    if (event.kind == Kind::BackwardEnd) return end_backward(next - 1);
    const Backward& backward = process_.backwards[next - 1];
    push({"backward", fmt::format("{} of step {}", function_of_backward(backward), backward.step), event.stack});
  }

  void add_collective(const Collective& call) {
    Collective bare = call;
    bare.payload = 0;
    const std::string_view purpose = call.payload != 0 ? process_.trace.text(call.purpose) : "";
    std::string text = describe_call(process_, bare);
    if (purpose == "gradients" && process_.units.empty()) {
      text += fmt::format(", bucket {}", buckets_++);
    } else if (!purpose.empty()) {
      text += fmt::format(", {}", purpose);
    } else if (process_.code.is_inside(call.stack, FrameRole::Ddp)) {
      text += ", by DDP";
    }
    push({.kind = "collective",
          .text = std::move(text),
          .stack = call.stack,
          .parameters = process_.list(call.payload),
          .diverges = call.ordinal == divergence_});
    ++slot_;
  }

  void add_gradient(const Event& event) {
    const std::optional<ParameterId> owner = process_.gradient_owner(event);
    if (!owner || event.has(flag::kUndefined)) return;
    if (moments_.empty() || std::string_view(moments_.back().kind) != "gradients") push({"gradients", "ready"});
    moments_.back().parameters.push_back(*owner);
  }

  // A unit's own state and its parameters' go together; one of them is enough.
  void add_state(const Event& event) {
    const auto unit = process_.units.find(event.subject);
    if (unit == process_.units.end()) return;
    const auto owner = unit->second.parameters.empty() ? trace::StateOwner::Unit : trace::StateOwner::Parameters;
    if (event.value != static_cast<uint64_t>(owner)) return;
    if (process_.code.is_inside(event.stack, FrameRole::Prefetch)) return;
    push(
        {"state", fmt::format("{} → {}", process_.module_label(unit->second.module), process_.trace.text(event.name))});
  }

  void end_backward(size_t index) {
    buckets_ = 0;
    const Backward& backward = process_.backwards[index];
    if (backward.failed()) {
      const bool is_told_later = process_.fatal_failure() != nullptr && index + 1 == process_.backwards.size();
      return push({"trouble", is_told_later ? "backward fails" : "backward fails: " + first_sentence(backward.error)});
    }
    push({"backward", "backward returns"});
    for (const Reduction& reduction : process_.reductions) {
      if (reduction.finished || reduction.last_backward != index) continue;
      const std::set<ParameterId> marked(process_.list(reduction.marked).begin(),
                                         process_.list(reduction.marked).end());
      ParameterList awaited = process_.reducers.at(reduction.reducer).parameters;
      std::erase_if(awaited, [&](ParameterId id) { return marked.contains(id); });
      if (!awaited.empty()) push({"trouble", "DDP still waits for", 0, awaited});
    }
  }

  const Process& process_;
  const Finding* finding_;
  std::vector<Collective> calls_;
  Ordinal divergence_ = 0;
  StackId last_stack_ = 0;
  size_t slot_ = 0, buckets_ = 0;
  std::vector<Moment> moments_;
};

}  // namespace

Timeline timeline_of(const Job& job, const Report& report) {
  const Finding* finding =
      report.findings.empty() || report.findings[0].severity == Severity::Note ? nullptr : report.findings.data();
  const Windows windows(job, finding);
  Timeline timeline{.step = windows.step};
  std::map<std::string, size_t> by_signature;
  for (size_t index = 0; index < job.processes.size(); ++index) {
    const Process& process = *job.processes[index];
    const std::string signature = signature_of(process, windows.of(process), report.ranks[index]);
    const size_t number = by_signature.try_emplace(signature, by_signature.size()).first->second;
    if (number == timeline.columns.size()) timeline.columns.push_back({index});
    if (finding != nullptr && finding->focus.process == index) timeline.columns[number].process = index;
    timeline.columns[number].ranks.push_back(process.rank);
  }
  // Where not all fit, the one that is blamed comes first.
  if (timeline.columns.size() > kMostColumns && finding != nullptr) {
    std::stable_partition(timeline.columns.begin(), timeline.columns.end(), [&](const Timeline::Column& column) {
      return column.process == finding->focus.process ||
             (!finding->cause.ranks.empty() &&
              std::count(column.ranks.begin(), column.ranks.end(), finding->cause.ranks[0]) > 0);
    });
  }
  for (; timeline.columns.size() > kMostColumns; timeline.columns.pop_back()) {
    const std::vector<int>& ranks = timeline.columns.back().ranks;
    timeline.other_ranks.insert(timeline.other_ranks.end(), ranks.begin(), ranks.end());
  }
  for (Timeline::Column& column : timeline.columns) {
    const Process& process = *job.processes[column.process];
    Narrator narrator(process, finding);
    narrator.shows_focus = finding != nullptr && finding->focus.process == column.process;
    column.moments = std::move(narrator).tell(windows.of(process), report.ranks[column.process], windows);
    column.dropped = column.moments.size() - std::min(column.moments.size(), kMostMoments);
    column.moments.erase(column.moments.begin(), column.moments.begin() + static_cast<ptrdiff_t>(column.dropped));
  }
  return timeline;
}

}  // namespace gradblame
