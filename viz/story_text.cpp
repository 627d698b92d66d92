#include "viz/story_text.h"

#include <fmt/core.h>

#include <array>
#include <cmath>

#include "analyzer/text/wording.h"
#include "viz/plain_text.h"
#include "viz/terminal.h"

namespace gradblame {
namespace {

constexpr size_t kIndent = 12, kLongestQuote = 110, kMostUntoldNames = 6, kLongestLayerName = 48;

void quote(Terminal& out, const Frame& frame) {
  std::string source;
  if (frame.source.contains(frame.line)) {
    const MarkedLine line = marked_line(frame, frame.line);
    source = line.before + line.marked + line.after;
    source = " | " + clipped(source.erase(0, source.find_first_not_of(' ')), kLongestQuote);
  }
  out.line(std::string(kIndent + 2, ' ') + Site{{frame}}.brief() + source, style::kFaint);
}

void draw_grid(Terminal& out, const StepLedger& ledger) {
  size_t left = std::string_view("backward").size(), width = 0;
  for (const std::string& column : ledger.columns) width = std::max(width, column.size());
  for (const StepLedger::Row& row : ledger.rows) {
    left = std::max(left, row.ranks.size());
    for (const StepLedger::Cell& cell : row.cells) width = std::max(width, cell.weight.size());
  }
  std::string head = fmt::format("  {:<{}}", "backward", left);
  for (const std::string& column : ledger.columns) head += fmt::format("  {:>{}}", column, width);
  out.line(head, style::kFaint);
  for (const StepLedger::Row& row : ledger.rows) {
    std::string line = fmt::format("  {:<{}}", row.ranks, left);
    for (const StepLedger::Cell& cell : row.cells) line += fmt::format("  {:>{}}", cell.weight, width);
    out.line(line);
  }
}

void draw(Terminal& out, const StepLedger& ledger) {
  out.blank();
  out.paragraph("", nullptr, ledger.title, 2, style::kBold);
  out.paragraph("  ", nullptr, ledger.summary, 2);
  if (ledger.rows.size() * ledger.columns.size() > 1) draw_grid(out, ledger);
  for (const StepLedger::Link& link : ledger.chain) {
    out.paragraph(fmt::format("  {:<{}} ", link.factor, kIndent - 3), style::kBlue, link.label, kIndent);
    const Frame* own = link.site.user_frame();
    if (link.site.location() != nullptr) quote(out, *link.site.location());
    if (own != nullptr && own != link.site.location()) quote(out, *own);
  }
}

std::string size_of(int cell) {
  if (cell == Magnitudes::kZero) return "0";
  return cell == Magnitudes::kNonFinite ? "NaN or Inf" : fmt::format("{:.0e}", std::ldexp(1.0, cell));
}

// One bar for each sample, on one logarithmic scale for all rows.
void draw(Terminal& out, const Magnitudes& magnitudes) {
  static constexpr std::array kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr int kLevels = kBars.size();
  int least = Magnitudes::kNonFinite, most = Magnitudes::kZero;
  size_t width = std::string_view("step").size();
  std::vector<std::string> labels;
  for (const Magnitudes::Row& row : magnitudes.rows) labels.push_back(printable(row.label));
  const bool are_long =
      std::ranges::any_of(labels, [](const std::string& each) { return each.size() > kLongestLayerName; });
  const std::string shared = are_long ? drop_shared_modules(labels) : "";
  for (const std::string& label : labels) width = std::max(width, display_width(label));
  for (const Magnitudes::Row& row : magnitudes.rows) {
    for (const int cell : row.cells) {
      if (cell <= Magnitudes::kZero || cell == Magnitudes::kNonFinite) continue;
      least = std::min(least, cell);
      most = std::max(most, cell);
    }
  }
  least = std::min(least, most - kLevels + 1);
  const auto bar = [&](int cell) {
    if (cell <= Magnitudes::kZero) return cell == Magnitudes::kZero ? "0" : " ";
    return cell == Magnitudes::kNonFinite
               ? "!"
               : kBars.at(static_cast<size_t>((cell - least) * kLevels / (most - least + 1)));
  };
  out.blank();
  out.paragraph("", nullptr, "Largest entry of the gradient" + (shared.empty() ? "" : ", in " + shared + "*"), 2,
                style::kBold);
  std::string axis;
  for (size_t column = 0; column < magnitudes.steps.size(); ++column) {
    if (column > 0 && axis.size() >= 2 * column) continue;
    axis.resize(2 * column, ' ');
    axis += std::to_string(magnitudes.steps[column]);
  }
  out.line(fmt::format("  {:<{}}  {}", "step", width, axis), style::kFaint);
  for (size_t index = 0; const Magnitudes::Row& row : magnitudes.rows) {
    std::string bars, last;
    for (const int cell : row.cells) {
      bars.append(bar(cell)).append(" ");
      if (cell != Magnitudes::kNoSample) last = size_of(cell);
    }
    out.line(fmt::format("  {:<{}}  {} {}", labels[index++], width, bars, last));
  }
  const std::string scale =
      most > Magnitudes::kZero ? fmt::format("▁ is {} and █ is {}; ", size_of(least), size_of(most)) : "";
  out.paragraph("  ", nullptr, scale + "0 is exactly zero, and ! is NaN or Inf. The number is the last sample.", 2,
                style::kFaint);
  out.paragraph("  ", nullptr, Magnitudes::kWhichGradient, 2, style::kFaint);
}

}  // namespace

std::string render_stories(const ParameterStories& stories, const Screen& screen) {
  Terminal out(screen);
  for (const ParameterStory& story : stories.stories) {
    if (&story != stories.stories.data()) out.blank();
    out.paragraph("", nullptr, story.subject, 2, style::kBold);
    const Evidence* previous = nullptr;
    for (const Evidence& line : story.lines) {
      const bool is_bad = line.role == Role::Cut || line.role == Role::Finding;
      const bool continues = previous != nullptr && previous->role == line.role;
      if (!continues || previous->label != line.label || line.site.location() == nullptr) {
        out.paragraph(fmt::format("  {:<{}}", continues ? "" : name_of(line.role), kIndent - 2),
                      is_bad ? style::kRed : style::kBlue, line.label, kIndent);
      }
      previous = &line;
      if (line.site.location() != nullptr) quote(out, *line.site.location());
      const Frame* own = line.site.user_frame();
      if (own != nullptr && own != line.site.location() && line.role != Role::Made && line.role != Role::Read)
        quote(out, *own);
    }
  }
  for (const StepLedger& ledger : stories.ledgers) draw(out, ledger);
  if (!stories.magnitudes.rows.empty()) draw(out, stories.magnitudes);
  if (stories.untold.empty()) return out.take();
  out.blank();
  out.paragraph(
      "", nullptr,
      "These match too, and fared otherwise; ask for them by name: " + listed(stories.untold, kMostUntoldNames), 2);
  return out.take();
}

}  // namespace gradblame
