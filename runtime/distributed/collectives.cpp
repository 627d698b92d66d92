// Records each collective as it is enqueued, before it can block or abort. It never waits for one.
#include <map>
#include <unordered_set>

#include "runtime/core/stacks.h"
#include "runtime/distributed/groups.h"
#include "runtime/metrics/metrics.h"
#include "runtime/observers/identities.h"
#include "runtime/observers/light.h"
#include "runtime/observers/observers.h"
#include "runtime/observers/writes.h"
#include "runtime/recorder.h"
#include "runtime/values/cuda_calls.h"

namespace gradblame::runtime {
namespace {

struct Groups {
  struct Known {
    std::string name;
    uint32_t id = 0;
  };
  // No weak reference: a group must be destroyed just when it would be without the recorder.
  std::map<std::pair<const void*, bool>, Known> by_address;  // And by whether it is the host's side of two backends.
  uint32_t count = 0;
};

std::string name_of(const c10d::ProcessGroup& group) {
  try {
    return group.getGroupName();
  } catch (const c10::Error&) {
    return {};  // It has no backend of its own.
  }
}

struct Transport {
  uint32_t flags = 0;
  bool is_second = false;  // The group has a backend for devices too, with an order of its own.
};

// By types and not by name: asking a backend for that may call Python.
Transport transport_of(const c10d::ProcessGroup& group, c10::ArrayRef<const c10::IValue> arguments) {
  using enum c10d::ProcessGroup::BackendType;
  std::optional<c10::DeviceType> device;
  for (const c10::IValue& argument : arguments) {
    compat::for_each_tensor(argument, [&](const c10::TensorImpl* tensor) {
      if (!device && tensor->device_opt_) device = tensor->device_opt_->type();
    });
  }
  const auto& types = group.deviceTypeToBackendType_;
  const auto type = types.find(device.value_or(c10::kCPU));
  const auto backend = group.deviceTypeToBackend_.find(device.value_or(c10::kCPU));
  if (type == types.end() || backend == group.deviceTypeToBackend_.end() || !backend->second) return {};
  const bool on_device = type->first != c10::kCPU;
  // torch's fake backend stands in for NCCL where a job is tried without GPUs. Later versions write it in Python.
  const c10d::Backend& chosen = *backend->second;
  const std::string_view name = typeid(chosen).name();
  const bool is_fake = name.ends_with("FakeProcessGroupE") || name.ends_with("PyBackendE");
  const bool is_in_order = is_fake || (on_device && type->second != GLOO && type->second != MPI);
  const auto is_other = [&](const auto& each) { return each.second != type->second; };
  return {(is_in_order ? flag::kInOrder : 0) | (on_device ? flag::kOnDevice : 0),
          !on_device && std::ranges::any_of(types, is_other)};
}

bool overwrites_its_input(std::string_view name) {
  return name.starts_with("c10d::allreduce") || name == "c10d::broadcast_" || name == "c10d::reduce_" ||
         name.starts_with("c10d::recv");
}

// The tensors of a c10d operator: what it sends, and what it overwrites.
struct Transfer {
  std::vector<const c10::TensorImpl*> sent, received;
};

Transfer transfer_of(const c10::FunctionSchema& schema, c10::ArrayRef<const c10::IValue> arguments) {
  Transfer transfer;
  if (schema.name().find("barrier") != std::string::npos) return transfer;
  for (size_t index = 0; index < std::min<size_t>(arguments.size(), 2); ++index) {
    auto& side = schema.arguments()[index].name().starts_with("output") ? transfer.received : transfer.sent;
    compat::for_each_tensor(arguments[index], [&](const c10::TensorImpl* tensor) { side.push_back(tensor); });
  }
  if (overwrites_its_input(schema.name())) transfer.received = transfer.sent;
  return transfer;
}

struct Layouts {
  std::unordered_set<std::string> known;
};

// "Float[4, 8]". Strings are never dropped from a trace, so sizes that change in every step get only so many.
trace::StringId layout_of(Session& session, const c10::TensorImpl* tensor) {
  constexpr size_t kMostLayouts = 4096;
  auto type = tensor->dtype();
  if (!type.isScalarType()) return 0;
  auto& known = session.table<Layouts>().known;
  const std::string layout = c10::toString(type.toScalarType()) + shape_of(tensor);
  if (known.size() < kMostLayouts) known.insert(layout);
  return known.contains(layout) ? session.intern(layout) : 0;
}

uint64_t total_bytes(const std::vector<const c10::TensorImpl*>& tensors) {
  uint64_t bytes = 0;
  for (const c10::TensorImpl* tensor : tensors) bytes += compat::bytes_of(tensor);
  return bytes;
}

}  // namespace

uint32_t identify_group(Session& session, const c10::intrusive_ptr<c10d::ProcessGroup>& group, bool on_second_backend) {
  auto& groups = session.table<Groups>();
  Groups::Known& known = groups.by_address[{group.get(), on_second_backend}];
  const std::string name = name_of(*group) + (on_second_backend ? ":host" : "");
  if (known.id != 0 && known.name == name) return known.id;
  known = {name, ++groups.count};
  session.emit({.kind = Kind::Group,
                .name = session.intern(name),
                .subject = known.id,
                .value = static_cast<uint64_t>(group->rank_),
                .other = static_cast<uint64_t>(group->size_)});
  return known.id;
}

void emit_collective(Session& session, Event& event, std::span<const c10::TensorImpl* const> sent,
                     std::span<const c10::TensorImpl* const> received) {
  auto& identities = session.table<Identities>();
  for (const c10::TensorImpl* tensor : sent) event.inputs.push_back(identities.read(session, tensor));
  for (const c10::TensorImpl* tensor : received) {
    const Operand written = event.outputs.emplace_back(identities.describe(tensor));
    session.table<Writes>().add(
        session, tensor,
        {.stack = event.stack, .op = event.name, .tensor = written, .flags = event.flags & flag::kInBackward});
  }
  metrics::note_collective(session, event);
  session.emit(event);
}

void record_collective(Session& session, const c10::FunctionSchema& schema, const at::RecordFunction& record) {
  session.table<Light>().note(std::hash<std::string>{}(schema.name()));
  const auto arguments = record.inputs();
  Event event{.kind = Kind::Collective, .flags = context_flags(this_thread(session))};
  int64_t own_rank = -1;
  for (size_t index = 0; index < std::min(arguments.size(), schema.arguments().size()); ++index) {
    const std::string& name = schema.arguments()[index].name();
    if (name == "process_group") {
      const auto group = arguments[index].toCustomClass<c10d::ProcessGroup>();
      const Transport transport = transport_of(*group, arguments);
      event.flags |= transport.flags;
      event.subject = identify_group(session, group, transport.is_second);
      own_rank = group->rank_;
    } else if (name == "root_rank" || name == "src" || name == "dst") {
      event.other = static_cast<uint64_t>(arguments[index].toInt() + 1);
    }
  }
  if (event.subject == 0) return;
  event.name = session.intern(schema.name());
  event.stack = current_stack(session);
  Transfer transfer = transfer_of(schema, arguments);
  event.value = std::max(total_bytes(transfer.sent), total_bytes(transfer.received));
  if (const auto& described = transfer.sent.empty() ? transfer.received : transfer.sent; described.size() == 1)
    event.detail = layout_of(session, described[0]);
  const bool is_root = event.other == static_cast<uint64_t>(own_rank + 1);
  if (schema.name() == "c10d::broadcast_" && is_root) transfer.received.clear();
  emit_collective(session, event, transfer.sent, transfer.received);
  if (after_collective != nullptr) after_collective(session, event.stack);
  if (event.has(flag::kOnDevice)) cuda::has_unconfirmed_collective = true;
}

}  // namespace gradblame::runtime
