#include "analyzer/blame/lost_gradients.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/blame/paths.h"
#include "analyzer/blame/unread.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

constexpr size_t kMostParallelCuts = 4;

std::string key_of(const Cause& cause) {
  const Frame* frame = cause.site.location();
  return frame == nullptr ? cause.kind : fmt::format("{} {}:{}", cause.kind, frame->file, frame->line);
}

class Explainer {
 public:
  Explainer(const Job& job, const Process& process, size_t backward)
      : job_(job),
        process_(process),
        backward_(backward),
        graph_(ValueGraph::leading_to(process, backward)),
        losses_(graph_.losses(process.backwards[backward])),
        paths_(graph_, losses_),
        start_(graph_.first_node_from(graph_.forward_start(backward))),
        end_(losses_.empty() ? 0 : losses_[0] + 1),
        reads_(process.parameters.size()) {
    for (NodeId id = 0; id < end_; ++id) {
      for (const ValueEdge& edge : graph_.inputs(id)) {
        if (edge.parameter != kNone && !edge.is_gradient() && !edge.written())
          reads_[edge.parameter].push_back({id, &edge});
      }
    }
    find_dead_ends();
  }

  std::vector<LostGradient> explain(const ParameterList& lost) {
    lost_ = {lost.begin(), lost.end()};
    switches_ = process_.switches_before(process_.backwards[backward_].begin);
    ParameterList unread;
    for (const ParameterId id : lost) {
      if (!explain_one(id)) unread.push_back(id);
    }
    for (LostGradient& group : groups_) tell_other_cuts(group);
    for (LostGradient& group : explain_unread(job_, graph_, backward_, unread)) groups_.push_back(std::move(group));
    return std::move(groups_);
  }

 private:
  // For values that never reach the loss: where they leave autograd, and the last op that still tracks them.
  void find_dead_ends() {
    exit_of_.assign(end_, kNone);
    last_of_.assign(end_, kNone);
    std::map<StackId, bool> comes_back;
    for (NodeId id = end_; id-- > 0;) {
      const ValueNode& node = graph_.node(id);
      if (node.barrier == Barrier::Exit && id >= start_) {
        const auto [known, is_new] = comes_back.try_emplace(node.stack);
        if (is_new) known->second = may_come_back(graph_, id, losses_[0]);
        if (known->second) exit_of_[id] = id;
      }
      const bool is_torchs_own =
          node.function != kNone && process_.code.is_inside(graph_.node(node.function).stack, "/nn/parallel/");
      if (last_of_[id] == kNone && !is_torchs_own) last_of_[id] = id;
      if (node.kind == Kind::Function && (node.flags & kInOpenFunction) != 0) last_of_[id] = kNone;
      for (const ValueEdge& edge : graph_.inputs(id)) {
        if (edge.from == kNone) continue;
        if (exit_of_[edge.from] == kNone && edge.floating()) exit_of_[edge.from] = exit_of_[id];
        const bool continues = graph_.carries(id, edge) ||
                               (node.barrier == graph_.node(edge.from).barrier && node.barrier != Barrier::None);
        if (continues && last_of_[id] != kNone && (last_of_[edge.from] == kNone || last_of_[id] > last_of_[edge.from]))
          last_of_[edge.from] = last_of_[id];
      }
    }
  }

  // `describe` runs once for each op, as thousands of parameters can share it.
  template <class Describe>
  void add(ParameterId id, std::pair<int, uint64_t> reason, Describe describe) {
    const auto [known, is_new] = group_of_reason_.try_emplace(reason);
    if (is_new) {
      LostGradient group = describe();
      const auto [same_line, is_first] = group_of_line_.try_emplace(key_of(group.cut.cause), groups_.size());
      if (is_first) groups_.push_back(std::move(group));
      known->second = same_line->second;
    }
    groups_[known->second].parameters.push_back(id);
  }

  enum Reason : uint8_t { kReplaced, kFrozen, kCut, kDropped, kUnexplained };

