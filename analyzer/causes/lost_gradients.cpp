#include "analyzer/causes/lost_gradients.h"

#include <algorithm>

#include "analyzer/causes/dropped.h"
#include "analyzer/causes/kernels.h"
#include "analyzer/causes/other_cuts.h"
#include "analyzer/causes/unread.h"
#include "analyzer/control/branch.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

// A pass without a graph beside one with a graph is there on purpose.
constexpr uint32_t kSecondPassPenalty = 3;
// These keep the work linear in a step of a million ops.
constexpr size_t kHopsPastStop = 1024, kMostToldInFull = 8;

class Explainer {
 public:
  Explainer(const Job& job, const Process& process, size_t backward)
      : job_(job),
        process_(process),
        backward_(backward),
        forward_(process, backward),
        graph_(forward_.graph()),
        paths_(forward_.paths()),
        switches_(process.switches_before(process.backwards[backward].begin)) {}

  std::vector<LostGradient> explain(const ParameterList& lost) {
    ParameterList unread;
    for (const ParameterId id : lost) {
      if (!explain_one(id)) unread.push_back(id);
    }
    fold_side_results();
    fold_checkpoints_after_cuts();
    for (LostGradient& group : std::span(groups_).first(std::min(groups_.size(), kMostToldInFull))) {
      if (group.cut.cause.kind == CauseKind::OutputDropped) {
        tell_dropping_condition(job_, forward_, backward_, group);
        tell_receiver(forward_, group);
      }
      const NodeId blamed = graph_.node_at(group.blamed_op);
      if (group.trails.empty() || blamed == kNone || graph_.node(blamed).barrier == Barrier::None) continue;
      tell_parallel_cuts(forward_, group);
      group.regained = regained_without(forward_, group, lost);
    }
    for (LostGradient& group : explain_unread(job_, forward_, backward_, unread)) groups_.push_back(std::move(group));
    account_for_kernels(forward_, groups_);
    return std::move(groups_);
  }

 private:
  enum Reason : uint8_t { kReplaced, kFrozen, kCut, kDropped, kUnexplained };

  // `describe` runs once for each op, as thousands of parameters can share it. Says whether the line is new.
  template <class Describe>
  bool add(ParameterId id, std::pair<Reason, uint64_t> reason, Describe describe) {
    const size_t lines = groups_.size();
    const auto [known, is_new] = group_of_reason_.try_emplace(reason);
    if (is_new) {
      LostGradient group = describe();
      const auto [same_line, is_first] = group_of_line_.try_emplace(key_of(group.cut.cause), groups_.size());
      if (is_first) groups_.push_back(std::move(group));
      known->second = same_line->second;
    }
    groups_[known->second].parameters.push_back(id);
    return groups_.size() > lines;
  }

  bool explain_one(ParameterId id) {
    const Parameter& parameter = process_.parameters[id];
    const std::vector<Hop> reads = forward_.reads(id);
    const auto reaches_loss = [&](const Hop& hop) { return forward_.reaches_loss(hop); };
    const auto is_trained = [&](const Hop& hop) { return hop.edge->requires_grad() && paths_.cost(hop) == 0; };
    const bool feeds_successor =
        parameter.replaced && std::any_of(reads.begin(), reads.end(), [&](const Hop& hop) {
          return process_.code.line_key(graph_.node(hop.node).stack) == process_.code.line_key(parameter.replaced_at);
        });
    if (parameter.replaced &&
        (reads.empty() || (feeds_successor && std::none_of(reads.begin(), reads.end(), is_trained)))) {
      add(id, {kReplaced, parameter.replaced_at}, [&] { return replaced(parameter); });
    } else if (const std::optional<Switch> freeze = freeze_of(id, reads)) {
      const bool is_used = std::any_of(reads.begin(), reads.end(), reaches_loss);
      add(id, {kFrozen, freeze->stack}, [&] { return frozen(*freeze); });
      groups_[group_of_reason_.at({kFrozen, freeze->stack})].reaches_loss |= is_used;
    } else if (!reads.empty()) {
      explain_read(id, reads);
    } else {
      return false;
    }
    return true;
  }

