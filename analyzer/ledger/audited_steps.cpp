#include "analyzer/ledger/audited_steps.h"

#include "analyzer/ledger/gradient_flow.h"

namespace gradblame::ledger {
namespace {

using trace::AuditEntry;
using trace::AuditRole;

class AuditReader {
 public:
  AuditReader(const Process& process, ProcessAudits& audits) : process_(process), audits_(audits) {}

  void add(const AuditEntry& entry) {
    if (entry.at == 0 || entry.stack >= process_.trace.stack_count()) throw trace::FormatError("an entry has no place");
    end_steps_before(entry.at);
    if (entry.role == AuditRole::Begin) return begin_audit(entry);
    if (entry.role == AuditRole::End) return end_audit();
    if (begun_at_ == 0) return;
    if (entry.parameter == 0) return add_to_backward(entry);
    const Meaning* meaning = process_.meaning(entry.parameter);
    if (meaning == nullptr || meaning->parameters.size() != 1) return;
    flows_.try_emplace(meaning->parameters[0], process_).first->second.add(entry);
    if (entry.role == AuditRole::Applied) read_by_[entry.subject].insert(meaning->parameters[0]);
  }

  void end_audit() {
    for (const auto& [id, flow] : flows_) {
      if (flow.has_changes()) touched_.insert(id);
      if (flow.has_several_arrivals()) audits_.piled_up.insert(id);
    }
    for (const ParameterId id : touched_) audits_.piled_up.erase(id);
    flows_.clear();
    last_steps_.clear();
    begun_at_ = 0;
  }

 private:
  void begin_audit(const AuditEntry& entry) {
    if (begun_at_ != 0) return;
    begun_at_ = entry.at;
    follows_change_ = entry.subject != 0;
  }

  void end_steps_before(Ordinal ordinal) {
    const Folded<Step>& steps = process_.steps;
    for (; begun_at_ != 0 && next_step_ < steps.size() && steps[next_step_].ordinal < ordinal; ++next_step_) {
      // The audit's end may have been dropped with the steps in between.
      if (process_.has_gaps && next_step_ > 0 && steps[next_step_].step > steps[next_step_ - 1].step + 1) end_audit();
      if (begun_at_ == 0) break;
      const Step* step = steps.pin(next_step_);
      const Step* previous = std::exchange(last_steps_[step->optimizer], step);
      add_step(previous != nullptr ? previous : process_.step_before(*step), step);
    }
    if (begun_at_ == 0)
      next_step_ = std::max(next_step_, std::ranges::lower_bound(steps, ordinal, {}, &Step::ordinal).index());
  }

  // It counts only if the audit has seen all its backwards.
  void add_step(const Step* previous, const Step* step) {
    const uint32_t before_built = process_.optimizers.at(step->optimizer).backwards_before;
    const Ordinal begin = previous != nullptr ? previous->ordinal
                          : before_built > 0  ? process_.backwards[before_built - 1].end
                                              : 0;
    const bool is_whole =
        begin >= begun_at_ || process_.backward_before(begin) == process_.backward_before(begun_at_ - 1);
    AuditedStep audited{&process_, previous, step, begin, follows_change_ && begin < begun_at_};
    // An optimizer of master copies holds other parameters than those whose gradients it reads.
    std::set<ParameterId> ids = std::exchange(read_by_[step->optimizer], {});
    ids.insert(process_.list(step->trainable).begin(), process_.list(step->trainable).end());
    audited.gradients.reserve(ids.size());
    for (const ParameterId id : ids) {
      const auto flow = flows_.find(id);
      if (flow == flows_.end()) continue;
      audited.gradients.push_back(flow->second.take_step(step->optimizer, begin));
      audited.gradients.back().id = id;
    }
    if (is_whole) audits_.steps.push_back(std::move(audited));
  }

  void add_to_backward(const AuditEntry& entry) {
    const uint32_t index = process_.backward_before(entry.at - 1);
    if (index == kNone) return;
    AuditedBackward& backward = audits_.backwards[index];
    backward.is_read |= entry.role == AuditRole::Read;
    backward.moves_weights |= entry.role == AuditRole::WeightWrite;
    if (entry.role == AuditRole::Loss && !entry.numbers.empty()) backward.loss_digest = entry.numbers[0];
    const bool is_reduction = entry.role == AuditRole::Reduction;
    if ((is_reduction || entry.role == AuditRole::Factor) && entry.numbers.size() == 2)
      backward.loss_ops.push_back({entry.stack, process_.trace.text(entry.name), is_reduction,
                                   entry.has(trace::audit_flag::kMean), entry.numbers[0],
                                   entry.numbers[1] / static_cast<double>(std::max<uint64_t>(entry.part, 1))});
  }

  const Process& process_;
  ProcessAudits& audits_;
  std::map<ParameterId, GradientFlow> flows_;
  std::set<ParameterId> touched_;
  std::map<uint32_t, std::set<ParameterId>> read_by_;  // By optimizer, since its last step.
  std::map<uint32_t, const Step*> last_steps_;         // By optimizer, in this audit.
  size_t next_step_ = 0;
  Ordinal begun_at_ = 0;
  bool follows_change_ = false;
};

// Which Audit events to read: the start of the first audit, and as many of the last ones as fit.
std::vector<bool> events_within(const trace::Trace& trace, const std::vector<Ordinal>& events, size_t most_bytes) {
  constexpr size_t kFewestEvents = 3;
  std::vector<bool> chosen(events.size());
  size_t bytes = 0, first = 0;
  for (; first < events.size() && (first < kFewestEvents || bytes < most_bytes / 2); ++first) {
    bytes += trace.payload_size_at(events[first]);
    chosen[first] = true;
  }
  for (size_t index = events.size(), end = index;
       index-- > first && (bytes += trace.payload_size_at(events[index])) <= most_bytes;) {
    if (index != first && !trace::begins_audit(trace.payload_at(events[index]))) continue;
    for (; end > index; --end) chosen[end - 1] = true;
  }
  return chosen;
}

}  // namespace

ProcessAudits::ProcessAudits(const Process& process, size_t most_bytes) {
  AuditReader reader(process, *this);
  std::vector<Ordinal> events;
  process.trace.visit_landmarks_of({Kind::Audit}, [&](Ordinal ordinal, const Event&) { events.push_back(ordinal); });
  try {
    const std::vector<bool> chosen = events_within(process.trace, events, most_bytes);
    is_abridged = std::ranges::count(chosen, false) > 0;
    for (size_t index = 0; index < events.size(); ++index) {
      if (!chosen[index]) {
        reader.end_audit();
        continue;
      }
      for (const AuditEntry& entry : trace::decode_audit(process.trace.payload_at(events[index]))) reader.add(entry);
    }
  } catch (const trace::FormatError&) {
    is_damaged = true;
  }
  reader.end_audit();
}

const AuditedBackward& ProcessAudits::backward(uint32_t index) const {
  static const AuditedBackward kNothingSeen;
  const auto found = backwards.find(index);
  return found != backwards.end() ? found->second : kNothingSeen;
}

const SteppedGradient* AuditedStep::gradient_of(ParameterId id) const {
  const auto found = std::ranges::lower_bound(gradients, id, {}, &SteppedGradient::id);
  return found != gradients.end() && found->id == id ? &*found : nullptr;
}

}  // namespace gradblame::ledger
