// What a front end (the Python module, the C++ drop-in) may ask of the recorder. Needs no torch header.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/core/session.h"

namespace c10 {
struct TensorImpl;
}

namespace gradblame::runtime {

using Tensors = std::span<c10::TensorImpl* const>;

// The recorder can be started again after it was stopped; torch is then as it was before.
void start(Settings settings);
void resume_after_fork(Settings settings);                 // In the child, whose torch is patched already.
void stop(std::optional<int> exit_status = std::nullopt);  // With a status if the process is about to exit.

// The functions below run inside with_session().

Operand identify(Session& session, c10::TensorImpl* tensor);

// For parameters and buffers, which events name by id and whose gradients are followed.
Operand identify_lasting(Session& session, c10::TensorImpl* tensor);

std::string shape_of(const c10::TensorImpl* tensor);

// From here on the calling thread's ops are recorded. Threads that never train are left alone.
void record_this_thread();
bool is_this_thread_recorded();
bool is_in_training_code();  // It is recorded, and in no op, no backward and no compiler.

// What happened since the last call.
struct Progress {
  bool gradients_were_cleared;
  bool leaves_were_updated;  // Only with Settings::counts_updates.
};
Progress take_progress(Session& session);

// Emits an Optimizer event; see record_step() for the other kind. `at_zero_rate` is a part of `held`, in the same
// order.
Ordinal record_optimizer(Session& session, Kind kind, uint32_t optimizer, std::string_view name, Tensors held,
                         Tensors at_zero_rate, uint32_t flags = 0);

// An exception that nothing catches ends a C++ program without leaving the op that threw it.
void record_op_as_failed(Session& session);

void record_stand_in(Session& session, c10::TensorImpl* tensor, trace::StandInRole role,
                     std::span<const trace::TensorId> parameters);

// The part of a parameter that a rank holds: the box of size `extent` at `corner` of the sizes `whole`. Its numbers
// follow each other in the rank's tensor, from the one at `first` on.
struct Piece {
  trace::TensorId parameter = 0;  // 0 for the tensor itself.
  std::vector<int64_t> whole{}, corner{}, extent{};
  int64_t first = 0;
};

// For a DTensor or a flat parameter, whose gradient has `count` numbers on this rank, and is split into `shards`.
void place_pieces(Session& session, c10::TensorImpl* tensor, int64_t count, std::vector<Piece> pieces, int64_t shards);

// A front end that has no wrapper to watch describes the model when a c10d::Reducer takes these parameters.
inline void (*before_new_reducer)(Session& session, Tensors parameters) = nullptr;

// A front end that knows DTensors finds one's shard, without the GIL. Null for other subclasses.
inline const c10::TensorImpl* (*local_shard_of)(const c10::TensorImpl* subclass) = nullptr;
void* python_object_of(const c10::TensorImpl* tensor);

// These read values, and so take the lock themselves. An engine steps copies, and leaves no .grad: `in_engine` then has
// the tensor that holds the numbers of each of `held`.
void read_first_weights(Tensors held, Tensors in_engine = {});
void read_resting_weights(Tensors parameters);  // Of these, it follows those that have got no gradient.

// Brackets one call of backward() or grad() on the calling thread. Takes the lock itself.
class BackwardCall {
 public:
  // `root_nodes` are the sequence numbers of roots that are given as edges.
  BackwardCall(Tensors roots, Tensors requested, uint32_t flags, const std::vector<uint64_t>& root_nodes = {});
  ~BackwardCall();
  BackwardCall(const BackwardCall&) = delete;
  BackwardCall& operator=(const BackwardCall&) = delete;

  void failed(std::string message) { failure_ = std::move(message); }
  void returned_without_graph(Tensors gradients);

 private:
  bool accumulates() const { return (flags_ & flag::kReturnsGrads) == 0; }  // Else it is a call of grad().
  bool is_nested() const { return (flags_ & flag::kInBackward) != 0; }

  uint64_t session_ = 0;  // The one that saw the call begin.
  uint32_t flags_;
  Ordinal call_ = 0;
  uint64_t leaves_before_ = 0;
  std::vector<c10::TensorImpl*> root_tensors_;  // If it accumulates into all leaves. The caller keeps them alive.
  std::vector<Operand> roots_;
  std::optional<std::string> failure_;
};

}  // namespace gradblame::runtime