  std::optional<Switch> freeze_of(ParameterId id, const std::vector<Hop>& reads) {
    const auto change = switches_.find(id);
    if (change != switches_.end() && !change->second.trainable) return change->second;
    const auto is_trainable = [](const Hop& hop) { return hop.edge->requires_grad(); };
    if (reads.empty() || process_.parameters[id].is_sharded || std::ranges::any_of(reads, is_trainable))
      return std::nullopt;
    if (change == switches_.end()) return Switch{.stack = process_.parameters[id].declared_at};
    const std::vector<Hop>& all = forward_.all_reads(id);
    const auto detached =
        std::ranges::find_if(all, [&](const Hop& hop) { return graph_.node(hop.node).has(ops::DetachesInPlace); });
    if (detached != all.end()) return Switch{graph_.node(detached->node).ordinal, graph_.node(detached->node).stack};
    // Frozen for the forward and thawed before the backward.
    const Ordinal read = graph_.node(reads.back().node).ordinal;
    const std::vector<Switch>& recent = recent_switches_of(id);
    const auto later = std::ranges::lower_bound(recent, read, {}, &Switch::ordinal);
    if (later == recent.begin()) return Switch{.stack = process_.parameters[id].declared_at};
    return std::prev(later)->trainable ? Switch{} : *std::prev(later);
  }

  // Those since the graph's first op, and the one before them.
  const std::vector<Switch>& recent_switches_of(ParameterId id) {
    if (recent_switches_.empty()) {
      process_.visit_switches(process_.backwards[backward_].begin, [&](ParameterId switched, const Switch& each) {
        if (each.ordinal < graph_.node(0).ordinal) recent_switches_[switched].clear();
        recent_switches_[switched].push_back(each);
      });
    }
    return recent_switches_[id];
  }

  void explain_read(ParameterId id, const std::vector<Hop>& reads) {
    const auto live =
        std::find_if(reads.rbegin(), reads.rend(), [&](const Hop& hop) { return graph_.carries(hop.node, *hop.edge); });
    const auto cost = [&](const Hop& hop) {
      const bool is_second_pass = live != reads.rend() && graph_.node(hop.node).barrier == Barrier::GradOff;
      return uint64_t{paths_.cost(hop)} + (is_second_pass ? kSecondPassPenalty : 0);
    };
    // Of equal ways, the latest: an earlier one may be a set-up or an evaluation pass.
    const Hop best = *std::min_element(reads.rbegin(), reads.rend(),
                                       [&](const Hop& left, const Hop& right) { return cost(left) < cost(right); });
    if (!forward_.reaches_loss(best)) {
      const NodeId last = forward_.last_use((live != reads.rend() ? *live : reads.back()).node);
      add(id, {kDropped, last}, [&] { return dropped(last); });
      return;
    }
    const std::vector<Hop> path = paths_.from(paths_.first_stop(best), kHopsPastStop);
    const std::vector<NodeId> barriers = paths_.barriers_on(path);
    if (const NodeId cached = cached_cast(reads, best, barriers); cached != kNone) {
      add(id, {kCut, cached}, [&] { return cached_without_history(cached); });
    } else if (!barriers.empty()) {
      const NodeId blamed = barriers[blamed_barrier(path, barriers)];
      if (add(id, {kCut, blamed}, [&] { return cut(best, blamed); })) tell_path(best, blamed, groups_.back());
    } else {
      const NodeId culprit = is_left_out_of_inputs(id) ? kNone : paths_.first_function(best);
      if (add(id, {kUnexplained, culprit}, [&] { return returned_none(id, culprit); }) && groups_.back().blamed_op != 0)
        groups_.back().trails = {trail_of(graph_, paths_.from(best), culprit)};
    }
  }

