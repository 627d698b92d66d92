// Gathers the parts of a Flow into few enough boxes to be read.
#pragma once

#include "analyzer/views/flow.h"

namespace gradblame {

using Opened = std::set<PartId>;  // Module calls that stand apart from their like, with their inside shown.

struct Folding {
  struct Bundle {
    enum class Type : uint8_t { Ops, Module, Repeat, Others };
    Type type = Type::Ops;
    std::vector<PartId> parts{};  // Siblings.
  };

  std::map<PartId, Bundle> bundles;  // By one of their parts, as are the links.
  Links links;
};

// Opens the way to every mark, then what holds harmed parameters, then the largest modules, while there is room.
Opened opened_at_first(const Flow& flow);

// Leaves out as much of the detail as it takes to have about `most` boxes.
Folding fold(const Flow& flow, const Opened& opened, size_t most);

Folding fold_nothing(const Flow& flow);

// What to open to see more of it; empty if there is no more.
std::vector<PartId> parts_that_unfold(const Flow& flow, const Folding::Bundle& bundle);

}  // namespace gradblame
