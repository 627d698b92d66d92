#include "analyzer/expectations/allowances.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "analyzer/text/name_patterns.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

// By their ends, so that "model.py" and "src/model.py" hold from any working folder, and "forward" in any Python.
bool ends_like(const std::string& glob, char separator, const std::string& text) {
  return NamePattern(glob).matches_whole(text) || NamePattern(std::string{'*', separator} + glob).matches_whole(text);
}

// Where nothing waits for their gradients, as in a test without an optimizer, only must-train tells of unused ones.
bool is_of_kind(const Allowance& allowance, const Finding& finding) {
  const CauseKind cause = finding.cause.kind;
  const bool is_unused = finding.kind == FindingKind::MustTrain && cause != CauseKind::RequiresGradOff &&
                         cause != CauseKind::NotInOptimizer && cause != CauseKind::StepSkipped;
  return allowance.kind == finding.kind || (is_unused && allowance.kind == FindingKind::UnusedParameter);
}

bool concerns(const Allowance& allowance, const JudgedFinding& judged) {
  const Finding& finding = judged.finding;
  if (!is_of_kind(allowance, finding) || (allowance.cause && allowance.cause != finding.cause.kind)) return false;
  if (allowance.file.empty() && allowance.function.empty()) return true;
  const auto is_named = [&](const Frame* frame) {
    if (frame == nullptr) return false;
    const std::string path = (std::filesystem::path(judged.working_folder) / frame->file).string();
    return (allowance.file.empty() || ends_like(allowance.file, '/', path)) &&
           (allowance.function.empty() || ends_like(allowance.function, '.', frame->function));
  };
  return is_named(blamed_frame(finding)) || is_named(finding.cause.site.location());
}

}  // namespace

const Frame* blamed_frame(const Finding& finding) {
  const Site& site = finding.cause.site;
  return site.user_frame() != nullptr ? site.user_frame() : site.location();
}

std::string pattern_advice(const std::string& glob, const std::vector<std::string>& names) {
  const NamePattern pattern(glob);
  if (std::any_of(names.begin(), names.end(), [&](const std::string& name) { return pattern.matches(name); }))
    return {};
  const std::string nearest = suggest_pattern(glob, names);
  return nearest.empty() ? "" : fmt::format(" Did you mean \"{}\"?", nearest);
}

void Allowances::apply(std::span<JudgedFinding> findings) {
  for (const Allowance& allowance : expectations_.allowances) apply(allowance, findings);
  for (JudgedFinding& judged : findings) {
    if (judged.allowed_by.empty()) continue;
    if (judged.unexpected.empty()) {
      judged.standing = Standing::Allowed;
    } else {
      judged.finding.remarks.push_back(fmt::format("{} allows some of them, but not {}.",
                                                   judged.allowed_by[0].mention.brief(), listed(judged.unexpected)));
    }
  }
}

void Allowances::apply(const Allowance& allowance, std::span<JudgedFinding> findings) {
  std::vector<JudgedFinding*> touched;
  std::set<std::string> covered;
  size_t without_parameters = 0;
  NamePatterns patterns;
  for (const StatedPattern& stated : allowance.parameters) patterns.add(stated.glob);
  for (JudgedFinding& judged : findings) {
    if (!concerns(allowance, judged)) continue;
    const std::vector<std::string>& names = judged.finding.parameters;
    bool touches = allowance.parameters.empty();
    if (touches) covered.insert(names.begin(), names.end());
    for (const std::string& name : names) {
      for (const size_t index : patterns.matching(name)) {
        touches = true;
        covered.insert(name);
        used_patterns_.insert(&allowance.parameters[index]);
      }
    }
    if (touches) touched.push_back(&judged);
    if (touches && names.empty()) ++without_parameters;
  }
  const size_t count = covered.size() + without_parameters;
  for (JudgedFinding* judged : touched) {
    used_.insert(&allowance);
    if (count > allowance.at_most.value_or(count)) {
      judged->finding.remarks.push_back(fmt::format("{} allows at most {} such, and there are {}.",
                                                    allowance.mention.brief(), *allowance.at_most, count));
      continue;
    }
    judged->allowed_by.push_back({allowance.mention, allowance.reason});
    std::erase_if(judged->unexpected, [&](const std::string& name) { return covered.contains(name); });
  }
}

std::vector<UnusedAllowance> Allowances::unused(const std::vector<std::string>& parameter_names) const {
  constexpr size_t kMostAdvised = 20;  // Each piece of advice compares against every name.
  std::vector<UnusedAllowance> found;
  for (const Allowance& allowance : expectations_.allowances) {
    if (expectations_.may_match_nothing(allowance.mention)) continue;
    if (allowance.parameters.empty() && !used_.contains(&allowance))
      found.push_back(
          {allowance.mention, fmt::format("it matches no {} finding. Remove it.", name_of(allowance.kind))});
    for (const StatedPattern& stated : allowance.parameters) {
      if (used_patterns_.contains(&stated)) continue;
      const std::string advice = found.size() < kMostAdvised ? pattern_advice(stated.glob, parameter_names) : "";
      found.push_back({stated.mention, fmt::format("\"{}\" matches no {} finding.{}", stated.glob,
                                                   name_of(allowance.kind), advice.empty() ? " Remove it." : advice)});
    }
  }
  return found;
}

}  // namespace gradblame