  // A loss that reaches nothing at all is the work of the last cut that still had a graph to cut.
  size_t blamed_barrier(const std::vector<Hop>& path, const std::vector<NodeId>& barriers) const {
    if (process_.backwards[backward_].reached != 0) return 0;
    size_t blamed = 0;
    bool has_new_weights = false;
    for (const Hop& hop : path) {
      if (blamed + 1 < barriers.size() && hop.node > barriers[blamed]) {
        const auto read = graph_.inputs(hop.node);
        has_new_weights = has_new_weights || std::any_of(read.begin(), read.end(), [&](const ValueEdge& edge) {
                            return (edge.parameter != kNone || &edge != hop.edge) && graph_.carries(hop.node, edge);
                          });
      }
      const auto here = std::find(barriers.begin(), barriers.end(), hop.node);
      if (here != barriers.end() && std::exchange(has_new_weights, false))
        blamed = static_cast<size_t>(here - barriers.begin());
    }
    return blamed;
  }

  // A reentrant checkpoint whose input has no history only because of an earlier cut is that cut's consequence.
  void fold_checkpoints_after_cuts() {
    for (LostGradient& group : groups_) {
      const NodeId inside = graph_.node_at(group.blamed_op);
      if (group.cut.cause.kind != CauseKind::ReentrantCheckpoint || inside == kNone) continue;
      const NodeId call = graph_.node(inside).function != kNone ? graph_.node(inside).function : inside;
      const std::vector<bool> upstream = graph_.ancestors({call}, false);
      const auto root = std::find_if(groups_.begin(), groups_.end(), [&](const LostGradient& other) {
        const NodeId blamed = graph_.node_at(other.blamed_op);
        return !other.parameters.empty() && other.reaches_loss && blamed < inside && upstream[blamed];
      });
      if (root == groups_.end()) continue;
      root->parameters.insert(root->parameters.end(), group.parameters.begin(), group.parameters.end());
      group.parameters.clear();
      if (root->cut.cause.kind == CauseKind::ReentrantCheckpoint) continue;
      root->cut.story.push_back(
          {Role::LaterCut, "It leaves this reentrant checkpoint without a trainable input too", group.cut.cause.site});
    }
    std::erase_if(groups_, [](const LostGradient& group) { return group.parameters.empty(); });
  }

  // Parameters that feed a dropped result are lost with it, also if they feed a cache or a log as well.
  void fold_side_results() {
    const auto is_dropped = [](const LostGradient& group) {
      return group.cut.cause.kind == CauseKind::OutputDropped && !group.parameters.empty();
    };
    for (LostGradient& main : std::span(groups_).first(std::min(groups_.size(), kMostToldInFull))) {
      if (!is_dropped(main) || graph_.node_at(main.blamed_op) == kNone) continue;
      std::vector<NodeId> ends;
      for (const auto& [reason, group] : group_of_reason_) {
        if (reason.first == kDropped && &groups_[group] == &main) ends.push_back(static_cast<NodeId>(reason.second));
      }
      const std::vector<bool> upstream = graph_.ancestors(ends, true);
      const auto feeds_it = [&](ParameterId id) {
        return std::ranges::any_of(forward_.reads(id), [&](const Hop& hop) { return upstream[hop.node]; });
      };
      for (LostGradient& side : groups_) {
        if (&side == &main || !is_dropped(side) || !std::ranges::all_of(side.parameters, feeds_it)) continue;
        main.parameters.insert(main.parameters.end(), side.parameters.begin(), side.parameters.end());
        side.parameters.clear();
      }
    }
    std::erase_if(groups_, [](const LostGradient& group) { return group.parameters.empty(); });
  }

