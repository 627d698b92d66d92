#include "analyzer/advice/cut_edits.h"

#include <set>

#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

using syntax::Statement;

bool spells_cut(const syntax::Expression& code) {
  return code.call(api::kDetaching) != nullptr || code.reads_attribute({api::kData});
}

// Follows the values that would have a graph without the cut, to a use that a graph does not allow.
class RegainedGraph {
 public:
  RegainedGraph(const Process& process, std::function<bool(const Event&)> is_cut)
      : process_(process), is_cut_(std::move(is_cut)) {}

  bool breaks_program(Ordinal around) {
    visit_sample(process_, around, [&](Ordinal ordinal, const Event& event) {
      if (!is_broken_ && !event.has(flag::kInBackward)) follow(ordinal, event);
    });
    return is_broken_;
  }

 private:
  struct Regained {
    Ordinal cut = 0;  // The earliest that it comes from.
    bool is_direct = false;
  };

  void follow(Ordinal ordinal, const Event& event) {
    if (event.kind == Kind::Step) last_step_ = ordinal;
    Ordinal cut = 0;
    for (const Operand& input : event.inputs) {
      const auto found = regained_.find(input.id);
      if (found == regained_.end()) continue;
      cut = cut == 0 ? found->second.cut : std::min(cut, found->second.cut);
      // The write would now reach a tensor that backward may need.
      is_broken_ = is_broken_ || (found->second.is_direct && input.has(Operand::kWritten) && !is_cut_(event));
    }
    if (event.kind == Kind::BackwardBegin && cut != 0) {
      // The graph would have been freed, or its weights stepped.
      is_broken_ = is_broken_ || cut < std::max(last_backward_, last_step_);
      if (!event.has(flag::kKeepsGraph)) last_backward_ = ordinal;
    }
    if (event.kind != Kind::Op) return;
    const bool is_cut = is_cut_(event);
    if (!is_cut && (cut == 0 || !passes_graph_on(event))) return;
    for (const Operand& output : event.outputs) {
      if (output.has(Operand::kFloating))
        regained_[output.id] = {cut != 0 ? cut : ordinal, is_cut && output.has(Operand::kAlias)};
    }
  }

  // numpy() detaches by itself, and refuses a tensor that requires grad. So does deepcopy.
  bool passes_graph_on(const Event& event) {
    const std::string_view name = short_op_name(process_.trace.text(event.name));
    if (process_.code.is_inside(event.stack, FrameRole::Copying)) is_broken_ = true;
    if (event.has(flag::kGradOff) && !event.has(flag::kInFunction)) return false;
    if ((!ops::has(name, ops::Detaches) || ops::is_in_place(name)) && !ops::has(name, ops::GivesData)) return true;
    const bool is_torchs_own = process_.code.call(event.stack).origin == Origin::Torch &&
                               !process_.code.call(event.stack).is(FrameRole::ToArray);
    is_broken_ = is_broken_ || (!is_torchs_own && !spells_cut(process_.code.code_at(event.stack)));
    return false;
  }

  const Process& process_;
  std::function<bool(const Event&)> is_cut_;
  std::unordered_map<TensorId, Regained> regained_;
  Ordinal last_step_ = 0, last_backward_ = 0;
  bool is_broken_ = false;
};

// The run may have stopped before it came to such a line.
bool is_exported_below(const EditSite& site) {
  const Statement& own = site.statement();
  return std::ranges::any_of(site.outline().statements(), [&](const Statement& each) {
    const auto is_read = [&](const syntax::Access& target) { return each.value.reads_variable({target.variable}); };
    return each.function == own.function && each.first > own.last && each.value.call({api::kNumpy}) != nullptr &&
           !spells_cut(each.value) && std::ranges::any_of(own.targets, is_read);
  });
}

