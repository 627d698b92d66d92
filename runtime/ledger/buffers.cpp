#include "runtime/ledger/buffers.h"

#include "runtime/observers/identities.h"
#include "runtime/values/layout.h"

namespace gradblame::runtime::ledger {

std::shared_ptr<const Contents> Contents::whole(trace::TensorId parameter, int64_t count) {
  return std::make_shared<Contents>(Contents{{Piece{parameter, {count}, {0}, {count}}}, count});
}

Place::Place(const c10::TensorImpl* numbers)
    : memory(compat::weak_storage_of(numbers)),
      type(type_of(numbers)),
      offset(compat::offset_of(numbers)),
      span(numbers_spanned(numbers)),
      count(numbers->numel_),
      sizes(compat::sizes_of(numbers).begin(), compat::sizes_of(numbers).end()),
      strides(compat::strides_of(numbers).begin(), compat::strides_of(numbers).end()) {}

bool Place::is_same(const Place& other) const {
  const auto is_row_major = [](const Place& place) {
    int64_t expected = 1;
    for (size_t axis = place.sizes.size(); axis-- > 0; expected *= place.sizes[axis]) {
      if (place.sizes[axis] != 1 && place.strides[axis] != expected) return false;
    }
    return true;
  };
  return type == other.type && offset == other.offset && count == other.count &&
         ((sizes == other.sizes && strides == other.strides) || (is_row_major(*this) && is_row_major(other)));
}

bool Place::overlaps(const Place& other) const {
  const auto width = static_cast<int64_t>(c10::elementSize(type)),
             others_width = static_cast<int64_t>(c10::elementSize(other.type));
  return offset * width < (other.offset + other.span) * others_width &&
         other.offset * others_width < (offset + span) * width;
}

std::shared_ptr<const Contents> Placements::of_gradient(trace::TensorId owner, const c10::TensorImpl* gradient,
                                                        const c10::TensorImpl* numbers) const {
  const auto placed = by_tensor.find(owner);
  const bool is_placed = placed != by_tensor.end();
  if (is_placed && placed->second->count == numbers->numel_) return placed->second;
  const bool is_whole = compat::is_subclass(gradient) ? gradient->numel_ == numbers->numel_ : !is_placed;
  return is_whole ? Contents::whole(owner, numbers->numel_) : nullptr;
}

std::optional<Buffer> Buffers::at(const Place& place, trace::TensorId owner, std::shared_ptr<const Contents> contents) {
  if (count_ >= kMostBuffers) return std::nullopt;
  std::vector<Buffer>& known = by_memory_[place.memory._unsafe_get_target()];
  const auto same = std::ranges::find_if(known, [&](const Buffer& each) { return each.place.is_same(place); });
  if (same != known.end() && same->owner == owner) return *same;
  // One scratch tensor may serve several parameters in turn.
  if (same != known.end()) return *same = {++newest_, owner, std::move(contents), place};
  ++count_;
  return known.emplace_back(Buffer{++newest_, owner, std::move(contents), place});
}

std::vector<Buffer> Buffers::overlapping(const c10::TensorImpl* numbers) const {
  const auto known = by_memory_.find(compat::storage_of(numbers));
  if (known == by_memory_.end()) return {};
  const Place place(numbers);
  std::vector<Buffer> found;
  std::ranges::copy_if(known->second, std::back_inserter(found),
                       [&](const Buffer& each) { return each.place.overlaps(place); });
  return found;
}

void Buffers::note_weight(const c10::TensorImpl* numbers) {
  weights_.emplace(compat::storage_of(numbers), compat::weak_storage_of(numbers));
}

bool Buffers::is_weight(const c10::TensorImpl* numbers) const {
  return weights_.count(compat::storage_of(numbers)) > 0;
}

void Buffers::sweep() {
  for (auto each = by_memory_.begin(); each != by_memory_.end();) {
    const bool is_gone = each->second.front().place.memory.expired();
    count_ -= is_gone ? each->second.size() : 0;
    each = is_gone ? by_memory_.erase(each) : std::next(each);
  }
}

}  // namespace gradblame::runtime::ledger

namespace gradblame::runtime {

void place_pieces(Session& session, c10::TensorImpl* tensor, int64_t count, std::vector<Piece> pieces, int64_t shards) {
  const trace::TensorId id = identify_lasting(session, tensor).id;
  for (Piece& piece : pieces) piece.parameter = piece.parameter != 0 ? piece.parameter : id;
  session.table<ledger::Placements>().by_tensor[id] =
      std::make_shared<ledger::Contents>(ledger::Contents{std::move(pieces), count, shards});
}

}  // namespace gradblame::runtime
