// What became of the gradients in an audited step: the entries of an Audit event. docs/trace-format.md has the layout.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "trace/event.h"

namespace gradblame::trace {

// A sketch is so many keyed linear combinations of a sample of a tensor's numbers; fewer if it has fewer numbers.
inline constexpr int64_t kSampleSize = 256;  // A sketch is made of so many of a tensor's numbers.
inline constexpr size_t kSketchSize = 16;

// The property that says which traces' sketches can be compared.
inline constexpr const char* kKeyFingerprint = "key_fingerprint";

using BufferId = uint32_t;                    // A .grad, or a tensor of its size that was computed from one. 0 is none.
inline constexpr BufferId kUnreadBuffer = 1;  // A .grad that cannot be sketched, such as a sparse one.

// The numbers are stored: append, never reorder.
enum class AuditRole : uint8_t {
  Begin,        // subject: 1 if the step that has just ended handled its gradients in a new way
  End,          // Nothing is known of what follows
  Arrival,      // A backward gives `parameter` the gradient `numbers`
  State,        // `buffer` holds `numbers`. subject: the optimizer whose step has just left it so, if any
  Write,        // Op `name` at stack wrote `buffer`, and read `sources`. Its State follows
  Replace,      // The .grad of `parameter` may be replaced or set to None at stack
  Exchange,     // A collective at stack takes `buffer`, or makes it of `sources`
  Applied,      // Optimizer `subject` reads `numbers` from `buffer`; part: where its shard begins
  WeightWrite,  // The first write to a weight since the last backward
  Read,         // The first use of a gradient since the last backward began, other than to write or to step on it
  Loss,         // numbers: a digest of the loss
  Factor,       // Op `name` at stack, on one number of the loss. numbers: the gradient of its result and of its input
  Reduction,    // As Factor, for an op that makes one number of many. The second, divided by `part` if
                // that is not 0, is the weight of one of those
  Unknown,      // Never stored
};

namespace audit_flag {
inline constexpr uint8_t kIsGrad = 1U << 0;          // State: the buffer is the parameter's .grad
inline constexpr uint8_t kBeforeBackward = 1U << 1;  // State: the backward in progress has yet to add to it
inline constexpr uint8_t kNarrow = 1U << 2;          // The tensor has 16-bit numbers
inline constexpr uint8_t kShard = 1U << 3;           // It is one rank's part. The parts' sketches add up to the whole's
inline constexpr uint8_t kPartial = 1U << 4;         // Applied: a DTensor that the optimizer has yet to sum over ranks
inline constexpr uint8_t kDistributed = 1U << 5;     // Applied: a DTensor
inline constexpr uint8_t kMean = 1U << 6;            // Reduction: it divides by its own count
}  // namespace audit_flag

struct AuditEntry {
  AuditRole role = AuditRole::State;
  uint8_t flags = 0;
  Ordinal at = 0;  // It came just before this event.
  TensorId parameter = 0;
  BufferId buffer = 0;
  StackId stack = 0;
  StringId name = 0;
  uint32_t subject = 0;
  uint64_t part = 0;
  std::vector<BufferId> sources{};
  std::vector<float> numbers{};  // Empty if they could not be read.

  bool has(uint8_t bit) const { return (flags & bit) != 0; }
  bool operator==(const AuditEntry&) const = default;
};

std::string encode_audit(std::span<const AuditEntry> entries);
std::vector<AuditEntry> decode_audit(std::string_view bytes);  // Throws FormatError.

inline bool begins_audit(std::string_view bytes) { return bytes.starts_with(static_cast<char>(AuditRole::Begin)); }

}  // namespace gradblame::trace