  bool explain_one(ParameterId id) {
    const Parameter& parameter = process_.parameters[id];
    std::vector<Hop> reads;
    std::copy_if(reads_[id].begin(), reads_[id].end(), std::back_inserter(reads),
                 [&](const Hop& hop) { return hop.node >= start_; });
    if (parameter.replaced && reads.empty()) {
      add(id, {kReplaced, parameter.replaced_at}, [&] { return replaced(parameter); });
      return true;
    }
    const auto change = switches_.find(id);
    const bool read_frozen = !reads.empty() && std::none_of(reads.begin(), reads.end(),
                                                            [](const Hop& hop) { return hop.edge->requires_grad(); });
    if ((change != switches_.end() && !change->second.trainable) ||
        (read_frozen && change != switches_.end() && !parameter.is_sharded)) {
      add(id, {kFrozen, change->second.stack}, [&] { return frozen(id, reads); });
      return true;
    }
    // A value that was computed once, long before, still counts if this loss uses it.
    if (reads.empty() && parameter.gradients == 0) {
      std::copy_if(reads_[id].begin(), reads_[id].end(), std::back_inserter(reads),
                   [&](const Hop& hop) { return paths_.cost(hop) != Paths::kUnreachable; });
    }
    std::erase_if(reads, [&](const Hop& hop) { return is_bookkeeping(hop); });
    if (reads.empty()) return false;
    explain_read(id, reads);
    return true;
  }

  // A look at the parameter that is no part of the model's computation: an initialiser, a norm for the log.
  bool is_bookkeeping(const Hop& hop) const {
    const ValueNode& node = graph_.node(hop.node);
    if (paths_.cost(hop) != Paths::kUnreachable || exit_of_[hop.node] != kNone)
      return is_set_up(node) && paths_.cost(hop) == Paths::kUnreachable;
    return node.barrier == Barrier::Data || node.barrier == Barrier::Detach || node.kind == Kind::Collective ||
           is_set_up(node) || !is_in_forward(node);
  }

  bool is_set_up(const ValueNode& node) const {
    const Code& code = process_.code;
    return code.is_inside(node.stack, "/nn/init.py") || code.is_inside(node.stack, "/distributed/utils.py") ||
           code.has_file(node.stack, "/copy.py") || code.call(node.stack).function.ends_with("<locals>.convert");
  }

  bool is_in_forward(const ValueNode& node) const {
    const std::vector<Call> calls = process_.code.calls(node.stack);
    return node.tracks_gradient ||
           std::any_of(calls.begin(), calls.end(), [](const Call& call) { return call.function.ends_with("forward"); });
  }

  void explain_read(ParameterId id, const std::vector<Hop>& reads) {
    // Of equal ways, the latest: an earlier one may be a set-up or an evaluation pass.
    const Hop best = *std::min_element(reads.rbegin(), reads.rend(), [&](const Hop& left, const Hop& right) {
      return paths_.cost(left) < paths_.cost(right);
    });
    const auto leaving = std::find_if(reads.begin(), reads.end(), [&](const Hop& hop) {
      return exit_of_[hop.node] != kNone && graph_.node(hop.node).barrier != Barrier::GradOff;
    });
    const std::vector<Hop> path = paths_.cost(best) == Paths::kUnreachable ? std::vector<Hop>() : paths_.from(best);
    const std::vector<NodeId> barriers = paths_.barriers_on(path);
    const bool only_discrete = !barriers.empty() && graph_.node(barriers[0]).barrier == Barrier::NoDerivative;
    if (leaving != reads.end() && (path.empty() || only_discrete)) {
      const NodeId exit = exit_of_[leaving->node];
      add(id, {kCut, exit}, [&] {
        return LostGradient{
            .cut = describe_cut(graph_, exit), .blamed_op = graph_.node(exit).ordinal, .reaches_loss = true};
      });
    } else if (path.empty()) {
      const auto live = std::find_if(reads.rbegin(), reads.rend(),
                                     [&](const Hop& hop) { return graph_.carries(hop.node, *hop.edge); });
      const NodeId read = (live != reads.rend() ? *live : reads.back()).node;
      const NodeId last = last_of_[read] != kNone ? last_of_[read] : read;
      add(id, {kDropped, last}, [&] { return dropped(last); });
    } else if (const NodeId cached = cached_cast(reads, best, barriers); cached != kNone) {
      add(id, {kCut, cached}, [&] { return cached_without_history(cached); });
    } else if (!barriers.empty()) {
      add(id, {kCut, barriers[0]}, [&] { return cut(path, barriers); });
    } else {
      const auto function = std::find_if(path.begin(), path.end(),
                                         [&](const Hop& hop) { return graph_.node(hop.node).kind == Kind::Function; });
      const NodeId culprit = function != path.end() ? function->node : kNone;
      add(id, {kUnexplained, culprit}, [&] { return returned_none(path, culprit); });
    }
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
    group.cut.fix = "give autocast cache_enabled=False, or run the no_grad pass in an autocast block of its own";
    return group;
  }

