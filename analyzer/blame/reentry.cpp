#include "analyzer/blame/reentry.h"

#include <algorithm>
#include <array>

#include "analyzer/blame/control_flow.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

using Text = std::string_view;
constexpr size_t kEnd = Text::npos;
// How many candidates are searched at each end, for the last lines that have an exit and for any others.
constexpr size_t kMostSearched = 8192, kFewestSearched = 64, kExitsSearchedInFull = 128;
constexpr std::array<Text, 5> kExitWords = {".item", ".numpy(", ".tolist(", "float(", "np."};
constexpr std::array<Text, 6> kCollectors = {".append(", ".extend(", ".update(", ".insert(", ".add(", ".push_back("};

// The first place outside brackets where `wanted` holds.
template <class Wanted>
size_t find_outside_brackets(Text text, Wanted wanted) {
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (depth == 0 && wanted(at)) return at;
    depth +=
        static_cast<int>(contains("([{", text.substr(at, 1))) - static_cast<int>(contains(")]}", text.substr(at, 1)));
  }
  return kEnd;
}

std::vector<Text> split_tuple(Text text) {
  std::vector<Text> parts;
  for (size_t comma = 0; comma != kEnd; text.remove_prefix(comma == kEnd ? text.size() : comma + 1)) {
    comma = find_outside_brackets(text, [&](size_t at) { return text[at] == ','; });
    parts.push_back(text.substr(0, comma));
  }
  return parts;
}

size_t find_assignment(Text text) {
  return find_outside_brackets(text, [&](size_t at) {
    return at > 0 && text[at] == '=' && !text.substr(at).starts_with("==") && !contains("=!<>", text.substr(at - 1, 1));
  });
}

Text name_at(Text text, size_t at) {
  size_t end = at;
  while (end < text.size() && is_name_letter(text[end])) ++end;
  return text.substr(at, end - at);
}

// What holds the number, as it passes through one function after another.
class Holders {
 public:
  explicit Holders(Reentries::Reach& reach) : reach_(reach) {}

  // Follows it from `call` to the end of that function, and says whether the function returns it.
  bool follow(const Code& code, const Call& call, bool is_exit) {
    const ControlFlow& flow = ControlFlow::of(code, call);
    const auto statements = flow.statements_from(call.line);
    const std::vector<bool> received = std::exchange(returned_parts_, {});
    names_.clear();
    returns_ = call.function.ends_with('>') && !call.function.ends_with("<module>");  // A lambda or a comprehension.
    for (const ControlFlow::Statement* statement : statements) {
      is_first_ = statement == statements.front();
      if (!is_first_ && !holds(statement->text)) continue;
      reach_.spans.push_back({call.file_id, statement->first, statement->last, is_exit ? 0 : call.stack});
      pass_on(statement->text, is_first_ ? received : std::vector<bool>());
      if (call.function.ends_with('>') && returns_) break;
    }
    return returns_;
  }

 private:
  bool holds(Text text) const {
    for (size_t at = 0; at < text.size(); ++at) {
      const Text name = name_at(text, at);
      if (name.empty()) continue;
      const bool is_attribute = at > 0 && text[at - 1] == '.';
      at += name.size();
      const Text rest = text.substr(at);
      const bool is_other_key =
          rest.starts_with("[\"") && !keys_.empty() && !keys_.contains(std::string(name_at(rest, 2)));
      if (!is_other_key && (is_attribute ? reach_.attributes : names_).contains(std::string(name))) return true;
    }
    return is_first_ &&
           std::any_of(kExitWords.begin(), kExitWords.end(), [&](Text word) { return contains(text, word); });
  }

  // Which parts of a tuple hold it; empty if it is no tuple or that cannot be told.
  std::vector<bool> parts_holding(Text value, const std::vector<bool>& received) const {
    const std::vector<Text> parts = split_tuple(value);
    if (parts.size() == 1) return received;
    std::vector<bool> holding(parts.size());
    std::transform(parts.begin(), parts.end(), holding.begin(), [&](Text part) { return holds(part); });
    return std::find(holding.begin(), holding.end(), true) != holding.end() ? holding : std::vector<bool>();
  }

  void note_keys(Text text) {
    for (size_t colon = text.find("\":"); colon != kEnd && colon > 0; colon = text.find("\":", colon + 1)) {
      if (holds(split_tuple(text.substr(colon + 2))[0])) keys_.emplace(name_at(text, text.rfind('"', colon - 1) + 1));
    }
  }

  void add_target(Text target) {
    if (const size_t key = target.find("[\""); key != kEnd) keys_.emplace(name_at(target, key + 2));
    target = target.substr(0, std::min(target.find('['), target.find(": ")));
    while (!target.empty() && !is_name_letter(target.back())) target.remove_suffix(1);
    size_t first = target.size();
    while (first > 0 && is_name_letter(target[first - 1])) --first;
    (first > 0 && target[first - 1] == '.' ? reach_.attributes : names_).emplace(target.substr(first));
  }

  void pass_on(Text text, const std::vector<bool>& received) {
    note_keys(text);
    if (const Text word = name_at(text, 0); word == "return" || word == "yield") {
      returns_ = true;
      returned_parts_ = parts_holding(text.substr(word.size()), received);
    } else if (word == "for") {
      for (const Text target : split_tuple(text.substr(0, text.find(" in ")))) add_target(target);
    } else if (const size_t sign = find_assignment(text); sign != kEnd) {
      const std::vector<Text> targets = split_tuple(text.substr(0, sign));
      const std::vector<bool> holding = parts_holding(text.substr(sign + 1), received);
      for (size_t index = 0; index < targets.size(); ++index) {
        if (holding.size() != targets.size() || holding[index]) add_target(targets[index]);
      }
    } else {
      for (const Text collector : kCollectors) {
        if (contains(text, collector)) add_target(text.substr(0, text.find(collector)));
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
    const std::string source = reach.attributes.empty() ? "" : code.source_of(call.stack);
    for (const std::string& attribute : reach.attributes) {
      if (contains(source, "." + attribute) && mentions(source, attribute)) return true;
    }
  }
  return false;
}

}  // namespace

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
    if (candidate.stack == entry->first && candidate.name != "lift_fresh" && candidate.barrier != Barrier::None)
      continue;
    const auto [known, is_unseen] = search.sees.try_emplace(candidate.stack);
    if (is_unseen) known->second = sees(code, search.reach, candidate.stack);
    if (known->second) search.found = candidates_[search.searched];
  }
  if (search.found != kNone) return {search.found};
  // torch.tensor(numbers) dispatches `empty` and `to` before its lift_fresh.
  const bool takes_numbers = std::any_of(
      candidates_.end() - std::min<ptrdiff_t>(3, std::ssize(candidates_)), candidates_.end(), [&](NodeId id) {
        return graph_.node(id).name == "lift_fresh" && graph_.node(id).stack == graph_.node(candidates_.back()).stack;
      });
  return takes_numbers || search.reach.spans.empty() ? Reentry{candidates_.back(), true} : Reentry{};
}

}  // namespace gradblame
