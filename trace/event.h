// What a trace can say. docs/trace-format.md has the byte layout.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gradblame::trace {

// Ids are per process, and 0 means "none".
using StringId = uint32_t;
using FrameId = uint32_t;
using StackId = uint32_t;
using ModuleId = uint32_t;
using TensorId = uint64_t;
using Ordinal = uint64_t;  // Position in the process-wide order of events, from 1.

// Each kind lists the fields of Event that it uses. "Back" is a distance in ordinals, 0 if unknown.
// The numbers are stored: append, never reorder.
enum class Kind : uint8_t {
  Op,             // name, stack, inputs, outputs; value: stack that switched grad mode off; other: back to the op
                  // whose derivative it computes, or for autograd.grad's results, whose derivative spoiled them
  Function,       // End of a custom autograd Function: as Op; other: back to the first event inside it
  Adopted,        // outputs[0] has the autograd node of an op that did not return it; value: back to that op
  RequiresGrad,   // inputs[0] was frozen or thawed at stack
  BackwardBegin,  // stack, inputs: roots, outputs: requested leaves; value: back to the op whose node started it;
                  // other, as in the next two: a lane that tells apart threads which are in backward at once
  BackwardEnd,    // If failed, name: message, value: back to the failing node's op, inputs: leaves behind it
  Gradient,       // A gradient arrived at inputs[0]; value: 1 if its earlier ones had been set to None or replaced
  StaleRead,      // Backward read inputs[0] after a write to outputs[0]. name: node, value: back to the op that
                  // saved it; the write is subject: op name, stack, other: back to it
  Module,         // subject, name: class, stack: where it was built
  Child,          // Module `value` is attribute `name` of module `subject`
  Parameter,      // inputs[0] is attribute `name` of module `subject` (no input: removed); stack; value: shape string
  Buffer,         // As Parameter
  Optimizer,      // subject, name: class, stack, inputs: what it holds
  Step,           // Optimizer `subject` finished a step at stack; inputs: what it holds
  Updated,        // Parameter inputs[0] was written after a gradient: the first time, and each while no optimizer steps
  World,          // value: this process's rank, other: number of ranks
  Group,          // subject, name, value: this process's rank in it, other: size
  Collective,     // Enqueued on group `subject`: name, stack, inputs, outputs, value: bytes, other: peer or root + 1;
                  // detail: the type and shape of what it sends, if that is one tensor
  Payload,        // The thread's next collective is for `name` and carries parameters `inputs`
  Wrap,           // Wrapper module `subject` of class `name` takes module `value`; inputs: parameters, outputs: buffers
  Reducer,        // subject, stack, value: group, inputs: the parameters that it waits for
  Armed,          // Reducer `subject` expects a backward, from stack on
  Marked,         // Reducer `subject` took inputs[0] as ready
  Reduced,        // Reducer `subject` finished
  Unit,           // FSDP unit `subject` of kind `name` around module `value`; stack, inputs: parameters
  UnitState,      // Unit `subject` entered state `name` at stack; value: a StateOwner
  UnitOutput,     // Unit `subject` armed backward on `inputs`, at stack
  StandIn,        // inputs[0] stands for the parameters `outputs`; value: a StandInRole
  Failure,        // An exception: name: message, stack; value: a FailureScope
  Exit,           // Recording ended in an orderly way; value: the exit status. A second one may correct it
  Unobserved,     // name: something that the recorder could not see
  Label,          // The program annotates `inputs`: name: text, value: which annotation, stack
  Branch,         // The jump at stack, at bytecode offset `other`, went on at offset `value` on line `subject`
  Members,        // value: a digest of the ranks in the group called `name`
  Left,           // The process begins to destroy its groups, and so makes no further call on them
  Recomputed,     // A checkpoint read the parameters `inputs` again; value: back to an op of its forward
  OldGraphs,      // value: the most edges that lead to one parameter from graphs of earlier backwards
  Schedule,       // A schedule of rates is built for optimizer `subject`, at stack
  // The next four come after the event that they are about, on a device by some steps; value: back to it.
  OpValues,        // Of an Op with an unusual result: its operands that are not of the usual class
  LossValues,      // Of a BackwardBegin whose loss is not finite; subject: its class
  GradientValues,  // Of a Gradient: inputs[0] with its class; subject: its biased exponent; other: back to the op whose
                   // derivative made it unusual. For samples, those that are not finite, and those that are zero and
                   // follow one that is not, or the reverse
  WeightValues,    // Of a Step, or before the first if value is 0: inputs[0] with its class; other: its digest + 1;
                   // subject, if it is not finite: after how many of its steps before that one it was not read
  ValuesLag,       // value: the readings of so many backwards, up to the next to end, have yet to come. Until the next
  Synchronized,    // The host has waited for its device, since a collective on it
  Moves,    // Of a Step, value: back to it, other: back to the step at which they were last read. inputs: weights
            // that stayed the same, with kZero if their .grad was; outputs: those that move again
  Changed,  // inputs[0], which gets no gradient, no longer has its first values; stack and value: a write, if one was
            // seen
  Rate,     // value: the biased exponent of optimizer `subject`'s highest rate, from its next Step on; 0 for zero
  Audit,    // payload: what became of the gradients since the last one. See audit.h
  PiledGraphs,  // The leaf inputs[0] is read at stack for the `other`th time since the last backward, with grad mode
                // on; value: about how many of those reads still have their graphs in memory; 0 once they have fallen
                // behind
  Resumed,      // Optimizer `subject` counts `value` steps itself, after `other` of its Step events
  Surge,        // Of a BackwardBegin, value: back to it. Its gradients were `subject` times as large as usual, from
                // inputs[0] on
  Snapshot,  // Of a Step, value: back to it. payload: see snapshot.h; name: the optimizer's settings; other: how many
             // backwards' values were followed. kAutocast: some were computed in fewer than 32 bits
  Unknown,   // Never stored. Stands for the kinds of later releases, which readers pass over
};

