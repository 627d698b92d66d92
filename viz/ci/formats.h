// A verdict for people, for a job summary, for code scanning and for GitHub's annotations.
#pragma once

#include <string>

#include "analyzer/expectations/verdict.h"
#include "viz/screen.h"

namespace gradblame {

std::string render_text(const Verdict& verdict, const Screen& screen);
std::string render_markdown(const Verdict& verdict);
std::string render_sarif(const Verdict& verdict);
std::string render_annotations(const Verdict& verdict);

}  // namespace gradblame
