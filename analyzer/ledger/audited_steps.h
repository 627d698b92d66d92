// One process's audited steps: for each parameter, what arrived, which lines changed it, and what the optimizer read.
#pragma once

#include <map>
#include <set>

#include "analyzer/ledger/sketch.h"
#include "analyzer/model/process.h"

namespace gradblame::ledger {

// Whose gradients a tensor holds: sorted indices into Process::backwards.
using Backwards = std::vector<uint32_t>;
inline constexpr uint32_t kUnknownBackward = kNone;  // Numbers from before the audit, or that came by an unseen way.

inline bool has_backward(const Backwards& backwards, uint32_t backward) {
  return std::ranges::binary_search(backwards, backward);
}

// What one line did to a parameter's .grad, or to a tensor that was made of it.
struct Change {
  enum class Kind : uint8_t {
    Scaled,      // In place, by `factor`, which may be 1.
    Copied,      // From another tensor, times `factor`.
    Added,       // The sum so far is taken `factor` times.
    Cleared,     // To zero or to None.
    Assigned,    // Another tensor became the .grad.
    Exchanged,   // By a collective.
    InBackward,  // By DDP, FSDP or a hook. The stack is the backward's.
    NotLinear,   // `factor` is the ratio of the lengths.
  };

  Kind kind = Kind::Scaled;
  Ordinal at = 0;     // It came just before this event.
  StackId stack = 0;  // 0 if no op was seen to do it.
  std::string_view op{};
  double factor = 1;
  Sketch before{}, after{};  // `before` is that of what `factor` applies to.
  Backwards scaled{};        // What `factor` applies to.
  Backwards lost{};          // What the tensor held before, and holds no longer.
  bool adds_again = false;   // It added a backward's gradient to a sum that had it.
  bool is_in_place = false;
  bool is_added_to = false;  // Later the same tensor took in another backward's gradient.
  bool is_spent = false;     // A step had applied all that the tensor held.
  bool is_used = false;      // Its result was applied, or another tensor was made of it.
  bool is_on_path = false;   // Its result went into what this step applied.

  bool is_scaling() const { return kind == Kind::Scaled || kind == Kind::Copied; }
  bool has_factor() const;        // Other than 1, beyond rounding.
  bool divides_by_count() const;  // By a whole number, as an average and a scaler do, and a clip does not.
};

struct Arrival {
  uint32_t backward;
  Sketch sketch;
};

struct Account;

// One parameter's, from its optimizer's previous step to this one.
struct SteppedGradient {
  ParameterId id = 0;
  std::vector<Arrival> arrivals{};
  std::vector<Change> changes{};

  Sketch applied{};  // Not read where another rank has the whole parameter.
  uint8_t flags = 0;
  uint64_t part = 0;
  Backwards contents{};  // Of `applied`, as far as the changes tell.

  Sketch carried{};               // What the previous step applied, or else what its .grad held at the first backward.
  bool carries_step = false;      // It is the former.
  bool starts_uncleared = false;  // At the first backward its .grad was as the previous step had left it.

  const Account* account = nullptr;

  bool has(uint8_t flag) const { return (flags & flag) != 0; }
  bool is_followed() const { return !has_backward(contents, kUnknownBackward); }
};

struct AuditedStep {
  const Process* process;
  const Step *previous, *step;  // Of one optimizer. The first is null at its first step.
  Ordinal begin;
  bool follows_change = false;  // It is audited because the loop changed in the step before, which was not.
  std::vector<SteppedGradient> gradients{};  // By id.

  const SteppedGradient* gradient_of(ParameterId id) const;

  // The step in which the loop began to do what this one shows.
  uint64_t first_step_like_it() const { return (follows_change && previous != nullptr ? previous : step)->step; }
};

// A reduction of many numbers to one on the way to the loss, or an op on that one.
struct LossOp {
  StackId stack;
  std::string_view op;
  bool is_reduction, is_mean;
  double outer, inner;  // The derivative of the loss by its result, and by one number that it takes.
};

struct AuditedBackward {
  std::vector<LossOp> loss_ops{};  // From the loss inwards.
  std::optional<float> loss_digest{};
  bool is_read = false;        // Before the next, the program looked at a gradient, or a hook ran.
  bool moves_weights = false;  // Before the next, something other than an optimizer's update wrote a weight.
};

struct ProcessAudits {
  ProcessAudits() = default;
  ProcessAudits(const Process& process, size_t most_bytes);  // Of its Audit events.

  std::vector<AuditedStep> steps;
  std::map<uint32_t, AuditedBackward> backwards;
  std::set<ParameterId> piled_up;  // Their gradients were only ever added to.
  bool is_damaged = false, is_abridged = false;

  const AuditedBackward& backward(uint32_t index) const;
};

}  // namespace gradblame::ledger
