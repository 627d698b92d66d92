#include "analyzer/control/uneven_entries.h"

#include <algorithm>

#include "analyzer/lore/api.h"

namespace gradblame {
namespace {

// The name before `.items()`, `.values()` or `.keys()`, or the one that is sorted.
std::string dictionary_in(const syntax::Expression& iterable) {
  if (const syntax::Invocation* view = iterable.call(api::kDictionaryViews)) return view->receiver.last_name();
  const syntax::Invocation* sorted = iterable.call({api::kSorted});
  if (sorted == nullptr || sorted->arguments.empty() || sorted->arguments[0].reads.size() != 1) return {};
  return sorted->arguments[0].reads[0].last_name();
}

bool adds_entry(const Statement& statement, const std::string& name) {
  const syntax::Invocation* update = statement.value.call(api::kAddingEntries);
  return (update != nullptr && update->receiver.last_name() == name) ||
         std::ranges::any_of(statement.targets, [&](const syntax::Access& target) {
           return target.is_subscripted && target.last_name() == name;
         });
}

// From the start of the step that `until` lies in, or follows.
Coverage recent_lines(const Process& process, Ordinal until) {
  const auto after = std::partition_point(process.backwards.begin(), process.backwards.end(),
                                          [&](const Backward& each) { return each.begin < until; });
  return {process, after == process.backwards.begin() ? 1 : (after - 1)->begin, until};
}

}  // namespace

std::optional<Branch> find_uneven_entries(const Process& runner, const Collective& call, const Guard& loop,
                                          const Process& skipper, Ordinal skipper_until) {
  const std::string name = dictionary_in(loop.header->value);
  // A dictionary of loaders has a loop over batches inside.
  if (name.empty() ||
      std::ranges::any_of(ControlFlow(runner.code, loop.scope.call).statements_in(loop), &Statement::is_loop))
    return std::nullopt;
  const Coverage ours = recent_lines(runner, call.ordinal), theirs = recent_lines(skipper, skipper_until);
  for (const Call& caller : runner.code.own_calls(call.stack)) {
    const std::set<uint32_t>* ran = ours.lines(Coverage::key_of(runner, caller));
    const std::set<uint32_t>* ran_there = theirs.lines(Coverage::key_of(runner, caller));
    if (ran == nullptr || ran_there == nullptr) continue;
    for (const uint32_t line : *ran) {
      const auto adds = [&](const Statement& statement) { return adds_entry(statement, name); };
      if (ran_there->contains(line) || std::ranges::none_of(runner.code.outline(caller.file_id).on_line(line), adds))
        continue;
      if (const std::vector<Guard> guards = ControlFlow(runner.code, caller).guards(line, *ran_there); !guards.empty())
        return branch_from(runner, caller, guards);
    }
  }
  return Branch{.site = runner.site(call.stack)};
}

}  // namespace gradblame