  // Autocast keeps the casts of parameters, also those that it made without history under no_grad.
  NodeId cached_cast(const std::vector<Hop>& reads, const Hop& best, const std::vector<NodeId>& barriers) const {
    const ValueNode& node = graph_.node(best.node);
    if ((node.flags & flag::kAutocast) == 0 || node.barrier != Barrier::None ||
        (!barriers.empty() && barriers[0] != best.node))
      return kNone;
    const auto earlier = std::find_if(reads.begin(), reads.end(), [&](const Hop& hop) {
      return hop.node < best.node && graph_.node(hop.node).barrier == Barrier::GradOff &&
             (graph_.node(hop.node).flags & flag::kAutocast) != 0;
    });
    return earlier != reads.end() ? earlier->node : kNone;
  }

  LostGradient cached_without_history(NodeId read) const {
    LostGradient group{
        .cut = describe_grad_off(graph_, read), .blamed_op = graph_.node(read).ordinal, .reaches_loss = true};
    group.remarks = {
        "Autocast cached the low-precision weights there, without history, and reused them in the training pass."};
    group.cut.remedy = Remedy::DisableAutocastCache;
    return group;
  }

  LostGradient replaced(const Parameter& parameter) const {
    return {.cut = {{CauseKind::ParameterReplaced,
                     "The module gets a new Parameter here, and the old one is never read again",
                     process_.site(parameter.replaced_at)},
                    Remedy::KeepOldParameter}};
  }

  LostGradient frozen(const Switch& freeze) const {
    return {.cut = {{CauseKind::RequiresGradOff,
                     freeze.ordinal != 0 ? "They are frozen here" : "They are created frozen here",
                     process_.site(freeze.stack)},
                    Remedy::LeaveTrainable},
            .blamed_op = freeze.ordinal};
  }

  // An op that raised gives nothing on, and the ops after it never ran.
  std::optional<LostGradient> broken_off(NodeId last) const {
    const bool has_failed = (graph_.node(last).flags & flag::kFailed) != 0;
    const std::optional<Branch> handler = has_failed ? find_handler(process_, graph_.node(last).stack) : std::nullopt;
    if (!handler) return std::nullopt;
    return LostGradient{
        .cut = {{CauseKind::Branch, "This handler swallows an exception, and so leaves them out", handler->site},
                Remedy::LetErrorThrough,
                {{Role::Failed, "It is raised here", process_.site(graph_.node(last).stack)}}}};
  }

  LostGradient dropped(NodeId last) const {
    if (std::optional<LostGradient> group = broken_off(last)) return *group;
    const StackId stack = graph_.node(last).stack;
    return {.cut = {{CauseKind::OutputDropped, "Their values get as far as this, and no loss uses the result",
                     process_.site(stack)},
                    Remedy::UseResult},
            .blamed_op = graph_.node(last).ordinal};
  }

  LostGradient cut(const Hop& read, NodeId barrier) const {
    return {.cut = describe_cut(graph_, barrier),
            .blamed_op = graph_.node(barrier).ordinal,
            .reaches_loss = true,
            .doubt = paths_.cost(read)};
  }

  void tell_path(const Hop& read, NodeId blamed, LostGradient& group) const {
    const std::vector<Hop> path = paths_.from(read);
    group.trails = {trail_of(graph_, path, blamed)};
    std::vector<NodeId> barriers = paths_.barriers_on(path);
    std::erase_if(barriers, [&](NodeId other) { return other <= blamed; });
    const auto exit = std::find_if(path.begin(), path.end(), [&](const Hop& hop) { return hop.node == blamed; });
    if (graph_.node(blamed).barrier == Barrier::Exit && exit != path.end()) {
      const StackId back = graph_.node((exit + 1)->node).stack;
      if (process_.code.line_key(back) != process_.code.line_key(graph_.node(blamed).stack))
        group.cut.story.push_back({Role::Carried, "and comes back here as plain numbers", process_.site(back)});
    }
    const auto elsewhere = std::find_if(barriers.begin(), barriers.end(), [&](NodeId other) {
      return graph_.node(other).function == graph_.node(blamed).function &&
             process_.code.line_key(graph_.node(other).stack) != process_.code.line_key(graph_.node(blamed).stack) &&
             key_of(describe_cut(graph_, other).cause) != key_of(group.cut.cause);
    });
    if (elsewhere != barriers.end()) {
      group.cut.story.push_back({Role::LaterCut, "Removing that alone would not help: the same path is cut again here",
                                 describe_cut(graph_, *elsewhere).cause.site});
    }
  }

