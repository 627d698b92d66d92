// Follows each .grad: the gradients that arrive at it, and the lines that fetch it or put another in its place.
#include "runtime/core/stacks.h"
#include "runtime/ledger/journal.h"
#include "runtime/ledger/ledger.h"
#include "runtime/metrics/metrics.h"
#include "runtime/observers/identities.h"
#include "runtime/observers/observers.h"

namespace gradblame::runtime::ledger {
namespace {

const at::Tensor& (*torch_grad)(const c10::TensorImpl*) = nullptr;
at::Tensor& (*torch_mutable_grad)(c10::TensorImpl*) = nullptr;

// FSDP's gathered weights get the gradients, and its shards keep them. 0 if autograd brings none to this tensor.
trace::TensorId owner_id(Session& session, const c10::TensorImpl* tensor) {
  const Identities::Entry* entry = session.table<Identities>().find(tensor);
  const bool is_owner = entry != nullptr && entry->declared && !entry->is_gathered && compat::requires_grad(tensor) &&
                        (entry->got_gradient || session.table<Placements>().by_tensor.count(entry->id) > 0);
  return is_owner ? entry->id : 0;
}

// A tensor, its .grad, and where the numbers of both lie. A DTensor's shard is found outside the lock.
struct WithGradient {
  explicit WithGradient(const c10::TensorImpl* tensor)
      : weight(dense_numbers_of(tensor)), gradient(compat::gradient_of(tensor)), numbers(dense_numbers_of(gradient)) {}

