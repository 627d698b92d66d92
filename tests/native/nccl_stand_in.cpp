// Stands in for NCCL where there is no GPU. It moves no data, and prints what it was asked, so that a test can see
// that every call arrives as the program made it.
#include <nccl.h>

#include <cstdio>
#include <cstring>

struct ncclComm {
  int rank, size;
};

namespace {

ncclResult_t show(const char* call, size_t count, ncclDataType_t type, ncclComm_t communicator) {
  std::printf("rank %d: %s of %zu, type %d\n", communicator->rank, call, count, static_cast<int>(type));
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::memset(id, 7, sizeof *id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  *made = new ncclComm{rank, size};
  return id.internal[sizeof id - 1] == 7 ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* size) {
  *size = communicator->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
  *rank = communicator->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t communicator,
                           cudaStream_t) {
  return show("all-reduce", count, type, communicator);
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t communicator, cudaStream_t) {
  return show("reduce-scatter", count, type, communicator);
}

ncclResult_t ncclBroadcast(const void*, void*, size_t count, ncclDataType_t type, int, ncclComm_t communicator,
                           cudaStream_t) {
  return show("broadcast", count, type, communicator);
}

ncclResult_t ncclAllGather(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t) {
  return show("all-gather", count, type, communicator);
}
