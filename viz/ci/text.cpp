#include "viz/text.h"

#include <fmt/core.h>

#include "analyzer/text/wording.h"
#include "viz/ci/formats.h"
#include "viz/ci/phrases.h"
#include "viz/plain_text.h"

namespace gradblame {
namespace {

std::string labelled(const std::string& label, const std::string& sentence, const char* style, const Screen& screen) {
  const std::string lead = screen.colour ? fmt::format("\x1b[{}m{}:\x1b[0m ", style, label) : label + ": ";
  return lead + join(wrapped(printable(sentence), screen.width - 2, label.size()), "\n  ") + "\n";
}

}  // namespace

std::string render_text(const Verdict& verdict, const Screen& screen) {
  std::string text;
  for (const JudgedFinding& judged : verdict.findings) {
    if (!is_in_front(verdict, judged)) continue;
    if (verdict.jobs.size() > 1) text += fmt::format("In job {}:\n", printable(judged.job));
    text += render_finding(judged.finding, screen) + "\n";
  }
  for (const auto& [label, sentence] : side_notes_of(verdict)) text += labelled(label, sentence, "1", screen);
  const char* style = verdict.outcome == Outcome::Passed ? "1;32" : "1;31";
  const std::string scope = scope_of(verdict);
  return text + labelled("gradblame", headline_of(verdict) + (scope.empty() ? "" : ". " + scope), style, screen);
}

}  // namespace gradblame
