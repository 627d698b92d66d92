// GitHub Actions' workflow commands, which put a message beside a line of a pull request.
#include <fmt/core.h>

#include "viz/ci/formats.h"
#include "viz/ci/phrases.h"
#include "viz/ci/repository.h"
#include "viz/plain_text.h"

namespace gradblame {
namespace {

std::string workflow_escaped(std::string_view text, std::string_view special = "%") {
  std::string shown;
  for (const char letter : printable(text))
    shown +=
        special.find(letter) != std::string_view::npos ? fmt::format("%{:02X}", int{letter}) : std::string(1, letter);
  return shown;
}

std::string place_of(const std::string& folder, const std::string& file, uint32_t line) {
  if (file.empty() || line == 0) return {};
  return fmt::format("file={},line={},", workflow_escaped(repository_path(folder, file).string(), "%:,"), line);
}

std::string command(const char* level, const std::string& place, const std::string& title,
                    const std::vector<std::string>& paragraphs) {
  std::string message;
  for (const std::string& paragraph : paragraphs)
    message += (message.empty() ? "" : "%0A") + workflow_escaped(paragraph);
  return fmt::format("::{} {}title={}::{}\n", level, place, workflow_escaped("gradblame " + title, "%:,"), message);
}

}  // namespace

// Whatever makes the check fail is an error to GitHub, whatever its severity.
std::string render_annotations(const Verdict& verdict) {
  std::string text;
  // First, because GitHub shows only ten errors.
  for (const JudgedGap& judged : verdict.gaps) {
    if (!judged.accepted) text += command("error", "", "could not judge", {sentence_of(judged)});
  }
  for (const JudgedFinding& judged : verdict.findings) {
    const Finding& finding = judged.finding;
    const bool fails = judged.standing == Standing::Fails;
    if (!fails && (judged.standing == Standing::Allowed || finding.severity == Severity::Note)) continue;
    const Frame* anchor = anchor_of(finding);
    text += command(fails ? "error" : "warning",
                    anchor != nullptr ? place_of(judged.working_folder, anchor->file, anchor->line) : "",
                    finding.title(), paragraphs_of(finding));
  }
  for (const auto& [mention, message] : verdict.unused) {
    text += command("warning", place_of(std::filesystem::current_path().string(), mention.file, mention.line),
                    "unused allowance", {message});
  }
  return text;
}

}  // namespace gradblame
