#include <fmt/core.h>

#include "analyzer/expectations/judge.h"
#include "analyzer/text/wording.h"
#include "viz/ci/formats.h"
#include "viz/ci/phrases.h"
#include "viz/ci/repository.h"
#include "viz/formats.h"
#include "viz/plain_text.h"
#include "viz/text.h"

namespace gradblame {
namespace {

std::string fenced(const std::string& text) {
  std::string fence = "```";
  while (contains(text, fence)) fence += '`';
  return fmt::format("{0}text\n{1}{0}\n", fence, text);
}

std::string row_of(const JudgedFinding& judged) {
  const Finding& finding = judged.finding;
  const Frame* anchor = anchor_of(finding);
  const std::string place =
      anchor == nullptr
          ? ""
          : fmt::format("{}:{}", repository_path(judged.working_folder, anchor->file).string(), anchor->line);
  return fmt::format("| {} | {} | {} | {} |\n", name_of(finding.severity), markdown_escaped(name_of(finding.kind)),
                     markdown_escaped(place), markdown_escaped(finding.message));
}

const bool kMarkdownAdded = add_format("markdown", [](const Job& job, const Report& report, const RenderOptions&) {
  return render_markdown(listing_of(job, report));
});

}  // namespace

std::string render_markdown(const Verdict& verdict) {
  std::string rows, stories, notes;
  for (const JudgedFinding& judged : verdict.findings) {
    if (!is_in_front(verdict, judged)) continue;
    rows += row_of(judged);
    stories += "\n" + fenced(render_finding(judged.finding, Screen{}));
  }
  for (const auto& [label, sentence] : side_notes_of(verdict))
    notes += fmt::format("- **{}**: {}\n", markdown_escaped(label), markdown_escaped(sentence));
  const std::string scope = markdown_escaped(scope_of(verdict));
  return fmt::format("## gradblame: {}\n", markdown_escaped(headline_of(verdict))) +
         (scope.empty() ? "" : "\n" + scope + "\n") +
         (rows.empty() ? "" : "\n| Severity | Kind | Line | Finding |\n|---|---|---|---|\n" + rows) + stories +
         (notes.empty() ? "" : "\n" + notes);
}

}  // namespace gradblame
