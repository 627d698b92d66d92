#include "analyzer/advice/holders.h"

#include <set>

#include "analyzer/advice/edit_site.h"
#include "analyzer/causes/inplace_layer.h"
#include "analyzer/lore/api.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

using syntax::Statement;

// What ops have done with one tensor.
struct TensorUses {
  struct Read {
    size_t operands = 0;    // How often it stood in one op.
    bool returned = false;  // The op's result is the tensor itself.
  };

  StackId made_at = 0;
  trace::StringId maker = 0;
  TensorId base = 0;
  std::map<StackId, Read> reads{};
  std::map<StackId, TensorId> aliases{};  // The last that each stack made.
};

const Statement* lone_statement(const Code& code, const Call& call) {
  const std::span<const Statement> statements = code.outline(call.file_id).on_line(call.line);
  return statements.size() == 1 ? statements.data() : nullptr;
}

std::string sole_target(const Statement& statement) {
  return statement.targets.size() == 1 && statement.targets[0].is_plain() ? statement.targets[0].variable : "";
}

size_t mentions_of(const std::string& variable, const Statement& statement) {
  return static_cast<size_t>(std::ranges::count_if(statement.value.reads, [&](const syntax::Access& read) {
    return read.variable == variable && (read.attributes.empty() || !is_one_of(read.attributes[0], api::kMetadata));
  }));
}

// Of an `if` that has `later` in one of its further branches.
bool is_in_other_branch(const syntax::Outline& outline, const Statement& statement, const Statement& later) {
  for (size_t block = later.parent; block != Statement::kNone; block = outline[block].parent) {
    for (size_t branch = block; outline[branch].is({Statement::Type::Else, Statement::Type::ElseIf}) &&
                                outline[branch].previous != Statement::kNone;) {
      const Statement& header = outline[branch = outline[branch].previous];
      if (header.is({Statement::Type::If, Statement::Type::ElseIf}) && statement.first > header.last &&
          statement.first <= header.block_end)
        return true;
    }
  }
  return false;
}

// No way leads to `later` that leaves the statement out.
bool always_precedes(const syntax::Outline& outline, const Statement& statement, const Statement& later) {
  size_t block = statement.parent;
  while (block != Statement::kNone && outline[block].type == Statement::Type::With) block = outline[block].parent;
  return block == Statement::kNone || outline[block].block_end >= later.first;
}

class HolderProof {
 public:
  HolderProof(const Process& process, const TensorUses& uses)
      : process_(process), code_(process.code), uses_(uses), made_(code_.own_calls(uses.made_at)) {}

  std::optional<HeldWrite> prove(const Event& write) const {
    const std::vector<Call> written = code_.own_calls(write.stack);
    if (written.empty() || made_.size() < written.size() || code_.has_frame(uses_.made_at, FrameRole::HookedCall) ||
        code_.has_frame(write.stack, FrameRole::HookedCall))
      return std::nullopt;
    const size_t depth = written.size() - 1;
    const Call &maker = made_[depth], &writer = written[depth];
    if (code_.caller(maker.stack) != code_.caller(writer.stack) && maker.stack != writer.stack) return std::nullopt;
    for (size_t callee = depth + 1; callee < made_.size(); ++callee) {
      if (!only_returns_it(callee)) return std::nullopt;
    }
    const Statement *first = lone_statement(code_, maker), *last = lone_statement(code_, writer);
    if (maker.stack == writer.stack)
      return stays_in_sequential(write) ? std::optional(HeldWrite{write, last}) : std::nullopt;
    if (first == nullptr || last == nullptr || maker.file_id != writer.file_id || first->function != last->function ||
        first >= last || !always_precedes(code_.outline(maker.file_id), *first, *last) || !takes_it_whole(maker))
      return std::nullopt;
    const std::string variable = sole_target(*first);
    if (variable.empty() || mentions_of(variable, *last) == 0 || !stays_in(variable, depth, *first, *last, true))
      return std::nullopt;
    return HeldWrite{write, last, variable};
  }

