// Compares each backward's gradients with what is usual for their parameters. That tells which rank and micro-batch
// brought a spike, and where in the model it began. The magnitudes are those that are read for NaN anyway.
#include <limits>

#include "runtime/metrics/metrics.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::metrics {
namespace {

constexpr double kLeastSurge = 4;        // Times the usual magnitude.
constexpr double kWeightOfLatest = 0.1;  // In the moving average.
constexpr uint32_t kFewestEarlier = 3;
constexpr double kLeastShareOfLargest = 1e-3;  // Below that a gradient may be only rounding, which varies wildly.
constexpr double kMostTold = 1e9;

struct Magnitudes {
  struct Usual {
    double magnitude = 0;
    uint32_t count = 0;
  };
  std::vector<trace::TensorId> parameters;  // Of the backward in progress, as their gradients arrived.
  Readings readings;
  ska::flat_hash_map<trace::TensorId, Usual> usual;
};

struct Compared {
  trace::TensorId parameter;
  double now, usual;
};

std::vector<Compared> compare_and_update(Magnitudes& magnitudes, const std::vector<trace::TensorId>& parameters,
                                         const Readings& readings) {
  std::vector<Compared> compared;
  compared.reserve(parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    const double now = readings[index].number();
    if (!(now > 0) || std::isinf(now)) continue;
    Magnitudes::Usual& usual = magnitudes.usual[parameters[index]];
    const bool is_known = usual.count >= kFewestEarlier;
    if (is_known) compared.push_back({parameters[index], now, usual.magnitude});
    // A surge must not become the measure of the next.
    const double counted = is_known ? std::min(now, kLeastSurge * usual.magnitude) : now;
    usual.count += usual.count < UINT32_MAX ? 1 : 0;
    usual.magnitude += (counted - usual.magnitude) * std::max(kWeightOfLatest, 1.0 / usual.count);
  }
  return compared;
}

void tell_if_surge(Session& session, Ordinal backward, const std::vector<Compared>& compared) {
  if (compared.empty()) return;
  const double largest = std::ranges::max(compared, {}, &Compared::now).now;
  const double largest_usual = std::ranges::max(compared, {}, &Compared::usual).usual;
  // The ratio of two float64 gradients may overflow.
  const double factor = std::min(largest / largest_usual, std::numeric_limits<double>::max());
  if (factor < kLeastSurge) return;
  // The parameter with the largest gradient is at least `factor` times its own usual one, so one is found.
  const auto onset = std::ranges::find_if(compared, [&](const Compared& each) {
    return each.now >= std::sqrt(factor) * each.usual && each.now >= kLeastShareOfLargest * largest;
  });
  session.emit({.kind = Kind::Surge,
                .subject = static_cast<uint32_t>(std::min(factor, kMostTold)),
                .value = session.back_to(backward),
                .inputs = {{onset->parameter, Operand::kLasting}}});
}

}  // namespace

void note_magnitude(trace::TensorId parameter, Reading magnitude) {
  with_session([&](Session& session) {
    auto& magnitudes = session.table<Magnitudes>();
    magnitudes.parameters.push_back(parameter);
    magnitudes.readings.push_back(std::move(magnitude));
  });
}

void look_for_surge(Ordinal backward) {
  with_session([&](Session& session) {
    auto& magnitudes = session.table<Magnitudes>();
    if (magnitudes.parameters.empty()) return;
    session.table<PendingReadings>().when_ready(
        session, std::exchange(magnitudes.readings, {}),
        [backward, parameters = std::exchange(magnitudes.parameters, {})](Session& later, const Readings& read) {
          tell_if_surge(later, backward, compare_and_update(later.table<Magnitudes>(), parameters, read));
        });
  });
}

}  // namespace gradblame::runtime::metrics
