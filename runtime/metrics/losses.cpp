// A step's loss is the sum of those of the backwards whose gradients its optimizer reads.
#include <deque>

#include "runtime/ledger/buffers.h"
#include "runtime/metrics/metrics.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace metrics {
namespace {

constexpr size_t kMostLossesOfStep = 4096;

using OptimizerSet = uint64_t;  // One bit for each. Those whose numbers are 64 apart share one.

OptimizerSet only(uint32_t optimizer) { return OptimizerSet{1} << (optimizer % 64); }

struct Losses {
  struct OfBackward {
    std::vector<Loss> roots;
    OptimizerSet reached = 0;  // None, if the optimizers hold shards or copies. It then counts for all.
    OptimizerSet found_cleared = 0, added_to = 0;
    bool is_applied = false;
  };
  std::deque<OfBackward> backwards;
  Reading scale;
  bool has_engine = false;
};

}  // namespace

void begin_backward(Tensors roots) {
  std::vector<Loss> read;
  for (const c10::TensorImpl* root : roots) read.push_back({read_number(numbers_of(root)), {}});
  with_session([&](Session& session) {
    auto& losses = session.table<Losses>();
    for (Loss& each : read) each.scale = losses.scale;
    if (!losses.backwards.empty() && losses.backwards.back().is_applied)
      std::erase_if(losses.backwards, [](const Losses::OfBackward& each) { return each.is_applied; });
    if (losses.backwards.size() == kMostLossesOfStep) losses.backwards.pop_front();
    losses.backwards.push_back({std::move(read)});
  });
}

void note_arrival(Session& session, const Identities::Entry& parameter, bool finds_no_gradient) {
  auto& losses = session.table<Losses>();
  if (parameter.optimizer == 0 || losses.backwards.empty()) return;
  Losses::OfBackward& backward = losses.backwards.back();
  backward.reached |= only(parameter.optimizer);
  if (!parameter.got_gradient) return;
  // FSDP and engines keep the sum elsewhere.
  const bool was_cleared =
      finds_no_gradient && !losses.has_engine && session.table<ledger::Placements>().by_tensor.count(parameter.id) == 0;
  (was_cleared ? backward.found_cleared : backward.added_to) |= only(parameter.optimizer);
}

std::vector<Loss> take_losses(Session& session, uint32_t optimizer) {
  auto& backwards = session.table<Losses>().backwards;
  const auto has_reached = [&](const Losses::OfBackward& each) { return (each.reached & only(optimizer)) != 0; };
  const bool is_reached = std::ranges::any_of(backwards, has_reached);
  std::vector<Loss> taken;
  for (Losses::OfBackward& each : backwards) {
    if (is_reached && !has_reached(each)) continue;
    if ((each.found_cleared & ~each.added_to & only(optimizer)) != 0) taken.clear();
    taken.insert(taken.end(), each.roots.begin(), each.roots.end());
    each.is_applied = true;
  }
  return taken;
}

Reading loss_scale(Session& session) { return session.table<Losses>().scale; }

}  // namespace metrics

void record_loss_scale(Number scale) {
  if (!values::are_checked()) return;
  Reading reading = metrics::read(scale);
  with_session([&](Session& session) { session.table<metrics::Losses>().scale = std::move(reading); });
}

void record_scaler_update() {
  with_session([](Session& session) { session.table<metrics::Losses>().backwards.clear(); });
}

void record_engine() {
  with_session([](Session& session) { session.table<metrics::Losses>().has_engine = true; });
}

}  // namespace gradblame::runtime
