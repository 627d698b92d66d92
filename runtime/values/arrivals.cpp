// Reads the gradients that arrive at parameters.
#include <cmath>

#include "runtime/metrics/metrics.h"
#include "runtime/observers/identities.h"
#include "runtime/values/turns.h"

namespace gradblame::runtime::values {
namespace {

struct Arrivals {
  struct Count {
    uint64_t gradients = 0, zeros_in_a_row = 0;
    bool was_non_zero = false;
    bool is_zero_explained = false;  // One of those zeros was told with the op that made it.
    uint16_t from_function = 0;  // The class of the last, if a custom Function made it unusual and gave it straight on.
    bool is_placeholder = false;  // The true gradient goes past autograd, as into Megatron's main_grad.
  };
  ska::flat_hash_map<trace::TensorId, Count> by_parameter;
  bool has_told_of_device = false;
};

struct Arrival {
  const void* node;
  Operand parameter;
  Ordinal event;
  bool is_sample;
};

// A gradient that was not zero may be so for a batch or two. Only a longer row is worth steps that are read in full.
constexpr uint64_t kFewestZerosExplained = 4;

// Says whether the trace must be told: the gradient has become zero, has ceased to be, or its op is now known.
bool note_class(Arrivals::Count& count, const Reading& reading, const Turn& turn) {
  if (!reading.is_zero()) {
    count.is_zero_explained = false;
    const bool was_zero = std::exchange(count.zeros_in_a_row, 0) > 0;
    return !std::exchange(count.was_non_zero, true) || was_zero;
  }
  const bool is_explained_now = turn.op != 0 && !std::exchange(count.is_zero_explained, true);
  return ++count.zeros_in_a_row == 1 || is_explained_now;
}

void emit_gradient_values(Session& session, const Arrival& arrival, const Reading& reading) {
  Arrivals::Count& count = session.table<Arrivals>().by_parameter[arrival.parameter.id];
  const Turn turn = reading.may_be_unusual() ? session.table<Turns>().turn_before(arrival.node, reading) : Turn{};
  count.from_function = arrival.node != nullptr && turn.receiver == arrival.node ? reading.classes() : 0;
  if (!reading.is_known() && count.was_non_zero && !arrival.is_sample) return;
  const bool is_news = note_class(count, reading, turn) || arrival.is_sample;
  const bool is_repeated_zero = is_sample(count.zeros_in_a_row);
  if (!is_news && !is_repeated_zero && !reading.is_non_finite()) return;
  Event event{.kind = Kind::GradientValues,
              .flags = turn.is_only_first_seen ? flag::kUnreadInputs : 0,
              .value = session.back_to(arrival.event),
              .inputs = {arrival.parameter}};
  if (reading.may_be_unusual()) {
    event.other = session.back_to(turn.op);
    event.inputs[0].flags |= turn.op != 0 ? turn.format : reading.format();
    if (reading.is_non_finite()) raise_doubt(session);
    if (is_repeated_zero && (!count.was_non_zero || count.zeros_in_a_row >= kFewestZerosExplained)) {
      session.table<Coverage>().ask_for_full();
      if (!count.is_zero_explained) session.table<Light>().note_trouble();
    }
  } else if (reading.is_known()) {
    event.subject = std::ilogb(reading.number()) + trace::kExponentBias;
  }
  event.inputs[0].flags |= reading.classes();
  session.emit(event);
}

void tell_if_out_of_reach(const c10::TensorImpl* gradient) {
  const std::string device = unread_device_of(gradient);
  if (device.empty()) return;
  with_session([&](Session& session) {
    if (std::exchange(session.table<Arrivals>().has_told_of_device, true)) return;
    session.emit({.kind = Kind::Unobserved, .name = session.intern(std::string(trace::kValuesOn) + device)});
  });
}

Reading read_arriving(const compat::Node& leaf, const c10::TensorImpl* numbers) {
  if (numbers != nullptr && numbers->numel_ == 0) return {0, 0};  // A sparse gradient without entries is zero.
  const auto handed = in_progress().to_leaves.extract(&leaf);
  const bool is_read =
      handed && handed.mapped().tensor == numbers && handed.mapped().version == compat::version_of(numbers);
  return is_read ? handed.mapped().reading : read_magnitude(numbers);
}

// `gradients` are the readings of `.grad` of the parameters `stepped`.
void mark_placeholders(Arrivals& arrivals, const std::vector<trace::TensorId>& stepped, const Readings& gradients) {
  for (size_t index = 0; index < stepped.size(); ++index) {
    Arrivals::Count& count = arrivals.by_parameter[stepped[index]];
    const bool is_usual = gradients[index].is_known() && !gradients[index].may_be_unusual();
    count.is_placeholder |= std::exchange(count.from_function, 0) != 0 && is_usual;
  }
  for (auto& [parameter, count] : arrivals.by_parameter)
    count.is_placeholder |= (std::exchange(count.from_function, 0) & Operand::kNonFinite) != 0;
}

}  // namespace

void note_arrival(const compat::Node& node, const c10::TensorImpl* gradient, Operand parameter, Ordinal event) {
  const c10::TensorImpl* numbers = numbers_of(gradient);
  if (gradient != nullptr && numbers == nullptr) tell_if_out_of_reach(gradient);
  Arrivals::Count count;
  with_session([&](Session& session) {
    Arrivals::Count& known = session.table<Arrivals>().by_parameter[parameter.id];
    ++known.gradients;
    count = known;
  });
  const bool is_late = numbers != nullptr && is_on_device(numbers);
  const Arrival arrival{&node, parameter, event, is_sample(count.gradients)};
  const bool is_routine = !is_steady_sample(count.gradients) && count.was_non_zero && count.zeros_in_a_row == 0;
  // The node before it has read it, and found it usual.
  const bool is_known_usual =
      sees_results && numbers != nullptr && !is_late && !in_progress().to_leaves.contains(&node);
  if (is_routine && !has_non_finite && is_known_usual)
    return metrics::note_magnitude(parameter.id, in_progress().recent.magnitude_of(numbers));
  // A NaN nearly always reaches a bias or a norm's weight too, and those cost next to nothing to read.
  if (is_routine && Light::skips_ops() && !has_non_finite &&
      (numbers == nullptr || numbers->numel_ > kMostNumbersAlwaysRead))
    return;
  const Reading reading = count.is_placeholder ? Reading() : read_arriving(node, numbers);
  metrics::note_magnitude(parameter.id, reading);
  if (is_routine && !reading.may_be_unusual()) return;
  UnreadEdges before = std::exchange(in_progress().unread_edges, {});
  with_session([&](Session& session) {
    session.table<PendingReadings>().when_ready(
        session, {reading}, [arrival, before = std::move(before)](Session& later, const Readings& read) {
          later.table<Turns>().pass_on(before);
          emit_gradient_values(later, arrival, read[0]);
        });
  });
  exchange_if_full();
}

void note_compiled_arrival(const c10::TensorImpl* gradient, Operand parameter, Ordinal event) {
  const Reading reading = read_magnitude(numbers_of(gradient), kOfWeight);
  metrics::note_magnitude(parameter.id, reading);
  with_session([&](Session& session) {
    const Arrival arrival{nullptr, parameter, event,
                          is_sample(++session.table<Arrivals>().by_parameter[parameter.id].gradients)};
    session.table<PendingReadings>().when_ready(session, {reading}, [arrival](Session& later, const Readings& read) {
      emit_gradient_values(later, arrival, read[0]);
    });
  });
  exchange_if_full();
}

// Megatron's and Transformer Engine's layers add a weight's gradient to a buffer, and give autograd zeros or memory
// that was never written. That shows at a step: `.grad` holds usual numbers by then, or the NaN is not stepped on.
void look_for_placeholders(std::span<c10::TensorImpl* const> held) {
  if (!gets_from_functions) return;
  std::vector<const c10::TensorImpl*> with_gradient;
  Readings readings;
  for (const c10::TensorImpl* each : held) {
    if (compat::gradient_of(each) == nullptr) continue;
    with_gradient.push_back(each);
    readings.push_back(read_magnitude(numbers_of(compat::gradient_of(each)), kOfWeight));
  }
  with_session([&](Session& session) {
    std::vector<trace::TensorId> stepped;
    stepped.reserve(with_gradient.size());
    for (const c10::TensorImpl* each : with_gradient) stepped.push_back(session.table<Identities>().describe(each).id);
    session.table<PendingReadings>().when_ready(session, std::move(readings),
                                                [stepped = std::move(stepped)](Session& later, const Readings& read) {
                                                  mark_placeholders(later.table<Arrivals>(), stepped, read);
                                                });
  });
}

}  // namespace gradblame::runtime::values