namespace flag {
inline constexpr uint32_t kGradOff = 1U << 0;       // Op, Function
inline constexpr uint32_t kInFunction = 1U << 1;    // Op, Function, Collective
inline constexpr uint32_t kInBackward = 1U << 2;    // Op, Function, Collective, BackwardBegin/End, StaleRead's write
inline constexpr uint32_t kAutocast = 1U << 3;      // Op
inline constexpr uint32_t kFailed = 1U << 4;        // Op, BackwardEnd
inline constexpr uint32_t kLandmark = 1U << 5;      // An Op that readers meet without expanding its step
inline constexpr uint32_t kKeepsGraph = 1U << 6;    // BackwardBegin
inline constexpr uint32_t kReturnsGrads = 1U << 7;  // BackwardBegin: autograd.grad
inline constexpr uint32_t kUndefined = 1U << 8;     // Gradient: it was None
inline constexpr uint32_t kNoticed = 1U << 9;       // StaleRead: the version check fails
inline constexpr uint32_t kHabitual = 1U << 10;     // StaleRead: the same op also wrote it before the save
inline constexpr uint32_t kFindUnused = 1U << 11;   // Armed
inline constexpr uint32_t kStaticGraph = 1U << 12;  // Armed
inline constexpr uint32_t kUncaught = 1U << 13;     // Failure
inline constexpr uint32_t kLastOfSite = 1U << 14;   // Branch: it is taken too often to be observed any further
inline constexpr uint32_t kInOrder = 1U << 15;      // Collective: its backend runs a rank's calls as issued, like NCCL
inline constexpr uint32_t kOnDevice = 1U << 16;     // Collective: its tensors are not in the host's memory
inline constexpr uint32_t kFused = 1U << 17;        // Collective: it does not wait for the one before it
inline constexpr uint32_t kZeroFilled = 1U << 18;   // Gradient, with kUndefined: zeros arrived in its place
inline constexpr uint32_t kMoved = 1U << 19;        // WeightValues: it is no longer what it was before the first step
inline constexpr uint32_t kCompiled = 1U << 20;     // Op, Function: taken from a captured graph. A region ends with a
                                                    // Function that has no operands; subject: how many events it has.
                                                    // Gradient: compiled autograd made it, and it was seen afterwards
inline constexpr uint32_t kByEngine = 1U << 21;     // Step: it was made on copies, so the inputs have no .grad
inline constexpr uint32_t kLight =
    1U << 22;  // BackwardBegin: the ops before it are not recorded. BackwardEnd: after it
inline constexpr uint32_t kOneType = 1U << 23;  // Op that writes: all its tensors have the type of the first
// Op on a device: these values were not read, so that the lack of OpValues says nothing of them.
inline constexpr uint32_t kUnreadInputs = 1U << 24;  // GradientValues: it was so before that op's derivative
inline constexpr uint32_t kUnreadResult = 1U << 25;  // BackwardBegin: not all its ops were. WeightValues: it was gone
}  // namespace flag

