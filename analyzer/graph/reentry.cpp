#include "analyzer/graph/reentry.h"

#include <algorithm>

#include "analyzer/control/control_flow.h"
#include "analyzer/lore/ops.h"
#include "analyzer/lore/python.h"

namespace gradblame {
namespace {

using syntax::Access;
using syntax::Expression;

// How many candidates are searched at each end, for the last lines that have an exit and for any others.
constexpr size_t kMostSearched = 8192, kFewestSearched = 64, kExitsSearchedInFull = 128;

// What holds the number, as it passes through one function after another.
class Holders {
 public:
  explicit Holders(Reentries::Reach& reach) : reach_(reach) {}

  // Follows it from `call` to the end of that function, and says whether the function returns it.
  bool follow(const Code& code, const Call& call, bool is_exit) {
    const auto statements = ControlFlow(code, call).statements_from(call.line);
    const std::vector<bool> received = std::exchange(returned_parts_, {});
    names_.clear();
    returns_ = call.is(FrameRole::Anonymous);
    for (const Statement* statement : statements) {
      is_first_ = statement == statements.front() || (statement->first <= call.line && !statement->value.calls.empty());
      if (!is_first_ && !holds(statement->value)) continue;
      reach_.spans.push_back({call.file_id, statement->first, statement->last, is_exit ? 0 : call.stack});
      pass_on(*statement, is_first_ ? received : std::vector<bool>());
      if (call.function.ends_with('>') && returns_) break;
    }
    return returns_;
  }

 private:
  bool holds(const Expression& value) const {
    return std::ranges::any_of(value.reads, [&](const Access& read) {
      if (is_first_ && python::gives_numbers(read.last_name())) return true;
      if (!read.key.empty() && !keys_.empty() && !keys_.contains(read.key)) return false;
      return names_.contains(read.variable) || reach_.is_read_by(read);
    });
  }

  // Which parts of a tuple hold it; empty if it is no tuple or that cannot be told.
  std::vector<bool> parts_holding(const Statement& statement, const std::vector<bool>& received) const {
    if (statement.parts.empty()) return received;
    std::vector<bool> holding;
    for (const Expression& part : statement.parts) holding.push_back(holds(part));
    return std::ranges::count(holding, true) > 0 ? holding : std::vector<bool>();
  }

  void add_target(const Access& target) {
    if (!target.key.empty()) keys_.insert(target.key);
    if (!target.last_name().empty())
      (target.attributes.empty() ? names_ : reach_.attributes).insert(target.last_name());
  }

  void pass_on(const Statement& statement, const std::vector<bool>& received) {
    using enum Statement::Type;
    for (const Expression& entry : statement.value.entries) {
      if (!entry.label.empty() && holds(entry)) keys_.insert(entry.label);
    }
    if (statement.is({Return, Yield})) {
      returns_ = true;
      returned_parts_ = parts_holding(statement, received);
    } else if (statement.is({For, Assignment})) {
      const std::vector<bool> holding =
          statement.type == For ? std::vector<bool>() : parts_holding(statement, received);
      for (size_t index = 0; index < statement.targets.size(); ++index) {
        if (holding.size() != statement.targets.size() || holding[index]) add_target(statement.targets[index]);
      }
    } else {
      for (const syntax::Invocation& call : statement.value.calls) {
        if (python::collects(call.function)) add_target(call.receiver);
      }
    }
  }

  Reentries::Reach& reach_;
  std::set<std::string> names_, keys_;
  std::vector<bool> returned_parts_;
  bool returns_ = false, is_first_ = false;
};

Reentries::Reach reach_of(const Code& code, StackId exit) {
  Reentries::Reach reach;
  Holders holders(reach);
  const std::vector<Call> calls = code.own_calls(exit);
  for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
    // What a training step returns to its framework beside the loss is for the log.
    if (call != calls.rbegin() && call->origin == Origin::Library && (call - 1)->origin == Origin::User) break;
    if (!holders.follow(code, *call, call == calls.rbegin())) break;
  }
  return reach;
}

bool sees(const Code& code, const Reentries::Reach& reach, StackId op) {
  for (const Call& call : code.own_calls(op)) {
    for (const auto& span : reach.spans) {
      if (span.file == call.file_id && span.first <= call.line && call.line <= span.last && span.own_call != call.stack)
        return true;
    }
    if (reach.attributes.empty()) continue;
    for (const Statement& statement : code.statements_at(call.stack)) {
      if (std::ranges::any_of(statement.value.reads, [&](const Access& read) { return reach.is_read_by(read); }))
        return true;
    }
  }
  return false;
}

}  // namespace

bool Reentries::Reach::is_read_by(const Access& read) const {
  return std::ranges::any_of(read.attributes, [&](const std::string& name) { return attributes.contains(name); });
}

void Reentries::add_candidate(NodeId leads_to_loss) {
  if (graph_.node(leads_to_loss).kind != Kind::BackwardBegin) candidates_.push_back(leads_to_loss);
}

Reentry Reentries::after(NodeId exit) {
  if (candidates_.empty()) return {};
  const Code& code = graph_.process().code;
  const auto [entry, is_new] = searches_.try_emplace(graph_.node(exit).stack);
  Search& search = entry->second;
  if (is_new) search.reach = reach_of(code, entry->first);
  const size_t most = searches_.size() <= kExitsSearchedInFull ? kMostSearched : kFewestSearched;
  for (; search.searched < candidates_.size(); ++search.searched) {
    // In a very long step, a number comes back soon after it left or where the loss is put together.
    if (search.searched >= most && candidates_.size() - search.searched > most)
      search.searched = candidates_.size() - most;
    const ValueNode& candidate = graph_.node(candidates_[search.searched]);
    if (candidate.stack == entry->first && !candidate.has(ops::WrapsNumbers) && candidate.barrier != Barrier::None)
      continue;
    const auto [known, is_unseen] = search.sees.try_emplace(candidate.stack);
    if (is_unseen) known->second = sees(code, search.reach, candidate.stack);
    if (known->second) search.found = candidates_[search.searched];
  }
  if (search.found != kNone) return {search.found};
  // torch.tensor(numbers) dispatches `empty` and `to` before its lift_fresh.
  constexpr ptrdiff_t kOpsThatMakeTensor = 3;
  const bool takes_numbers = std::any_of(
      candidates_.end() - std::min(kOpsThatMakeTensor, std::ssize(candidates_)), candidates_.end(), [&](NodeId id) {
        return graph_.node(id).has(ops::WrapsNumbers) && graph_.node(id).stack == graph_.node(candidates_.back()).stack;
      });
  return takes_numbers || search.reach.spans.empty() ? Reentry{candidates_.back(), true} : Reentry{};
}

}  // namespace gradblame
