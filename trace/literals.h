// The literals that embedded source keeps, since analysis needs them. Any other may be a credential.
#pragma once

#include <algorithm>
#include <cctype>
#include <string_view>

#include "trace/rank_names.h"

namespace gradblame::trace {

inline constexpr size_t kLongestSize = 5;  // In digits.

inline bool names_a_rank(std::string_view text) { return std::ranges::count(kRankVariables, text) > 0; }

// Of a dictionary, by which a value can be followed: one word that is neither long nor random.
inline bool may_be_key(std::string_view text) {
  constexpr size_t kLongestKey = 24;
  constexpr int kMostDigits = 3;
  const auto is_digit = [](unsigned char letter) { return std::isdigit(letter) != 0; };
  const auto is_in_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  return text.size() <= kLongestKey && std::ranges::all_of(text, is_in_word) &&
         std::ranges::count_if(text, is_digit) <= kMostDigits;
}

}  // namespace gradblame::trace
