// A parameter's gradient arrives, and is exactly zero in every step.
#include <fmt/core.h>

#include "analyzer/graph/regions.h"
#include "analyzer/graph/value_classes.h"
#include "analyzer/lore/numerics.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/rule.h"
#include "analyzer/rules/values/non_finite_causes.h"
#include "analyzer/rules/values/over_ranks.h"

namespace gradblame {
namespace {

constexpr uint64_t kFewestSteps = 4;
constexpr size_t kMostOpsExplained = 256;

struct Zeroing {
  Cause cause{};
  std::vector<Evidence> story{};
  std::vector<std::string> fixes{};
  Severity severity = Severity::Warning;
  bool needs_settling = true;
  Ordinal op = 0;  // The one that is blamed, which need not be where the gradient became zero.
  std::string_view rerun_option{};
  std::string factor{};
};

// The forward of one backward, with what was zero in it.
class Zeros {
 public:
  Zeros(const Process& process, size_t backward)
      : process_(process), backward_(backward), graph_(ValueGraph::leading_to(process, backward)), classes_(graph_) {}
  Zeros(const Zeros&) = delete;
  Zeros& operator=(const Zeros&) = delete;

  // Nothing where the zero is intended, or is a sum of terms that cancel.
  std::optional<Zeroing> judge(const Turned& turned, ParameterId id) {
    NodeId node = graph_.node_at(turned.op);
    if (node != kNone && graph_.node(node).is_compiled()) return judge_region(node, id);
    if (node == kNone || !depends_on(node, id)) return std::nullopt;
    // An op whose input is zero only suffers from what made it so.
    const ValueEdge* input = zero_factor(node);
    if (const NodeId maker = input != nullptr ? first_zero(*input) : kNone; maker != kNone) node = maker;
    const ValueEdge* factor = numerics::multiplies(graph_.node(node).name) ? zero_factor(node) : nullptr;
    const ValueNode& op = graph_.node(node);
    const ValueEdge* whole = factor == nullptr ? whole_factor(node) : nullptr;
    if (factor != nullptr || whole != nullptr)
      return judge_product(node, factor != nullptr ? classes_.source_of(*factor) : *whole);
    Zeroing verdict{.cause = {CauseKind::FlatOp, {}, process_.site(op.stack)}, .op = op.ordinal};
    if (const std::optional<numerics::Hazard> flat = numerics::flatness(op.name)) {
      verdict.cause.label = fmt::format("`{}` {}", op.name, flat->reason);
      verdict.fixes = {std::string(flat->fix)};
      verdict.needs_settling = !numerics::is_flat_everywhere(op.name);
      point_at_layer(op.stack, verdict.cause);
    } else if ((turned.classes & Operand::kHalf) != 0) {
      verdict.cause.kind = CauseKind::Underflow;
      verdict.cause.label = fmt::format("In `{}` the gradient falls below 6e-8, the least that float16 holds", op.name);
      verdict.fixes = {process_.scaler_updates > 0
                           ? "raise GradScaler's scale, or use bfloat16"
                           : python_or_cpp(process_, "scale the loss with a GradScaler, or use bfloat16",
                                           "scale the loss up, or use bfloat16")};
      return verdict;
    } else if (op.kind == Kind::Function) {
      verdict.cause.label = fmt::format("The backward of `{}` returns zeros", op.name);
      verdict.fixes = {"check that backward with gradcheck"};
    } else if (reads(node, id)) {
      return std::nullopt;
    } else {
      verdict.cause.label = fmt::format("`{}` passes only zeros back to them", op.name);
      verdict.fixes = {"check that the loss depends on the part of its result that comes from them"};
    }
    if (verdict.needs_settling && !is_users(op.stack)) verdict.severity = Severity::Note;
    return verdict;
  }

 private:
  bool is_users(StackId stack) const {
    return process_.code.call(process_.code.location(stack)).origin == Origin::User;
  }

  bool reads(NodeId node, ParameterId id) const {
    return std::ranges::any_of(graph_.inputs(node),
                               [&](const ValueEdge& edge) { return classes_.source_of(edge).parameter == id; });
  }

  bool depends_on(NodeId node, ParameterId id) {
    const auto [known, is_new] = parameters_behind_.try_emplace(node);
    if (is_new) {
      const std::vector<bool> behind = graph_.ancestors({node}, false);
      for (NodeId each = 0; each <= node; ++each) {
        for (const ValueEdge& edge : behind[each] ? graph_.inputs(each) : std::span<const ValueEdge>())
          known->second.insert(edge.parameter);
      }
    }
    return known->second.contains(id);
  }

