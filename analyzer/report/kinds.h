// The released words for findings, causes and missing evidence. JSON, SARIF, the configuration and `explain` all read
// these tables.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gradblame {

// The enumerator, its word, and what a picture says of the parameters that it lists. Each has its rule in rules/. They
// stand in the order of cause: a fault can only be the consequence of one of a kind above it, or of an error.
#define GRADBLAME_KINDS_WITH_RULES(ROW)                           \
  ROW(NothingToTrain, "nothing-to-train", "affected")             \
  ROW(FsdpState, "fsdp-state", "affected")                        \
  ROW(RefusedWrite, "refused-write", "affected")                  \
  ROW(InplaceModification, "inplace-modification", "overwritten") \
  ROW(NonFinite, "non-finite", "not finite")                      \
  ROW(GraphFreed, "graph-freed", "affected")                      \
  ROW(InferenceTensor, "inference-tensor", "affected")            \
  ROW(InputNotReached, "input-not-reached", "no gradient")        \
  ROW(CheckpointMismatch, "checkpoint-mismatch", "affected")      \
  ROW(GraphKept, "graph-kept", "affected")                        \
  ROW(MarkedReadyTwice, "marked-ready-twice", "ready twice")      \
  ROW(LossWithoutGrad, "loss-without-grad", "no gradient")        \
  ROW(OptimizerMismatch, "optimizer-mismatch", "not stepped")     \
  ROW(UnusedParameter, "unused-parameter", "no gradient")         \
  ROW(GradientHandling, "gradient-handling", "affected")          \
  ROW(NoUpdate, "no-update", "not moved")                         \
  ROW(RankDivergence, "rank-divergence", "affected")              \
  ROW(FailedBackward, "failed-backward", "affected")              \
  ROW(RankLost, "rank-lost", "affected")                          \
  ROW(UnsyncedGradients, "unsynced-gradients", "not averaged")    \
  ROW(GradientWeight, "gradient-weight", "affected")              \
  ROW(ZeroGradient, "zero-gradient", "zero gradient")             \
  ROW(DeadLossTerm, "dead-loss-term", "affected")                 \
  ROW(IdleParameter, "idle-parameter", "no gradient")             \
  ROW(GradientSpike, "gradient-spike", "spike")                   \
  ROW(NeedlessFindUnused, "needless-find-unused", "affected")

// The last two are found only where the configuration asks for them.
#define GRADBLAME_FINDING_KINDS(ROW)       \
  GRADBLAME_KINDS_WITH_RULES(ROW)          \
  ROW(MustTrain, "must-train", "affected") \
  ROW(MustStayFrozen, "must-stay-frozen", "affected")

#define GRADBLAME_CAUSE_KINDS(ROW)                      \
  ROW(Unknown, "unknown")                               \
  ROW(AddedAfterReduction, "added-after-reduction")     \
  ROW(BackwardInputs, "backward-inputs")                \
  ROW(BackwardInsideForward, "backward-inside-forward") \
  ROW(BackwardOp, "backward-op")                        \
  ROW(BackwardSkipped, "backward-skipped")              \
  ROW(BadInput, "bad-input")                            \
  ROW(Branch, "branch")                                 \
  ROW(BufferBroadcast, "buffer-broadcast")              \
  ROW(ClippedPerShard, "clipped-per-shard")             \
  ROW(ClippedTooEarly, "clipped-too-early")             \
  ROW(ClippedTooLate, "clipped-too-late")               \
  ROW(CustomFunction, "custom-function")                \
  ROW(Data, "data")                                     \
  ROW(Deadlock, "deadlock")                             \
  ROW(Detach, "detach")                                 \
  ROW(EarlierBackward, "earlier-backward")              \
  ROW(Exception, "exception")                           \
  ROW(FlatOp, "flat-op")                                \
  ROW(ForwardOp, "forward-op")                          \
  ROW(FreshTensor, "fresh-tensor")                      \
  ROW(GradientCleared, "gradient-cleared")              \
  ROW(InferenceMode, "inference-mode")                  \
  ROW(InplaceOp, "inplace-op")                          \
  ROW(KeptTensor, "kept-tensor")                        \
  ROW(Killed, "killed")                                 \
  ROW(LeakedGradient, "leaked-gradient")                \
  ROW(LeftAutograd, "left-autograd")                    \
  ROW(MadeLeaf, "made-leaf")                            \
  ROW(MeanOfMeans, "mean-of-means")                     \
  ROW(ModelMismatch, "model-mismatch")                  \
  ROW(MultipliedByZero, "multiplied-by-zero")           \
  ROW(NeverCalled, "never-called")                      \
  ROW(NeverCleared, "never-cleared")                    \
  ROW(NeverFrozen, "never-frozen")                      \
  ROW(NoCreateGraph, "no-create-graph")                 \
  ROW(NoGrad, "no-grad")                                \
  ROW(NoSync, "no-sync")                                \
  ROW(NoTrace, "no-trace")                              \
  ROW(NonDifferentiableOp, "non-differentiable-op")     \
  ROW(NotInOptimizer, "not-in-optimizer")               \
  ROW(OptimizerStep, "optimizer-step")                  \
  ROW(OutOfMemory, "out-of-memory")                     \
  ROW(OutputDropped, "output-dropped")                  \
  ROW(OutputHidden, "output-hidden")                    \
  ROW(OutsideWrapper, "outside-wrapper")                \
  ROW(ParameterReplaced, "parameter-replaced")          \
  ROW(ProtectedView, "protected-view")                  \
  ROW(ReentrantCheckpoint, "reentrant-checkpoint")      \
  ROW(RequiresGradOff, "requires-grad-off")             \
  ROW(Rescaled, "rescaled")                             \
  ROW(RootMismatch, "root-mismatch")                    \
  ROW(RoundedAway, "rounded-away")                      \
  ROW(Setting, "setting")                               \
  ROW(SizeMismatch, "size-mismatch")                    \
  ROW(SpikeOnset, "spike-onset")                        \
  ROW(StateChanged, "state-changed")                    \
  ROW(StepSkipped, "step-skipped")                      \
  ROW(SumOfMeans, "sum-of-means")                       \
  ROW(Underflow, "underflow")                           \
  ROW(UnevenSteps, "uneven-steps")                      \
  ROW(Unfrozen, "unfrozen")                             \
  ROW(UnfrozenAfterWrap, "unfrozen-after-wrap")         \
  ROW(UsedOutsideForward, "used-outside-forward")       \
  ROW(WrapperBypassed, "wrapper-bypassed")              \
  ROW(ZeroLearningRate, "zero-learning-rate")

