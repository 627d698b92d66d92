// from_blob dispatches nothing, and gives a tensor on another's memory without its history.
#include <ATen/ops/from_blob.h>

#include "runtime/native/native.h"
#include "runtime/observers/blobs.h"
#include "runtime/observers/observers.h"

namespace gradblame::runtime::native {
namespace {

at::Tensor (*torch_make_tensor)(at::TensorMaker*) = nullptr;

at::Tensor make_tensor(at::TensorMaker* maker) {
  const void* memory = maker->data_;
  at::Tensor made = torch_make_tensor(maker);
  if (at_top_level() && this_thread().recorded) record_blob(memory, made.unsafeGetTensorImpl());
  return made;
}

}  // namespace

std::vector<SymbolPatch> blob_patches() {
  RecentResults::are_wanted = true;
  return {redirect("_ZN2at11TensorMaker11make_tensorE", make_tensor, torch_make_tensor).only_from_program()};
}

}  // namespace gradblame::runtime::native
