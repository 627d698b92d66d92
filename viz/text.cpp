#include "viz/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "analyzer/wording.h"
#include "viz/formats.h"
#include "viz/plain_text.h"

namespace gradblame {
namespace {

constexpr size_t kLineWidth = 110;
constexpr uint32_t kLongestExcerpt = 4;
constexpr size_t kLongestSourceLine = 240;
constexpr const char *kBold = "1", *kRed = "1;31", *kYellow = "1;33", *kBlue = "1;34", *kGreen = "1;32",
                     *kCyan = "1;36";

class Page {
 public:
  explicit Page(bool colour) : colour_(colour) {}

  std::string take() { return std::move(text_); }
  void blank() { text_ += '\n'; }

  // Wrapped lines are indented by `hanging`.
  void paragraph(const std::string& lead, const char* lead_style, std::string_view body, size_t hanging,
                 const char* style = nullptr) {
    std::string line;
    size_t width = lead.size();
    text_ += paint(lead, lead_style);
    const std::string shown = printable(body);
    for (std::string_view rest = shown; !rest.empty();) {
      const std::string_view word = rest.substr(0, rest.find(' '));
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
      if (!line.empty() && width + 1 + display_width(word) > kLineWidth) {
        text_ += paint(std::exchange(line, {}), style) + "\n" + std::string(hanging, ' ');
        width = hanging;
      }
      width += display_width(word) + (line.empty() ? 0 : 1);
      line.append(line.empty() ? "" : " ").append(word);
    }
    text_ += paint(line, style) + "\n";
  }

  void finding(const Finding& finding) {
    const char* style = finding.severity == Severity::Error     ? kRed
                        : finding.severity == Severity::Warning ? kYellow
                                                                : kCyan;
    paragraph(fmt::format("{}[{}]: ", name_of(finding.severity), finding.kind), style, finding.message, 2, kBold);
    if (!finding.context.empty()) paragraph("  ", nullptr, finding.context, 2);
    blank();
    place(finding.cause.label, finding.cause.site, style, '^');
    for (const Trail& each : finding.trails) trail(each, style);
    for (const Evidence& evidence : finding.story) {
      if (evidence.site.location() == nullptr || finding.severity == Severity::Note) continue;
      blank();
      place(evidence.label, evidence.site, kBlue, '-');
    }
    if (!finding.remarks.empty() || !finding.fixes.empty()) blank();
    for (const std::string& remark : finding.remarks) paragraph("", nullptr, remark, 0);
    for (const std::string& fix : finding.fixes) paragraph("  fix: ", kGreen, fix, 7);
  }

  // A line in a library is shown with the user's own line that led to it.
  void place(const std::string& label, const Site& site, const char* style, char mark) {
    const Frame *location = site.location(), *own = site.user_frame();
    paragraph("", nullptr, label + (location != nullptr ? ":" : "."), 0);
    if (location != nullptr) excerpt(*location, "-->", style, mark);
    if (own != nullptr && own != location) excerpt(*own, ":::", kBlue, '-');
  }

  void summary(const Report& report) {
    for (const NotJudged& gap : report.not_judged) {
      paragraph("not judged: ", kYellow, gap.message + (gap.remedy.empty() ? "" : ". To judge it, " + gap.remedy), 2);
    }
    std::map<Severity, uint64_t> counts;
    for (const Finding& each : report.findings) ++counts[each.severity];
    std::vector<std::string> parts;
    for (const auto& [severity, count] : counts) parts.push_back(counted(count, name_of(severity)));
    uint64_t backwards = 0;
    for (const RankSummary& rank : report.ranks) backwards = std::max(backwards, rank.backwards);
    const bool failed = std::any_of(report.ranks.begin(), report.ranks.end(),
                                    [](const RankSummary& rank) { return rank.state == "failed"; });
    const std::string scope =
        fmt::format("{} on {}", counted(backwards, "backward"), counted(report.ranks.size(), "rank"));
    std::string verdict = fmt::format("{} in {}", join(parts, ", "), scope);
    if (parts.empty())
      verdict = fmt::format("{} in {}", report.not_judged.empty() && !failed ? "no problems" : "no findings", scope);
    if (!report.not_judged.empty()) verdict += ", but not everything could be judged";
    if (failed && !counts.contains(Severity::Error))
      verdict += "; the program's own error is not one that gradblame explains";
    paragraph("gradblame: ", kBold, verdict, 2);
  }

