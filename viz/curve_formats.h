// Each step's numbers, for programs. `report --format csv` is here too.
#pragma once

#include "analyzer/model/curves.h"

namespace gradblame {

// As text, with a line for each column: a document in memory would take ten times as much for a long run.
std::string curves_json(const std::vector<Curve>& curves);

}  // namespace gradblame
