// Most C++ programs call a backend such as ProcessGroupNCCL directly, and so never pass through a c10d operator.
#include <c10/util/ScopeExit.h>

#include <array>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/native/native.h"
#include "runtime/observers/observers.h"

namespace gradblame::runtime::native {
namespace {

using c10d::Backend;
using TensorVector = std::vector<at::Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;

constexpr std::array kBackends = {"16ProcessGroupGloo", "16ProcessGroupNCCL", "5nccl216ProcessGroupNCCL",
                                  "15ProcessGroupMPI"};

thread_local bool is_in_backend = false;

std::vector<const c10::TensorImpl*> impls_of(at::TensorList tensors) {
  std::vector<const c10::TensorImpl*> found;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) found.push_back(tensor.unsafeGetTensorImpl());
  }
  return found;
}

std::vector<const c10::TensorImpl*> impls_of(const std::vector<TensorVector>& lists) {
  return lists.empty() ? std::vector<const c10::TensorImpl*>() : impls_of(lists[0]);
}

DirectCall describe(const Backend&, TensorVector& tensors, const c10d::AllreduceOptions&) {
  return {"c10d::allreduce_", impls_of(tensors), impls_of(tensors)};
}

DirectCall describe(const Backend& backend, TensorVector& tensors, const c10d::BroadcastOptions& options) {
  return {.op = "c10d::broadcast_",
          .sent = impls_of(tensors),
          .received = impls_of(options.rootRank == backend.rank_ ? at::TensorList() : tensors),
          .peer = options.rootRank};
}

DirectCall describe(const Backend&, TensorVector& tensors, const c10d::ReduceOptions& options) {
  return {.op = "c10d::reduce_", .sent = impls_of(tensors), .received = impls_of(tensors), .peer = options.rootRank};
}

template <class Outputs, class Inputs>
DirectCall describe(const Backend&, Outputs& outputs, Inputs& inputs, const c10d::AllgatherOptions&) {
  return {"c10d::allgather_", impls_of(inputs), impls_of(outputs)};
}

template <class Outputs, class Inputs>
DirectCall describe(const Backend&, Outputs& outputs, Inputs& inputs, const c10d::ReduceScatterOptions&) {
  return {"c10d::reduce_scatter_", impls_of(inputs), impls_of(outputs)};
}

DirectCall describe(const Backend&, const c10d::BarrierOptions&) { return {"c10d::barrier"}; }

void record(const Backend& backend, DirectCall call) {
  for (const auto* side : {&call.sent, &call.received}) {
    uint64_t bytes = 0;
    for (const c10::TensorImpl* tensor : *side) bytes += compat::bytes_of(tensor);
    call.bytes = std::max(call.bytes, bytes);
  }
  with_session([&](Session& session) {
    uint32_t& group = session.table<std::map<std::tuple<const Backend*, int, int>, uint32_t>>()[{
        &backend, backend.rank_, backend.size_}];
    if (group == 0) group = add_direct_group(session, backend.pg_uid_, backend.rank_, backend.size_);
    record_direct_call(session, group, call);
  });
}

template <size_t backend, int method, class... Arguments>
struct Method {
  static inline Work (*original)(Backend*, Arguments&...) = nullptr;

  // Inside an operator the call is on record already, and so is one that a backend makes to itself.
  static Work replacement(Backend* self, Arguments&... arguments) {
    if (!is_in_backend && at_top_level()) record(*self, describe(*self, arguments...));
    const auto left = c10::make_scope_exit([was = std::exchange(is_in_backend, true)] { is_in_backend = was; });
    return original(self, arguments...);
  }

  static SymbolPatch patch(const char* name) {
    static const auto* symbol = new std::string(std::string("_ZN4c10d") + kBackends[backend] + name);
    return redirect(*symbol, replacement, original).also_in_vtables();
  }
};

template <size_t backend>
void add_methods(std::vector<SymbolPatch>& patches) {
  using Lists = std::vector<TensorVector>;
  using Gather = const c10d::AllgatherOptions;
  using Scatter = const c10d::ReduceScatterOptions;
  patches.insert(patches.end(), {Method<backend, 0, TensorVector, const c10d::AllreduceOptions>::patch("9allreduceE"),
                                 Method<backend, 1, TensorVector, const c10d::BroadcastOptions>::patch("9broadcastE"),
                                 Method<backend, 2, TensorVector, const c10d::ReduceOptions>::patch("6reduceE"),
                                 Method<backend, 3, Lists, TensorVector, Gather>::patch("9allgatherE"),
                                 Method<backend, 4, at::Tensor, at::Tensor, Gather>::patch("15_allgather_baseE"),
                                 Method<backend, 5, at::Tensor, at::Tensor, Gather>::patch("17all_gather_singleE"),
                                 Method<backend, 6, TensorVector, Lists, Scatter>::patch("14reduce_scatterE"),
                                 Method<backend, 7, at::Tensor, at::Tensor, Scatter>::patch("20_reduce_scatter_baseE"),
                                 Method<backend, 8, at::Tensor, at::Tensor, Scatter>::patch("21reduce_scatter_singleE"),
                                 Method<backend, 9, const c10d::BarrierOptions>::patch("7barrierE")});
  if constexpr (backend + 1 < kBackends.size()) add_methods<backend + 1>(patches);
}

}  // namespace

std::vector<SymbolPatch> backend_patches() {
  std::vector<SymbolPatch> patches;
  add_methods<0>(patches);
  return patches;
}

}  // namespace gradblame::runtime::native
