// Records the NCCL calls that a program makes itself. The runtime does not link NCCL, so the program's own choice of it
// stands, and may be newer than this nccl.h.
#include <dlfcn.h>
#include <nccl.h>

#include <array>
#include <map>
#include <optional>
#include <set>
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

// Inside a group, or without blocking, NCCL writes the new handle only later.
using Awaited = std::map<ncclComm_t*, Communicator>;

struct Streams {
  std::optional<cudaStream_t> first;
};

thread_local int open_groups = 0;

decltype(&ncclCommInitRank) real_init_rank = nullptr;
decltype(&ncclCommInitRankConfig) real_init_rank_config = nullptr;
decltype(&ncclCommInitAll) real_init_all = nullptr;
decltype(&ncclCommSplit) real_split = nullptr;
decltype(&ncclCommDestroy) real_destroy = nullptr, real_abort = nullptr;
decltype(&ncclGroupStart) real_group_start = nullptr, real_group_end = nullptr;
decltype(&ncclCommGetAsyncError) real_get_state = nullptr;
ncclResult_t (*real_init_scalable)(ncclComm_t*, int, int, int, ncclUniqueId*, ncclConfig_t*) = nullptr;
ncclResult_t (*real_shrink)(ncclComm_t, int*, int, ncclComm_t*, ncclConfig_t*, int) = nullptr;

uint64_t size_of(ncclDataType_t type) {
  // In nccl.h's order. The 8-bit floats come after these.
  constexpr std::array<uint8_t, 10> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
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

ncclResult_t init_scalable(ncclComm_t* made, int size, int rank, int count, ncclUniqueId* ids, ncclConfig_t* config) {
  const ncclResult_t result = real_init_scalable(made, size, rank, count, ids, config);
  return count > 0 && ids != nullptr ? note_joined(result, made, ids[0]) : result;
}

// The program must keep the places alive until NCCL has said that it is done, and after that they are not read.
void collect_awaited(bool is_done) {
  with_session([&](Session& session) {
    std::erase_if(session.table<Awaited>(), [&](const auto& awaited) {
      if (*awaited.first != nullptr) session.table<Communicators>()[*awaited.first] = awaited.second;
      return is_done || *awaited.first != nullptr;
    });
  });
}

ncclResult_t note_derived(ncclResult_t result, ncclComm_t whole, ncclComm_t* made, const std::string& part) {
  with_session([&](Session& session) {
    Communicator& parent = session.table<Communicators>()[whole];
    if (has_started(result) && made != nullptr)
      session.table<Awaited>()[made] = {.name = parent.name + "." + part,
                                        .is_one_of_several = parent.is_one_of_several};
  });
  if (open_groups == 0) collect_awaited(result != ncclInProgress);
  return result;
}

ncclResult_t split(ncclComm_t whole, int colour, int key, ncclComm_t* made, ncclConfig_t* config) {
  uint32_t number = 0;
  with_session([&](Session& session) { number = ++session.table<Communicators>()[whole].splits; });
  return note_derived(real_split(whole, colour, key, made, config), whole,
                      colour == NCCL_SPLIT_NOCOLOR ? nullptr : made,
                      std::to_string(number) + "." + std::to_string(colour));
}

// The ranks that are left out do not call it, so it is named by them and not by a count.
ncclResult_t shrink(ncclComm_t whole, int* left_out, int count, ncclComm_t* made, ncclConfig_t* config, int flags) {
  std::string part = "without";
  for (const int rank : left_out != nullptr && count > 0 ? std::set(left_out, left_out + count) : std::set<int>())
    part += "-" + std::to_string(rank);
  return note_derived(real_shrink(whole, left_out, count, made, config, flags), whole, made, part);
}

ncclResult_t group_start() {
  ++open_groups;
  return real_group_start();
}

ncclResult_t group_end() {
  const ncclResult_t result = real_group_end();
  open_groups = std::max(open_groups - 1, 0);
  if (open_groups == 0) collect_awaited(result != ncclInProgress);
  return result;
}

ncclResult_t get_state(ncclComm_t communicator, ncclResult_t* state) {
  const ncclResult_t result = real_get_state(communicator, state);
  if (open_groups == 0) collect_awaited(result != ncclSuccess || *state != ncclInProgress);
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
  ncclComm_t communicator;
  cudaStream_t stream;
  int peer = -1;
};

template <class Function>
void record(Function* real, const Call& call) {
  ncclComm_t handle = call.communicator;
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
    const bool is_root = call.peer == known.rank, is_exchange = call.op == "nccl::alltoall_";
    const bool sends_parts = is_exchange || call.op == "nccl::reduce_scatter_" || call.op == "nccl::scatter_";
    const bool receives_parts = is_exchange || call.op == "nccl::allgather_" || call.op == "nccl::gather_";
    const uint64_t sent = call.bytes * (sends_parts ? known.size : 1),
                   received = call.bytes * (receives_parts ? known.size : 1);
    const bool is_broadcast = call.op == "nccl::broadcast_", is_in_place = call.sent == call.received;
    const bool sends = is_broadcast ? is_root || is_in_place : call.op != "nccl::scatter_" || is_root;
    const bool receives =
        call.op == "nccl::reduce_" || call.op == "nccl::gather_" ? is_root : !(is_root && is_in_place);
    std::optional<cudaStream_t>& first = session.table<Streams>().first;
    if (!first) first = call.stream;
    const bool is_fused = open_groups > 0 || call.stream != *first;
    record_direct_call(session, known.group,
                       {call.op, tensors_in(session, sends ? call.sent : nullptr, sent),
                        tensors_in(session, receives ? call.received : nullptr, received), std::max(sent, received),
                        call.peer, flag::kInOrder | flag::kOnDevice | (is_fused ? flag::kFused : 0)});
  });
}

