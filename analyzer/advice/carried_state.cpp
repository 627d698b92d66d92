#include "analyzer/advice/carried_state.h"

#include <fmt/core.h>

#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

using syntax::Access;
using syntax::Statement;

// As in `out, last = rnn(x, state)`, with `state = last` after the backward.
bool is_handed_back(const syntax::Outline& outline, const Statement& carrier, const Statement& backward,
                    const std::string& result) {
  return std::ranges::any_of(outline.statements(), [&](const Statement& each) {
    return each.parent == backward.parent && each.first > backward.last && each.targets.size() == 1 &&
           each.targets[0].is_plain() && carrier.value.reads_variable({each.targets[0].variable}) &&
           each.value.reads_variable({result});
  });
}

bool share_loop(const syntax::Outline& outline, const Statement& carrier, const Statement& backward) {
  for (size_t block = backward.parent; block != Statement::kNone; block = outline[block].parent) {
    if (outline[block].is_loop() && outline[block].first < carrier.first && carrier.first <= outline[block].block_end)
      return true;
  }
  return false;
}

}  // namespace

std::optional<Edit> detach_carried_state(const Process& process, const Finding& finding, std::string_view op,
                                         const EditSite& carrier) {
  const std::unique_ptr<EditSite> backward =
      finding.focus.backward ? EditSite::at(process, process.site(process.backwards[*finding.focus.backward].stack))
                             : nullptr;
  const Statement& statement = carrier.statement();
  if (!backward || &backward->outline() != &carrier.outline() || backward->statement().function != statement.function ||
      !backward->has_its_lines_to_itself() || !share_loop(carrier.outline(), statement, backward->statement()))
    return std::nullopt;
  const bool has_later_backward = std::ranges::any_of(carrier.outline().calls_of(api::kBackward), [&](size_t index) {
    const Statement& each = carrier.outline()[index];
    return each.function == statement.function && each.first > backward->statement().last;
  });
  const char* if_known = has_later_backward ? "a later loss may need the state's graph" : kProvedSafe;

  // An LSTM's state is a pair, unless the statement takes it apart.
  const bool is_lstm = ops::has(op, ops::StateIsPair);
  const bool ends_in_pair = is_lstm && statement.targets.size() == (ops::has(op, ops::ReturnsOnlyState) ? 1 : 2);
  syntax::Changes changes;
  for (const Access& target : statement.targets) {
    const std::string& name = target.variable;
    if (!target.is_plain() || (!statement.value.reads_variable({name}) &&
                               !is_handed_back(carrier.outline(), statement, backward->statement(), name)))
      continue;
    const bool is_pair = ends_in_pair && &target == &statement.targets.back();
    changes.push_back(backward->line_below(is_pair ? fmt::format("{0} = tuple(part.detach() for part in {0})", name)
                                                   : fmt::format("{0} = {0}.detach()", name)));
  }
  if (is_lstm) {
    const bool is_whole = ends_in_pair || changes.size() >= 2;
    return backward->edit(std::move(changes),
                          process.code.native() == nullptr && is_whole ? if_known : "the state may have another form");
  }
  const bool is_one_tensor = ops::has(op, ops::StateIsTensor);
  return backward->edit(
      std::move(changes),
      is_one_tensor ? if_known : "it may be meant to start anew in each step, or may not be one tensor");
}

}  // namespace gradblame
