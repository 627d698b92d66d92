// Gradients arrive at what an optimizer holds, and no step applies them.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

struct NotStepped {
  enum class Reason : uint8_t {
    NoStep,
    SkippedByScaler,
    ClearedFirst,  // `step` finds no .grad.
    NoWrite,       // A loop without an optimizer has stopped updating them.
  };
  // Found in the source: the conditions before a step, or the call that clears.
  struct Line {
    StackId frame;
    uint32_t line;
  };

  Reason reason;
  ParameterList parameters;
  const Optimizer* optimizer = nullptr;
  const Step* step = nullptr;  // The optimizer's last, if it has made any.
  std::vector<Line> lines{};
  std::optional<Streak> late{};  // The backwards at the end, if earlier ones were applied.
  Severity severity = Severity::Warning;
};

// A target network is rightly moved by other means. Gradients that nobody reads only cost time and memory.
struct PiledUpGradients {
  ParameterList parameters;
  StackId used_at;
};

Finding describe(const Process& process, const NotStepped& fault);
Finding describe(const Process& process, const PiledUpGradients& fault);

}  // namespace gradblame