using Type = ncclDataType_t;

Call all_reduce(const void* sent, void* received, size_t count, Type type, ncclRedOp_t, ncclComm_t among,
                cudaStream_t stream) {
  return {"nccl::allreduce_", sent, received, count * size_of(type), among, stream};
}

Call reduce_scatter(const void* sent, void* received, size_t count, Type type, ncclRedOp_t, ncclComm_t among,
                    cudaStream_t stream) {
  return {"nccl::reduce_scatter_", sent, received, count * size_of(type), among, stream};
}

Call all_gather(const void* sent, void* received, size_t count, Type type, ncclComm_t among, cudaStream_t stream) {
  return {"nccl::allgather_", sent, received, count * size_of(type), among, stream};
}

Call all_to_all(const void* sent, void* received, size_t count, Type type, ncclComm_t among, cudaStream_t stream) {
  return {"nccl::alltoall_", sent, received, count * size_of(type), among, stream};
}

Call broadcast(const void* sent, void* received, size_t count, Type type, int root, ncclComm_t among,
               cudaStream_t stream) {
  return {"nccl::broadcast_", sent, received, count * size_of(type), among, stream, root};
}

Call gather(const void* sent, void* received, size_t count, Type type, int root, ncclComm_t among,
            cudaStream_t stream) {
  return {"nccl::gather_", sent, received, count * size_of(type), among, stream, root};
}

Call scatter(const void* sent, void* received, size_t count, Type type, int root, ncclComm_t among,
             cudaStream_t stream) {
  return {"nccl::scatter_", sent, received, count * size_of(type), among, stream, root};
}

Call bcast(void* memory, size_t count, Type type, int root, ncclComm_t among, cudaStream_t stream) {
  return broadcast(memory, memory, count, type, root, among, stream);
}

Call reduce(const void* sent, void* received, size_t count, Type type, ncclRedOp_t, int root, ncclComm_t among,
            cudaStream_t stream) {
  return {"nccl::reduce_", sent, received, count * size_of(type), among, stream, root};
}

Call send(const void* sent, size_t count, Type type, int peer, ncclComm_t among, cudaStream_t stream) {
  return {"nccl::send", sent, nullptr, count * size_of(type), among, stream, peer};
}

Call recv(void* received, size_t count, Type type, int peer, ncclComm_t among, cudaStream_t stream) {
  return {"nccl::recv_", nullptr, received, count * size_of(type), among, stream, peer};
}

// Stands in for the NCCL function that has the parameters of `describe`, and then any `Further` ones.
template <auto describe, class... Further>
struct Recorded;

template <class... Arguments, Call (*describe)(Arguments...), class... Further>
struct Recorded<describe, Further...> {
  static inline ncclResult_t (*real)(Arguments..., Further...) = nullptr;

  static ncclResult_t replacement(Arguments... arguments, Further... further) {
    record(real, describe(arguments...));
    return real(arguments..., further...);
  }

  static SymbolPatch patch(std::string_view name) { return redirect(name, replacement, real); }
};

using Config = const void*;

}  // namespace

std::vector<SymbolPatch> nccl_patches() {
  std::vector patches = {redirect("ncclCommInitRank", init_rank, real_init_rank),
                         redirect("ncclCommInitRankConfig", init_rank_config, real_init_rank_config),
                         redirect("ncclCommInitAll", init_all, real_init_all),
                         redirect("ncclCommSplit", split, real_split),
                         redirect("ncclCommDestroy", forget<real_destroy>, real_destroy),
                         redirect("ncclCommAbort", forget<real_abort>, real_abort),
                         redirect("ncclCommInitRankScalable", init_scalable, real_init_scalable),
                         redirect("ncclCommShrink", shrink, real_shrink),
                         redirect("ncclGroupStart", group_start, real_group_start),
                         redirect("ncclGroupEnd", group_end, real_group_end),
                         redirect("ncclCommGetAsyncError", get_state, real_get_state),
                         Recorded<all_reduce>::patch("ncclAllReduce"),
                         Recorded<all_reduce, Config>::patch("ncclAllReduceConfig"),
                         Recorded<reduce_scatter>::patch("ncclReduceScatter"),
                         Recorded<reduce_scatter, Config>::patch("ncclReduceScatterConfig"),
                         Recorded<all_gather>::patch("ncclAllGather"),
                         Recorded<all_gather, Config>::patch("ncclAllGatherConfig"),
                         Recorded<all_to_all>::patch("ncclAlltoAll"),
                         Recorded<all_to_all, Config>::patch("ncclAlltoAllConfig"),
                         Recorded<broadcast>::patch("ncclBroadcast"),
                         Recorded<broadcast, Config>::patch("ncclBroadcastConfig"),
                         Recorded<gather>::patch("ncclGather"),
                         Recorded<gather, Config>::patch("ncclGatherConfig"),
                         Recorded<scatter>::patch("ncclScatter"),
                         Recorded<scatter, Config>::patch("ncclScatterConfig"),
                         Recorded<reduce>::patch("ncclReduce"),
                         Recorded<reduce, Config>::patch("ncclReduceConfig"),
                         Recorded<bcast>::patch("ncclBcast"),
                         Recorded<send>::patch("ncclSend"),
                         Recorded<recv>::patch("ncclRecv")};
  for (SymbolPatch& patch : patches) patch = patch.only_from_program();  // Torch's own calls are recorded further up.
  return patches;
}

}  // namespace gradblame::runtime::native
