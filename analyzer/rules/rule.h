// What a rule returns. There is one for each kind of finding, in a file of its own, and none knows what another found.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "analyzer/model/job.h"
#include "analyzer/report/finding.h"

namespace gradblame {

// A healthy run is searched too, so the rules that need a forward's ops leave longer ones alone.
inline constexpr Ordinal kLongestForwardSearched = 200'000;

inline constexpr uint64_t kAnyStep = UINT64_MAX;

// What else would bring about the same symptom. root_causes.cpp drops a fault that follows from another.
struct MayFollow {
  std::optional<uint64_t> stop_by_step{};  // An error that ended the training.
  bool same_parameters = false;            // Those that another finding lists are taken out.
  bool same_line = false;
  std::string parameter{};  // A finding about this other one.
};

struct Fault {
  const Process* process;
  Finding finding;
  MayFollow may_follow;
  bool is_about_parameters;  // The message is a predicate ("got no gradient"), and their names will be put before it.
};

struct RuleResult {
  std::vector<Fault> faults{};
  std::vector<std::string> covered{};  // What its silence speaks for, as the summary lists it.
  std::vector<std::string> skipped{};  // What it did not look at, and why. That fails no check.
  std::vector<NotJudged> undecided{};  // What this run needed and lacks. That does.
  std::string good_end{};              // Why nothing need learn in the last steps: "it converged at step 90".

  void add(const Process& process, Finding finding, MayFollow may_follow = {});
  void add_about_parameters(const Process& process, Finding finding, MayFollow may_follow = {});
  void add_all(RuleResult other);
  void cover(std::string what);
  void skip(std::string what);

  // Whether `count` is within a limit that keeps the analysis fast. If not, `what_is_left` is listed as skipped.
  bool is_within(size_t count, size_t limit, std::string_view what_is_left);
};

template <FindingKind>
RuleResult check(const Job& job);

#define GRADBLAME_DECLARE_RULE(name, ...) \
  template <>                             \
  RuleResult check<FindingKind::name>(const Job& job);
GRADBLAME_KINDS_WITH_RULES(GRADBLAME_DECLARE_RULE)

// Equal for ranks that ran the same lines.
uint64_t digest_of_lines(const Process& process);

// Ranks mostly repeat each other, and explaining one takes a graph. This explains once for each `likeness`, among the
// ranks that ran the same lines.
class OncePerLikeness {
 public:
  template <class Explain>
  std::vector<Finding> get(const Process& process, const std::string& likeness, Explain explain) {
    const auto [known, is_new] = known_.try_emplace({digest_of_lines(process), likeness});
    if (is_new) known->second = explain();
    return known->second;
  }

 private:
  std::map<std::pair<uint64_t, std::string>, std::vector<Finding>> known_;
};

std::string likeness_of(const Process& process, const Backward& backward, const ParameterList& parameters);

// Ranks that ran the same lines, and as many ops, backwards and steps, are searched once, and share what is found.
RuleResult on_each_kind_of_rank(const Job& job, std::string_view what,
                                RuleResult (*search)(const Job&, const Process&));

}  // namespace gradblame