  LostGradient replaced(const Parameter& parameter) const {
    return {.cut = {{"parameter-replaced", "The module gets a new Parameter here, and the old one is never read again",
                     process_.site(parameter.replaced_at)},
                    "do this before the wrapper and the optimizer are built, or copy into the old one: with "
                    "torch.no_grad(): old.copy_(new)"}};
  }

  LostGradient frozen(ParameterId id, const std::vector<Hop>& reads) const {
    Switch change = switches_.at(id);
    // Frozen for the forward and thawed before the backward.
    if (change.trainable) {
      const auto earlier = process_.switches_before(graph_.node(reads[0].node).ordinal);
      change = earlier.contains(id) && !earlier.at(id).trainable ? earlier.at(id) : Switch{};
    }
    return {.cut = {{"requires-grad-off", "They are frozen here", process_.site(change.stack)}, "leave them trainable"},
            .reaches_loss = std::any_of(reads.begin(), reads.end(),
                                        [&](const Hop& hop) { return paths_.cost(hop) != Paths::kUnreachable; })};
  }

  LostGradient dropped(NodeId last) const {
    return {.cut = {{"output-dropped", "Their values get as far as this, and no loss uses the result",
                     process_.site(graph_.node(last).stack)},
                    "use this result in the loss"},
            .blamed_op = graph_.node(last).ordinal};
  }

  LostGradient cut(const std::vector<Hop>& path, const std::vector<NodeId>& barriers) const {
    LostGradient group{.cut = describe_cut(graph_, barriers[0]),
                       .blamed_op = graph_.node(barriers[0]).ordinal,
                       .reaches_loss = true,
                       .trails = {trail_of(graph_, path, barriers[0])}};
    const auto elsewhere = std::find_if(barriers.begin(), barriers.end(), [&](NodeId other) {
      return process_.code.line_key(graph_.node(other).stack) !=
                 process_.code.line_key(graph_.node(barriers[0]).stack) &&
             key_of(describe_cut(graph_, other).cause) != key_of(group.cut.cause);
    });
    if (elsewhere != barriers.end()) {
      group.cut.story.push_back({"later-cut", "Removing that alone would not help: the same path is cut again here",
                                 describe_cut(graph_, *elsewhere).cause.site});
    }
    return group;
  }

  // The path is whole, yet no gradient came along it.
  LostGradient returned_none(const std::vector<Hop>& path, NodeId function) const {
    LostGradient group{.reaches_loss = true};
    if (function != kNone && !graph_.node(function).name.starts_with("Compiled")) {
      const ValueNode& node = graph_.node(function);
      group.cut = {
          {"custom-function", fmt::format("{}.backward returns None for this input", node.name),
           process_.site(node.stack)},
          fmt::format(
              "return a gradient from {}.backward for every input that needs one, in the order of forward's arguments",
              node.name)};
      group.blamed_op = node.ordinal;
      group.trails = {trail_of(graph_, path, function)};
    } else if (function != kNone) {
      group.cut.cause.label = "They go into a compiled region, which hides its ops";
      group.cut.fix = "run again with `gradblame run --eager` to find the line";
    } else {
      group.cut.cause.label =
          "Their values reach the loss and no cut was seen on the way: an op may have no derivative for that argument, "
          "or backward was given inputs=";
    }
    return group;
  }

