// What the analyzer concludes, as plain values that need no trace to be shown.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "analyzer/report/kinds.h"

namespace gradblame {

enum class Origin : uint8_t { User, Library, Torch };  // Torch includes gradblame and Python's own library.

constexpr auto words_for(Origin) { return std::to_array<std::string_view>({"user", "library", "torch"}); }

struct Frame {
  std::string file;  // Relative to the program's working folder where it lies below it.
  std::string function;
  std::string module;  // The path of the module that this is a method of.
  uint32_t line = 0, end_line = 0;
  uint32_t column = 0, end_column = 0;  // In bytes, from 1; 0 if unknown.
  Origin origin = Origin::User;
  std::map<uint32_t, std::string> source{};  // Its own lines, by number.
  bool source_changed = false;               // There are none, because the file was saved after it was loaded.
  std::string package{}, version{};          // Of a library's frame, as far as they are known.
  bool runs_training = false;                // It hands the whole loop to a library, as `trainer.fit()` does.
  uint32_t file_id = 0;                      // In its trace, where a file that was saved during the run has several.
};

struct Site {
  std::vector<Frame> stack{};  // Innermost first.

  const Frame* location() const;                // The innermost frame outside torch; null if there is none.
  const Frame* user_frame() const;              // The innermost frame outside libraries too.
  bool is_on_line_of(const Site& other) const;  // Also where the ranks have their files in different folders.
  std::string brief() const;  // "train.py:32". The user's own line, unless all of training happens inside that.

  // From the location outwards: the innermost frame of each other package, and then the user's.
  std::vector<const Frame*> way_out() const;
};

// One more place in a finding's story.
struct Evidence {
  Role role;
  std::string label;  // A sentence for people.
  Site site{};
};

struct Cause {
  CauseKind kind = CauseKind::Unknown;
  std::string label{};
  Site site{};
  std::vector<int> ranks{};
  bool is_inferred = false;  // What this line did was not recorded: it was found by reading the source.
};

// Where in the job to look for a picture of the finding.
struct Focus {
  size_t process = 0;                    // Index into Job::processes.
  std::optional<size_t> backward{};      // Index into Process::backwards.
  uint64_t cause = 0, victim = 0;        // Ordinals of the blamed op and of the op that saved the tensor; 0 if none.
  uint16_t classes = 0;                  // Of the values that the blamed op made, if it is blamed for them.
  std::map<int, uint64_t> divergence{};  // By rank, the ordinal of the first collective that does not pair up.
};

// A row of stations, such as the path of a value or the states of an FSDP unit.
struct Trail {
  std::string title{};
  std::vector<std::string> stations{};
  std::optional<size_t> cut_after{};
};

// Something that the trace does not show, so that silence about it proves nothing.
struct NotJudged {
  GapKind kind;
  std::string message;
  std::string remedy{};

  std::string with_remedy() const { return remedy.empty() ? message : message + ". To judge it, " + remedy; }
};

struct LineChange {
  uint32_t line = 0;
  std::optional<std::string> before{};  // Without it, `after` is put in above that line.
  std::optional<std::string> after{};   // Without it, the line is taken out.
};

// A change of one of the user's own files that mends a finding.
struct Edit {
  std::string file{};                 // As in a Frame.
  std::string checksum{};             // Of the file that ran; empty if it is not known.
  std::vector<LineChange> changes{};  // In the order of their lines.
  std::string doubt{};                // What it risks; empty if it is proved safe.
  std::string obstacle{};             // Why `gradblame fix` would not make it.
  std::string ending{};               // Of the file's lines; empty if they are known only with their literals masked.
  std::optional<std::pair<uint32_t, std::string>> unended{};  // The last line, if it is touched and has no ending.
};

// An accident if removing the cut alone mends it, and nothing suggests that it is meant.
enum class CutIntent : uint8_t { Unknown, Accident, Meant };

// What Finding::rerun_option can be.
inline constexpr const char *kCheckOps = "--values ops", *kEager = "--eager";

struct Finding {
  FindingKind kind;
  Severity severity = Severity::Error;
  std::string message{};
  std::string context{};  // Ranks, step and what followed.
  std::vector<int> ranks{};
  std::vector<std::string> parameters{};
  uint64_t step = 0;
  Cause cause{};
  std::optional<Site> victim{};
  std::vector<Trail> trails{};
  std::vector<Evidence> story{};
  std::vector<std::string> remarks{};
  std::vector<std::string> fixes{};
  std::optional<Edit> edit{};
  Focus focus{};
  std::vector<std::string> accounts_for{};   // Other parameters whose state follows from the same mistake.
  std::string_view rerun_option{};           // Of `gradblame run`, under which a second run would give the line.
  std::optional<NotJudged> open_question{};  // Of a note that is a fault if the values are what they may be.
  std::string kept_variable{};               // The tensor that the blamed statement stores with its graph.
  CutIntent cut_intent = CutIntent::Unknown;
  bool cuts_way_to_loss = false;     // Values did flow from its parameters to the loss, through the cause.
  bool begins_late = false;          // The same lines ran without it before.
  bool is_mended_by_caller = false;  // The blamed line is a library's, and the fixes leave it as it is.
  bool has_no_edit = false;          // The edit for its kind of cause would not mend it.
  bool needs_search = false;         // find_unused_parameters mends it, and hides no bug.
  bool blocks_ranks = false;         // Some rank waits for a partner that will not come.
  bool only_changes_values = false;  // Nothing is raised or left out, so it explains no other finding.

  std::string title() const { return name_of(severity) + "[" + name_of(kind) + "]"; }  // "error[non-finite]"
  bool is_failure() const { return severity == Severity::Error && !only_changes_values; }
};

struct RankSummary {
  int rank = 0;
  uint64_t backwards = 0, steps = 0, collectives = 0;
  size_t parameters = 0;
  std::string host{};
  RankState state = RankState::Unknown;
  Site last_seen{};
};

enum class Outcome : uint8_t { Passed = 0, Failed = 1, CouldNotJudge = 2 };  // The numbers are the exit codes.

// The one place that decides what counts as clean.
inline Outcome outcome_of(bool has_problem, bool lacks_evidence) {
  return has_problem ? Outcome::Failed : lacks_evidence ? Outcome::CouldNotJudge : Outcome::Passed;
}

struct Report {
  std::string job{};
  std::string torch_version{};
  std::string program{}, started_at{}, commit{};  // Empty if unknown. The time is in ISO 8601.
  std::vector<RankSummary> ranks{};
  std::vector<Finding> findings{};  // Root cause first.
  std::vector<NotJudged> not_judged{};
  std::vector<NotJudged> unfinished{};  // Also in `not_judged`, unless an error explains how the run ended.
  std::vector<NotJudged> undecided{};   // Also in `not_judged`, unless a finding or another gap may explain it.
  bool has_trained = false;
  std::vector<std::string> checked{}, not_checked{};

  bool has_problem() const { return !findings.empty() && findings[0].severity != Severity::Note; }
  bool is_clean() const { return outcome_of(has_problem(), !not_judged.empty()) == Outcome::Passed; }
  bool is_healthy() const { return has_trained && is_clean(); }
};

}  // namespace gradblame
