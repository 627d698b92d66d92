#include "runtime/values/coverage.h"

#include <cmath>

#include "runtime/values/layout.h"

namespace gradblame::runtime::values {
namespace {

// An op that is missing here only costs a reading. Those that select, such as where and clamp, must stay out: their
// reading is what shows that an earlier NaN or Inf did no harm.
constexpr std::string_view kAlwaysTame =
    " linear addmm mm bmm baddbmm matmul einsum conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d"
    " conv_transpose3d add sub rsub mul neg square abs sum mean relu leaky_relu gelu silu tanh sigmoid hardswish cos"
    " sin dropout layer_norm rms_norm group_norm batch_norm instance_norm embedding cat concat stack clone"
    " contiguous reshape flatten repeat repeat_interleave roll pad max_pool2d avg_pool2d adaptive_avg_pool2d"
    " upsample_nearest2d upsample_bilinear2d zeros zeros_like new_zeros zero ones ones_like rand rand_like randn"
    " randn_like ";

std::optional<double> plain_number(const c10::IValue& argument) {
  if (argument.isDouble()) return argument.toDouble();
  if (argument.isInt()) return static_cast<double>(argument.toInt());
  const c10::TensorImpl* tensor = argument.isTensor() ? argument.toTensor().unsafeGetTensorImpl() : nullptr;
  if (tensor == nullptr || !tensor->is_wrapped_number_) return std::nullopt;
  if (tensor->dtype() == c10::kDouble) return *static_cast<const double*>(tensor->data());
  if (tensor->dtype() == c10::kLong) return static_cast<double>(*static_cast<const int64_t*>(tensor->data()));
  return std::nullopt;
}

}  // namespace

Tameness tameness_of(std::string_view op) {
  constexpr std::string_view kNamespace = "aten::";
  if (!op.starts_with(kNamespace)) return Tameness::Never;
  op.remove_prefix(kNamespace.size());
  if (op.ends_with('_')) op.remove_suffix(1);
  if (op == "to" || op == "type_as" || op == "copy") return Tameness::UnlessNarrowing;
  if (op == "div") return Tameness::ByLargeNumber;
  if (op == "pow") return Tameness::ToWholePower;
  if (op == "scaled_dot_product_attention") return Tameness::UnlessMasked;
  return kAlwaysTame.find(" " + std::string(op) + " ") != std::string_view::npos ? Tameness::Always : Tameness::Never;
}

bool is_tame(Tameness tameness, c10::ArrayRef<const c10::IValue> arguments) {
  const auto is_odd = [](const c10::IValue& each) { return !std::isfinite(plain_number(each).value_or(0)); };
  if (tameness == Tameness::Never || std::ranges::any_of(arguments, is_odd)) return false;
  constexpr size_t kAttentionMask = 3;
  if (tameness == Tameness::UnlessMasked)
    return arguments.size() > kAttentionMask && arguments[kAttentionMask].isNone();
  if (tameness != Tameness::ByLargeNumber && tameness != Tameness::ToWholePower) return true;
  const double number = arguments.size() > 1 ? plain_number(arguments[1]).value_or(0) : 0;
  return tameness == Tameness::ByLargeNumber ? std::abs(number) >= 1 : number >= 1 && number == std::floor(number);
}

int range_of(const c10::TensorImpl* tensor) {
  const std::optional<FloatFormat> format = format_of(type_of(tensor));
  return format == FloatFormat::Double ? 2 : format == FloatFormat::Half ? 0 : 1;
}

}  // namespace gradblame::runtime::values