inline constexpr int kExponentBias = 1100;

enum class StandInRole : uint8_t {
  Shard,     // What an optimizer should hold.
  Gathered,  // What forward reads.
};

enum class FailureScope : uint8_t { Process, Thread, Unwinding };  // What the exception ended.

enum class StateOwner : uint8_t { Unit, Parameters, Storage };

struct Operand {
  static constexpr uint8_t kRequiresGrad = 1U << 0;
  static constexpr uint8_t kFloating = 1U << 1;
  static constexpr uint8_t kWritten = 1U << 2;
  static constexpr uint8_t kAlias = 1U << 3;      // An output on the first input's memory.
  static constexpr uint8_t kGradient = 1U << 4;   // The .grad of `id`. In a Step: `id` had one.
  static constexpr uint8_t kLasting = 1U << 5;    // Outlives steps, so it is stored by id and not by age.
  static constexpr uint8_t kInference = 1U << 6;  // Of an op that failed: it was made under inference mode.
  // The class of its values, where that is not the usual one. kHuge is 2^40 or more, and finite.
  static constexpr uint16_t kZero = 1U << 7, kNaN = 1U << 8, kInf = 1U << 9, kHuge = 1U << 10, kUnread = 1U << 11;
  static constexpr uint16_t kNonFinite = kNaN | kInf;
  static constexpr uint16_t kHalf = 1U << 12, kBFloat = 1U << 13;  // Beside a class: its type.
  static constexpr uint16_t kZeroRate = 1U << 14;                  // In an Optimizer or a Step: its rate is zero.
  static constexpr int kFlagBits = 6;  // Further ones take a field of their own, so they suit what is rare.

  TensorId id = 0;
  uint16_t flags = 0;

  bool has(uint16_t bit) const { return (flags & bit) != 0; }
  bool operator==(const Operand&) const = default;
};

struct Event {
  Kind kind = Kind::Op;
  uint32_t flags = 0;
  StackId stack = 0;
  StringId name = 0;
  uint32_t subject = 0;
  uint64_t value = 0;
  uint64_t other = 0;
  StringId detail = 0;
  std::vector<Operand> inputs{};
  std::vector<Operand> outputs{};
  std::string payload{};

  bool has(uint32_t bit) const { return (flags & bit) != 0; }
  bool operator==(const Event&) const = default;

  // Where in the trace it stands depends on the pace of a device, and not on what the program did.
  bool follows_device() const {
    return (kind >= Kind::OpValues && kind <= Kind::Changed) || kind == Kind::Audit ||
           (kind >= Kind::Resumed && kind <= Kind::Snapshot);
  }

  // Landmarks are the few events per step that are read for the whole run; the rest is expanded on demand.
  bool is_landmark() const {
    if (kind == Kind::Unknown || kind == Kind::Recomputed || kind == Kind::OpValues) return false;
    return (kind != Kind::Op && kind != Kind::Function && kind != Kind::Adopted) || has(flag::kLandmark);
  }
};

// A native frame has no line: `file` is its binary, `function` the build id and `address` the offset.
struct Frame {
  StringId file = 0;
  StringId function = 0;
  uint32_t line = 0;
  uint32_t end_line = 0;
  uint32_t column = 0;  // In bytes, from 1; 0 if unknown.
  uint32_t end_column = 0;
  uint32_t function_line = 0;
  uint64_t address = 0;

  auto operator<=>(const Frame&) const = default;
};

// Stacks form a prefix tree: a stack is its caller's stack and one more frame.
struct StackNode {
  StackId caller = 0;
  FrameId frame = 0;
  ModuleId module = 0;  // The module that the frame is a method of.

  bool operator==(const StackNode&) const = default;
};

}  // namespace gradblame::trace
