// What a front end tells the recorder of an optimizer's step. These take the session's lock themselves.
#pragma once

#include <cmath>

#include "runtime/recorder.h"

namespace gradblame::runtime {

// One that the program holds as it is, or in a tensor, for which nothing may wait.
struct Number {
  double plain = NAN;
  const c10::TensorImpl* tensor = nullptr;
};

// One call of an optimizer's own step(). An engine may make several for one step.
struct Update {
  uint32_t optimizer = 0;
  Tensors held{};             // The tensors that it updates.
  Tensors partial{};          // Their gradients are DTensors that it has yet to sum over the ranks.
  bool is_read_late = false;  // A closure or a hook runs first.
  Number gradient_scale{};    // A fused optimizer divides the gradients by it.
};

bool is_step_sketched();  // Else after_update() need not be called.
void before_update(const Update& update);
void after_update(const Update& update);

struct FinishedStep {
  uint32_t optimizer = 0;
  std::string name{};
  Tensors held{}, at_zero_rate{};  // The second is a part of the first, in the same order.
  Tensors in_engine{};             // As for read_first_weights().
  Number rate{};                   // The highest of its groups'.
  std::string settings{};          // A line "name=value" for each. Only wanted if the step is sketched.
};
void record_step(const FinishedStep& step);

// Before an optimizer's first step, and after its state was loaded: how many steps it has made by its own count.
void record_own_count(uint32_t optimizer, Number steps);

// The program has clipped these parameters' gradients by their Euclidean norm.
struct Clip {
  Tensors parameters{};  // Empty for all that the next step reads.
  Number norm{};
  double limit = NAN;
  int64_t shards = 1;  // If `norm` is only that of this rank's.
};
void record_clip(const Clip& clip);

void record_loss_scale(Number scale);  // The losses of the backwards to come are multiplied by it.
void record_scaler_update();           // A step that has not come by now was skipped.
void record_engine();                  // It takes the gradients away from the parameters after each backward.
void record_checkpoint();              // Another run may resume from here.

}  // namespace gradblame::runtime
