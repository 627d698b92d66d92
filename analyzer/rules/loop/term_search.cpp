#include "analyzer/rules/loop/term_search.h"

#include "analyzer/graph/loss_terms.h"
#include "analyzer/graph/paths.h"
#include "analyzer/lore/algebra.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

Ordinal start_of_forward(const Process& process, size_t index) {
  while (index > 0 && !process.backwards[index - 1].accumulates()) --index;
  // A GAN's fakes are made one backward before the generator's.
  const Ordinal start = process.after_backwards(index > 0 ? index - 1 : 0);
  return std::max(
      start, process.backwards[index].begin - std::min(process.backwards[index].begin - 1, kLongestForwardSearched));
}

class TermSearch {
 public:
  TermSearch(const Process& process, size_t backward)
      : process_(process),
        backward_(backward),
        graph_(process, start_of_forward(process, backward), process.backwards[backward].begin),
        loss_(graph_.node_at(process.backwards[backward].begin)),
        live_(graph_.ancestors(graph_.losses(process.backwards[backward]), true)),
        computed_(computed_from_parameters(graph_)) {
    const Backward& own = process.backwards[backward];
    auto step = std::ranges::partition_point(process.steps, [&](const Step& each) { return each.ordinal < own.end; });
    const auto next = step == process.steps.end()
                          ? process.backwards.end()
                          : std::ranges::partition_point(
                                process.backwards, [&](const Backward& each) { return each.begin < step->ordinal; });
    const std::set<ParameterId> reached(process.list(own.reached).begin(), process.list(own.reached).end());
    for (; step != process.steps.end() && (next == process.backwards.end() || step->ordinal < next->begin); ++step)
      std::ranges::copy_if(process.list(step->with_gradient), std::inserter(learning_, learning_.end()),
                           [&](ParameterId id) { return reached.contains(id); });
    const size_t previous = backward - std::min<size_t>(backward, 1);
    const auto earlier = std::ranges::partition_point(
        process.steps, [&](const Step& each) { return each.ordinal < process.backwards[previous].begin; });
    for (auto each = earlier; backward > 0 && each != process.steps.end() && each->ordinal < own.begin; ++each) {
      if (std::ranges::any_of(process.list(each->with_gradient),
                              [&](ParameterId id) { return learning_.contains(id); }))
        first_ = graph_.first_node_from(each->ordinal);
    }
  }

  DeadTerms search(std::set<StackId>& alive) {
    if (loss_ == kNone || learning_.empty()) return {};
    std::set<StackId> whole;
    junctions_ = junctions_of(graph_, loss_);
    for (const Junction& junction : junctions_) {
      const StackId stack = graph_.node(junction.node).stack;
      if (junction.is_whole) whole.insert(stack);
      if (alive.contains(stack)) continue;
      for (const ConstantTerm& term : junction.constants) trace_term(junction, term.node, term.entry);
      if (adds_number(junction)) trace_number(junction);
    }
    alive.merge(whole);
    find_dropped_carriers();
    find_cuts_under_derivatives();
    return {std::move(found_), traced_};
  }

 private:
  bool reads_learner(NodeId id) const {
    return std::ranges::any_of(graph_.inputs(id), [&](const ValueEdge& edge) {
      return learning_.contains(edge.parameter) && !edge.is_gradient();
    });
  }

  bool has_exit_before(NodeId end) const {
    return std::any_of(graph_.nodes().begin() + std::min(first_, end), graph_.nodes().begin() + end,
                       [](const ValueNode& each) { return each.barrier == Barrier::Exit; });
  }

