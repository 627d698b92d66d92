// The report as one page that needs no other file. Its HTML, CSS and JavaScript are in viz/page/.
#pragma once

#include <string>
#include <string_view>

#include "analyzer/model/job.h"
#include "analyzer/report/finding.h"

namespace gradblame {

// Near the start of every page.
inline constexpr std::string_view kPageSignature = R"(<meta name="generator" content="gradblame">)";

std::string render_html(const Job& job, const Report& report);

// A file of viz/page/, with these pieces of markup in the places that it has for them.
std::string filled_page(const std::string& file, std::map<std::string, std::string> values);

}  // namespace gradblame