  bool is_left_out_of_inputs(ParameterId id) const {
    const std::vector<Operand> asked = process_.event_at(process_.backwards[backward_].begin).outputs;
    return !asked.empty() && std::ranges::count(asked, process_.parameters[id].tensor, &Operand::id) == 0;
  }

  // The path is whole, yet no gradient came along it.
  LostGradient returned_none(ParameterId id, NodeId function) const {
    LostGradient group{.reaches_loss = true};
    if (function != kNone && !graph_.node(function).has(ops::CompiledRegion)) {
      const ValueNode& node = graph_.node(function);
      group.cut.function = node.name;
      group.cut.cause = {CauseKind::CustomFunction,
                         say(process_, "{0}{member}backward returns {None} for this input", {group.cut.function}),
                         process_.site(node.stack)};
      group.cut.remedy = Remedy::ReturnGradient;
      group.blamed_op = node.ordinal;
    } else if (function != kNone) {
      group.cut.cause.label = "They go into a compiled region, which hides its ops";
      group.cut.remedy = Remedy::RunEager;
    } else if (is_left_out_of_inputs(id)) {
      group.cut = {{CauseKind::BackwardInputs, "This backward is told to reach only other tensors",
                    process_.site(process_.backwards[backward_].stack)},
                   Remedy::AddToInputs};
    } else if (const Backward* earlier = backward_ > 0 ? process_.backwards.pin(backward_ - 1) : nullptr;
               earlier != nullptr && !earlier->accumulates() && earlier->begin > graph_.forward_start(backward_)) {
      group.cut = {{CauseKind::OutputDropped,
                    "The loss uses only this derivative of their result, which does not depend on them",
                    process_.site(earlier->stack)},
                   Remedy::UseResultItself};
    } else {
      group.cut = {{.label = "Their values reach the loss and no cut was seen on the way"},
                   Remedy::FindOpWithoutDerivative};
    }
    return group;
  }

  const Job& job_;
  const Process& process_;
  size_t backward_;
  Forward forward_;
  const ValueGraph& graph_;
  const Paths& paths_;
  std::map<ParameterId, Switch> switches_;
  std::map<ParameterId, std::vector<Switch>> recent_switches_;
  std::vector<LostGradient> groups_;
  std::map<std::pair<Reason, uint64_t>, size_t> group_of_reason_;
  std::map<std::string, size_t> group_of_line_;
};

}  // namespace

std::vector<LostGradient> explain_lost_gradients(const Job& job, const Process& process, size_t backward,
                                                 const ParameterList& lost) {
  return Explainer(job, process, backward).explain(lost);
}

std::vector<StackId> first_reads(const ValueGraph& graph, size_t backward) {
  std::vector<StackId> reads(graph.process().parameters.size());
  const std::vector<bool> live = graph.ancestors(graph.losses(graph.process().backwards[backward]), true);
  for (NodeId id = graph.first_node_from(graph.forward_start(backward)); id < live.size(); ++id) {
    for (const ValueEdge& edge : graph.inputs(id)) {
      if (live[id] && edge.parameter != kNone && !edge.is_gradient() && reads[edge.parameter] == 0)
        reads[edge.parameter] = graph.node(id).stack;
    }
  }
  return reads;
}

StackId first_read(const ValueGraph& graph, size_t backward, ParameterId parameter) {
  return first_reads(graph, backward)[parameter];
}

}  // namespace gradblame
