// Follows one parameter's gradients through the entries of an audit, and measures what each write did to them.
#pragma once

#include "analyzer/ledger/audited_steps.h"

namespace gradblame::ledger {

class GradientFlow {
 public:
  explicit GradientFlow(const Process& process) : process_(&process) {}

  void add(const trace::AuditEntry& entry);

  // All since `begin`, up to when the optimizer last read it.
  SteppedGradient take_step(uint32_t optimizer, Ordinal begin);

  bool has_changes() const { return !changes_.empty(); }
  bool has_several_arrivals() const { return arrivals_.size() > 1; }

 private:
  struct Held {
    Sketch sketch{};
    Backwards contents{};
    std::vector<size_t> path{};         // The changes that led to it.
    std::optional<size_t> in_flight{};  // The collective whose result has yet to be seen.
  };
  struct TimedArrival {
    Arrival arrival;
    Ordinal at;
    std::optional<Sketch> found{};  // Its .grad before it.
  };
  struct Reading {
    Sketch sketch{};
    uint8_t flags = 0;
    uint64_t part = 0;
    Held held{};
  };
  struct OfOptimizer {
    std::optional<Reading> reading{};
    std::optional<Sketch> applied{}, left{};  // By its previous step.
  };

  void add_arrival(const trace::AuditEntry& entry);
  void add_state(const trace::AuditEntry& entry);
  void add_exchange(const trace::AuditEntry& entry);
  void add_applied(const trace::AuditEntry& entry);

  void finish_write(const trace::AuditEntry& write, const Sketch& after);
  void find_gradient(const trace::AuditEntry& entry, const Sketch& found);
  void take_in_arrivals(Held& gradient, const Sketch& found, size_t count);
  void find_buffer(Held& held, const Sketch& found, Ordinal at);
  void apply(Change change, Held& target, std::vector<Held*> sources, const Sketch& after);
  void record(Change change, Held& target, Backwards contents, std::vector<size_t> path);
  void note_added_to(const Held& held);
  bool is_applied(const Held& held) const;

  const Process* process_;
  std::map<trace::BufferId, Held> buffers_{{0, {}}};  // At 0: a .grad that is None, or has yet to be seen.
  trace::BufferId gradient_ = 0, last_applied_ = 0;   // They differ where the optimizer steps a master copy.
  std::vector<TimedArrival> arrivals_;
  size_t arrivals_taken_in_ = 0;
  std::vector<Change> changes_;
  std::optional<trace::AuditEntry> write_, replacement_;  // Whose results have yet to be seen.
  std::optional<std::pair<uint32_t, Sketch>> before_backward_;
  std::map<uint32_t, OfOptimizer> optimizers_;
  Backwards applied_;
};

}  // namespace gradblame::ledger
