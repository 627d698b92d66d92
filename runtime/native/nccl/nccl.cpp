// Records the NCCL calls that a program makes itself. Calls between ncclGroupStart and ncclGroupEnd are recorded
// as they are enqueued, like any other. The runtime does not link NCCL, so the program's own choice of it stands.
#include <dlfcn.h>
#include <nccl.h>

#include <array>
#include <map>
#include <string>

#include "runtime/native/native.h"

namespace gradblame::runtime::native {
namespace {

struct Communicator {
  std::string name{};  // The same on all its ranks; empty if its making was not seen.
  uint32_t group = 0, splits = 0;
  int rank = 0, size = 0;
  bool is_one_of_several = false;  // The process has other ranks of it too, and a trace can be only one rank's.
};
using Communicators = std::map<ncclComm_t, Communicator>;

decltype(&ncclCommInitRank) real_init_rank = nullptr;
decltype(&ncclCommInitRankConfig) real_init_rank_config = nullptr;
decltype(&ncclCommInitAll) real_init_all = nullptr;
decltype(&ncclCommSplit) real_split = nullptr;
decltype(&ncclCommDestroy) real_destroy = nullptr, real_abort = nullptr;
decltype(&ncclAllReduce) real_all_reduce = nullptr;
decltype(&ncclReduceScatter) real_reduce_scatter = nullptr;
decltype(&ncclAllGather) real_all_gather = nullptr;
decltype(&ncclBroadcast) real_broadcast = nullptr;
decltype(&ncclBcast) real_bcast = nullptr;
decltype(&ncclReduce) real_reduce = nullptr;
decltype(&ncclSend) real_send = nullptr;
decltype(&ncclRecv) real_recv = nullptr;

uint64_t size_of(ncclDataType_t type) {
  constexpr std::array<uint8_t, 10> kSizes = {1, 1, 4, 4, 8,
                                              8, 2, 4, 8, 2};  // In nccl.h's order; then the 8-bit floats.
  return static_cast<size_t>(type) < kSizes.size() ? kSizes[type] : 1;
}

// Asks the library that `call` belongs to: a process may hold more than one NCCL.
int ask(const void* call, const char* question, ncclComm_t communicator) {
  Dl_info found{};
  void* library = dladdr(call, &found) != 0 ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  const auto function =
      library != nullptr ? reinterpret_cast<decltype(&ncclCommCount)>(dlsym(library, question)) : nullptr;
  int answer = 0;
  return function != nullptr && function(communicator, &answer) == ncclSuccess ? answer : 0;
}

bool has_started(ncclResult_t result) { return result == ncclSuccess || result == ncclInProgress; }

ncclResult_t note_joined(ncclResult_t result, ncclComm_t* made, const ncclUniqueId& id) {
  if (!has_started(result)) return result;
  with_session([&](Session& session) {
    // A hash, because the id holds the address of the job's root.
    Communicator joined{"nccl-" + std::to_string(std::hash<std::string_view>{}({id.internal, sizeof id.internal}))};
    for (auto& [handle, other] : session.table<Communicators>()) {
      if (other.name == joined.name) other.is_one_of_several = joined.is_one_of_several = true;
    }
    session.table<Communicators>()[*made] = std::move(joined);
  });
  return result;
}

ncclResult_t init_rank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  return note_joined(real_init_rank(made, size, id, rank), made, id);
}

ncclResult_t init_rank_config(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  return note_joined(real_init_rank_config(made, size, id, rank, config), made, id);
}

ncclResult_t init_all(ncclComm_t* made, int count, const int* devices) {
  const ncclResult_t result = real_init_all(made, count, devices);
  with_session([&](Session& session) {
    for (int index = 0; result == ncclSuccess && index < count; ++index)
      session.table<Communicators>()[made[index]] = {.is_one_of_several = count > 1};
  });
  return result;
}

ncclResult_t split(ncclComm_t whole, int colour, int key, ncclComm_t* made, ncclConfig_t* config) {
  const ncclResult_t result = real_split(whole, colour, key, made, config);
  with_session([&](Session& session) {
    Communicator& parent = session.table<Communicators>()[whole];
    const std::string name = parent.name + "." + std::to_string(++parent.splits) + "." + std::to_string(colour);
    if (has_started(result) && *made != nullptr)
      session.table<Communicators>()[*made] = {.name = name, .is_one_of_several = parent.is_one_of_several};
  });
  return result;
}

template <decltype(&ncclCommDestroy)& original>
ncclResult_t forget(ncclComm_t communicator) {
  with_session([&](Session& session) { session.table<Communicators>().erase(communicator); });
  return original(communicator);
}

struct Call {
  std::string_view op;
  const void* sent;
  const void* received;
  uint64_t bytes;  // Of one rank's part.
  int peer = -1;
};

template <class Function>
void record(Function* real, ncclComm_t handle, const Call& call) {
  bool is_new = false;
  with_session(
      [&](Session& session) { is_new = handle != nullptr && session.table<Communicators>()[handle].size == 0; });
  const int rank = is_new ? ask(reinterpret_cast<void*>(real), "ncclCommUserRank", handle) : 0;
  const int size = is_new ? ask(reinterpret_cast<void*>(real), "ncclCommCount", handle) : 0;
  with_session([&](Session& session) {
    Communicator& known = session.table<Communicators>()[handle];
    if (is_new) std::tie(known.rank, known.size) = std::pair(rank, size);
    if (known.is_one_of_several || known.size == 0) return;
    if (known.group == 0) known.group = add_direct_group(session, known.name, known.rank, known.size);
    const uint64_t sent = call.bytes * (call.op == "nccl::reduce_scatter_" ? known.size : 1);
    const uint64_t received = call.bytes * (call.op == "nccl::allgather_" ? known.size : 1);
    const bool is_root = call.peer == known.rank;
    const bool sends = call.op != "nccl::broadcast_" || is_root || call.sent == call.received;
    const bool receives = call.op == "nccl::reduce_" ? is_root : !is_root || call.sent != call.received;
    record_direct_call(
        session, known.group,
        {call.op, tensors_in(session, sends ? call.sent : nullptr, sent),
         tensors_in(session, receives ? call.received : nullptr, received), std::max(sent, received), call.peer});
  });
}

ncclResult_t all_reduce(const void* sent, void* received, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        ncclComm_t communicator, cudaStream_t stream) {
  record(real_all_reduce, communicator, {"nccl::allreduce_", sent, received, count * size_of(type)});
  return real_all_reduce(sent, received, count, type, op, communicator, stream);
}

ncclResult_t reduce_scatter(const void* sent, void* received, size_t count, ncclDataType_t type, ncclRedOp_t op,
                            ncclComm_t communicator, cudaStream_t stream) {
  record(real_reduce_scatter, communicator, {"nccl::reduce_scatter_", sent, received, count * size_of(type)});
  return real_reduce_scatter(sent, received, count, type, op, communicator, stream);
}

ncclResult_t all_gather(const void* sent, void* received, size_t count, ncclDataType_t type, ncclComm_t communicator,
                        cudaStream_t stream) {
  record(real_all_gather, communicator, {"nccl::allgather_", sent, received, count * size_of(type)});
  return real_all_gather(sent, received, count, type, communicator, stream);
}

ncclResult_t broadcast(const void* sent, void* received, size_t count, ncclDataType_t type, int root,
                       ncclComm_t communicator, cudaStream_t stream) {
  record(real_broadcast, communicator, {"nccl::broadcast_", sent, received, count * size_of(type), root});
  return real_broadcast(sent, received, count, type, root, communicator, stream);
}

ncclResult_t bcast(void* memory, size_t count, ncclDataType_t type, int root, ncclComm_t communicator,
                   cudaStream_t stream) {
  record(real_bcast, communicator, {"nccl::broadcast_", memory, memory, count * size_of(type), root});
  return real_bcast(memory, count, type, root, communicator, stream);
}

ncclResult_t reduce(const void* sent, void* received, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                    ncclComm_t communicator, cudaStream_t stream) {
  record(real_reduce, communicator, {"nccl::reduce_", sent, received, count * size_of(type), root});
  return real_reduce(sent, received, count, type, op, root, communicator, stream);
}

ncclResult_t send(const void* sent, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                  cudaStream_t stream) {
  record(real_send, communicator, {"nccl::send", sent, nullptr, count * size_of(type), peer});
  return real_send(sent, count, type, peer, communicator, stream);
}

ncclResult_t recv(void* received, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                  cudaStream_t stream) {
  record(real_recv, communicator, {"nccl::recv_", nullptr, received, count * size_of(type), peer});
  return real_recv(received, count, type, peer, communicator, stream);
}

}  // namespace

std::vector<SymbolPatch> nccl_patches() {
  std::vector patches = {redirect("ncclCommInitRank", init_rank, real_init_rank),
                         redirect("ncclCommInitRankConfig", init_rank_config, real_init_rank_config),
                         redirect("ncclCommInitAll", init_all, real_init_all),
                         redirect("ncclCommSplit", split, real_split),
                         redirect("ncclCommDestroy", forget<real_destroy>, real_destroy),
                         redirect("ncclCommAbort", forget<real_abort>, real_abort),
                         redirect("ncclAllReduce", all_reduce, real_all_reduce),
                         redirect("ncclReduceScatter", reduce_scatter, real_reduce_scatter),
                         redirect("ncclAllGather", all_gather, real_all_gather),
                         redirect("ncclBroadcast", broadcast, real_broadcast),
                         redirect("ncclBcast", bcast, real_bcast),
                         redirect("ncclReduce", reduce, real_reduce),
                         redirect("ncclSend", send, real_send),
                         redirect("ncclRecv", recv, real_recv)};
  for (SymbolPatch& patch : patches) patch = patch.only_from_program();  // Torch's own calls are recorded further up.
  return patches;
}

}  // namespace gradblame::runtime::native
