#include "analyzer/advice/write_edits.h"

#include "analyzer/advice/holders.h"
#include "analyzer/advice/saver_copy.h"
#include "analyzer/causes/inplace_layer.h"
#include "analyzer/lore/api.h"

namespace gradblame {
namespace {

using syntax::Statement;

constexpr const char* kOtherHolders = "whatever else holds this tensor no longer sees the change";

bool has_result(const Statement& statement) {
  return !statement.targets.empty() || statement.type == Statement::Type::Return;
}

// The variable is not read again before it has taken the op's result.
bool goes_on_with_result(const HeldWrite& held) {
  if (held.variable.empty()) return true;
  return held.statement->type == Statement::Type::Return ||
         (held.statement->targets.size() == 1 && held.statement->binds(held.variable));
}

// A write keeps its tensor's type, where a new tensor takes the wider one, or autocast's.
bool keeps_type(const HeldWrite& held) { return held.write.has(flag::kOneType) && !held.write.has(flag::kAutocast); }

// As written, or empty.
std::string written_in(const Statement& statement) {
  const bool is_part = statement.targets.size() == 1 && statement.targets[0].is_subscripted;
  if (!is_part && !statement.update.sign.empty()) return statement.update.target;
  const auto writes =
      std::ranges::find_if(statement.value.calls, [](const auto& each) { return each.function.ends_with('_'); });
  if (!is_part && writes == statement.value.calls.end()) return {};
  const syntax::Access& access = is_part ? statement.targets[0] : writes->receiver;
  if (access.variable.empty() || access.attributes.size() > 1) return {};
  return access.attributes.empty() ? access.variable : access.variable + "." + access.attributes[0];
}

class WriteEditor {
 public:
  WriteEditor(const Process& process, const Finding& finding, const Event& write, const EditSite* site)
      : process_(process),
        finding_(finding),
        write_(write),
        site_(site),
        layer_(inplace_layer(process.code, write.stack)) {
    const std::span<const Statement> statements = process.code.statements_at(write.stack);
    if (!statements.empty()) statement_ = &statements.back();
  }

  std::optional<Edit> edit() const {
    if (std::optional<Edit> proved = layer_ != 0 ? proved_for_layer() : proved_for_line()) return proved;
    if (std::optional<Edit> copy =
            copy_at_saver(process_, finding_, statement_ != nullptr ? written_in(*statement_) : ""))
      return copy;
    if (statement_ == nullptr) return std::nullopt;
    // Out of place, an op whose result is dropped would do nothing.
    if (layer_ != 0) return has_result(*statement_) ? layer_out_of_place(kOtherHolders) : std::nullopt;
    if (site_ == nullptr || (write_.has(flag::kGradOff) && write_.inputs.at(0).has(Operand::kRequiresGrad)))
      return std::nullopt;
    const bool may_widen = !write_.has(flag::kOneType) && write_.inputs.size() > 1;
    if (const syntax::Changes changes = line_out_of_place(); !changes.empty() && !may_widen)
      return is_bound_here(written_in(*statement_)) || has_result(*statement_) ? site_->edit(changes, kOtherHolders)
                                                                               : std::nullopt;
    const std::string written = written_in(*statement_);
    return is_bound_here(written) ? copy_above(written, kOtherHolders) : std::nullopt;
  }

 private:
  std::optional<Edit> layer_out_of_place(std::string doubt) const {
    const std::unique_ptr<EditSite> built = EditSite::at(process_, process_.site(process_.module(layer_).built_at));
    return built ? built->edit(built->code().set_keyword(api::kInplace, "False"), std::move(doubt)) : std::nullopt;
  }

  // The line that builds the layer may build others, and each may be called from several lines.
  std::optional<Edit> proved_for_layer() const {
    const std::vector<HeldWrite> held = writes_by_sole_holder(process_, finding_.focus.cause, [&](StackId stack) {
      const ModuleId other = inplace_layer(process_.code, stack);
      return other != 0 &&
             is_same_line(process_.code, process_.module(other).built_at, process_.module(layer_).built_at);
    });
    return !held.empty() && std::ranges::all_of(held, goes_on_with_result) ? layer_out_of_place(kProvedSafe)
                                                                           : std::nullopt;
  }

