// Follows through the whole run whether stepped weights still move, and whether those without a gradient stay as they
// are. Both compare digests, and tell only of a change.
#include <c10/util/flat_hash_map.h>

#include "runtime/observers/identities.h"
#include "runtime/observers/writes.h"
#include "runtime/recorder.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace {

struct Digests {
  struct Stepped {
    double digest = Reading::kUnknown;
    Ordinal read_at = 0;
    uint64_t times_the_same = 0;
  };
  struct Resting {
    double digest = Reading::kUnknown;
    int64_t numbers = 0;
    caffe2::TypeMeta type{};
    uint32_t version = 0;
    Ordinal read_at = 0;
    bool has_changed = false;
  };
  ska::flat_hash_map<trace::TensorId, Stepped> stepped;
  ska::flat_hash_map<trace::TensorId, Resting> resting;
};

// `readings` are each weight's digest and the magnitude of its gradient.
void tell_moves(Session& session, Ordinal step, const std::vector<values::SteppedWeight>& weights,
                const Readings& readings) {
  Event event{.kind = Kind::Moves, .value = session.back_to(step)};
  for (size_t index = 0; index < weights.size(); ++index) {
    const Reading &digest = readings[2 * index], &gradient = readings[2 * index + 1];
    if (!digest.is_known()) continue;
    Digests::Stepped& known = session.table<Digests>().stepped[weights[index].parameter.id];
    const Ordinal before = std::exchange(known.read_at, step);
    if (std::exchange(known.digest, digest.number()) != digest.number()) {
      if (std::exchange(known.times_the_same, 0) > 0) event.outputs.push_back(weights[index].parameter);
    } else if (values::is_sample(++known.times_the_same)) {
      event.other = session.back_to(before);
      event.inputs.push_back(weights[index].parameter);
      event.inputs.back().flags |= gradient.classes() & Operand::kZero;
    }
  }
  if (!event.inputs.empty() || !event.outputs.empty()) session.emit(event);
}

struct RestingWeight {
  const c10::TensorImpl* tensor;
  Operand parameter;
  Writes::Write write;  // Empty if none was seen.
};

// A frozen model may be very large, so it is read once, and again only after a write.
std::optional<RestingWeight> due_for_reading(Session& session, const c10::TensorImpl* tensor) {
  const Identities::Entry* entry = session.table<Identities>().find(tensor);
  if (entry == nullptr || !entry->declared || entry->got_gradient) return std::nullopt;
  Digests::Resting& known = session.table<Digests>().resting[entry->id];
  // A cast, or an engine that gathers and frees it, gives other bits for the same weight.
  const bool is_comparable = known.read_at != 0 && known.numbers == tensor->numel_ && known.type == tensor->dtype();
  const std::optional<Writes::Write> write = session.table<Writes>().first_after(tensor, known.read_at, false);
  if (known.has_changed || (is_comparable && !write && known.version == compat::version_of(tensor)))
    return std::nullopt;
  known = {is_comparable ? known.digest : Reading::kUnknown, tensor->numel_, tensor->dtype(),
           compat::version_of(tensor), session.writer().next_ordinal() - 1};
  return RestingWeight{tensor, session.table<Identities>().describe(tensor), write.value_or(Writes::Write{})};
}

void tell_if_changed(Session& session, const RestingWeight& weight, const Reading& digest) {
  Digests::Resting& known = session.table<Digests>().resting[weight.parameter.id];
  const double before = std::exchange(known.digest, digest.number());
  if (!digest.is_known() || before == Reading::kUnknown || before == digest.number()) return;
  known.has_changed = true;
  session.emit({.kind = Kind::Changed,
                .stack = weight.write.stack,
                .value = session.back_to(weight.write.ordinal),
                .inputs = {weight.parameter}});
}

}  // namespace

void values::read_moves(Ordinal step, std::vector<SteppedWeight> weights) {
  if (weights.empty()) return;
  // Only of a weight that stood still is it asked whether the step had anything to apply.
  with_session([&](Session& session) {
    for (SteppedWeight& each : weights) {
      if (session.table<Digests>().stepped[each.parameter.id].times_the_same == 0) each.gradient = nullptr;
    }
  });
  Readings readings;
  for (const SteppedWeight& each : weights) {
    readings.push_back(read_digest(numbers_of(each.numbers)));
    readings.push_back(read_magnitude(numbers_of(each.gradient), kOfWeight));
    exchange_if_full();
  }
  with_session([&](Session& session) {
    session.table<PendingReadings>().when_ready(
        session, std::move(readings), [step, weights = std::move(weights)](Session& later, const Readings& read) {
          tell_moves(later, step, weights, read);
        });
  });
  exchange();
}

void read_resting_weights(Tensors parameters) {
  if (!values::are_checked()) return;
  snapshots::note_frozen(parameters);
  std::vector<RestingWeight> weights;
  with_session([&](Session& session) {
    for (const c10::TensorImpl* tensor : parameters) {
      if (const std::optional<RestingWeight> due = due_for_reading(session, tensor)) weights.push_back(*due);
    }
  });
  if (weights.empty()) return;
  Readings readings;
  for (const RestingWeight& each : weights) {
    readings.push_back(read_digest(numbers_of(each.tensor)));
    values::exchange_if_full();
  }
  with_session([&](Session& session) {
    session.table<PendingReadings>().when_ready(session, std::move(readings),
                                                [weights = std::move(weights)](Session& later, const Readings& read) {
                                                  for (size_t index = 0; index < weights.size(); ++index)
                                                    tell_if_changed(later, weights[index], read[index]);
                                                });
  });
  values::exchange();
}

}  // namespace gradblame::runtime
