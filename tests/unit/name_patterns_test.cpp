#include "analyzer/text/name_patterns.h"

#include <doctest/doctest.h>
#include <fnmatch.h>

#include <algorithm>
#include <random>

#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

std::string random_text(std::mt19937& random, std::string_view letters) {
  std::string text(random() % 7, ' ');
  for (char& letter : text) letter = letters[random() % letters.size()];
  return text;
}

TEST_CASE("stars and question marks match as they do for fnmatch") {
  std::mt19937 random(1);
  for (int round = 0; round < 20000; ++round) {
    const std::string glob = random_text(random, "ab.*?"), name = random_text(random, "ab.");
    REQUIRE_MESSAGE(NamePattern(glob).matches(name) == (fnmatch(glob.c_str(), name.c_str(), 0) == 0), glob, " ", name);
  }
}

TEST_CASE("a literal pattern matches its name and no other") {
  std::mt19937 random(2);
  for (int round = 0; round < 20000; ++round) {
    const std::string name = random_text(random, "1*?{}\\["), other = random_text(random, "1*?{}\\[");
    const NamePattern pattern(literal_pattern(name));
    REQUIRE(pattern.matches(name));
    REQUIRE(pattern.matches(other) == (other == name));
  }
}

TEST_CASE("the folded names of a report match the parameters that they stand for") {
  std::mt19937 random(3);
  for (int round = 0; round < 200; ++round) {
    std::vector<std::string> all, chosen;
    for (int layer = 0; layer < 13; ++layer) {
      for (const char* leaf : {".gate.weight", ".gate.bias", ".norm.weight"}) {
        all.push_back("layers." + std::to_string(layer) + leaf);
        if (random() % 3 != 0) chosen.push_back(all.back());
      }
    }
    const std::vector<std::string> folded = fold_names(chosen, all);
    std::erase_if(all, [&](const std::string& name) {
      return std::none_of(folded.begin(), folded.end(),
                          [&](const std::string& glob) { return NamePattern(glob).matches(name); });
    });
    REQUIRE(all == chosen);
  }
}

TEST_CASE("a name matches with or without its model's class and line") {
  CHECK(NamePattern("head.*").matches("Net@train.py:32/head.weight"));
  CHECK(NamePattern("Net@train.py:*/head.weight").matches("Net@train.py:32/head.weight"));
  CHECK_FALSE(NamePattern("Teacher@*").matches("Net@train.py:32/head.weight"));
}

TEST_CASE("a pattern that matches nothing gets the nearest that does") {
  const std::vector<std::string> names = {"bert.pooler.dense.weight", "bert.encoder.weight", "head.bias"};
  CHECK(suggest_pattern("bert.pooler", names) == "bert.pooler.*");
  CHECK(suggest_pattern("pooler.*", names) == "*.pooler.*");
  CHECK(suggest_pattern("module.head.*", names) == "head.*");
  CHECK(suggest_pattern("bert.poller.*", names) == "bert.pooler.*");
  CHECK(suggest_pattern("discriminator.*", names).empty());
}

}  // namespace
}  // namespace gradblame
