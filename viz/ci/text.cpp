#include "viz/text.h"

#include "viz/ci/formats.h"
#include "viz/ci/phrases.h"
#include "viz/plain_text.h"
#include "viz/terminal.h"

namespace gradblame {

std::string render_text(const Verdict& verdict, const Screen& screen) {
  std::string findings;
  for (const JudgedFinding& judged : verdict.findings) {
    if (!is_in_front(verdict, judged)) continue;
    if (verdict.jobs.size() > 1) findings += "In job " + printable(judged.job) + ":\n";
    findings += render_finding(judged.finding, screen) + "\n";
  }
  Terminal out(screen);
  for (const auto& [label, sentence] : side_notes_of(verdict)) out.paragraph(label + ": ", style::kBold, sentence, 2);
  const std::string scope = scope_of(verdict);
  out.paragraph("gradblame: ", verdict.outcome == Outcome::Passed ? style::kGreen : style::kRed,
                headline_of(verdict) + (scope.empty() ? "" : ". " + scope), 2);
  return findings + out.take();
}

}  // namespace gradblame
