// Observes what backward reads of the forward: saved tensors that were overwritten, and a checkpoint's recomputation.
#include "runtime/observers/identities.h"
#include "runtime/observers/light.h"
#include "runtime/observers/node_origins.h"
#include "runtime/observers/observers.h"
#include "runtime/observers/writes.h"
#include "runtime/recorder.h"

namespace gradblame::runtime {
namespace {

constexpr size_t kMostRecomputedParameters = 256;

at::Tensor (*torch_unpack)(const torch::autograd::SavedVariable*, compat::NodePointer) = nullptr;

// The parameter or buffer that a tensor is, or is a view of.
const c10::TensorImpl* owner_of(Identities& identities, const c10::TensorImpl* tensor) {
  const auto is_declared = [&](const c10::TensorImpl* each) {
    const Identities::Entry* entry = identities.find(each);
    return entry != nullptr && entry->declared;
  };
  if (is_declared(tensor)) return tensor;
  if (!compat::is_view(tensor)) return nullptr;
  const auto* view = static_cast<const torch::autograd::DifferentiableViewMeta*>(compat::autograd_of(tensor));
  const c10::TensorImpl* base = view->has_bw_view() ? view->get_backward_view().base_.unsafeGetTensorImpl() : nullptr;
  return base != nullptr && is_declared(base) ? base : nullptr;
}

void emit_stale_read(Session& session, const c10::TensorImpl* tensor, Ordinal saved_by, std::string_view node_name,
                     const Writes::Write& write, bool noticed) {
  auto& identities = session.table<Identities>();
  Event event{.kind = Kind::StaleRead,
              .flags = write.flags | (noticed ? flag::kNoticed : 0),
              .stack = write.stack,
              .name = session.intern(node_name),
              .subject = write.op,
              .value = session.back_to(saved_by),
              .other = session.back_to(write.ordinal)};
  if (identities.find(tensor) != nullptr) event.inputs = {identities.describe(tensor)};
  if (write.tensor.id != 0) event.outputs = {write.tensor};
  const c10::TensorImpl* owner = write.tensor.has(Operand::kLasting) ? nullptr : owner_of(identities, tensor);
  if (owner != nullptr) event.outputs = {identities.describe(owner)};
  session.emit(event);
}

// Unspoilt reads are not stored: they are nearly all of them, and the analyzer needs none.
void check_saved(const torch::autograd::SavedVariable& saved, const compat::Node& node) {
  const c10::TensorImpl* tensor = compat::saved_tensor_of(saved);
  if (tensor == nullptr) return;
  const bool noticed = compat::fails_version_check(saved);
  if (!noticed && !Writes::may_follow(node)) return;
  Ordinal saved_by = 0;
  std::optional<Writes::Write> write;
  with_session([&](Session& session) {
    if (!noticed && !session.table<Writes>().was_written(tensor)) return;
    saved_by = session.table<NodeOrigins>().op_of(node);
    if (noticed) session.table<Light>().note_trouble();
    write = session.table<Writes>().first_after(tensor, saved_by, noticed);
  });
  if (!write && !noticed) return;
  const std::string name = node.name();  // Takes the GIL for a Python Function, so not under the lock.
  with_session([&](Session& session) {
    emit_stale_read(session, tensor, saved_by, name, write.value_or(Writes::Write{}), noticed);
  });
}

// An unpack hook runs the program's own code: a checkpoint's recomputation, with any collectives in it.
class Recomputation {
 public:
  explicit Recomputation(const compat::Node* node) : thread_(this_thread()), was_muted_(thread_.muted) {
    if (thread_.op_record == nullptr) thread_.muted = false;
    if (thread_.recompute_depth++ > 0 || node == nullptr) return;
    with_session([&](Session& session) { thread_.recomputing_for = session.table<NodeOrigins>().op_of(*node); });
  }
  ~Recomputation() {
    thread_.muted = was_muted_;
    if (--thread_.recompute_depth > 0) return;
    const Ordinal forward_op = std::exchange(thread_.recomputing_for, 0);
    if (thread_.recomputed_parameters.empty()) return;
    with_session([&](Session& session) {
      session.emit(
          {.kind = Kind::Recomputed, .value = session.back_to(forward_op), .inputs = thread_.recomputed_parameters});
    });
    thread_.recomputed_parameters.clear();
  }
  Recomputation(const Recomputation&) = delete;
  Recomputation& operator=(const Recomputation&) = delete;

 private:
  ThreadState& thread_;
  bool was_muted_;
};

at::Tensor unpack(const torch::autograd::SavedVariable* saved, compat::NodePointer saved_for) {
  const ThreadState& thread = this_thread();
  const auto* node = thread.nodes.empty() ? nullptr : static_cast<const compat::Node*>(thread.nodes.back().node);
  std::optional<Recomputation> recomputation;
  if (Light::skips_ops()) {
    if (compat::saved_tensor_of(*saved) != nullptr && compat::fails_version_check(*saved) && recording()) {
      if (const compat::Node* failing = torch::autograd::get_current_node().get()) check_saved(*saved, *failing);
    }
  } else if (saved->hooks_) {
    recomputation.emplace(node);
  } else if (node != nullptr && recording()) {
    check_saved(*saved, *node);
  }
  return torch_unpack(saved, std::move(saved_for));
}

}  // namespace

// A checkpoint saves nothing, and so checks no version: it reads its parameters again as they are now.
void check_recomputed_input(Session& session, const c10::TensorImpl* tensor, Ordinal saved_by) {
  const Identities::Entry* entry = session.table<Identities>().find(tensor);
  if (entry == nullptr || !entry->declared || !compat::requires_grad(tensor)) return;
  if (auto& read = this_thread(session).recomputed_parameters; read.size() < kMostRecomputedParameters)
    read.push_back(session.table<Identities>().describe(tensor));
  if (const auto write = session.table<Writes>().first_after(tensor, saved_by, false)) {
    emit_stale_read(session, tensor, saved_by, "a checkpoint's recomputation", *write, false);
  }
}

std::vector<SymbolPatch> saved_read_patches() {
  return {redirect("_ZNK5torch8autograd13SavedVariable6unpackE", unpack, torch_unpack)};
}

}  // namespace gradblame::runtime
