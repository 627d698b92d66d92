// Each step's numbers, for programs. `report --format csv` is here too.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "analyzer/model/curves.h"

namespace gradblame {

nlohmann::ordered_json curves_json(const std::vector<Curve>& curves);

}  // namespace gradblame
