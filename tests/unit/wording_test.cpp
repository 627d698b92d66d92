#include "analyzer/text/wording.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <random>
#include <set>

#include "analyzer/text/name_patterns.h"

TEST_CASE("folded names stand for exactly the names that were folded") {
  std::mt19937 chance(3);
  for (int trial = 0; trial < 200; ++trial) {
    std::set<std::string> all;
    while (all.size() < 12) {
      std::string name;
      for (size_t depth = chance() % 3; depth > 0; --depth) name += std::vector{"a.", "ab.", "0.", "1."}[chance() % 4];
      all.insert(name + (chance() % 2 == 0 ? "weight" : "bias"));
    }
    std::vector<std::string> chosen;
    std::ranges::copy_if(all, std::back_inserter(chosen), [&](const std::string&) { return chance() % 4 != 0; });
    const std::vector<std::string> folded = gradblame::fold_names(chosen, {all.begin(), all.end()});
    for (const std::string& name : all) {
      const auto matches = [&](const std::string& glob) { return gradblame::NamePattern(glob).matches_whole(name); };
      CHECK(std::ranges::any_of(folded, matches) == (std::ranges::count(chosen, name) == 1));
    }
  }
}

TEST_CASE("a module all of whose parameters are chosen is folded") {
  const std::vector<std::string> all = {"a.bias", "a.weight", "ab.0.bias", "ab.0.weight", "ab.1.weight"};
  CHECK(gradblame::fold_names({all.begin(), all.begin() + 4}, all) == std::vector<std::string>{"a.*", "ab.0.*"});
}
