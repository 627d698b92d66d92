// A stand-in for libnccl whose ranks exchange their data through files in TMPDIR. Unlike NCCL it blocks the host until
// the data are there, or for STAND_IN_PATIENCE_MS. After that the host runs ahead, and hears its own data from a peer.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <sstream>
#include <utility>
#include <vector>

#include "stand_in.h"

struct ncclComm {
  std::string path;
  int rank, size, splits = 0;
  std::map<std::string, long> messages{};  // By channel.
  std::atomic<bool> has_given_up{false};
};

namespace {
using Bytes = std::string;
using Heard = std::vector<Bytes>;  // By rank.
thread_local int open_groups = 0;
thread_local std::vector<std::function<void()>> at_group_end;
std::vector<double> factors;  // Of ncclRedOpCreatePreMulSum.

template <class Use>
auto with_type(ncclDataType_t type, Use use) {
  switch (type) {
    case ncclFloat64:
      return use(double{});
    case ncclFloat32:
      return use(float{});
    case ncclFloat16:
      return use(c10::Half{});
    case ncclBfloat16:
      return use(c10::BFloat16{});
    case ncclInt64:
    case ncclUint64:
      return use(int64_t{});
    case ncclInt32:
    case ncclUint32:
      return use(int32_t{});
    default:
      return use(uint8_t{});
  }
}
size_t width(ncclDataType_t type) {
  return with_type(type, [](auto number) { return sizeof number; });
}
Bytes load(const void* from, size_t offset, size_t size) {
  return Bytes(static_cast<char*>(stand_in_readable(from)) + offset, size);
}
void store(void* to, size_t offset, size_t size, const Bytes& bytes) {
  bytes.copy(static_cast<char*>(stand_in_readable(to)) + offset, size);
}

long double combined(long double left, long double right, ncclRedOp_t op) {
  if (op == ncclMax) return std::max(left, right);
  if (op == ncclMin) return std::min(left, right);
  return op == ncclProd ? left * right : left + right;
}

Bytes reduced(Heard heard, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  for (Bytes& each : heard) each.resize(count * width(type));
  with_type(type, [&]<class Number>(Number) {
    const auto numbers = [&](size_t rank) { return reinterpret_cast<Number*>(heard[rank].data()); };
    for (size_t index = 0; index < count; ++index) {
      long double all = static_cast<double>(numbers(0)[index]);
      for (size_t rank = 1; rank < heard.size(); ++rank)
        all = combined(all, static_cast<double>(numbers(rank)[index]), op);
      if (op == ncclAvg) all /= heard.size();
      if (op >= ncclNumOps) all *= factors[op - ncclNumOps];
      numbers(0)[index] = static_cast<Number>(static_cast<double>(all));
    }
    return 0;
  });
  return heard[0];
}

std::string next_file(ncclComm_t comm, const char* kind, int from, int to) {
  const std::string channel = comm->path + kind + std::to_string(from) + "-" + std::to_string(to) + "-";
  return channel + std::to_string(comm->messages[channel]++);
}
void post(const std::string& file, const Bytes& bytes) {
  std::ofstream(file + "~", std::ios::binary) << bytes;
  std::filesystem::rename(file + "~", file);
}
Bytes take(ncclComm_t comm, const std::string& file, const Bytes& otherwise) {
  for (long patience = stand_in_setting("PATIENCE_MS", -1); access(file.c_str(), F_OK) != 0; usleep(1000)) {
    if (patience-- == 0) comm->has_given_up = true;
    if (comm->has_given_up) return otherwise;
  }
  std::ostringstream bytes;
  bytes << std::ifstream(file, std::ios::binary).rdbuf();
  unlink(file.c_str());
  return bytes.str();
}
ncclResult_t finish(std::function<void()> work) {
  open_groups > 0 ? at_group_end.push_back(std::move(work)) : work();
  return ncclSuccess;
}

// Each rank gives `size` bytes to every rank: the same ones, or with `is_split` the next ones for each.
ncclResult_t exchange(ncclComm_t comm, const void* from, size_t size, bool is_split,
                      const std::function<void(const Heard&)>& use) {
  std::vector<std::string> files;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer != comm->rank) post(next_file(comm, "-all-", comm->rank, peer), load(from, is_split * peer * size, size));
    files.push_back(next_file(comm, "-all-", peer, comm->rank));
  }
  return finish([=, own = load(from, is_split * comm->rank * size, size)] {
    Heard heard;
    for (int peer = 0; peer < comm->size; ++peer)
      heard.push_back(peer == comm->rank ? own : take(comm, files[peer], own));
    use(heard);
  });
}
auto side_by_side(void* to, size_t size) {
  return [=](const Heard& heard) {
    for (size_t rank = 0; to && rank < heard.size(); ++rank) store(to, rank * size, size, heard[rank]);
  };
}
}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t) { return "stand-in lacks this NCCL call"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::string path =
      std::filesystem::temp_directory_path() / ("stand-in-" + std::to_string(std::random_device()()));
  {
    *id = {};
    path.copy(id->internal, sizeof id->internal - 1);
    return ncclSuccess;
  }
}
ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  *made = new ncclComm{id.internal, rank, size};
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(made, size, id, rank);
}
ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*) {
  return ncclCommInitRank(made, size, *ids, rank);
}
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  const int own[] = {color, key};
  const std::string path = comm->path + "." + std::to_string(comm->splits++) + "." + std::to_string(color);
  return exchange(comm, own, sizeof own, false, [=](const Heard& heard) {
    *made = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{path, 0, 0};
    for (int peer = 0; *made && peer < comm->size; ++peer) {
      const int* its = (const int*)heard[peer].data();
      if (its[0] != color) continue;
      ++(*made)->size;
      if (std::pair(its[1], peer) < std::pair(key, comm->rank)) ++(*made)->rank;
    }
  });
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->has_given_up = true;
  return ncclSuccess;
}
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommRegister(ncclComm_t, void*, size_t, void** handle) {
  *handle = nullptr;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* factor, ncclDataType_t type, ncclScalarResidence_t,
                                      ncclComm_t) {
  *op = ncclRedOp_t(ncclNumOps + factors.size());
  factors.push_back(with_type(type, [&]<class Number>(Number) { return (double)*(Number*)stand_in_readable(factor); }));
  return ncclSuccess;
}
ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclGroupStart() {
  ++open_groups;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  if (--open_groups == 0)
    for (const auto& work : std::exchange(at_group_end, {})) work();
  return ncclSuccess;
}
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  post(next_file(comm, "-one-", comm->rank, peer), load(from, 0, count * width(type)));
  return ncclSuccess;
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  return finish([=, file = next_file(comm, "-one-", peer, comm->rank)] {
    store(to, 0, count * width(type), take(comm, file, ""));
  });
}
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t) {
  return exchange(comm, from, count * width(type), false, [=](const Heard& heard) {
    if (to) store(to, 0, count * width(type), reduced(heard, count, type, op));
  });
}
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return ncclAllReduce(from, comm->rank == root ? to : nullptr, count, type, op, comm, stream);
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t) {
  return exchange(comm, from, count * width(type), true,
                  [=](const Heard& heard) { store(to, 0, count * width(type), reduced(heard, count, type, op)); });
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t) {
  return exchange(comm, from, comm->rank == root ? count * width(type) : 0, false,
                  [=](const Heard& heard) { store(to, 0, count * width(type), heard[root]); });
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t) {
  return exchange(comm, from, count * width(type), false, side_by_side(to, count * width(type)));
}
ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  return ncclAllGather(from, comm->rank == root ? to : nullptr, count, type, comm, stream);
}
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t) {
  return exchange(comm, from, count * width(type), true, side_by_side(to, count * width(type)));
}
