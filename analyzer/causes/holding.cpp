#include "analyzer/causes/holding.h"

#include <algorithm>
#include <optional>

namespace gradblame {

void Holding::put(Holding part, const std::string& under) {
  graph = std::max(graph, part.graph);
  is_container = true;
  // Two levels tell `loss, {"accuracy": number}` apart, and keep a value that is put into itself from doubling.
  for (Holding& inner : part.parts) inner.parts.clear();
  part.label = under;
  parts.push_back(std::move(part));
}

Holding Holding::part(const std::string& key) const {
  std::optional<Holding> found;
  for (const Holding& each : parts) {
    if (!key.empty() && each.label == key) found = each;
  }
  if (found) return *found;
  for (const Holding& each : parts) {
    if (key.empty() || each.label.empty()) found = found ? found->or_else(each) : each;
  }
  if (found) return key.empty() ? *found : found->in_doubt();
  const Holding unknown{.graph = graph, .is_fresh = is_fresh, .is_one_of_many = is_one_of_many};
  return key.empty() ? unknown : unknown.in_doubt();
}

Holding Holding::or_else(const Holding& other) const {
  Holding either = other.graph > graph ? other : *this;
  either.is_fresh = is_fresh && other.is_fresh;
  return either;
}

Holding Holding::in_doubt() const {
  Holding doubted = *this;
  doubted.graph = std::min(graph, HoldsGraph::Perhaps);
  for (Holding& each : doubted.parts) each = each.in_doubt();
  return doubted;
}

}  // namespace gradblame
