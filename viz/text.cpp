#include "viz/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "analyzer/text/wording.h"
#include "viz/formats.h"
#include "viz/patch.h"
#include "viz/places.h"
#include "viz/plain_text.h"

namespace gradblame {
namespace {

using namespace style;

void write_finding(Terminal& out, const Finding& finding, const Screen& screen) {
  const char* style = finding.severity == Severity::Error     ? kRed
                      : finding.severity == Severity::Warning ? kYellow
                                                              : kCyan;
  out.paragraph(finding.title() + ": ", style, finding.message, 2, kBold);
  if (!screen.shown.empty() && screen.shown.contains(gist_of(finding))) {
    const Site& site = finding.cause.site;
    out.paragraph("  ", nullptr,
                  "Shown above" + (site.location() != nullptr ? ": the cause is at " + site.brief() : "") + ".", 2);
    return;
  }
  if (!finding.context.empty()) out.paragraph("  ", nullptr, finding.context, 2);
  out.blank();
  PlaceWriter places(out);
  places.write(finding.cause.label, finding.cause.site, style, '^');
  for (const Trail& trail : finding.trails) out.trail(trail, style);
  for (const Evidence& evidence : finding.story) {
    if (evidence.site.location() == nullptr || finding.severity == Severity::Note) continue;
    out.blank();
    places.write_evidence(evidence);
  }
  if (!finding.remarks.empty() || !finding.fixes.empty()) out.blank();
  for (const std::string& remark : finding.remarks) out.paragraph("", nullptr, remark, 0);
  for (const std::string& fix : finding.fixes) out.paragraph("  fix: ", kGreen, fix, 7);
  if (!finding.edit) return;
  out.blank();
  out.paragraph("", nullptr, heading_of(*finding.edit) + ":", 0);
  for (const std::string& line : lines_of(*finding.edit))
    out.line("  " + line, line[line.find_first_of("+-")] == '+' ? kGreen : kRed);
}

const bool kTextAdded = add_format("text", [](const Job&, const Report& report, const RenderOptions& options) {
  return render_text(report, options.screen);
});

}  // namespace

std::string gist_of(const Finding& finding) {
  return printable(fmt::format("{} {} {} {} {}", finding.title(), finding.cause.site.brief(),
                               join(finding.parameters, " "), join(finding.fixes, " "),
                               finding.edit ? join(lines_of(*finding.edit), " ") : ""));
}

std::string severity_tally(const std::map<Severity, uint64_t>& counts) {
  std::string tally;
  for (const auto& [severity, count] : counts) tally += (tally.empty() ? "" : ", ") + counted(count, name_of(severity));
  return tally;
}

std::string summary_line(const Report& report) {
  std::map<Severity, uint64_t> counts;
  for (const Finding& each : report.findings) ++counts[each.severity];
  uint64_t backwards = 0;
  for (const RankSummary& rank : report.ranks) backwards = std::max(backwards, rank.backwards);
  const char* nothing = report.is_healthy() ? "no problems" : "no findings";
  std::string verdict =
      fmt::format("{} {} on {}", counts.empty() ? nothing : severity_tally(counts),
                  backwards == 0 ? "before any backward pass" : "in " + counted(backwards, "backward pass"),
                  counted(report.ranks.size(), "rank"));
  if (!report.not_judged.empty()) verdict += ", but not everything could be judged";
  return verdict;
}

std::string scope_sentences(const std::vector<std::string>& checked, const std::vector<std::string>& not_checked) {
  return fmt::format("Checked: {}.", join(checked, ", ")) +
         (not_checked.empty() ? "" : fmt::format(" Not checked: {}.", join(not_checked, "; ")));
}

std::string scope_of(const Report& report) {
  return report.is_clean() ? scope_sentences(report.checked, report.not_checked) : "";
}

std::string render_text(const Report& report, const Screen& screen) {
  Terminal out(screen);
  for (const Finding& finding : report.findings) {
    write_finding(out, finding, screen);
    out.blank();
  }
  for (const NotJudged& gap : report.not_judged) out.paragraph("not judged: ", kYellow, gap.with_remedy(), 2);
  if (report.has_problem())
    out.line(fmt::format("For the background, run `gradblame explain {}`.", name_of(report.findings[0].kind)), kFaint);
  const std::string scope = scope_of(report);
  out.paragraph("gradblame: ", kBold, summary_line(report) + (scope.empty() ? "" : ". " + scope), 2);
  return out.take();
}

std::string render_finding(const Finding& finding, const Screen& screen) {
  Terminal out(screen);
  write_finding(out, finding, screen);
  return out.take();
}

std::string render_whereabouts(const Report& report, const Screen& screen) {
  std::map<std::string, std::vector<const RankSummary*>> groups;
  for (const RankSummary& rank : report.ranks)
    groups[fmt::format("{} {} {}", name_of(rank.state), rank.collectives, rank.last_seen.brief())].push_back(&rank);
  Terminal out(screen);
  for (const auto& [key, members] : groups) {
    std::vector<int> ranks;
    for (const RankSummary* member : members) ranks.push_back(member->rank);
    const RankSummary& first = *members[0];
    PlaceWriter(out).write(fmt::format("{} ({}, after {} and {}){}", rank_phrase(ranks), name_of(first.state),
                                       counted(first.steps, "step"), counted(first.collectives, "collective"),
                                       first.last_seen.location() != nullptr ? ", last seen here" : ""),
                           first.last_seen, kBlue, '-');
  }
  return out.take();
}

}  // namespace gradblame
