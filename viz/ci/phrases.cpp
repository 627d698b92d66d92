#include "viz/ci/phrases.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "analyzer/text/wording.h"
#include "viz/text.h"

namespace gradblame {
namespace {

std::string tally_of(const Verdict& verdict) {
  std::map<Severity, uint64_t> counts;
  for (const JudgedFinding& judged : verdict.findings) {
    if (is_in_front(verdict, judged)) ++counts[judged.finding.severity];
  }
  return counts.empty() ? verdict.outcome ? "nothing unexpected" : "no findings" : severity_tally(counts);
}

// "gradblame.toml:3: the tagger reads token states only"
std::string excuse_of(const JudgedFinding& judged) {
  std::vector<std::string> excuses;
  for (const AllowedBy& allowance : judged.allowed_by)
    excuses.push_back(allowance.mention.brief() + (allowance.reason.empty() ? "" : ": " + allowance.reason));
  return join(excuses, "; ");
}

}  // namespace

bool is_in_front(const Verdict& verdict, const JudgedFinding& judged) {
  return judged.standing == Standing::Fails || !verdict.outcome;
}

std::string headline_of(const Verdict& verdict) {
  if (verdict.outcome == Outcome::CouldNotJudge) return "check could not judge this run, so it does not pass";
  std::string line = fmt::format("{} in {} on {}", tally_of(verdict), counted(verdict.backwards, "backward pass"),
                                 counted(verdict.ranks, "rank"));
  if (verdict.jobs.size() > 1) line += ", over " + counted(verdict.jobs.size(), "job");
  if (!verdict.outcome) return verdict.gaps.empty() ? line : line + ", but not everything could be judged";
  return fmt::format("check {}: {}", name_of(*verdict.outcome), line);
}

std::string scope_of(const Verdict& verdict) {
  return verdict.conclusion() == Outcome::Passed ? scope_sentences(verdict.checked, verdict.not_checked) : "";
}

std::string sentence_of(const JudgedGap& judged) {
  return judged.accepted ? judged.gap.message : judged.gap.with_remedy();
}

std::vector<std::string> paragraphs_of(const Finding& finding) {
  const auto placed = [](const std::string& label, const Site& site) {
    return site.location() != nullptr ? fmt::format("{}: {}", label, site.brief()) : label;
  };
  std::vector<std::string> paragraphs = {finding.message + ".", finding.context,
                                         placed(finding.cause.label, finding.cause.site)};
  for (const Evidence& evidence : finding.story) {
    if (evidence.site.location() != nullptr) paragraphs.push_back(placed(evidence.label, evidence.site));
  }
  paragraphs.insert(paragraphs.end(), finding.remarks.begin(), finding.remarks.end());
  for (const std::string& fix : finding.fixes) paragraphs.push_back("fix: " + fix);
  std::erase(paragraphs, "");
  return paragraphs;
}

std::vector<std::pair<std::string, std::string>> side_notes_of(const Verdict& verdict) {
  std::vector<std::pair<std::string, std::string>> notes;
  for (const JudgedFinding& judged : verdict.findings) {
    if (is_in_front(verdict, judged)) continue;
    const Finding& finding = judged.finding;
    const bool is_allowed = judged.standing == Standing::Allowed;
    notes.emplace_back(
        is_allowed ? fmt::format("allowed[{}]", name_of(finding.kind)) : finding.title(),
        fmt::format("{} ({})", finding.message, is_allowed ? excuse_of(judged) : finding.cause.site.brief()));
  }
  for (const UnusedAllowance& unused : verdict.unused)
    notes.emplace_back("unused allowance", unused.mention.brief() + ": " + unused.message);
  for (const JudgedGap& judged : verdict.gaps) {
    const bool is_acceptable = can_be_accepted(judged.gap.kind);
    const bool offers = is_acceptable && !judged.accepted && verdict.outcome == Outcome::CouldNotJudge;
    notes.emplace_back(
        judged.accepted ? "not judged, and accepted" : "not judged",
        sentence_of(judged) +
            (offers ? fmt::format(". To pass without it, set accept-not-judged = [\"{}\"]", name_of(judged.gap.kind))
                    : ""));
  }
  return notes;
}

}  // namespace gradblame
