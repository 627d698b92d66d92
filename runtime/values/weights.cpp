// Reads what an optimizer holds: whether it is finite, and whether it has moved from where it began.
#include <c10/util/flat_hash_map.h>

#include "runtime/observers/identities.h"
#include "runtime/recorder.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace {

// On a device a doubt comes steps late, or after the program has ended. So the first numbers of some weights are read
// after every step, which nearly always catches the one that spoils them.
constexpr size_t kMostGlancedAt = 32;
constexpr uint64_t kFirstCompared = 8;  // Before this step, it is enough to know that a weight has moved at all.

struct Weights {
  struct Known {
    double first_digest = Reading::kUnknown;
    uint16_t classes = 0;
    bool has_moved = false;
  };
  struct Unread {
    WeakNumbers numbers;
    Operand parameter;
    uint32_t optimizer;
    uint32_t steps = 0;  // With a gradient, since it was last read whole.
    Ordinal last_step = 0;
  };
  ska::flat_hash_map<trace::TensorId, Known> by_parameter;
  std::unordered_map<trace::TensorId, Unread> unread;  // On a device.
  ska::flat_hash_map<uint32_t, uint64_t> steps;        // By optimizer.
};

enum class Extent : uint8_t { Nothing, FirstNumbers, Whole };

struct WantedWeight {
  const c10::TensorImpl* tensor;  // Only until it is read.
  Operand parameter;
  Extent extent;
  bool wants_digest;
  uint32_t unread_steps = 0;
};

// `step` is 0 before the first.
void tell_weight(Session& session, const WantedWeight& weight, Ordinal step, const Reading& magnitude,
                 const Reading& digest) {
  Weights::Known& known = session.table<Weights>().by_parameter[weight.parameter.id];
  Event event{.kind = Kind::WeightValues, .value = session.back_to(step), .inputs = {weight.parameter}};
  const bool is_conclusive = weight.extent == Extent::Whole ? magnitude.is_known() : magnitude.is_non_finite();
  const uint16_t classes = is_conclusive ? magnitude.classes() & ~Operand::kHuge : known.classes;
  const bool has_changed = std::exchange(known.classes, classes) != classes;
  event.inputs[0].flags |= classes | digest.format() | magnitude.format();
  if (magnitude.is_non_finite()) event.subject = weight.unread_steps;
  if (step == 0 && digest.is_known()) {
    known.first_digest = digest.number();
    event.other = static_cast<uint64_t>(digest.number()) + 1;
  } else if (!known.has_moved && (step == 0 || (digest.is_known() && digest.number() != known.first_digest))) {
    known.has_moved = true;
    event.flags = flag::kMoved;
    if (digest.is_known()) event.other = static_cast<uint64_t>(digest.number()) + 1;
  }
  if (has_changed || event.other != 0 || event.flags != 0) session.emit(event);
}

void read_weights(std::vector<WantedWeight> wanted, Ordinal step) {
  if (wanted.empty()) return;
  Readings readings;
  for (const WantedWeight& each : wanted) {
    const c10::TensorImpl* numbers = numbers_of(each.tensor);
    readings.push_back(each.extent == Extent::Whole          ? read_magnitude(numbers, kOfWeight)
                       : each.extent == Extent::FirstNumbers ? batches::ask_first_numbers(numbers)
                                                             : Reading());
    readings.push_back(each.wants_digest ? read_digest(numbers) : Reading());
    values::exchange_if_full();
  }
  with_session([&](Session& session) {
    session.table<PendingReadings>().when_ready(
        session, std::move(readings), [step, wanted = std::move(wanted)](Session& later, const Readings& read) {
          for (size_t index = 0; index < wanted.size(); ++index)
            tell_weight(later, wanted[index], step, read[2 * index], read[2 * index + 1]);
        });
  });
  values::exchange();
}

// Null for one that an engine has moved out of memory.
std::vector<c10::TensorImpl*> sources_of(Tensors held, Tensors in_engine) {
  if (in_engine.empty()) return {held.begin(), held.end()};
  std::vector<c10::TensorImpl*> sources(held.size());
  for (size_t index = 0; index < held.size() && in_engine.size() == held.size(); ++index)
    sources[index] = in_engine[index]->numel_ > 0 ? in_engine[index] : nullptr;
  return sources;
}

// The numbers of those that are read late, and null for the rest. A DTensor's shard is found outside the lock.
std::vector<const c10::TensorImpl*> on_device(Tensors held) {
  std::vector<const c10::TensorImpl*> found(held.size());
  for (size_t index = 0; index < held.size() && batches::are_used(); ++index) {
    const c10::TensorImpl* numbers =
        held[index] != nullptr && is_on_device(held[index]) ? numbers_of(held[index]) : nullptr;
    if (numbers != nullptr && numbers->numel_ > 0) found[index] = numbers;
  }
  return found;
}

