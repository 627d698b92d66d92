#include "analyzer/compare/distances.h"

#include <numbers>
#include <numeric>

namespace gradblame::compare {
namespace {

// A sketch's length over its tensor's, if the sample is like the rest. The key's weights are uniform in [-1, 1].
double share_in_sketch(const Measured& tensor) {
  const auto count = static_cast<double>(std::max<uint64_t>(tensor.count, 1));
  return std::sqrt(std::min<double>(trace::kSampleSize, count) / count * std::max<double>(tensor.sketch.size, 1) / 3);
}

bool is_finite(const Measured& tensor) { return std::isfinite(tensor.sketch.length()) && !std::isinf(tensor.norm); }

// Parameters that were renamed are known by their order and sizes.
void pair_by_order(Gaps& gaps, const std::vector<const TensorKey*>& keys) {
  std::vector<const ParameterTensor*>&first = gaps.unpaired[0], &second = gaps.unpaired[1];
  std::vector<size_t> order(first.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t index) { return first[index]->id; });
  std::ranges::sort(second, {}, &ParameterTensor::id);
  const auto is_renamed = [&](size_t index, const ParameterTensor* other) {
    return first[index]->count == other->count && !other->process->parameter_named(first[index]->name());
  };
  if (!std::ranges::equal(order, second, is_renamed)) return;
  for (size_t place = 0; place < order.size(); ++place)
    gaps.all.push_back({keys[order[place]], first[order[place]], second[place], 0});
  gaps.unpaired = {};
}

}  // namespace

double scale_of_sketch(const Measured& tensor) {
  return std::fmax(tensor.sketch.length(), tensor.norm * share_in_sketch(tensor));
}

double distance_between(double first, double second) {
  if (!std::isfinite(first) || !std::isfinite(second))
    return std::isfinite(first) == std::isfinite(second) ? 0 : INFINITY;
  return first == second ? 0 : std::abs(first - second) / std::max(std::abs(first), std::abs(second));
}

double distance_between(const Measured& first, const Measured& second, double factor_of_first) {
  if (!first.was_read() || !second.was_read()) return 0;
  if (first.count != second.count || is_finite(first) != is_finite(second)) return INFINITY;
  if (!is_finite(first)) return 0;
  double squares = 0;
  for (size_t index = 0; index < first.sketch.numbers.size(); ++index)
    squares += std::pow(factor_of_first * first.sketch.numbers[index] - second.sketch.numbers[index], 2);
  const double by_sketch =
      squares > 0 ? std::sqrt(squares) / std::max(factor_of_first * scale_of_sketch(first), scale_of_sketch(second))
                  : 0;
  const bool have_norms = !std::isnan(first.norm) && !std::isnan(second.norm);
  return std::max(by_sketch, have_norms ? distance_between(factor_of_first * first.norm, second.norm) : 0);
}

double norm_of(const Measured& tensor) {
  const double norm = std::isnan(tensor.norm) ? tensor.sketch.length() / share_in_sketch(tensor) : tensor.norm;
  return std::isfinite(norm) ? norm : 0;
}

const ParameterTensor* find_tensor(const Tensors& tensors, const TensorKey& key) {
  auto found = tensors.find(key);
  if (found == tensors.end()) found = tensors.find({key.first, kAnyRank});
  return found != tensors.end() ? &found->second : nullptr;
}

Gaps::Gaps(const Tensors& first, const Tensors& second) {
  std::vector<const TensorKey*> unpaired_keys;
  for (const auto& [key, tensor] : first) {
    if (const ParameterTensor* other = find_tensor(second, key)) {
      all.push_back({&key, &tensor, other, 0});
    } else {
      unpaired[0].push_back(&tensor);
      unpaired_keys.push_back(&key);
    }
  }
  for (const auto& [key, tensor] : second) {
    if (first.contains(key)) continue;
    if (const ParameterTensor* other = find_tensor(first, key))
      all.push_back({&key, other, &tensor, 0});
    else
      unpaired[1].push_back(&tensor);
  }
  pair_by_order(*this, unpaired_keys);
  std::erase_if(all, [](const Gap& each) { return !each.first->was_read() || !each.second->was_read(); });
  for (Gap& each : all) each.distance = distance_between(*each.first, *each.second);
  std::ranges::stable_sort(all, {}, [](const Gap& each) { return each.first->id; });
}

double distance_of(std::span<const Gap> gaps, double factor_of_first) {
  double apart = 0, whole = 0;
  for (const Gap& each : gaps) {
    if (std::isinf(each.distance)) return INFINITY;
    const double norm = std::max(factor_of_first * norm_of(*each.first), norm_of(*each.second));
    apart += std::pow(norm * distance_between(*each.first, *each.second, factor_of_first), 2);
    whole += norm * norm;
  }
  return apart > 0 ? std::sqrt(apart / whole) : 0;
}

double ratio_of(std::span<const Gap> gaps) {
  double first = 0, second = 0;
  for (const Gap& each : gaps) {
    // An estimate is compared only with an estimate, whose error it shares.
    const bool have_norms = !std::isnan(each.first->norm) && !std::isnan(each.second->norm);
    const double share = share_in_sketch(*each.first);
    first += std::pow(have_norms ? each.first->norm : each.first->sketch.length() / share, 2);
    second += std::pow(have_norms ? each.second->norm : each.second->sketch.length() / share, 2);
  }
  return first == second ? 1 : std::sqrt(second / first);
}

double degrees_of(std::span<const Gap> gaps) {
  double product = 0, first = 0, second = 0;
  for (const Gap& each : gaps) {
    const double weight = std::pow(share_in_sketch(*each.first), -2);
    product += weight * dot(each.first->sketch, each.second->sketch);
    first += weight * dot(each.first->sketch, each.first->sketch);
    second += weight * dot(each.second->sketch, each.second->sketch);
  }
  return std::acos(std::clamp(product / std::sqrt(first * second), -1.0, 1.0)) * 180 / std::numbers::pi;
}

Measured change_between(const Measured& before, const Measured& after) {
  Measured change{.sketch = {.size = std::min(before.sketch.size, after.sketch.size)}, .count = after.count};
  for (size_t index = 0; index < change.sketch.numbers.size(); ++index)
    change.sketch.numbers[index] = after.sketch.numbers[index] - before.sketch.numbers[index];
  return change;
}

}  // namespace gradblame::compare
