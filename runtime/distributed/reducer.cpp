// Observes DDP's reducer, for Python and C++ programs alike.
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include <unordered_map>

#include "runtime/core/stacks.h"
#include "runtime/distributed/groups.h"
#include "runtime/observers/observers.h"
#include "runtime/recorder.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace {

using c10d::Reducer;
using BucketIndices = std::vector<std::vector<size_t>>;

struct Reducers {
  struct Known {
    uint32_t id = 0;
    std::vector<Operand> parameters;
  };
  std::unordered_map<const Reducer*, Known> by_address;
  uint32_t count = 0;
};

void (*torch_initialize_buckets)(Reducer*, BucketIndices) = nullptr;
void (*torch_reset_bucket_counting)(Reducer*) = nullptr;
void (*torch_mark_variable_ready)(Reducer*, size_t) = nullptr;
void (*torch_all_reduce_bucket)(Reducer*, Reducer::Bucket&) = nullptr;
void (*torch_finalize_backward)(Reducer*) = nullptr;
void (*torch_ensure_prior_reduction_finished)(Reducer*) = nullptr;

// One that was built before recording began is first met in a forward, which is not where it was built.
const Reducers::Known& known_reducer(Session& session, const Reducer* reducer) {
  auto& reducers = session.table<Reducers>();
  Reducers::Known& known = reducers.by_address[reducer];
  if (known.id != 0) return known;
  known.id = ++reducers.count;
  std::vector<c10::TensorImpl*> tensors;
  for (const at::Tensor& parameter : reducer->params_) {
    tensors.push_back(parameter.unsafeGetTensorImpl());
    known.parameters.push_back(identify_lasting(session, tensors.back()));
  }
  if (before_new_reducer != nullptr) before_new_reducer(session, tensors);
  session.emit({.kind = Kind::Reducer,
                .stack = reducer->buckets_.empty() ? current_stack(session) : 0,
                .subject = known.id,
                .value = identify_group(session, reducer->process_group_),
                .inputs = known.parameters});
  return known;
}

// The constructor calls this, and its own signature changes with nearly every release.
void initialize_buckets(Reducer* reducer, BucketIndices indices) {
  with_session([&](Session& session) {
    if (reducer->buckets_.empty()) session.table<Reducers>().by_address.erase(reducer);
    known_reducer(session, reducer);
  });
  torch_initialize_buckets(reducer, std::move(indices));
}

// prepare_for_backward() calls this. Python holds that one's address from import on, so it cannot be redirected.
void reset_bucket_counting(Reducer* reducer) {
  // A static graph calls it from a hook as well.
  if (reducer->expect_autograd_hooks_ && (!in_backward() || !reducer->first_autograd_hook_called_)) {
    with_session([&](Session& session) {
      session.emit({.kind = Kind::Armed,
                    .flags = (reducer->find_unused_parameters_ ? flag::kFindUnused : 0) |
                             (reducer->static_graph_ ? flag::kStaticGraph : 0),
                    .stack = current_stack(session),
                    .subject = known_reducer(session, reducer).id});
    });
  }
  torch_reset_bucket_counting(reducer);
}

void mark_variable_ready(Reducer* reducer, size_t index) {
  with_session([&](Session& session) {
    const auto& known = known_reducer(session, reducer);
    session.emit({.kind = Kind::Marked, .subject = known.id, .inputs = {known.parameters.at(index)}});
  });
  torch_mark_variable_ready(reducer, index);
}

void all_reduce_bucket(Reducer* reducer, Reducer::Bucket& bucket) {
  with_session([&](Session& session) {
    const auto& known = known_reducer(session, reducer);
    Event event{.kind = Kind::Payload, .name = session.intern("gradients"), .subject = known.id};
    for (const size_t index : bucket.variable_indices) event.inputs.push_back(known.parameters.at(index));
    session.emit(event);
  });
  torch_all_reduce_bucket(reducer, bucket);
  // A communication hook may have run no collective, and the payload must not stick to a later one.
  with_session([](Session& session) { session.emit({.kind = Kind::Payload}); });
}

void finalize_backward(Reducer* reducer) {
  // Before the call, which waits for the other ranks: what counts is that this rank had every gradient.
  with_session(
      [&](Session& session) { session.emit({.kind = Kind::Reduced, .subject = known_reducer(session, reducer).id}); });
  values::release_held();
  torch_finalize_backward(reducer);
}

// Frameworks catch this error and raise one of their own, so it is recorded where it starts.
void ensure_prior_reduction_finished(Reducer* reducer) {
  try {
    torch_ensure_prior_reduction_finished(reducer);
  } catch (const c10::Error& error) {
    with_session([&](Session& session) {
      session.emit({.kind = Kind::Failure, .stack = current_stack(session), .name = session.intern_error(error.msg())});
    });
    throw;
  }
}

}  // namespace

std::vector<SymbolPatch> reducer_patches() {
  return {redirect("_ZN4c10d7Reducer18initialize_bucketsE", initialize_buckets, torch_initialize_buckets),
          redirect("_ZN4c10d7Reducer21reset_bucket_countingE", reset_bucket_counting, torch_reset_bucket_counting),
          redirect("_ZN4c10d7Reducer19mark_variable_readyE", mark_variable_ready, torch_mark_variable_ready),
          redirect("_ZN4c10d7Reducer17all_reduce_bucketE", all_reduce_bucket, torch_all_reduce_bucket),
          redirect("_ZN4c10d7Reducer17finalize_backwardE", finalize_backward, torch_finalize_backward),
          redirect("_ZN4c10d7Reducer31ensure_prior_reduction_finishedE", ensure_prior_reduction_finished,
                   torch_ensure_prior_reduction_finished)};
}

}  // namespace gradblame::runtime
