#include "cli/finding_watch.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "cli/checking.h"
#include "cli/output.h"
#include "cli/quoting.h"
#include "cli/resolve.h"
#include "viz/plain_text.h"
#include "viz/text.h"

namespace gradblame::cli {
namespace {

constexpr std::chrono::seconds kBetweenAnalyses{3};
constexpr uint64_t kFewestBackwardsForAWarning = 20;  // Before that, a layer may only not have had its turn.
constexpr int kLooksToConfirm = 2;  // The ranks' traces are not read at one instant, so one look may mislead.
constexpr char kSeparator = '\0', kWitnessed = '!', kAwaited = '?';

// It rests on something that happened. A call, a gradient or a step that has only not come yet may follow a warm-up.
bool was_witnessed(const Finding& finding) {
  using Kind = FindingKind;
  using enum CauseKind;
  if (finding.kind == Kind::MustStayFrozen) return true;
  constexpr std::array kAwaitedKinds = {Kind::ZeroGradient, Kind::NoUpdate,          Kind::IdleParameter,
                                        Kind::GraphKept,    Kind::OptimizerMismatch, Kind::NothingToTrain};
  constexpr std::array kAwaitedCauses = {NeverCalled,      Branch,          OutputDropped,   StepSkipped,
                                         MultipliedByZero, RequiresGradOff, BackwardSkipped, BackwardInputs};
  return std::ranges::count(kAwaitedKinds, finding.kind) == 0 &&
         std::ranges::count(kAwaitedCauses, finding.cause.kind) == 0 &&
         (finding.kind != Kind::UnusedParameter || finding.cuts_way_to_loss);
}

// A progress bar has left its line open, and draws itself again on the next.
void print_between_progress(const std::string& text) {
  print(stderr, (isatty(STDERR_FILENO) != 0 ? "\r\033[K\n" : "\n") + text + "\n");
}

}  // namespace

FindingWatch::FindingWatch(std::filesystem::path folder, int run, Expectations expectations, ToldFindings& told)
    : folder_(std::move(folder)),
      run_(run),
      expectations_(std::move(expectations)),
      looker_(kBetweenAnalyses),
      told_(told) {
  expectations_.must_train.clear();  // Only the whole run can tell.
}

bool FindingWatch::poll(bool job_is_active) {
  if (const std::optional<std::string> answer = looker_.collect()) tell(*answer);
  if (looker_.cannot_afford_any() && !std::exchange(has_told_of_memory_, true)) {
    print_between_progress(fmt::format(
        "gradblame: analysing this job now takes over {} MB, which is too much beside it. Recording goes on, and "
        "further findings may come only when it ends, or from `gradblame report`.",
        Looker::kMostBytes >> 20));
  }
  if (job_is_active) looks_owed_ = kLooksToConfirm;
  if (looks_owed_ > 0 && looker_.is_due()) {
    --looks_owed_;
    looker_.start([&] { return look(); });
  }
  return std::ranges::any_of(standing_, [](const auto& entry) { return entry.second; });
}

// For each finding whether it was witnessed, its name, its gist and its text.
std::string FindingWatch::look() const {
  resolve_own_run(folder_ / fmt::format("run-{}", run_));
  const Verdict verdict = Analysis([&] { return load_jobs({folder_}, run_, looker_.extent()); }, analyze_with_source)
                              .verdict(expectations_);
  std::string answer;
  for (const JudgedFinding& judged : verdict.findings) {
    const Finding& finding = judged.finding;
    const bool is_provisional = finding.severity != Severity::Error;
    if (judged.standing == Standing::Allowed || finding.severity == Severity::Note || finding.blocks_ranks ||
        (is_provisional && verdict.backwards < kFewestBackwardsForAWarning))
      continue;
    const std::string place = finding.cause.site.location() != nullptr ? " at " + finding.cause.site.brief() : "";
    answer += was_witnessed(finding) ? kWitnessed : kAwaited;
    answer += printable(finding.title() + place) + kSeparator;
    answer += gist_of(finding) + kSeparator;
    answer += fmt::format("gradblame: found {}while the job runs:\n\n{}", is_provisional ? "so far, " : "",
                          render_finding(finding, screen_of(stderr))) +
              kSeparator;
  }
  return answer;
}

void FindingWatch::tell(const std::string& answer) {
  struct Found {
    bool was_witnessed;
    std::string gist, text;
  };
  std::map<std::string, Found> found;
  std::istringstream fields(answer);
  const auto next_field = [&] {
    std::string field;
    std::getline(fields, field, kSeparator);
    return field;
  };
  for (char mark = 0; fields.get(mark);) {
    const std::string name = next_field();
    found.emplace(name, Found{mark == kWitnessed, next_field(), next_field()});
  }
  for (const auto& [name, finding] : found) {
    if (!seen_last_.contains(name)) continue;
    standing_[name] = finding.was_witnessed;
    if (!gists_.emplace(name, finding.gist).second) continue;
    print_between_progress(finding.text);
    told_.add(finding.gist);
  }
  for (const auto& [name, is_witnessed] : std::map(standing_)) {
    // A look that leaves steps out refutes nothing.
    if (found.contains(name) || seen_last_.contains(name) || looker_.extent() != trace::Extent::Whole) continue;
    standing_.erase(name);
    told_.withdraw(gists_.at(name));
    print_between_progress(fmt::format("gradblame: withdrawn, as later steps refute it: {}", name));
  }
  seen_last_.clear();
  for (const auto& [name, finding] : found) seen_last_.insert(name);
}

}  // namespace gradblame::cli