 private:
  std::string paint(const std::string& text, const char* style) const {
    return colour_ && style != nullptr && !text.empty() ? fmt::format("\x1b[{}m{}\x1b[0m", style, text) : text;
  }

  void excerpt(const Frame& frame, const char* arrow, const char* style, char mark) {
    const std::string place = frame.line == 0 ? frame.file : fmt::format("{}:{}", frame.file, frame.line);
    const std::string function = frame.function == "<module>" || frame.function.empty() ? "" : " in " + frame.function;
    const std::string module = frame.module.empty() ? "" : fmt::format(" (module {})", frame.module);
    const uint32_t last = std::min(std::max(frame.end_line, frame.line), frame.line + kLongestExcerpt - 1);
    const std::string margin(std::max<size_t>(std::to_string(last).size(), 2), ' ');
    text_ += margin + paint(arrow, kBlue) + " " + printable(place + function + module) + "\n";
    if (!frame.source.contains(frame.line)) return;
    text_ += margin + paint(" |", kBlue) + "\n";
    for (auto line = frame.source.find(frame.line); line != frame.source.end() && line->first <= last; ++line) {
      const std::string shortened =
          line->second.size() > kLongestSourceLine ? line->second.substr(0, kLongestSourceLine) + "..." : line->second;
      text_ += paint(fmt::format("{:>{}} |", line->first, margin.size()), kBlue) + " " + printable(shortened) + "\n";
    }
    const std::string_view source = frame.source.at(frame.line);
    if (frame.column == 0 || last != frame.line || frame.end_column <= frame.column ||
        frame.end_column > std::min(source.size(), kLongestSourceLine) + 1)
      return;
    const size_t indent = display_width(printable(source.substr(0, frame.column - 1)));
    const size_t length = display_width(printable(source.substr(frame.column - 1, frame.end_column - frame.column)));
    text_ +=
        margin + paint(" |", kBlue) + " " + std::string(indent, ' ') + paint(std::string(length, mark), style) + "\n";
  }

  void trail(const Trail& trail, const char* style) {
    text_ += paint("   = ", kBlue) + (trail.title.empty() ? "" : fmt::format("{:<11}", printable(trail.title) + ":"));
    for (size_t index = 0; index < trail.stations.size(); ++index) {
      if (index > 0) text_ += trail.cut_after == index - 1 ? paint(" -x- ", style) : " -> ";
      text_ += printable(trail.stations[index]);
    }
    blank();
  }

  bool colour_;
  std::string text_;
};

const bool kAdded = add_format("text", [](const Job&, const Report& report, const RenderOptions& options) {
  return render_text(report, options.colour);
});

}  // namespace

std::string render_text(const Report& report, bool colour) {
  Page page(colour);
  for (const Finding& finding : report.findings) {
    page.finding(finding);
    page.blank();
  }
  page.summary(report);
  return page.take();
}

std::string render_finding(const Finding& finding, bool colour) {
  Page page(colour);
  page.finding(finding);
  return page.take();
}

std::string render_whereabouts(const Report& report, bool colour) {
  std::map<std::string, std::vector<const RankSummary*>> groups;
  for (const RankSummary& rank : report.ranks)
    groups[fmt::format("{} {} {}", rank.state, rank.collectives, rank.last_seen.brief())].push_back(&rank);
  Page page(colour);
  for (const auto& [key, members] : groups) {
    std::vector<int> ranks;
    for (const RankSummary* member : members) ranks.push_back(member->rank);
    const RankSummary& first = *members[0];
    page.place(fmt::format("{} ({}, after {} and {}){}", rank_phrase(ranks), first.state, counted(first.steps, "step"),
                           counted(first.collectives, "collective"),
                           first.last_seen.location() != nullptr ? ", last seen here" : ""),
               first.last_seen, kBlue, '-');
  }
  return page.take();
}

}  // namespace gradblame