 private:
  // A loop of the program's own may run both layers from one line too, and keep what lies between them.
  bool stays_in_sequential(const Event& write) const {
    const ModuleId layer = inplace_layer(code_, write.stack);
    for (const Call& call : code_.calls(write.stack)) {
      if (call.origin != Origin::Torch) break;
      if (!call.is(FrameRole::Container)) continue;
      const std::vector<Module::Member>& members = process_.module(call.module).members;
      return !members.empty() && members[0].id != layer && code_.has_module(uses_.made_at, call.module);
    }
    return false;
  }

  bool takes_it_whole(const Call& call) const {
    const Frame frame = code_.frame(call.stack);
    return syntax::Rewriter(code_.language(), frame).is_whole_value(short_op_name(process_.trace.text(uses_.maker)));
  }

  bool only_returns_it(size_t depth) const {
    const Statement* first = lone_statement(code_, made_[depth]);
    if (first == nullptr || !takes_it_whole(made_[depth])) return false;
    if (first->type == Statement::Type::Return) return true;
    const std::string variable = sole_target(*first);
    const syntax::Outline& outline = code_.outline(made_[depth].file_id);
    for (const size_t index : outline.body_of(first->function)) {
      const Statement& each = outline[index];
      if (&each <= first || each.type != Statement::Type::Return) continue;
      return each.parent == first->function && each.parts.empty() && each.value.calls.empty() &&
             each.value.entries.empty() && each.value.reads.size() == 1 && each.value.reads_variable({variable}) &&
             stays_in(variable, depth, *first, outline[index - 1], false);
    }
    return false;
  }

  // Each mention of the variable must be an operand of an op that was seen there. Any other may have stored it.
  bool stays_in(const std::string& variable, size_t depth, const Statement& first, const Statement& last,
                bool ends_in_write) const {
    const syntax::Outline& outline = code_.outline(made_[depth].file_id);
    uint32_t end = last.last;
    for (size_t block = last.parent; block != Statement::kNone && outline[block].first > first.first;
         block = outline[block].parent) {
      if (outline[block].is_loop()) end = outline[block].block_end;
    }
    for (size_t index = outline.index_of(first) + 1; index < outline.statements().size(); ++index) {
      const Statement& each = outline[index];
      if (each.first > end) break;
      if (end == last.last && is_in_other_branch(outline, each, last)) continue;
      const bool keeps_result_in_it = (ends_in_write && &each == &last && end == last.last) ||
                                      ((each.targets.empty() || each.targets[0].variable == variable) &&
                                       each.targets.size() <= 1 && each.value.calls.size() <= 1);
      const size_t mentions = mentions_of(variable, each);
      if (mentions > operands_in(each, depth, keeps_result_in_it) || (mentions == 0 && each.binds(variable)))
        return false;
    }
    return true;
  }

  size_t operands_in(const Statement& statement, size_t depth, bool counts_returned) const {
    std::map<StackId, size_t> by_call;
    for (const auto& [stack, read] : uses_.reads) {
      const std::vector<Call> calls = code_.own_calls(stack);
      if (calls.size() != depth + 1 || calls[depth].file_id != made_[depth].file_id ||
          calls[depth].line < statement.first || calls[depth].line > statement.last)
        continue;
      if (code_.has_frame(stack, FrameRole::HookedCall) || (read.returned && !counts_returned)) return 0;
      by_call[calls[depth].stack] = std::max(by_call[calls[depth].stack], read.operands);
    }
    size_t operands = 0;
    for (const auto& [call, count] : by_call) operands += count;
    return operands;
  }

  const Process& process_;
  const Code& code_;
  const TensorUses& uses_;
  std::vector<Call> made_;
};

using AllUses = std::unordered_map<TensorId, TensorUses>;

