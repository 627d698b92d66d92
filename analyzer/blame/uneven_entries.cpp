#include "analyzer/blame/uneven_entries.h"

#include <algorithm>

#include "analyzer/wording.h"

namespace gradblame {
namespace {

// The name before `.items()`, `.values()` or `.keys()`, or the one that is sorted.
std::string dictionary_in(std::string_view header) {
  for (const std::string_view view : {".items()", ".values()", ".keys()"}) {
    const size_t end = header.find(view);
    if (end == std::string_view::npos) continue;
    size_t begin = end;
    while (begin > 0 && (is_name_letter(header[begin - 1]) || header[begin - 1] == '.')) --begin;
    return std::string(header.substr(begin, end - begin));
  }
  const size_t sorted = header.find(" in sorted(");
  if (sorted == std::string_view::npos) return {};
  header.remove_prefix(header.find('(', sorted) + 1);
  return std::string(header.substr(0, header.find_first_of(",)")));
}

bool adds_entry(std::string_view statement, const std::string& name) {
  return statement.starts_with(name + "[") || statement.starts_with(name + ".update(") ||
         statement.starts_with(name + ".setdefault(");
}

// From the start of the step that `until` lies in, or follows.
Coverage recent_lines(const Process& process, Ordinal until) {
  const auto after = std::partition_point(process.backwards.begin(), process.backwards.end(),
                                          [&](const Backward& each) { return each.begin < until; });
  return {process, after == process.backwards.begin() ? 1 : (after - 1)->begin, until};
}

}  // namespace

std::optional<Branch> find_uneven_entries(const Process& taker, const Collective& call, const Guard& loop,
                                          const Process& skipper, Ordinal skipper_until) {
  const std::string name = dictionary_in(loop.text);
  if (name.empty() || contains(name, "loader")) return std::nullopt;
  const Coverage ours = recent_lines(taker, call.ordinal), theirs = recent_lines(skipper, skipper_until);
  for (const Call& caller : taker.code.own_calls(call.stack)) {
    const ControlFlow& flow = ControlFlow::of(taker.code, caller);
    const std::set<uint32_t>* ran = ours.lines(Coverage::key_of(taker, caller));
    const std::set<uint32_t>* ran_there = theirs.lines(Coverage::key_of(taker, caller));
    if (ran == nullptr || ran_there == nullptr) continue;
    for (const uint32_t line : *ran) {
      if (ran_there->contains(line) || !adds_entry(flow.statement_text(line), name)) continue;
      if (const std::vector<Guard> guards = flow.guards(line, *ran_there); !guards.empty())
        return branch_from(taker, caller, guards);
    }
  }
  return Branch{.site = taker.site(call.stack)};
}

}  // namespace gradblame
