// Where one thread stands: inside which op, Function or node, and who switched its grad mode off.
#pragma once

#include <memory>
#include <vector>

#include "runtime/core/session.h"

namespace c10 {
struct TensorImpl;
}

namespace gradblame::runtime {

struct OpInfo;
namespace values {
struct InProgress;
enum class Tameness : uint8_t;
}  // namespace values

struct ThreadState {
  struct OpenFunction {
    const void* record;
    Event event;
    Ordinal first;
    uint64_t sequence;
    bool began_with_grad;
  };
  struct OpenNode {
    const void* observer;  // Its RecordFunction, or its edges if the engine's call of it was seen.
    const void* node;
    bool was_muted;
  };

  uint64_t session = 0;
  bool recorded = false;
  bool muted = false;  // Nothing that runs now can matter, so torch need not even call the recorder.

  const void* op_record = nullptr;  // The top-level op in progress.
  // Null if it is not recorded. It lies in the session, which another thread may end: follow it only under the lock.
  const OpInfo* op_info = nullptr;
  bool op_computes_values = false;
  values::Tameness op_tameness{};
  Event op;
  const void* op_memory = nullptr;
  std::vector<const c10::TensorImpl*> op_inputs;
  std::vector<bool> op_inference;  // By input, up to the last that was made under inference mode.
  int op_exceptions = 0;
  std::shared_ptr<values::InProgress> values;

  std::vector<OpenFunction> functions;
  std::vector<OpenNode> nodes;
  bool declines_node = false;                        // The one that the engine is running needs no callback.
  std::pair<uint64_t, uint64_t> last_numbered_node;  // That ran here: the thread that made it, and its number.
  uint32_t lane = 0;                                 // Of the backward that this thread called and is still in.
  Ordinal recomputing_for = 0;  // While a checkpoint recomputes: the op whose saved tensor is wanted.
  int recompute_depth = 0;
  std::vector<Operand> recomputed_parameters;

  StackId grad_off_at = 0;
  std::vector<StackId> suspended_grad_off;  // Switches that an enable_grad block overrides for now.
  StackId function_grad_off_at = 0;         // A no_grad block inside a Function, where grad mode is off anyway.
  int function_grad_off_depth = 0;
};

// A plain pointer, because reaching a thread_local with a destructor costs a check on every op.
inline thread_local ThreadState* existing_thread_state = nullptr;
ThreadState& create_thread_state();

inline ThreadState& this_thread() {
  return existing_thread_state != nullptr ? *existing_thread_state : create_thread_state();
}

// The same, less the ids that belong to an earlier session.
ThreadState& this_thread(const Session& session);

}  // namespace gradblame::runtime
