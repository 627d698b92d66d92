// Records collectives that reach a backend or NCCL without a c10d operator.
#include "runtime/core/stacks.h"
#include "runtime/native/native.h"
#include "runtime/observers/observers.h"

namespace gradblame::runtime::native {
namespace {

struct DirectGroups {
  uint32_t newest = 1U << 20;  // Clear of the ids of process groups.
};

}  // namespace

uint32_t add_direct_group(Session& session, std::string_view name, int rank, int size) {
  const uint32_t id = ++session.table<DirectGroups>().newest;
  session.emit({.kind = Kind::Group,
                .name = session.intern(name),
                .subject = id,
                .value = static_cast<uint64_t>(rank),
                .other = static_cast<uint64_t>(size)});
  return id;
}

void record_direct_call(Session& session, uint32_t group, const DirectCall& call) {
  tell_modules(session);
  Event event{.kind = Kind::Collective,
              .flags = context_flags(this_thread(session)) | call.flags,
              .stack = current_stack(session),
              .name = session.intern(call.op),
              .subject = group,
              .value = call.bytes,
              .other = static_cast<uint64_t>(call.peer + 1)};
  emit_collective(session, event, call.sent, call.received);
}

}  // namespace gradblame::runtime::native