  void trace_term(const Junction& junction, NodeId term, TermEntry entry) {
    if (term < first_ || (!computed_[term] && !has_exit_before(term)) || ++traced_ > kMostTermsTraced) return;
    const Paths paths(graph_, {term});
    Hop best;
    for (NodeId id = first_; id <= term; ++id) {
      for (const ValueEdge& edge : graph_.inputs(id)) {
        const Hop hop{id, &edge};
        if (!learning_.contains(edge.parameter) || edge.is_gradient() || edge.written() ||
            paths.cost(hop) == Paths::kUnreachable)
          continue;
        if (best.node == kNone || paths.cost(hop) <= paths.cost(best)) best = hop;
      }
    }
    const std::vector<Hop> path = paths.from(best);
    const std::vector<NodeId> barriers = paths.barriers_on(path);
    if (barriers.empty() || is_cancelled(barriers[0], junction)) return;
    const NodeId cut = barriers[0];
    if (entry == TermEntry::Factor && !is_cut_when_finished(path, cut)) return;
    const bool applies_network = std::ranges::any_of(path, [&](const Hop& hop) {
      return hop.node > cut && std::ranges::any_of(graph_.inputs(hop.node),
                                                   [](const ValueEdge& edge) { return edge.parameter != kNone; });
    });
    // What a live term takes as its target also gives a divergence its constant.
    if (!applies_network && feeds_live_term(path, cut, junction.node, junction.node)) return;
    if (entry != TermEntry::Summand && feeds_live_term(path, cut, junction.node, loss_)) return;
    const bool is_weighted = graph_.node(term).has(ops::Scales);
    const bool may_be_baseline = junction.is_elementwise || graph_.node(cut).barrier == Barrier::NoDerivative;
    add(describe_cut(graph_, cut), cut, junction.node,
        may_be_baseline && !applies_network && !is_weighted ? Severity::Note : Severity::Warning);
  }

  // A factor that is worked out from a cut value is a weight. A term is finished with its graph, and only then cut.
  bool is_cut_when_finished(const std::vector<Hop>& path, NodeId cut) const {
    const auto works_on_it = [&](const Hop& hop) {
      const ValueNode& node = graph_.node(hop.node);
      const auto read = graph_.inputs(hop.node);  // Empty where a number from Python is made a tensor.
      const bool is_first = !read.empty() && hop.edge->tensor == read[0].tensor;
      return hop.node > cut && (!ops::is_linear_in(node.name, is_first ? 0 : 1) || node.has(ops::SumsUp));
    };
    const Barrier barrier = graph_.node(cut).barrier;
    return (barrier == Barrier::Detach || barrier == Barrier::Data) && std::ranges::none_of(path, works_on_it);
  }

  // `x - x.detach()` and `x + (y - x).detach()` keep a gradient and change a value.
  bool is_cancelled(NodeId cut, const Junction& own) const {
    const auto is_term = [&](NodeId id) {
      return id != kNone && live_[id] && std::ranges::any_of(junctions_, [&](const Junction& each) {
               return each.is_linear && sums_terms(each.node) &&
                      (std::ranges::count(graph_.inputs(each.node), id, &ValueEdge::from) > 0 ||
                       (each.node == id && id != own.node));
             });
    };
    return std::ranges::any_of(graph_.inputs(cut), [&](const ValueEdge& edge) {
      return is_term(edge.from) || (edge.from != kNone && graph_.node(edge.from).has(ops::Adds) &&
                                    std::ranges::any_of(graph_.inputs(edge.from), is_term, &ValueEdge::from));
    });
  }

  bool sums_terms(NodeId id) const { return !ops::are_factors(graph_.node(id).name, 0, 1); }

  bool adds_number(const Junction& junction) const {
    const auto read = graph_.inputs(junction.node);
    const auto is_number = [](const ValueEdge& edge) { return edge.from == kNone && !edge.requires_grad(); };
    return junction.is_linear && sums_terms(junction.node) &&
           (read.size() <= 1 || std::ranges::any_of(read, is_number));
  }

  // Before `end`, and elsewhere than at the junction.
  bool feeds_live_term(const std::vector<Hop>& path, NodeId cut, NodeId junction, NodeId end) const {
    std::vector<bool> derived(end);
    for (const Hop& hop : path) derived[hop.node] = hop.node >= cut;
    for (NodeId id = cut + 1; id < end; ++id) {
      const auto is_derived = [&](const ValueEdge& edge) { return edge.from < id && derived[edge.from]; };
      if (id == junction || std::ranges::none_of(graph_.inputs(id), is_derived)) continue;
      if (live_[id]) return true;
      derived[id] = true;
    }
    return false;
  }

  // `loss + penalty.item()`
  void trace_number(const Junction& junction) {
    if (!has_exit_before(junction.node) || ++traced_ > kMostTermsTraced) return;
    const Paths paths(graph_, {junction.node});
    for (NodeId id = first_; id < junction.node; ++id) {
      const auto read = graph_.inputs(id);
      if (graph_.node(id).barrier != Barrier::Exit || read.empty() || read[0].from == kNone ||
          !read[0].requires_grad() || live_[read[0].from] || paths.cost(id) != 0 ||
          !process_.code.line_key(graph_.node(paths.from({id, read.data()}, 2).back().node).stack)
               .starts_with(process_.code.line_key(graph_.node(junction.node).stack)))
        continue;
      const std::vector<bool> sources = graph_.ancestors({read[0].from}, true);
      for (NodeId source = first_; source < id; ++source) {
        if (sources[source] && reads_learner(source))
          return add(describe_cut(graph_, id), id, junction.node, Severity::Warning);
      }
    }
  }

