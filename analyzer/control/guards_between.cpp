#include "analyzer/control/guards_between.h"

#include <algorithm>

namespace gradblame {

std::vector<GuardOnWay> guards_between(const Code& code, StackId first, StackId second) {
  const std::vector<Call> ran = code.own_calls(first), wanted = code.own_calls(second);
  const auto [own, parting] = std::ranges::mismatch(ran, wanted, {}, &Call::stack, &Call::stack);
  std::vector<GuardOnWay> found;
  for (auto call = parting; call != wanted.end(); ++call) {
    const bool is_shared = call == parting && own != ran.end() && own->file_id == call->file_id &&
                           own->function_line == call->function_line;
    const ControlFlow flow(code, *call);
    for (const Guard& guard : flow.deciding(call->line)) {
      const bool is_passed_before = is_shared && own->line < call->line && guard.line <= own->line;
      if (guard.type == Guard::Type::Loop || guard.line > call->line || is_passed_before) continue;
      found.push_back({call->stack, guard, flow.leaves_loop(guard) || guard.ends_program});
    }
  }
  std::ranges::sort(found, {}, [](const GuardOnWay& each) { return std::pair(each.stack, each.guard.line); });
  const auto is_same = [](const GuardOnWay& one, const GuardOnWay& other) {
    return one.guard.header == other.guard.header;
  };
  found.erase(std::unique(found.begin(), found.end(), is_same), found.end());
  return found;
}

}  // namespace gradblame
