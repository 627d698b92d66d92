#include "runtime/snapshots/entries.h"

#include <numeric>

#include "runtime/ledger/key.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::snapshots {
namespace {

constexpr size_t kShortSketch = 8;  // Enough to tell two tensors apart. Only of gradients is the angle wanted too.
// From here on a number in forward is a mask's, and would drown the others in a sketch.
constexpr double kLeastMask = 1e4;
constexpr int64_t kMostDigestedAtOnce = 1 << 20;  // Each piece takes a temporary.
constexpr int64_t kMostDigested = 1 << 28;

std::vector<float> sketch_beside_masks(OpenEntry& open) {
  const std::vector<double>* read = open.sample.reading.sample();
  if (read == nullptr) return {};
  std::vector<double> numbers = *read;
  for (double& each : numbers) {
    if (std::abs(each) < kLeastMask || std::isnan(each) || numbers.size() == 1) continue;
    each = std::copysign(1.0, each);
    open.entry.norm = NAN;
  }
  return ledger::Key::of_user().sketch(open.sample.slots, numbers, open.sample.count);
}

Reading norm_of_piece(const c10::TensorImpl* numbers, const Piece& piece) {
  std::optional<WeakNumbers> part = adjacent_numbers(numbers);
  if (!part) return {};
  const int64_t count = std::accumulate(piece.extent.begin(), piece.extent.end(), int64_t{1}, std::multiplies());
  // ZeRO pads a parameter's last shard.
  const int64_t real = piece.whole.size() == 1 ? piece.whole[0] - piece.corner[0] : count;
  part->offset += piece.first;
  part->count = std::max<int64_t>(std::min({count, real, part->count - piece.first}), 0);
  return read_norm(*part);
}

// The sum of the sines, and the root of the sum of their squares. Padding is mostly zero or negative, and adds nothing.
std::array<at::Tensor, 2> sums_of_sines(const at::Tensor& data, bool are_integers) {
  const at::IntArrayRef sizes = data.sizes();
  const int64_t pieces = (data.numel() + kMostDigestedAtOnce - 1) / kMostDigestedAtOnce;
  const double frequency = ledger::Key::of_user().frequency(are_integers);
  at::Tensor sum, squares;
  for (const at::Tensor& piece : data.chunk(pieces, std::ranges::max_element(sizes) - sizes.begin())) {
    at::Tensor sines = piece.to(are_integers ? c10::kDouble : c10::kFloat, /*non_blocking=*/false, /*copy=*/true);
    if (are_integers) sines.clamp_min_(0);
    sines.mul_(frequency).sin_();
    if (!are_integers) sines.nan_to_num_();
    sum = sum.defined() ? sum.add_(sines.sum()) : sines.sum();
    sines.square_();
    squares = squares.defined() ? squares.add_(sines.sum()) : sines.sum();
  }
  return {sum, squares.sqrt_()};
}

}  // namespace

OpenEntry sketch_of(SnapshotEntry entry, const c10::TensorImpl* numbers, const Piece& piece) {
  entry.count = ledger::count_of(piece);
  entry.flags |= format_flag(type_of(numbers)) != 0 ? snapshot_flag::kNarrow : 0;
  OpenEntry open{std::move(entry), ledger::Sample(ledger::Place(numbers), piece), norm_of_piece(numbers, piece)};
  values::exchange_if_full();
  return open;
}

OpenEntry sketch_of(SnapshotEntry entry, const c10::TensorImpl* numbers) {
  // A view may be of a file that is mapped, and far larger than the machine's memory.
  if (numbers == nullptr || (compat::is_foreign(compat::storage_of(numbers)) && numbers->numel_ > kMostDigested))
    return {std::move(entry)};
  OpenEntry open = sketch_of(std::move(entry), numbers, ledger::Contents::whole(0, numbers->numel_)->pieces[0]);
  open.fill_in();
  return open;
}

OpenEntry digest_of(const c10::TensorImpl* data) {
  const bool are_integers = c10::isIntegralType(type_of(data), /*includeBool=*/true);
  OpenEntry open{{.role = SnapshotRole::Data,
                  .flags = are_integers                      ? snapshot_flag::kIntegers
                           : format_flag(type_of(data)) != 0 ? snapshot_flag::kNarrow
                                                             : uint8_t{0},
                  .count = static_cast<uint64_t>(data->numel_)}};
  const bool is_real = are_integers || (format_of(type_of(data)) && !c10::isComplexType(type_of(data)));
  if (!is_real || !is_readable_in_place(data) || data->numel_ > kMostDigested || !batches::may_run_ops()) return open;
  try {
    const batches::Unobserved unobserved;
    for (const at::Tensor& sum : sums_of_sines(compat::Borrowed(data).tensor, are_integers))
      open.digest.push_back(read_number(sum.unsafeGetTensorImpl()));
  } catch (const std::exception&) {
    open.digest.clear();  // As when the device's memory is full.
  }
  return open;
}

void OpenEntry::fill_in() {
  const bool is_open = sample.count > 0 || !digest.empty();
  if (!is_open || !sample.reading.is_ready() || !norm.is_ready() || !scale.is_ready() ||
      !std::ranges::all_of(digest, &Reading::is_ready))
    return;
  const auto factor = static_cast<float>(scale.is_known() ? 1 / scale.number() : 1);
  if (norm.is_known()) entry.norm = static_cast<float>(norm.number()) * factor;
  const bool is_of_forward = entry.role == SnapshotRole::Input || entry.role == SnapshotRole::Result;
  entry.numbers = is_of_forward ? sketch_beside_masks(*this) : sample.sketch();
  if (entry.role != SnapshotRole::Gradient) entry.numbers.resize(std::min(entry.numbers.size(), kShortSketch));
  for (float& each : entry.numbers) each *= factor;
  if (std::ranges::all_of(digest, &Reading::is_known)) {
    for (const Reading& each : digest) entry.numbers.push_back(static_cast<float>(each.number()));
  }
  *this = {std::move(entry)};
}

void Snapshot::write_out(Session& session, Event event, Ordinal step) {
  Readings readings;
  for (const OpenEntry& each : entries) {
    readings.insert(readings.end(), {each.sample.reading, each.norm, each.scale});
    readings.insert(readings.end(), each.digest.begin(), each.digest.end());
  }
  event.flags = flags;
  event.other = backwards;
  session.table<PendingReadings>().when_ready(
      session, std::move(readings), [event, step, open = std::move(entries)](Session& later, const Readings&) mutable {
        std::vector<SnapshotEntry> ready;
        ready.reserve(open.size());
        for (OpenEntry& each : open) {
          each.fill_in();
          ready.push_back(std::move(each.entry));
        }
        event.value = later.back_to(step);
        event.payload = trace::encode_snapshot(ready);
        later.emit(event);
      });
  *this = {};
}

}  // namespace gradblame::runtime::snapshots
