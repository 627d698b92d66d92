// The report for programs. Fields are only ever added; docs/schemas/ describes each of them.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "analyzer/expectations/verdict.h"

namespace gradblame {

std::string render_json(const Verdict& verdict);

// Indented ASCII with a last line end. Bytes that are no UTF-8 are replaced.
std::string json_text(const nlohmann::ordered_json& json);
nlohmann::ordered_json with_site(nlohmann::ordered_json json, const Site& site);  // Its location and its stack.

}  // namespace gradblame
