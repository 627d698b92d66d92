// Collects an audit's entries. They are chosen under the lock, read outside it, and written when the device has sent
// their numbers: as one event for each step, so that the other events of audited steps are like those of any.
#pragma once

#include "runtime/ledger/samples.h"

namespace gradblame::runtime::ledger {

using trace::AuditEntry;
using trace::AuditRole;
namespace audit_flag = trace::audit_flag;

struct PendingEntry {
  AuditEntry entry;
  std::optional<Place> place{};  // If it is to have a sketch: of this piece there.
  Piece piece{};
  Sample sample{};
  std::vector<Reading> readings{};  // The sample, or else one for each of its numbers.
};

class Draft {
 public:
  void add(AuditEntry entry, std::vector<Reading> readings = {});
  void add_for_each_piece(const AuditEntry& entry, const Contents& contents);
  void add_sketches(const AuditEntry& entry, const Contents& contents, const Place& place);
  void add_state(const Buffer& buffer, uint8_t flags = 0);

  void commit();                  // Reads the numbers, so not under the lock.
  void commit(Session& session);  // For entries that have no sketch.

 private:
  std::vector<PendingEntry> entries_;
};

struct OpenStep {
  uint32_t optimizer;
  bool is_read_late;                              // A closure or a hook runs first.
  bool has_written_weights = false;               // This and the next are since the last backward.
  ska::flat_hash_set<trace::TensorId> applied{};  // The owners whose gradient it has read.
};

// All that lasts for one audit.
struct Journal {
  struct Gradient {
    trace::BufferId buffer = 0;  // What its .grad was when that was last seen.
    uint64_t sketched_in = 0;    // The last backward that found its State.
    uint64_t left_after = 0;     // The last backward before the step that left it so.
  };

  Buffers buffers;
  ska::flat_hash_map<trace::TensorId, Gradient> gradients;  // By owner.
  std::vector<PendingEntry> entries;
  size_t filled_in = 0;         // So many of them have their numbers.
  std::vector<OpenStep> steps;  // One optimizer may call another.
  uint64_t backward = 1;
  StackId backward_stack = 0;
  bool has_weight_write = false, has_read = false;  // Since the last backward.

  // What an optimizer does with gradients once it has read them is its own business. A closure may call its
  // zero_grad(), so a line that `clears` is not known by lying in an optimizer.
  bool is_optimizer_at_work(Session& session, bool clears) const;
  bool take_for_step(trace::TensorId owner, uint32_t optimizer);  // False if its open step has read it already.
  void note_read(Session& session);
  void write_out(Session& session);
};

// gradients.cpp. Adds a State or an Applied entry for the tensor's .grad.
void add_gradient(Draft& draft, const c10::TensorImpl* tensor, AuditEntry entry);

}  // namespace gradblame::runtime::ledger
