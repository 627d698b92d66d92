#include "analyzer/control/branch.h"

#include <cctype>
#include <unordered_set>

#include "analyzer/text/wording.h"

namespace gradblame {

Coverage::Coverage(const Process& process, Ordinal first, Ordinal last) {
  std::unordered_set<StackId> seen;
  std::set<std::pair<StackId, uint32_t>> destinations;
  process.trace.visit(first, last, [&](Ordinal, const Event& event) {
    if (event.kind == Kind::Branch && destinations.emplace(event.stack, event.subject).second) {
      if (const Call call = process.code.call(event.stack); event.subject > call.function_line)
        lines_[key_of(process, call)].insert(event.subject);
    } else if (event.kind != Kind::Op && event.kind != Kind::Function && event.kind != Kind::Collective &&
               event.kind != Kind::BackwardBegin) {
      return;
    }
    if (seen.contains(event.stack)) return;
    // A decorator may stand around a constructor, and the constructor may call other methods.
    const bool is_building = is_in_constructor(process.code, event.stack) && !is_in_forward(process.code, event.stack);
    for (StackId stack = event.stack; stack != 0 && seen.insert(stack).second; stack = process.code.caller(stack)) {
      const Call call = process.code.call(stack);
      const bool is_set_up = is_building || (call.origin == Origin::Torch ? !call.is(FrameRole::Forward)
                                                                          : call.is(FrameRole::Constructor));
      if (!is_set_up) modules_.insert(call.module);
      if (call.origin != Origin::Torch) lines_[key_of(process, call)].insert(call.line);
    }
  });
}

std::string Coverage::key_of(const Process& process, const Call& call) {
  return std::string(file_name_of(call.file)).append("|").append(call.function).append("|") +
         process.module(call.module).path;
}

const std::set<uint32_t>* Coverage::lines(const std::string& key) const {
  const auto found = lines_.find(key);
  return found == lines_.end() ? nullptr : &found->second;
}

Branch branch_from(const Process& runner, const Call& call, const std::vector<Guard>& guards) {
  if (guards.empty()) return {.site = runner.site(call.stack)};
  Branch branch{runner.site_at_line(call.stack, guards[0].line), guards[0]};
  for (size_t index = 1; index < guards.size(); ++index)
    branch.other_guards.push_back(runner.site_at_line(call.stack, guards[index].line));
  return branch;
}

Cause blame_branch(const Branch& branch, CauseKind kind, std::string label) {
  const bool is_inferred = branch.guard && !branch.is_observed;
  if (is_inferred) label = "Most likely, " + label.replace(0, 1, 1, static_cast<char>(std::tolower(label[0])));
  return {kind, std::move(label), branch.site, {}, is_inferred};
}

std::optional<Branch> find_handler(const Process& process, StackId stack) {
  for (const Call& call : process.code.calls(stack)) {
    const auto handler =
        call.origin == Origin::User ? ControlFlow(process.code, call).handler_around(call.line) : std::nullopt;
    if (handler) return branch_from(process, call, {*handler});
  }
  return std::nullopt;
}

Branch find_branch(const Process& runner, StackId taken, const Coverage& skipper) {
  const std::vector<Call> calls = runner.code.own_calls(taken);
  if (calls.empty()) return {};
  size_t shared = calls.size() - 1;
  while (shared > 0 && skipper.lines(Coverage::key_of(runner, calls[shared])) == nullptr) --shared;
  // A function that returns before its first op looks as if it was never called, so the inner ones are tried too.
  for (size_t depth = shared; depth < calls.size(); ++depth) {
    const ControlFlow flow(runner.code, calls[depth]);
    std::set<uint32_t> ran;
    if (const auto* lines = skipper.lines(Coverage::key_of(runner, calls[depth]))) {
      for (const uint32_t line : *lines) ran.insert(flow.statement_line(line));
    }
    const bool call_ran = ran.contains(flow.statement_line(calls[depth].line));
    std::vector<Guard> guards = flow.guards(calls[depth].line, ran);
    // Where branches are observed, a condition that left no sign was never asked.
    const bool is_observed = !guards.empty() && ran.contains(guards[0].line) && calls[depth].origin == Origin::User &&
                             runner.trace.observed(trace::Observation::Branches);
    if (is_observed) std::erase_if(guards, [&](const Guard& guard) { return !ran.contains(guard.line); });
    if (!guards.empty()) {
      Branch branch = branch_from(runner, calls[depth], guards);
      branch.is_observed = is_observed;
      return branch;
    }
    if (call_ran && depth + 1 < calls.size() && calls[depth + 1].module != 0 &&
        calls[depth + 1].module != calls[depth].module)
      break;
  }
  const auto handler = ControlFlow(runner.code, calls[shared]).handler_around(calls[shared].line);
  return branch_from(runner, calls[shared], handler ? std::vector{*handler} : std::vector<Guard>());
}

}  // namespace gradblame