  // A Function that hands its first argument on, and gives the second a gradient, does so only if its result is used.
  void find_dropped_carriers() {
    std::set<NodeId> used;
    for (NodeId id = first_; id <= loss_; ++id) {
      for (const ValueEdge& edge : graph_.inputs(id)) {
        if (edge.from != kNone && graph_.node(id).function != edge.from) used.insert(edge.from);
      }
    }
    for (NodeId id = first_; id < loss_; ++id) {
      const auto read = graph_.inputs(id);
      if (graph_.node(id).kind != Kind::Function || graph_.node(id).barrier != Barrier::None || used.contains(id) ||
          read.size() < 2)
        continue;
      const auto is_tracked = [](const ValueEdge& edge) { return edge.from != kNone && edge.requires_grad(); };
      if (!is_tracked(read[0]) || !is_tracked(read[1]) || !live_[read[0].from] || live_[read[1].from]) continue;
      const ValueNode& maker = graph_.node(read[1].from);
      if (!maker.has(ops::Scales) && !maker.has(ops::Loss) && !maker.has(ops::SumsUp)) continue;
      add({{CauseKind::OutputDropped, "This ties a term to its result, and nothing uses that result",
            process_.site(graph_.node(id).stack)},
           Remedy::UseResult},
          id, kNone, Severity::Warning);
    }
  }

  // A network that sees an input only across a cut shapes the output, and adds nothing to its derivative.
  void find_cuts_under_derivatives() {
    for (NodeId call = first_; call < loss_; ++call) {
      const Event asked =
          graph_.node(call).kind == Kind::BackwardBegin ? process_.event_at(graph_.node(call).ordinal) : Event{};
      if (!asked.has(flag::kReturnsGrads) || asked.has(flag::kInBackward) || !asked.has(flag::kKeepsGraph) ||
          asked.outputs.size() != 1 || process_.meaning(asked.outputs[0].id) != nullptr || ++traced_ > kMostTermsTraced)
        continue;
      const std::vector<bool> shapes_output = graph_.ancestors({call}, true);
      std::vector<bool> follows(call);
      std::vector<NodeId> cut(call, kNone);
      for (NodeId id = first_; id < call; ++id) {
        const Barrier barrier = graph_.node(id).barrier;
        for (const ValueEdge& edge : graph_.inputs(id)) {
          const bool is_input = edge.tensor == asked.outputs[0].id || (edge.from != kNone && follows[edge.from]);
          if (is_input && graph_.carries(id, edge)) follows[id] = true;
          if (is_input && (barrier == Barrier::GradOff || barrier == Barrier::Detach)) cut[id] = id;
          if (edge.from != kNone && edge.floating() && cut[edge.from] != kNone && barrier != Barrier::NoDerivative)
            cut[id] = cut[edge.from];
        }
        if (follows[id]) cut[id] = kNone;
        if (cut[id] == kNone || !shapes_output[id] || !reads_learner(id)) continue;
        add(describe_cut(graph_, cut[id]), cut[id], kNone, Severity::Warning);
        found_.back().derivative_at = graph_.node(call).stack;
        found_.back().read_at = graph_.node(id).stack;
        break;
      }
    }
  }

  void add(Cut cut, NodeId blamed, NodeId junction, Severity severity) {
    found_.push_back({backward_, std::move(cut), graph_.node(blamed).ordinal, severity,
                      junction != kNone ? graph_.node(junction).stack : 0});
  }

  const Process& process_;
  size_t backward_;
  ValueGraph graph_;
  NodeId loss_, first_ = 0;  // What comes before `first_` was computed from weights that have since moved.
  std::vector<bool> live_, computed_;
  std::set<ParameterId> learning_;  // This backward reaches them, and the next step applies that.
  std::vector<Junction> junctions_;
  size_t traced_ = 0;
  std::vector<DeadTerm> found_;
};

}  // namespace

DeadTerms search_terms(const Process& process, size_t backward, std::set<StackId>& alive) {
  return TermSearch(process, backward).search(alive);
}

}  // namespace gradblame
