// Reads a device's tensors in batches, as a launch costs the host as much as an op does, and never waits for one.
//
// A tensor that is asked for is held: its memory is kept alive, and nothing is launched. When a batch is sent, one
// foreach kernel reduces its larger tensors, one cat gathers those results and the small tensors themselves, and one
// copy takes them to the host. Whoever may write to a held tensor must first have the batch sent, or the tensor
// dropped.
//
// Nothing here may be called under the session's lock.
#pragma once

#include <ATen/record_function.h>

#include "runtime/values/readings.h"

namespace gradblame::runtime::batches {

// The recorder's own ops reach neither autograd, autocast, a mode nor any profiler.
struct Unobserved {
  at::DisableRecordFunctionGuard no_callbacks;
  c10::impl::ExcludeDispatchKeyGuard no_layers{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset | c10::python_ks};
};

bool may_run_ops();  // Of the recorder's own, on this thread and just now.

// Up to this many numbers, copying a tensor is cheaper than allocating a result for it.
inline constexpr int64_t kMostCopiedWhole = 1024;

Reading ask_magnitude(const c10::TensorImpl* numbers, Request request);
Reading ask_first_numbers(const c10::TensorImpl* numbers);  // Their magnitude.
Reading ask_digest(const c10::TensorImpl* numbers);
Reading ask_number(const c10::TensorImpl* numbers);

WeakNumbers weak_numbers(const c10::TensorImpl* numbers);
Reading ask_magnitude(const WeakNumbers& numbers);  // Unknown if the program has freed it.
Reading ask_norm(const WeakNumbers& numbers, Request request);
Reading ask_sample(const WeakNumbers& numbers, const std::vector<int64_t>& offsets);
void forget_positions();  // Frees what ask_sample() keeps on the device.

bool are_used();
bool hold_any();
bool are_full();

enum class Held : uint8_t { No, Optional, Needed };
Held holding_of(const c10::StorageImpl* memory);
void drop(const c10::StorageImpl* memory);  // Its readings arrive as unknown.

void send();
bool take_in();  // The batches whose copies have ended. Says whether any is still on its way.

// For a new recording. In a forked child, the parent's batches must not be touched.
void reset();

}  // namespace gradblame::runtime::batches