  // Says what removing the cut would win back, and where else the same parameters are cut off.
  void tell_other_cuts(LostGradient& group) const {
    const NodeId blamed = graph_.node_at(group.blamed_op);
    if (group.trails.empty() || blamed == kNone || graph_.node(blamed).barrier == Barrier::None) return;
    std::vector<bool> live(end_);
    const std::set<ParameterId> members(group.parameters.begin(), group.parameters.end());
    std::set<StackId> seen;
    std::set<std::string> lines{key_of(group.cut.cause)};
    for (NodeId id = start_; id < end_; ++id) {
      for (const ValueEdge& edge : graph_.inputs(id)) {
        if (!(edge.from != kNone ? live[edge.from] && edge.requires_grad()
                                 : members.contains(edge.parameter) && !edge.is_gradient()))
          continue;
        live[id] = live[id] || graph_.carries(id, edge);
        const Barrier barrier = graph_.node(id).barrier;
        if (graph_.carries(id, edge) || barrier == Barrier::NoDerivative || barrier == Barrier::InsideFunction ||
            barrier == Barrier::None || paths_.cost(id) != 0 || lines.size() > kMostParallelCuts ||
            !seen.insert(graph_.node(id).stack).second) {
          continue;
        }
        const Cause other = describe_cut(graph_, id).cause;
        if (lines.insert(key_of(other)).second)
          group.cut.story.push_back({"parallel-cut", "Another path of theirs is cut here", other.site});
      }
    }
    const bool has_later_cut = std::any_of(group.cut.story.begin(), group.cut.story.end(),
                                           [](const Evidence& each) { return each.role == "later-cut"; });
    if (!has_later_cut) group.regained = regained_without(group);
  }

  ParameterList regained_without(const LostGradient& group) const {
    const NodeId blamed = graph_.node_at(group.blamed_op);
    if (graph_.node(blamed).barrier == Barrier::NoDerivative) return {};
    const StackId line = process_.code.location(graph_.node(blamed).stack);
    std::vector<NodeId> feeding;
    std::set<ParameterId> regained(group.parameters.begin(), group.parameters.end());
    for (NodeId id = start_; id < end_; ++id) {
      if (graph_.node(id).barrier != graph_.node(blamed).barrier || paths_.cost(id) != 0 ||
          process_.code.location(graph_.node(id).stack) != line)
        continue;
      for (const ValueEdge& edge : graph_.inputs(id)) {
        if (edge.from != kNone && edge.requires_grad()) feeding.push_back(edge.from);
      }
    }
    const std::vector<bool> upstream = graph_.ancestors(feeding, true);
    for (const ParameterId id : lost_) {
      const auto feeds = [&](const Hop& hop) { return upstream[hop.node] && graph_.carries(hop.node, *hop.edge); };
      if (std::any_of(reads_[id].begin(), reads_[id].end(), feeds)) regained.insert(id);
    }
    return {regained.begin(), regained.end()};
  }

  const Job& job_;
  const Process& process_;
  size_t backward_;
  ValueGraph graph_;
  std::vector<NodeId> losses_;
  Paths paths_;
  NodeId start_, end_;
  std::vector<std::vector<Hop>> reads_;
  std::vector<NodeId> exit_of_, last_of_;
  std::set<ParameterId> lost_;
  std::map<ParameterId, Switch> switches_;
  std::vector<LostGradient> groups_;
  std::map<std::pair<int, uint64_t>, size_t> group_of_reason_;
  std::map<std::string, size_t> group_of_line_;
};

}  // namespace

std::vector<LostGradient> explain_lost_gradients(const Job& job, const Process& process, size_t backward,
                                                 const ParameterList& lost) {
  return Explainer(job, process, backward).explain(lost);
}

StackId first_read(const ValueGraph& graph, size_t backward, ParameterId parameter) {
  const std::vector<bool> live = graph.ancestors(graph.losses(graph.process().backwards[backward]), true);
  for (NodeId id = graph.first_node_from(graph.forward_start(backward)); id < live.size(); ++id) {
    for (const ValueEdge& edge : graph.inputs(id)) {
      if (live[id] && edge.parameter == parameter && !edge.is_gradient()) return graph.node(id).stack;
    }
  }
  return 0;
}

}  // namespace gradblame