// Without .item(), a variable that was a number is a tensor. That is harmless only in arithmetic with other tensors.
bool is_used_as_number(const Process& process, const EditSite& site, Ordinal around) {
  std::map<uint32_t, bool> gives_tensor;  // By statement, of its last op.
  visit_sample(process, around, [&](Ordinal, const Event& event) {
    if (event.kind != Kind::Op) return;
    const Call call = process.code.own_call(event.stack);
    const Statement* statement = call.file_id == site.frame().file_id ? site.outline().at(call.line) : nullptr;
    if (statement != nullptr) gives_tensor[statement->first] = !event.outputs.empty();
  });
  std::set<const Statement*> seen;
  for (std::vector<const Statement*> open{&site.statement()}; !open.empty();) {
    const Statement* holder = open.back();
    open.pop_back();
    if (gives_tensor[holder->first] || holder->is_condition() || !seen.insert(holder).second) continue;
    if (holder->targets.size() != 1 || !holder->targets[0].is_plain()) return true;
    const std::string& variable = holder->targets[0].variable;
    for (const Statement& each : site.outline().statements()) {
      if (each.function != holder->function || !each.value.reads_variable({variable}) || &each == &site.statement())
        continue;
      const auto is_given = [&](const syntax::Expression& part) { return part.reads_variable({variable}); };
      const auto takes_it = [&](const syntax::Invocation& call) {
        return std::ranges::any_of(call.arguments, is_given);
      };
      if (std::ranges::any_of(each.value.calls, takes_it) || std::ranges::any_of(each.value.entries, is_given))
        return true;
      open.push_back(&each);
    }
  }
  return false;
}

syntax::Changes without_method(const EditSite& site, std::string_view method) {
  syntax::Changes changes = site.code().drop_method(method);
  if (!site.code().assigns_itself(changes) || !site.has_its_lines_to_itself()) return changes;
  changes = site.removal();
  if (site.is_only_one_in_block()) changes[0].after = site.code().indentation() + "pass";
  return changes;
}

syntax::Changes changes_for(const Process& process, const Finding& finding, const Event& op, const EditSite& site) {
  const syntax::Rewriter& code = site.code();
  switch (finding.cause.kind) {
    case CauseKind::Detach:
      return without_method(site, api::kDetach);
    case CauseKind::Data:
      return ops::has(process.trace.text(op.name), ops::GivesData) && !code.writes_through(api::kData)
                 ? without_method(site, api::kData)
                 : syntax::Changes();
    case CauseKind::LeftAutograd:
      return code.is_argument(api::kItem) || is_used_as_number(process, site, finding.focus.cause)
                 ? syntax::Changes()
                 : without_method(site, api::kItem);
    default:
      if (site.statement().type == Statement::Type::Decorator) return site.removal();
      return process.code.call(op.stack).is(FrameRole::Reparameterizable) ? code.rename_method(api::kSample, "rsample")
                                                                          : syntax::Changes();
  }
}

}  // namespace

std::optional<Edit> remove_cut(const Process& process, const Finding& finding, const Event& op, const EditSite& site) {
  const syntax::Changes changes = changes_for(process, finding, op, site);
  if (changes.empty() || finding.cut_intent == CutIntent::Meant || is_exported_below(site)) return std::nullopt;
  // Every call that runs the line, or the decorated function, loses the cut.
  const bool is_decorator = site.statement().type == Statement::Type::Decorator;
  const syntax::Statement* function = &site.statement();
  while (is_decorator && function != &site.outline().statements().back() && function->type != Statement::Type::Function)
    ++function;
  const auto is_in_function = [&](const Call& call) {
    return call.file_id == site.frame().file_id && call.line >= function->first && call.line <= function->block_end;
  };
  const auto is_cut = [&](const Event& event) {
    if (is_decorator)
      return event.has(flag::kGradOff) && std::ranges::any_of(process.code.calls(event.stack), is_in_function);
    return event.name == op.name && is_same_line(process.code, event.stack, op.stack);
  };
  if (RegainedGraph(process, is_cut).breaks_program(finding.focus.cause)) return std::nullopt;
  return site.edit(changes,
                   finding.cut_intent == CutIntent::Accident
                       ? "what lies before the cut then learns from this loss, which the cut may be meant to prevent"
                       : "the cut may be meant, or may not be the only one");
}

}  // namespace gradblame