  // Its values are not read, so only an op that is flat for every input can be named.
  std::optional<Zeroing> judge_region(NodeId end, ParameterId id) {
    const std::vector<bool> live = graph_.ancestors(graph_.losses(process_.backwards[backward_]), true);
    for (NodeId node = end; node-- > 0 && graph_.node(node).is_compiled() && !graph_.node(node).ends_region();) {
      const ValueNode& op = graph_.node(node);
      if (!live[node] || !depends_on(node, id)) continue;
      if (process_.code.code_at(op.stack).multiplies_by_zero) return std::nullopt;
      if (const auto flat = numerics::flatness(op.name); flat && numerics::is_flat_everywhere(op.name)) {
        return Zeroing{
            .cause = {CauseKind::FlatOp, fmt::format("`{}` {}", op.name, flat->reason), process_.site(op.stack)},
            .fixes = {std::string(flat->fix)},
            .needs_settling = false,
            .op = op.ordinal};
      }
    }
    if (!contains(process_.parameters[id].shape, ",")) return std::nullopt;
    return Zeroing{.cause = {CauseKind::Unknown, "It becomes zero in this compiled region, whose values are not read",
                             process_.site(call_of_region(graph_, end))},
                   .fixes = {kRunEager},
                   .rerun_option = kEager};
  }

  // A parameter before any other, since that is where a zero can be changed.
  const ValueEdge* zero_factor(NodeId node) const {
    const ValueEdge* found = nullptr;
    const std::span<const ValueEdge> inputs = graph_.inputs(node);
    const bool has_bias = ops::applies_weights(graph_.node(node).name) && inputs.size() > 2;
    for (const ValueEdge& edge : has_bias ? inputs.first(2) : inputs) {
      const ValueEdge& source = classes_.source_of(edge);
      uint16_t classes = classes_.of_input(node, edge) | (edge.from != kNone ? classes_.of_result(edge.from) : 0);
      if (source.from != kNone && ops::only_reshapes(graph_.node(edge.from).name))
        classes |= classes_.of_result(source.from);
      if (source.parameter != kNone && !process_.parameters[source.parameter].values.has_moved)
        classes |= process_.parameters[source.parameter].values.first_classes;
      if ((classes & Operand::kZero) == 0) continue;
      if (found == nullptr || source.parameter != kNone) found = &edge;
    }
    return found;
  }

  // A whole number or a mask, whose values are not read, in a product that is zero.
  const ValueEdge* whole_factor(NodeId node) const {
    static const ValueEdge kPlainNumber;
    if (!graph_.node(node).name.starts_with("mul") || !ops::scales(graph_.node(node).name) || !is_zero(node))
      return nullptr;
    const auto whole = std::ranges::find_if_not(graph_.inputs(node), &ValueEdge::floating);
    return whole != graph_.inputs(node).end() ? &*whole : graph_.inputs(node).size() == 1 ? &kPlainNumber : nullptr;
  }

  bool is_zero(NodeId node) const { return node != kNone && (classes_.of_result(node) & Operand::kZero) != 0; }

  // The earliest op on the way of this zero that also stops the gradient; kNone if there is none.
  NodeId first_zero(const ValueEdge& edge) const {
    const auto maker_of = [&](const ValueEdge& each) {
      return is_zero(each.from) ? each.from : classes_.source_of(each).from;
    };
    NodeId first = kNone;
    for (NodeId next = maker_of(edge); is_zero(next);) {
      const NodeId node = std::exchange(next, kNone);
      if (blocks_gradient(node)) first = node;
      for (const ValueEdge& input : graph_.inputs(node)) {
        if (input.requires_grad() && is_zero(maker_of(input))) next = maker_of(input);
      }
    }
    return first;
  }

  bool blocks_gradient(NodeId node) const {
    const ValueNode& op = graph_.node(node);
    return op.tracks_gradient && (numerics::flatness(op.name) || whole_factor(node) != nullptr ||
                                  (numerics::multiplies(op.name) && zero_factor(node) != nullptr));
  }

  std::optional<Zeroing> judge_product(NodeId node, const ValueEdge& zero) const {
    const ValueNode& op = graph_.node(node);
    Zeroing verdict{{CauseKind::MultipliedByZero, {}, process_.site(op.stack)}};
    if (zero.parameter != kNone) {
      const Parameter& factor = process_.parameters[zero.parameter];
      const bool is_stuck_too = factor.gradients > 0 && factor.values.first_non_zero == kNone;
      if (factor.values.has_moved) return std::nullopt;
      if (!is_stuck_too) verdict.factor = factor.name;
      verdict.cause.label =
          fmt::format("`{}` multiplies by `{}`, which is zero and stays so", op.name, process_.spoken(factor.name));
      verdict.fixes = {is_stuck_too ? "start only one factor of the product at zero, and the others at random values: "
                                      "each one's gradient is multiplied by the others"
                                    : "train that factor too, or give it a value other than zero"};
      tell_zeroing(zero.parameter, op.stack, verdict);
      return verdict;
    }
    if (process_.code.code_at(op.stack).multiplies_by_zero) return std::nullopt;
    const bool is_number = zero.from == kNone && ops::scales(op.name);
    verdict.cause.label = fmt::format("`{}` multiplies by a factor that is zero in every step", op.name);
    verdict.fixes = {"check where that factor comes from: a whole-number division, a mask or an input may be zero",
                     say(process_, "or, if this part is switched off on purpose, freeze it with {freeze}")};
    if (zero.from != kNone && process_.site(graph_.node(zero.from).stack).brief() != verdict.cause.site.brief())
      verdict.story = {{Role::Made, "That factor is made here", process_.site(graph_.node(zero.from).stack)}};
    // A weight may warm up after the end of a run that was cut off, and a library's zeros are its design.
    if ((is_number && process_.ended_by != EndedBy::Itself) || (!is_number && !is_users(op.stack)))
      verdict.severity = Severity::Note;
    return verdict;
  }

