// Makes one finding of one bug, however many rules, ranks and steps it shows in.
#pragma once

#include "analyzer/rules/rule.h"

namespace gradblame {

// Root cause first. Faults of one kind and cause on one line are merged, and those that follow from another are
// dropped.
std::vector<Finding> root_causes(const Job& job, std::vector<Fault> faults);

}  // namespace gradblame