void note_uses(AllUses& all, const Event& event) {
  for (const Operand& input : event.inputs) {
    if (const auto known = all.find(input.id); known != all.end()) {
      known->second.reads[event.stack] = {static_cast<size_t>(std::ranges::count(event.inputs, input.id, &Operand::id)),
                                          std::ranges::count(event.outputs, input.id, &Operand::id) > 0};
    }
  }
  for (const Operand& output : event.outputs) {
    if (std::ranges::count(event.inputs, output.id, &Operand::id) > 0) continue;
    const TensorId base = output.has(Operand::kAlias) && !event.inputs.empty() ? event.inputs[0].id : 0;
    if (const auto known = all.find(base); known != all.end()) known->second.aliases[event.stack] = output.id;
    if (event.outputs.size() == 1) all[output.id] = {event.stack, event.name, base};
  }
}

// A view that an op of its own line took up, as in `x[0].sum()`.
bool is_temporary(const Code& code, const AllUses& all, TensorId view) {
  const auto found = all.find(view);
  if (found == all.end()) return false;
  const TensorUses& uses = found->second;
  const auto is_taken_up = [&](const auto& read) {
    return is_same_line(code, read.first, uses.made_at) && !read.second.returned &&
           !code.has_frame(read.first, FrameRole::HookedCall);
  };
  return code.statements_at(uses.made_at).size() == 1 && !uses.reads.empty() &&
         std::ranges::all_of(uses.reads, is_taken_up) && std::ranges::all_of(uses.aliases, [&](const auto& alias) {
           return alias.second > view && is_temporary(code, all, alias.second);
         });
}

std::optional<HeldWrite> prove_write(const Process& process, const AllUses& all, const Event& write) {
  const Code& code = process.code;
  const std::span<const Statement> statements = code.statements_at(write.stack);
  const bool assigns_part =
      statements.size() == 1 && std::ranges::any_of(statements[0].targets, &syntax::Access::is_subscripted);
  const auto is_indexing = [&](StackId stack) { return assigns_part && is_same_line(code, stack, write.stack); };
  auto uses = all.find(write.inputs[0].id);
  // In a damaged trace, two tensors may be views of each other.
  for (size_t hops = 0;
       hops < all.size() && uses != all.end() && uses->second.base != 0 && is_indexing(uses->second.made_at); ++hops)
    uses = all.find(uses->second.base);
  // Without grad mode, a new tensor would have no history.
  const bool is_hidden = write.has(flag::kGradOff) && write.inputs[0].has(Operand::kRequiresGrad);
  if (uses == all.end() || uses->second.base != 0 || is_hidden || !write.inputs[0].has(Operand::kWritten) ||
      !std::ranges::all_of(uses->second.aliases, [&](const auto& alias) {
        return is_indexing(alias.first) || is_temporary(code, all, alias.second);
      }))
    return std::nullopt;
  return HolderProof(process, uses->second).prove(write);
}

}  // namespace

std::vector<HeldWrite> writes_by_sole_holder(const Process& process, Ordinal around,
                                             const std::function<bool(StackId)>& is_changed) {
  AllUses all;
  std::set<StackId> seen;
  std::vector<HeldWrite> held;
  bool is_proved = true;
  visit_sample(process, around, [&](Ordinal, const Event& event) {
    if (!is_proved || event.has(flag::kInBackward) || (event.kind != Kind::Op && event.kind != Kind::Collective))
      return;
    note_uses(all, event);
    const auto is_written = [](const Operand& each) { return each.has(Operand::kWritten); };
    if (std::ranges::none_of(event.inputs, is_written) || !seen.insert(event.stack).second || !is_changed(event.stack))
      return;
    const std::optional<HeldWrite> write = prove_write(process, all, event);
    is_proved = write.has_value();
    if (write) held.push_back(*write);
  });
  return is_proved ? held : std::vector<HeldWrite>();
}

}  // namespace gradblame