  void tell_zeroing(ParameterId id, StackId product, Zeroing& verdict) const {
    StackId made = process_.parameters[id].declared_at;
    const Ordinal end = std::min(process_.backwards[0].begin, kLongestForwardSearched);
    process_.trace.visit(1, end, [&](Ordinal, const Event& event) {
      if (event.kind == Kind::Op && !event.inputs.empty() && event.inputs[0].id == process_.parameters[id].tensor &&
          event.inputs[0].has(Operand::kWritten) && ops::zeroes(short_op_name(process_.trace.text(event.name))))
        made = event.stack;
    });
    if (process_.code.location(made) == 0) return;
    verdict.story = {{Role::Made, "It gets its value here", process_.site(made)}};
    if (is_users(product) || !is_users(made)) return;
    verdict.story[0].role = Role::Read;
    std::swap(verdict.story[0].site, verdict.cause.site);
    verdict.story[0].label = std::exchange(verdict.cause.label, "A factor on their way to the loss is made zero here");
  }

  // Inside a Sequential no line calls a stock layer.
  void point_at_layer(StackId stack, Cause& cause) const {
    for (const Call& call : process_.code.calls(stack)) {
      if (call.origin != Origin::Torch) return;
      if (call.module == 0) continue;
      const Module& layer = process_.module(call.module);
      if (process_.module(layer.parent).type != "Sequential" || layer.built_at == 0) return;
      cause.label += fmt::format(". Its layer, `{}`, is built here", process_.module_label(call.module));
      cause.site = process_.site(layer.built_at);
      return;
    }
  }

  const Process& process_;
  size_t backward_;
  ValueGraph graph_;
  ValueClasses classes_;
  std::map<NodeId, std::set<ParameterId>> parameters_behind_;
};

}  // namespace

template <>
RuleResult check<FindingKind::ZeroGradient>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  std::vector<ValuesOverRanks> zero = values_over_ranks(job);
  std::erase_if(zero, [&](const ValuesOverRanks& each) {
    const Parameter& parameter = each.parameter();
    return each.was_non_zero || parameter.values.last_zero == kNone || parameter.is_zero_filled ||
           (parameter.values.steps < 2 && !(parameter.updated && each.process->steps.empty()));
  });
  if (zero.empty()) return result;
  const bool is_settled = std::ranges::all_of(job.processes, [](const auto& each) { return has_settled(*each); });
  // A lone bias may only cancel out, and without the ops nothing tells.
  const bool has_matrix =
      std::ranges::any_of(zero, [](const ValuesOverRanks& each) { return contains(each.parameter().shape, ","); });
  std::map<std::pair<const Process*, uint32_t>, Zeros> forwards;
  std::set<Ordinal> ops;
  for (const ValuesOverRanks& each : zero) {
    const Process& process = *each.process;
    const Parameter& parameter = each.parameter();
    const ParameterValues& values = parameter.values;
    std::optional<Zeroing> verdict;
    if (values.zeroed.op != 0 && (ops.size() < kMostOpsExplained || ops.contains(values.zeroed.op))) {
      ops.insert(values.zeroed.op);
      Zeros& zeros = forwards.try_emplace({&process, values.last_zero}, process, values.last_zero).first->second;
      verdict = zeros.judge(values.zeroed, each.id);
    } else if (values.zeroed.op == 0 && has_matrix) {
      verdict = {.cause = {CauseKind::Unknown, "This backward gives them only zeros",
                           process.site(process.backwards[values.last_zero].stack)},
                 .fixes = {check_ops_advice(process)},
                 .rerun_option = kCheckOps};
    }
    if (!verdict || (verdict->needs_settling && (!is_settled || parameter.gradients < kFewestSteps))) continue;
    verdict->cause.ranks = each.ranks;
    result.add_about_parameters(
        process,
        {.kind = FindingKind::ZeroGradient,
         .severity = verdict->severity,
         .message = "got a gradient of exactly zero in every step",
         .context = "Nothing is raised, and they learn nothing.",
         .ranks = each.ranks,
         .parameters = {parameter.name},
         .cause = verdict->cause,
         .story = verdict->story,
         .fixes = verdict->fixes,
         .focus = {.backward = values.last_zero, .cause = verdict->op != 0 ? verdict->op : values.zeroed.op},
         .rerun_option = verdict->rerun_option,
         .only_changes_values = true},
        {.stop_by_step = kAnyStep, .same_parameters = true, .parameter = verdict->factor});
  }
  return result;
}

}  // namespace gradblame