  std::optional<Edit> proved_for_line() const {
    if (site_ == nullptr) return std::nullopt;
    const std::vector<HeldWrite> held = writes_by_sole_holder(process_, finding_.focus.cause, [&](StackId stack) {
      return is_same_line(process_.code, stack, write_.stack);
    });
    if (held.empty() || held[0].variable.empty() ||
        std::ranges::any_of(held, [&](const HeldWrite& each) { return each.variable != held[0].variable; }))
      return std::nullopt;
    const bool rebinds =
        goes_on_with_result(held[0]) || (!has_result(*statement_) && !statement_->value.calls.empty() &&
                                         statement_->value.calls.back().function.ends_with('_') &&
                                         statement_->value.calls.back().receiver.variable == held[0].variable);
    const syntax::Changes changes = line_out_of_place();
    if (!changes.empty() && rebinds && std::ranges::all_of(held, keeps_type)) return site_->edit(changes, kProvedSafe);
    return copy_above(held[0].variable, kProvedSafe);
  }

  syntax::Changes line_out_of_place() const {
    const syntax::Changes flag = site_->code().set_keyword(api::kInplace, "False");
    if (flag.empty()) return site_->code().assign_anew();
    return has_result(*statement_) ? flag : syntax::Changes();
  }

  // That does not help if the line itself saves the tensor.
  std::optional<Edit> copy_above(const std::string& variable, std::string doubt) const {
    const std::optional<Event> saver = process_.trace.event_at(finding_.focus.victim);
    if (!site_->has_its_lines_to_itself() || statement_->last_child != Statement::kNone ||
        (saver && is_same_line(process_.code, saver->stack, write_.stack)) ||
        (statement_->update.sign.empty() && !statement_->targets.empty() && statement_->targets[0].is_subscripted &&
         site_->code().reads_on_right_side(variable)))
      return std::nullopt;
    return site_->edit({site_->line_above(variable + " = " + variable + ".clone()")}, std::move(doubt));
  }

  // Assigning to a variable of an outer scope would make it a local that has no value. A parameter's place is its own.
  bool is_bound_here(const std::string& variable) const {
    const syntax::Outline& outline = site_->outline();
    if (!finding_.parameters.empty() && finding_.kind != FindingKind::FsdpState) return false;
    return std::ranges::any_of(outline.assignments_to(variable), [&](size_t index) {
      const Statement& each = outline[index];
      return (index == statement_->function || each.function == statement_->function) &&
             each.first < statement_->first && each.binds(variable);
    });
  }

  const Process& process_;
  const Finding& finding_;
  const Event& write_;
  const EditSite* site_;
  ModuleId layer_;
  const Statement* statement_ = nullptr;
};

}  // namespace

std::optional<Edit> write_out_of_place(const Process& process, const Finding& finding, const Event& write,
                                       const EditSite* site) {
  return write.inputs.empty() ? std::nullopt : WriteEditor(process, finding, write, site).edit();
}

// Only outside every forward, and from values that have no history to lose: an initialisation, or a step by hand.
std::optional<Edit> write_without_graph(const Process& process, const Finding& finding, const Event& write,
                                        const EditSite& site) {
  const auto has_history = [](const Operand& each) {
    return each.has(Operand::kRequiresGrad) && !each.has(Operand::kWritten);
  };
  const Statement& statement = site.statement();
  const bool is_meant = process.backwards.empty() ? !finding.parameters.empty() : statement.update.sign == "-";
  const bool keeps_result = has_result(statement) && statement.update.sign.empty() &&
                            std::ranges::none_of(statement.targets, &syntax::Access::is_subscripted);
  const bool can_be_wrapped =
      !keeps_result && site.has_its_lines_to_itself() && !site.name_of_torch({api::kTorch}).empty();
  if (!is_meant || !can_be_wrapped || std::ranges::any_of(write.inputs, has_history) ||
      is_in_forward(process.code, write.stack))
    return std::nullopt;
  syntax::Changes changes = {site.line_above("with torch.no_grad():")};
  for (LineChange& line : site.removal()) {
    line.after = (line.before->starts_with('\t') ? "\t" : "    ") + *line.before;
    changes.push_back(std::move(line));
  }
  return site.edit(std::move(changes), kProvedSafe);
}

}  // namespace gradblame
