// What grows by the same amount in each turn of a loop, such as an ordinal or a count, can be carried over many turns
// at once. A type lists those of its members in `kCounters`.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <type_traits>
#include <vector>

namespace gradblame {

// Adds to each counter of `value` what it gained from `from` to `to`, `turns` times. Containers that differ in size are
// left as they are.
template <class Value>
void advance(Value& value, const Value& from, const Value& to, uint64_t turns) {
  if constexpr (std::is_integral_v<Value>) {
    value += static_cast<Value>((to - from) * turns);
  } else if constexpr (requires { Value::kCounters; }) {
    std::apply([&](auto... member) { (advance(value.*member, from.*member, to.*member, turns), ...); },
               Value::kCounters);
  } else if constexpr (requires { value.second; }) {
    advance(value.second, from.second, to.second, turns);
  } else if (from.size() == value.size() && to.size() == value.size()) {
    auto earlier = from.begin(), later = to.begin();
    for (auto& each : value) advance(each, *earlier++, *later++, turns);
  }
}

// Whether the counters gained the same twice, and all else stayed as it was.
template <class Value>
bool is_steady(const Value& first, const Value& second, const Value& third) {
  Value forwards = second, backwards = second;
  advance(forwards, first, second, 1);
  advance(backwards, third, second, 1);
  return forwards == third && backwards == first;
}

}  // namespace gradblame