  const c10::TensorImpl *weight, *gradient, *numbers;
};

std::optional<Buffer> buffer_of(Session& session, trace::TensorId owner, const WithGradient& tensor) {
  auto& journal = session.table<Journal>();
  if (tensor.weight != nullptr) journal.buffers.note_weight(tensor.weight);
  const auto contents = tensor.numbers != nullptr
                            ? session.table<Placements>().of_gradient(owner, tensor.gradient, tensor.numbers)
                            : nullptr;
  std::optional<Buffer> buffer = contents ? journal.buffers.at(Place(tensor.numbers), owner, contents) : std::nullopt;
  journal.gradients[owner].buffer = buffer ? buffer->id : 0;
  return buffer;
}

void add_for_owner(Session& session, Draft& draft, trace::TensorId owner, AuditEntry entry) {
  const auto& placed = session.table<Placements>().by_tensor;
  entry.parameter = owner;
  placed.count(owner) > 0 ? draft.add_for_each_piece(entry, *placed.at(owner)) : draft.add(std::move(entry));
}

void add_gradient(Session& session, Draft& draft, trace::TensorId owner, const WithGradient& tensor, AuditEntry entry) {
  const std::optional<Buffer> buffer = buffer_of(session, owner, tensor);
  entry.flags |= audit_flag::kIsGrad;
  if (tensor.gradient != nullptr && compat::is_subclass(tensor.gradient)) entry.flags |= audit_flag::kDistributed;
  entry.buffer = buffer ? buffer->id : tensor.gradient != nullptr ? trace::kUnreadBuffer : 0;
  buffer ? draft.add_sketches(entry, *buffer->contents, buffer->place) : add_for_owner(session, draft, owner, entry);
}

// What DDP, FSDP and hooks do inside a backward counts as a part of it, so one State before it is enough.
void add_state_before_backward(Session& session, Draft& draft, trace::TensorId owner, const WithGradient& tensor) {
  auto& journal = session.table<Journal>();
  if (std::exchange(journal.gradients[owner].sketched_in, journal.backward) != journal.backward)
    add_gradient(session, draft, owner, tensor, {.flags = audit_flag::kBeforeBackward});
}

// The .grad of a master copy, as in 32 bits beside a model in 16, is a buffer of the parameter that it was made from.
void add_master_gradient(Journal& journal, Draft& draft, const WithGradient& master, AuditEntry entry) {
  if (entry.role != AuditRole::Applied || master.numbers == nullptr) return;
  for (const Buffer& buffer : journal.buffers.overlapping(master.numbers)) {
    entry.buffer = buffer.id;
    if (buffer.place.is_same(Place(master.numbers)) && journal.take_for_step(buffer.owner, entry.subject))
      draft.add_sketches(entry, *buffer.contents, buffer.place);
  }
}

void before_replacing(const c10::TensorImpl* tensor) {
  const WithGradient both(tensor);
  Draft draft;
  with_session([&](Session& session) {
    const trace::TensorId owner = owner_id(session, tensor);
    if (owner == 0) return;
    if (in_backward()) return add_state_before_backward(session, draft, owner, both);
    if (auto& journal = session.table<Journal>(); journal.is_optimizer_at_work(session, /*clears=*/true)) {
      const uint32_t optimizer = journal.steps.back().optimizer;
      if (journal.take_for_step(owner, optimizer))
        add_gradient(session, draft, owner, both, {.role = AuditRole::Applied, .subject = optimizer});
      return;
    }
    // Most loops clear what the step has just left, and on a device each sketch is a launch.
    const Journal::Gradient known = session.table<Journal>().gradients[owner];
    const std::optional<Buffer> buffer = buffer_of(session, owner, both);
    if (!buffer || buffer->id != known.buffer || known.left_after != session.table<Journal>().backward)
      add_gradient(session, draft, owner, both, {});
    add_for_owner(session, draft, owner, {.role = AuditRole::Replace, .stack = current_stack(session)});
    session.table<Journal>().gradients[owner] = {.sketched_in = known.sketched_in};
  });
  draft.commit();
}

// A program must fetch a .grad to write to it, so this finds even one that a library has put there.
const at::Tensor& grad(const c10::TensorImpl* tensor) {
  metrics::before_fetch();
  if (is_auditing() && compat::gradient_of(tensor) != nullptr && at_top_level()) {
    const WithGradient both(tensor);
    with_session([&](Session& session) {
      if (const trace::TensorId owner = owner_id(session, tensor); owner != 0) {
        buffer_of(session, owner, both);
      } else if (!in_backward()) {
        session.table<Journal>().note_read(session);
      }
    });
  }
  return torch_grad(tensor);
}

at::Tensor& mutable_grad(c10::TensorImpl* tensor) {
  metrics::before_fetch();
  if (is_auditing() && at_top_level()) before_replacing(tensor);
  return torch_mutable_grad(tensor);
}

}  // namespace

void add_gradient(Draft& draft, const c10::TensorImpl* tensor, AuditEntry entry) {
  const WithGradient both(tensor);
  with_session([&](Session& session) {
    const trace::TensorId owner = owner_id(session, tensor);
    auto& journal = session.table<Journal>();
    if (owner == 0) return add_master_gradient(journal, draft, both, entry);
    if (entry.role == AuditRole::Applied && !journal.take_for_step(owner, entry.subject)) return;
    if (entry.role == AuditRole::State) journal.gradients[owner].left_after = journal.backward;
    add_gradient(session, draft, owner, both, std::move(entry));
  });
}

void note_arrival(const c10::TensorImpl* leaf, trace::TensorId parameter, const c10::TensorImpl* gradient) {
  if (gradient == nullptr) return;
  const c10::TensorImpl* numbers = dense_numbers_of(gradient);
  const WithGradient both(leaf != nullptr ? leaf : c10::UndefinedTensorImpl::singleton());
  Draft draft;
  with_session([&](Session& session) {
    if (leaf != nullptr && owner_id(session, leaf) != 0) add_state_before_backward(session, draft, parameter, both);
    const auto& placements = session.table<Placements>();
    // Those of a flat parameter have come through its views.
    if (leaf != nullptr && !compat::is_subclass(leaf) && placements.by_tensor.count(parameter) > 0) return;
    const auto contents = numbers == nullptr ? nullptr
                          : leaf == nullptr  ? Contents::whole(parameter, numbers->numel_)
                                             : placements.of_gradient(parameter, gradient, numbers);
    const AuditEntry arrival{.role = AuditRole::Arrival, .parameter = parameter};
    contents ? draft.add_sketches(arrival, *contents, Place(numbers)) : draft.add(arrival);
  });
  draft.commit();
}

std::vector<SymbolPatch> patches() {
  return {redirect("_ZNK3c1010TensorImpl4gradE", grad, torch_grad),
          redirect("_ZN3c1010TensorImpl12mutable_gradE", mutable_grad, torch_mutable_grad)};
}

}  // namespace gradblame::runtime::ledger
