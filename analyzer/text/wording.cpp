#include "analyzer/text/wording.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <set>

namespace gradblame {
namespace {

std::string number_ranges(std::vector<int> numbers, std::string_view separator) {
  std::sort(numbers.begin(), numbers.end());
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(std::to_string(numbers[first]) + (last > first ? "-" + std::to_string(numbers[last]) : ""));
  }
  return join(ranges, separator);
}

size_t shared_length(std::string_view one, std::string_view other) {
  return static_cast<size_t>(std::ranges::mismatch(one, other).in1 - one.begin());
}

// The shortest module path that has several parameters, all of them among the chosen. A name shares the most with
// its neighbours in sorted order, so only the nearest that are not chosen, around each run of chosen ones, matter.
std::map<std::string_view, std::string> fold_by_module(const std::set<std::string_view>& chosen,
                                                       const std::vector<std::string>& sorted) {
  std::map<std::string_view, std::string> folded;
  auto below = sorted.end(), above = sorted.begin();
  for (auto name = chosen.begin(); name != chosen.end(); ++name) {
    const auto place = std::lower_bound(sorted.begin(), sorted.end(), *name);
    if (place != sorted.begin() && !chosen.contains(place[-1])) below = place - 1;
    for (above = std::max(above, place); above != sorted.end() && chosen.contains(*above);) ++above;
    const auto shared_with = [&](auto other, auto none) { return other == none ? 0 : shared_length(*name, *other); };
    const size_t with_others = std::max(shared_with(below, sorted.end()), shared_with(above, sorted.end()));
    const size_t with_chosen =
        std::max(shared_with(name == chosen.begin() ? chosen.end() : std::prev(name), chosen.end()),
                 shared_with(std::next(name), chosen.end()));
    // The dot in `Net@train.py:32/` parts nothing.
    const size_t end = name->find_first_of("./", std::max(with_others, contains(*name, "@") ? name->find('/') : 0));
    folded[*name] = end < with_chosen ? std::string(name->substr(0, end + 1)) + "*" : std::string(*name);
  }
  return folded;
}

// The first component that is a number, as [begin, end).
std::pair<size_t, size_t> first_index(const std::string& name) {
  for (size_t begin = 0; begin < name.size();) {
    const size_t end = std::min(name.find('.', begin), name.size());
    if (end > begin && end - begin < 7 && name.find_first_not_of("0123456789", begin) >= end) return {begin, end};
    begin = end + 1;
  }
  return {0, 0};
}

bool is_identifier_letter(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

}  // namespace

std::string counted(uint64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : noun.ends_with("ss") ? "es" : "s");
}

std::string figure(double number) {
  constexpr double kLeastWhole = 99.95, kMostWhole = 1e6;
  if (!std::isfinite(number)) return std::isnan(number) ? "NaN" : number > 0 ? "Inf" : "-Inf";
  if (std::abs(number) >= kLeastWhole && std::abs(number) < kMostWhole) return fmt::format("{:.0f}", number);
  const std::string text = fmt::format("{:.3g}", number);
  return text.size() == 1 && number != 0 ? text + ".0" : text;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string joined;
  for (const std::string& part : parts) joined.append(&part == parts.data() ? "" : separator).append(part);
  return joined;
}

std::string listed(std::vector<std::string> parts, size_t most) {
  if (parts.size() > most) {
    const size_t hidden = parts.size() - most + 1;
    parts.resize(most - 1);
    parts.push_back(std::to_string(hidden) + " more");
  }
  if (parts.size() < 2) return join(parts, "");
  const std::string last = parts.back();
  parts.pop_back();
  return join(parts, ", ") + " and " + last;
}

std::string rank_phrase(std::vector<int> ranks) {
  const bool single = std::set(ranks.begin(), ranks.end()).size() == 1;
  return (single ? "rank " : "ranks ") + number_ranges(std::move(ranks), ", ");
}

NameFolder::NameFolder(std::vector<std::string> all_names) : sorted_(std::move(all_names)) {
  std::ranges::sort(sorted_);
}

