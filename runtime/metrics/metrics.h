// Reads each step's loss, gradient norm and rate, and notes backwards whose gradients are far larger than usual.
// Unless they are given the session, these take its lock themselves, and read outside it.
#pragma once

#include <atomic>

#include "runtime/observers/identities.h"
#include "runtime/steps.h"
#include "runtime/values/pending.h"

namespace gradblame::runtime::metrics {

Reading read(Number number);

// losses.cpp
struct Loss {
  Reading scaled, scale;
};
void begin_backward(Tensors roots);
void note_arrival(Session& session, const Identities::Entry& parameter, bool finds_no_gradient);
std::vector<Loss> take_losses(Session& session, uint32_t optimizer);
Reading loss_scale(Session& session);

// norms.cpp
struct Norm {
  Readings parts{};
  std::vector<double> shards{};  // For each part: what its square is multiplied by.
  Reading scale{};               // The norm is divided by it, if it is known.

  std::optional<float> value() const;
};
struct StepNorms {
  std::optional<Norm> before, after;  // Before and after clipping. Only one, if no line came in between.
  std::optional<double> limit;        // The program's own clipping gave `before`, and then nothing fetched a gradient.
  bool is_from_clip = false;
};
inline std::atomic<bool> awaits_fetch{false};
void note_first_fetch();
inline void before_fetch() {  // Of a .grad.
  if (awaits_fetch.load(std::memory_order_relaxed)) note_first_fetch();
}
void note_gradient(Session& session, trace::TensorId parameter, const c10::TensorImpl* gradient);
void note_collective(Session& session, const Event& collective);
void await_fetch();  // After a backward.
void before_update(const Update& update);
StepNorms take_norms(const FinishedStep& step);

// surges.cpp. The largest magnitude of a gradient that arrives.
void note_magnitude(trace::TensorId parameter, Reading magnitude);
void look_for_surge(Ordinal backward);  // At its end.

// numbers.cpp
void end_step(const FinishedStep& step);

}  // namespace gradblame::runtime::metrics
