// The report for programs. Fields are only ever added.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "analyzer/finding.h"

namespace gradblame {

nlohmann::ordered_json report_json(const Report& report);
std::string render_json(const Report& report);

}  // namespace gradblame
