#include "runtime/ledger/samples.h"

#include <numeric>

#include "runtime/ledger/key.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::ledger {
namespace {

// Where the parameter's number at `position` lies among the tensor's; negative if another rank has it.
int64_t index_in_tensor(const Piece& piece, int64_t position) {
  int64_t index = 0, stride = 1;
  for (size_t axis = piece.whole.size(); axis-- > 0;) {
    const int64_t within = position % piece.whole[axis] - piece.corner[axis];
    if (within < 0 || within >= piece.extent[axis]) return -1;
    index += within * stride;
    stride *= piece.extent[axis];
    position /= piece.whole[axis];
  }
  return piece.first + index;
}

int64_t offset_in_memory(const Place& place, int64_t index) {
  int64_t offset = 0;
  for (size_t axis = place.sizes.size(); axis-- > 0; index /= place.sizes[axis])
    offset += index % place.sizes[axis] * place.strides[axis];
  return offset;
}

}  // namespace

Sample::Sample(const Place& place, const Piece& piece) : count(count_of(piece)) {
  std::vector<int64_t> offsets;
  for (int64_t slot = 0; slot < std::min(count, kSampleSize); ++slot) {
    const int64_t index = index_in_tensor(piece, Key::of_user().position(slot, count));
    if (index < 0 || index >= place.count) continue;
    slots.push_back(static_cast<uint8_t>(slot));
    offsets.push_back(offset_in_memory(place, index));
  }
  reading = read_sample({place.memory, place.type, place.offset, place.span}, offsets);
  values::exchange_if_full();
}

std::vector<float> Sample::sketch() const {
  const std::vector<double>* numbers = reading.sample();
  return numbers != nullptr ? Key::of_user().sketch(slots, *numbers, count) : std::vector<float>();
}

int64_t count_of(const Piece& piece) {
  return std::accumulate(piece.whole.begin(), piece.whole.end(), int64_t{1}, std::multiplies());
}

uint64_t position_of_corner(const Piece& piece) {
  int64_t position = 0;
  for (size_t axis = 0; axis < piece.whole.size(); ++axis) position = position * piece.whole[axis] + piece.corner[axis];
  return position;
}

}  // namespace gradblame::runtime::ledger
