// What `gradblame why` tells: everything that the trace knows about some parameters.
#pragma once

#include "analyzer/views/magnitudes.h"
#include "analyzer/views/step_ledger.h"

namespace gradblame {

// Parameters that fared alike.
struct ParameterStory {
  std::string subject;
  std::vector<Evidence> lines{};
  std::vector<std::string> parameters{};
};

struct ParameterStories {
  std::vector<ParameterStory> stories{};  // The worst off first.
  std::vector<std::string> untold{};      // Folded names of those that there was no room for.
  std::vector<StepLedger> ledgers{};
  Magnitudes magnitudes{};
};

// A module's path stands for all that is in it. Throws std::invalid_argument, with a suggestion, if nothing matches.
ParameterStories stories_of(const Job& job, const Report& report, const std::string& glob);

}  // namespace gradblame