// Gives the number of its steps before this one after which it was not read.
uint32_t count_unread_step(Weights& weights, const WantedWeight& weight, const c10::TensorImpl* numbers,
                           uint32_t optimizer, Ordinal step) {
  const auto known = weights.unread.find(weight.parameter.id);
  const uint32_t before = known != weights.unread.end() ? known->second.steps : 0;
  weights.unread.insert_or_assign(weight.parameter.id,
                                  Weights::Unread{batches::weak_numbers(numbers), weight.parameter, optimizer,
                                                  weight.extent == Extent::Whole ? 0 : before + 1, step});
  return before;
}

}  // namespace

void read_first_weights(Tensors held, Tensors in_engine) {
  if (!values::are_checked()) return;
  const std::vector<c10::TensorImpl*> sources = sources_of(held, in_engine);
  std::vector<WantedWeight> wanted;
  with_session([&](Session& session) {
    for (size_t index = 0; index < held.size(); ++index) {
      const Operand parameter = identify_lasting(session, held[index]);
      if (session.table<Weights>().by_parameter.emplace(parameter.id, Weights::Known{}).second)
        wanted.push_back({sources[index], parameter, Extent::Whole, true});
    }
  });
  read_weights(std::move(wanted), 0);
}

void values::read_stepped_weights(uint32_t optimizer, Ordinal step, Tensors held, Tensors in_engine) {
  values::take_in();
  const std::vector<c10::TensorImpl*> sources = sources_of(held, in_engine);
  const std::vector<const c10::TensorImpl*> late = on_device(sources);
  const auto is_stepped = [&](const c10::TensorImpl* each) {
    return in_engine.empty() ? compat::gradient_of(each) != nullptr : compat::requires_grad(each);
  };
  const auto trained = static_cast<size_t>(std::ranges::count_if(held, is_stepped));
  std::vector<WantedWeight> wanted;
  std::vector<values::SteppedWeight> compared;
  bool reads_all = false;
  with_session([&](Session& session) {
    auto& weights = session.table<Weights>();
    const uint64_t steps = ++weights.steps[optimizer];
    const bool is_sample = values::is_sample(steps),
               is_compared = steps >= kFirstCompared && values::is_steady_sample(steps);
    reads_all = session.table<values::Doubts>().take(optimizer) || is_sample;
    for (size_t index = 0, count = 0; index < held.size(); ++index) {
      const c10::TensorImpl* gradient = compat::gradient_of(held[index]);
      if (!is_stepped(held[index])) continue;
      // The stride is odd, so that it meets both weights and biases.
      const bool is_glanced_at = late[index] != nullptr && count++ % ((trained / kMostGlancedAt) | 1) == 0;
      const Extent extent = reads_all ? Extent::Whole : is_glanced_at ? Extent::FirstNumbers : Extent::Nothing;
      WantedWeight weight{sources[index], identify_lasting(session, held[index]), extent, false};
      const auto known = weights.by_parameter.find(weight.parameter.id);
      // A step on a sparse gradient costs far less than a pass over its table.
      const bool is_worth_a_pass = is_sample || gradient == nullptr || !gradient->key_set_.has_all(c10::sparse_ks);
      weight.wants_digest = known != weights.by_parameter.end() && !known->second.has_moved && is_worth_a_pass;
      if (is_compared && is_worth_a_pass) compared.push_back({sources[index], gradient, weight.parameter});
      if (late[index] != nullptr)
        weight.unread_steps = count_unread_step(weights, weight, late[index], optimizer, step);
      if (extent != Extent::Nothing || weight.wants_digest) wanted.push_back(weight);
    }
  });
  if (reads_all) values::look_for_placeholders(held);
  read_weights(std::move(wanted), step);
  values::read_moves(step, std::move(compared));
}

void values::read_doubted_weights() {
  std::vector<Weights::Unread> doubted;
  with_session([&](Session& session) {
    auto& weights = session.table<Weights>();
    std::unordered_set<uint32_t> optimizers;
    for (const auto& [optimizer, steps] : weights.steps) {
      if (session.table<Doubts>().take(optimizer)) optimizers.insert(optimizer);
    }
    for (const auto& [parameter, unread] : weights.unread) {
      if (unread.steps > 0 && optimizers.contains(unread.optimizer)) doubted.push_back(unread);
    }
  });
  for (const Weights::Unread& each : doubted) {
    const Reading magnitude = batches::ask_magnitude(each.numbers);
    with_session([&](Session& session) {
      session.table<PendingReadings>().when_ready(session, {magnitude}, [each](Session& later, const Readings& read) {
        if (read[0].is_known())
          return tell_weight(later, {nullptr, each.parameter, Extent::Whole, false, each.steps - 1}, each.last_step,
                             read[0], {});
        later.emit({.kind = Kind::WeightValues,
                    .flags = flag::kUnreadResult,
                    .subject = each.steps - 1,
                    .value = later.back_to(each.last_step),
                    .inputs = {each.parameter}});
      });
    });
  }
}

}  // namespace gradblame::runtime
