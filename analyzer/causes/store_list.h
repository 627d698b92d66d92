// The statements that may keep a graph, weighed against what empties or bounds the things that they put it into.
#pragma once

#include <map>

#include "analyzer/causes/stores.h"

namespace gradblame {

// The weightiest first.
enum class StoreGrounds : uint8_t {
  Stored,
  HandedOn,
  Sometimes,  // It is stored, or emptied again, under a condition.
  Guessed,    // It is not known that the value has a graph, or that the call was made.
};

class StoreList {
 public:
  struct Candidate {
    Call call;
    uint32_t line;
    std::string container;  // The last name in it.
    StoreGrounds grounds;
    bool is_handed_on;
    std::string variable;
  };

  void add(Candidate candidate) { candidates_.push_back(std::move(candidate)); }
  void note_emptied(const std::string& container, bool in_each_step);
  void note_trimmed(const std::string& container) { note_emptied(container, true); }

  // Guesses are given only if there is nothing else.
  std::vector<GraphStore> ranked(const Process& process) const;

 private:
  std::vector<Candidate> candidates_;
  std::map<std::string, bool> emptied_in_each_step_;
};

}  // namespace gradblame
