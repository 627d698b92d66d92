#include "viz/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "analyzer/lore/frames.h"
#include "analyzer/text/wording.h"
#include "viz/formats.h"
#include "viz/patch.h"
#include "viz/terminal.h"

namespace gradblame {
namespace {

using namespace style;

bool is_same_place(const Frame& one, const Frame& other) {
  return one.file == other.file && one.line == other.line && one.column == other.column &&
         one.function == other.function;
}

// A line in a library, or in a plain function, is shown with the user's own line that led to it.
const Frame* caller_worth_showing(const Site& site) {
  const Frame* location = site.location();
  if (location != site.user_frame()) return site.user_frame();
  const Frame* caller = location + 1;
  const bool is_helper = location->function.find_first_of(".<:") == std::string::npos && location->module.empty();
  if (!is_helper || caller == site.stack.data() + site.stack.size() || caller->origin != Origin::User) return nullptr;
  const bool delegates = caller->function.ends_with("." + location->function);  // A method, to its namesake.
  return delegates || has_role(*caller, FrameRole::TopLevel) ? nullptr : caller;
}

void write_place(Terminal& out, const std::string& label, const Site& site, const char* style, char mark) {
  const Frame* location = site.location();
  out.paragraph("", nullptr, label + (location != nullptr ? ":" : "."), 0);
  if (location == nullptr) return;
  out.excerpt(*location, "-->", style, mark);
  if (const Frame* caller = caller_worth_showing(site)) out.excerpt(*caller, ":::", kBlue, '-');
}

// A line that has just been shown is not shown again; where it was called from is, if that differs.
void write_evidence(Terminal& out, const Evidence& evidence, const std::vector<const Site*>& shown) {
  const Frame* location = evidence.site.location();
  const auto same = std::find_if(shown.rbegin(), shown.rend(), [&](const Site* site) {
    return site->location() != nullptr && is_same_place(*site->location(), *location);
  });
  if (same == shown.rend()) return write_place(out, evidence.label, evidence.site, kBlue, '-');
  const Frame *end = evidence.site.stack.data() + evidence.site.stack.size(), *other = (*same)->location();
  const Frame* differs =
      std::mismatch(location, end, other, (*same)->stack.data() + (*same)->stack.size(), is_same_place).first;
  if (differs == end || differs->origin == Origin::Torch)
    return out.paragraph("", nullptr, fmt::format("{}: {}, as above.", evidence.label, Site{{*location}}.brief()), 0);
  out.paragraph("", nullptr, fmt::format("{}: {} again, called from", evidence.label, Site{{*location}}.brief()), 0);
  out.excerpt(*differs, ":::", kBlue, '-');
}

void write_finding(Terminal& out, const Finding& finding) {
  const char* style = finding.severity == Severity::Error     ? kRed
                      : finding.severity == Severity::Warning ? kYellow
                                                              : kCyan;
  out.paragraph(fmt::format("{}[{}]: ", name_of(finding.severity), name_of(finding.kind)), style, finding.message, 2,
                kBold);
  if (!finding.context.empty()) out.paragraph("  ", nullptr, finding.context, 2);
  out.blank();
  write_place(out, finding.cause.label, finding.cause.site, style, '^');
  for (const Trail& trail : finding.trails) out.trail(trail, style);
  std::vector<const Site*> shown{&finding.cause.site};
  for (const Evidence& evidence : finding.story) {
    if (evidence.site.location() == nullptr || finding.severity == Severity::Note) continue;
    out.blank();
    write_evidence(out, evidence, shown);
    shown.push_back(&evidence.site);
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
  std::string verdict = fmt::format("{} {} on {}", counts.empty() ? nothing : severity_tally(counts),
                                    backwards == 0 ? "before any backward" : "in " + counted(backwards, "backward"),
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
    write_finding(out, finding);
    out.blank();
  }
  for (const NotJudged& gap : report.not_judged)
    out.paragraph("not judged: ", kYellow, gap.message + (gap.remedy.empty() ? "" : ". To judge it, " + gap.remedy), 2);
  if (report.has_problem())
    out.line(fmt::format("For the background, run `gradblame explain {}`.", name_of(report.findings[0].kind)), kFaint);
  const std::string scope = scope_of(report);
  out.paragraph("gradblame: ", kBold, summary_line(report) + (scope.empty() ? "" : ". " + scope), 2);
  return out.take();
}

std::string render_finding(const Finding& finding, const Screen& screen) {
  Terminal out(screen);
  write_finding(out, finding);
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
    write_place(out,
                fmt::format("{} ({}, after {} and {}){}", rank_phrase(ranks), name_of(first.state),
                            counted(first.steps, "step"), counted(first.collectives, "collective"),
                            first.last_seen.location() != nullptr ? ", last seen here" : ""),
                first.last_seen, kBlue, '-');
  }
  return out.take();
}

}  // namespace gradblame
