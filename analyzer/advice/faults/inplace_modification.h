#pragma once

#include "analyzer/graph/value_graph.h"

namespace gradblame {

// A backward read a saved tensor that had been overwritten since.
struct InplaceFault {
  enum class Writer : uint8_t { Unknown, Op, Data, Optimizer, BufferBroadcast, Collective };

  // What has to change.
  enum class Mistake : uint8_t {
    BuffersBroadcast,
    GraphRetained,  // From an earlier step, so the optimizer is the writer but not the mistake.
    StepTooEarly,
    LibraryBug,  // One call of it both saves and overwrites.
    WeightsSetTooEarly,
    SharedMemory,  // With what .data or a collective writes to.
    InplaceLayer,
    EmbeddingRenorm,
    ArgumentOfLibrary,
    UntrackedWrite,  // It has no out-of-place form that would do the same.
    InplaceOp,
  };

  const StaleRead& read;
  const Parameter* parameter = nullptr;  // If the tensor is one, or a buffer.
  std::optional<ValueNode> maker{}, saver{};
  Ordinal saved_by = 0, written_by = 0;
  std::string_view op{};   // That wrote.
  StackId written_at = 0;  // For an optimizer, the call of its step().
  Writer writer = Writer::Unknown;
  ModuleId inplace_layer = 0;
  bool assigns_data = false;        // `x.data = y`
  bool may_change_nothing = false;  // The write may leave the values as they were.
  Mistake mistake = Mistake::InplaceOp;
};

// The fix that makes a new tensor, in the terms of the line that writes.
std::string out_of_place_form(const Process& process, StackId write, std::string_view op);

// Without its parameters, since one finding stands for all that one line writes.
Finding describe(const Process& process, const InplaceFault& fault);

}  // namespace gradblame
