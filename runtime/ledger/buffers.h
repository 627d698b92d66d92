// The tensors that hold gradients during an audit: each .grad, and what ops compute from one at its own size.
// They are known by their memory, so that a write through any alias is found, and none is kept alive.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <memory>
#include <optional>

#include "runtime/observers/torch_compat.h"
#include "runtime/recorder.h"
#include "trace/audit.h"

namespace gradblame::runtime::ledger {

// Which parameters' numbers a tensor holds.
struct Contents {
  std::vector<Piece> pieces;
  int64_t count = 0;
  int64_t shards = 1;  // Into how many different ones the ranks split the whole.

  static std::shared_ptr<const Contents> whole(trace::TensorId parameter, int64_t count);
};

// Where a tensor's numbers lie.
struct Place {
  explicit Place(const c10::TensorImpl* numbers);

  compat::WeakStorage memory;
  c10::ScalarType type;
  int64_t offset, span, count;
  c10::DimVector sizes, strides;

  bool is_same(const Place& other) const;
  bool overlaps(const Place& other) const;  // On the same memory.
};

struct Buffer {
  trace::BufferId id = 0;
  trace::TensorId owner = 0;  // The tensor whose gradient it holds: a parameter, or a flat one that stands for several.
  std::shared_ptr<const Contents> contents;
  Place place;
};

// What front ends have said of shards and flat parameters.
struct Placements {
  ska::flat_hash_map<trace::TensorId, std::shared_ptr<const Contents>> by_tensor;

  // Null if the gradient is neither of the size that was given for `owner` nor of the whole parameter's.
  std::shared_ptr<const Contents> of_gradient(trace::TensorId owner, const c10::TensorImpl* gradient,
                                              const c10::TensorImpl* numbers) const;
};

class Buffers {
 public:
  // The one that lies just there, or a new one. Nothing once there are too many.
  std::optional<Buffer> at(const Place& place, trace::TensorId owner, std::shared_ptr<const Contents> contents);
  std::vector<Buffer> overlapping(const c10::TensorImpl* numbers) const;

  void note_weight(const c10::TensorImpl* numbers);
  bool is_weight(const c10::TensorImpl* numbers) const;

  void sweep();

 private:
  static constexpr size_t kMostBuffers = 1U << 16;

  ska::flat_hash_map<const c10::StorageImpl*, std::vector<Buffer>> by_memory_;
  ska::flat_hash_map<const c10::StorageImpl*, compat::WeakStorage> weights_;
  size_t count_ = 0;
  trace::BufferId newest_ = trace::kUnreadBuffer;
};

}  // namespace gradblame::runtime::ledger