std::vector<std::string> NameFolder::fold(const std::vector<std::string>& names) const {
  const auto by_module = fold_by_module({names.begin(), names.end()}, sorted_);
  std::vector<std::pair<std::string, std::string>> shapes;
  std::map<std::pair<std::string, std::string>, std::set<int>> indices;
  for (const std::string& name : names) {
    const std::string& folded = by_module.at(name);
    const auto [begin, end] = first_index(folded);
    const auto [entry, is_new] = indices.try_emplace({folded.substr(0, begin), folded.substr(end)});
    if (is_new) shapes.push_back(entry->first);
    if (end > begin) entry->second.insert(std::stoi(folded.substr(begin, end - begin)));
  }
  std::vector<std::string> folded;
  for (const auto& shape : shapes) {
    const std::set<int>& numbers = indices[shape];
    const std::string ranges = number_ranges({numbers.begin(), numbers.end()}, ",");
    folded.push_back(shape.first + (numbers.size() > 1 ? "{" + ranges + "}" : ranges) + shape.second);
  }
  return folded;
}

std::vector<Layer> layers_of(const std::vector<std::string>& names, size_t most) {
  constexpr size_t kDeepestName = 16;
  const auto first_parts = [](const std::string& name, size_t count) {
    size_t end = 0;
    while (count-- > 0 && end != std::string::npos) end = name.find('.', end + 1);
    return end == std::string::npos ? name : name.substr(0, end) + ".*";
  };
  std::vector<Layer> layers;
  for (size_t depth = kDeepestName; depth > 0; --depth) {
    std::map<std::string, size_t> places;
    layers.clear();
    for (size_t index = 0; index < names.size(); ++index) {
      const auto [place, is_new] = places.try_emplace(first_parts(names[index], depth), layers.size());
      if (is_new) layers.push_back({place->first, {}});
      layers[place->second].members.push_back(index);
    }
    if (layers.size() <= most) break;
  }
  return layers;
}

std::string drop_shared_modules(std::vector<std::string>& names) {
  if (names.size() < 2) return "";
  std::string shared = names[0];
  for (const std::string& name : names) shared.erase(std::ranges::mismatch(shared, name).in1, shared.end());
  shared.resize(shared.rfind('.') + 1);  // Empty if there is no dot.
  const bool leaves_number = std::isdigit(static_cast<unsigned char>(names[0][shared.size()])) != 0;
  if (leaves_number && shared.size() > 1) shared.resize(shared.rfind('.', shared.size() - 2) + 1);
  for (std::string& name : names) name.erase(0, shared.size());
  return shared;
}

std::string short_path(std::string_view path) {
  constexpr size_t kLongest = 160, kKeptAtEachEnd = 24;
  if (path.size() <= kLongest) return std::string(path);
  const size_t head = path.find('.', kKeptAtEachEnd), tail = path.rfind('.', path.size() - kKeptAtEachEnd);
  if (tail == std::string_view::npos || head >= tail) return std::string(path);
  return std::string(path.substr(0, head + 1)).append("\u2026").append(path.substr(tail));
}

std::string_view short_op_name(std::string_view name) {
  const size_t colons = name.rfind("::");
  return colons == std::string_view::npos ? name : name.substr(colons + 2);
}

std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(words.back().size() + 1, text.size()));
  }
  return words;
}

std::vector<std::string> split_lines(std::string_view text, std::string_view ends) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const size_t last = std::min(text.find_first_of(ends), text.size() - 1);
    const size_t size = last + (text.substr(last).starts_with("\r\n") ? 2 : 1);
    lines.emplace_back(text.substr(0, size));
    text.remove_prefix(size);
  }
  return lines;
}

std::string_view without_ending(std::string_view line) { return line.substr(0, line.find_last_not_of("\r\n") + 1); }

std::string first_sentence(std::string_view message) {
  constexpr size_t kLongest = 160;
  const size_t end = std::min({message.find('\n'), message.find(". "), message.size()});
  if (end > kLongest) return std::string(message.substr(0, std::min(message.rfind(' ', kLongest), kLongest))) + "...";
  return std::string(message.substr(0, end > 0 && message[end - 1] == '.' ? end - 1 : end));
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool mentions(std::string_view text, std::string_view word) {
  for (size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || !is_identifier_letter(text[at - 1])) && (end == text.size() || !is_identifier_letter(text[end])))
      return true;
  }
  return false;
}

}  // namespace gradblame