// The third column says whether accept-not-judged may let it pass.
#define GRADBLAME_GAP_KINDS(ROW)            \
  ROW(Compiled, "compiled", true)           \
  ROW(Engine, "engine", true)               \
  ROW(Unobserved, "unobserved", true)       \
  ROW(CutShort, "cut-short", true)          \
  ROW(Unreadable, "unreadable", true)       \
  ROW(Unfinished, "unfinished", true)       \
  ROW(Dropped, "dropped", true)             \
  ROW(Undecided, "undecided", true)         \
  ROW(NoTrace, "no-trace", false)           \
  ROW(NoBackward, "no-backward", false)     \
  ROW(MissingRank, "missing-rank", false)   \
  ROW(AmbiguousJob, "ambiguous-job", false) \
  ROW(Unmatched, "unmatched", false)

// What a place is to the story of a finding, or of a parameter.
#define GRADBLAME_ROLES(ROW)       \
  ROW(Made, "made")                \
  ROW(Saved, "saved")              \
  ROW(Needed, "needed")            \
  ROW(Cut, "cut")                  \
  ROW(Backward, "backward")        \
  ROW(Failed, "failed")            \
  ROW(Waits, "waits")              \
  ROW(Ended, "ended")              \
  ROW(Guard, "guard")              \
  ROW(Taken, "taken")              \
  ROW(Carried, "carried")          \
  ROW(Freed, "freed")              \
  ROW(Arrival, "arrival")          \
  ROW(LaterCut, "later-cut")       \
  ROW(ParallelCut, "parallel-cut") \
  ROW(Optimizer, "optimizer")      \
  ROW(Read, "read")                \
  ROW(Loss, "loss")                \
  ROW(Gradient, "gradient")        \
  ROW(Reduced, "reduced")          \
  ROW(Learning, "learning")        \
  ROW(Frozen, "frozen")            \
  ROW(Finding, "finding")

#define GRADBLAME_ENUMERATOR(name, ...) name,
#define GRADBLAME_WORD(name, word, ...) std::string_view(word),
#define GRADBLAME_THIRD(name, word, third) third,

enum class FindingKind : uint8_t { GRADBLAME_FINDING_KINDS(GRADBLAME_ENUMERATOR) };
enum class CauseKind : uint8_t { GRADBLAME_CAUSE_KINDS(GRADBLAME_ENUMERATOR) };
enum class GapKind : uint8_t { GRADBLAME_GAP_KINDS(GRADBLAME_ENUMERATOR) };
enum class Role : uint8_t { GRADBLAME_ROLES(GRADBLAME_ENUMERATOR) };
enum class Severity : uint8_t { Error, Warning, Note };
enum class RankState : uint8_t { Finished, Failed, Interrupted, Killed, Running, Unknown };

constexpr auto words_for(FindingKind) { return std::array{GRADBLAME_FINDING_KINDS(GRADBLAME_WORD)}; }
constexpr auto words_for(CauseKind) { return std::array{GRADBLAME_CAUSE_KINDS(GRADBLAME_WORD)}; }
constexpr auto words_for(GapKind) { return std::array{GRADBLAME_GAP_KINDS(GRADBLAME_WORD)}; }
constexpr auto words_for(Role) { return std::array{GRADBLAME_ROLES(GRADBLAME_WORD)}; }
constexpr auto words_for(Severity) { return std::to_array<std::string_view>({"error", "warning", "note"}); }
constexpr auto words_for(RankState) {
  return std::to_array<std::string_view>({"finished", "failed", "interrupted", "killed", "running", "unknown"});
}

inline std::string_view harm_of(FindingKind kind) {
  return std::array{GRADBLAME_FINDING_KINDS(GRADBLAME_THIRD)}.at(static_cast<size_t>(kind));
}

inline bool can_be_accepted(GapKind kind) {
  return std::array{GRADBLAME_GAP_KINDS(GRADBLAME_THIRD)}.at(static_cast<size_t>(kind));
}

template <class Kind>
concept Worded = requires(Kind kind) {
  words_for(kind);
};

template <Worded Kind>
std::string name_of(Kind kind) {
  return std::string(words_for(kind).at(static_cast<size_t>(kind)));
}

template <Worded Kind>
std::vector<std::string> all_names() {
  const auto words = words_for(Kind{});
  return {words.begin(), words.end()};
}

template <Worded Kind>
std::optional<Kind> named(std::string_view word) {
  const auto words = words_for(Kind{});
  for (size_t index = 0; index < words.size(); ++index) {
    if (words[index] == word) return static_cast<Kind>(index);
  }
  return std::nullopt;
}

}  // namespace gradblame
