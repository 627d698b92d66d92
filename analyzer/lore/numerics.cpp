#include "analyzer/lore/numerics.h"

#include <algorithm>
#include <vector>

#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"
#include "trace/event.h"

namespace gradblame::numerics {
namespace {

constexpr uint16_t kNaN = trace::Operand::kNaN, kInf = trace::Operand::kInf, kEither = kNaN | kInf;

// Names are separated by spaces. The first row that fits is taken.
struct Row {
  std::string_view ops;
  Hazard hazard;
  uint16_t classes = kEither;
  std::string_view feeders{};
};

constexpr std::string_view kLogarithms = "log log2 log10 log1p xlogy";
constexpr std::string_view kDivisions = "div divide true_divide reciprocal addcdiv remainder fmod";
constexpr std::string_view kSoftmaxes =
    "softmax log_softmax logsumexp scaled_dot_product_attention _native_multi_head_attention";
constexpr std::string_view kStaircases = "round floor ceil trunc fix sign sgn floor_divide heaviside bernoulli";

const std::vector<Row>& forward_rows() {
  static const std::vector<Row> rows = {
      {kLogarithms,
       {"takes the logarithm of a probability that has underflowed to zero",
        "compute it with log_softmax from the logits"},
       kInf,
       "softmax"},
      {kLogarithms,
       {"takes the logarithm of a sigmoid that has underflowed to zero",
        "compute it with logsigmoid, or binary_cross_entropy_with_logits, from the logits"},
       kInf,
       "sigmoid"},
      {kLogarithms,
       {"takes the logarithm of zero",
        "keep its input above zero, as with x.clamp_min(1e-8), or work with logarithms from the start"},
       kInf},
      {kLogarithms,
       {"takes the logarithm of a negative number",
        "give it positive numbers: check that they are not logits or logarithms already, or pass them through "
        "softplus"}},
      {"rsqrt", {"takes the inverse root of zero", "add a small number first, as in (x + 1e-6).rsqrt()"}, kInf},
      {"sqrt rsqrt",
       {"takes the root of a negative number",
        "if rounding made it negative, use x.clamp_min(1e-12); if a layer predicts it, pass that through softplus"}},
      {"pow float_power",
       {"raises a negative number to a fractional power", "keep the base above zero, as with x.clamp_min(1e-8)"},
       kNaN},
      {"pow float_power square",
       {"overflows, or raises zero to a negative power",
        "scale the base down or keep it away from zero, and compute this in float32"}},
      {kDivisions,
       {"divides by a norm that is zero", "use normalize(), or clamp the norm, as with norm.clamp_min(1e-8)"},
       kEither,
       "norm linalg_norm linalg_vector_norm frobenius_norm"},
      {kDivisions,
       {"divides by a spread that is zero, as all the values are equal",
        "add a small number to the divisor, as in std + 1e-6"},
       kEither,
       "std var std_mean sqrt"},
      {kDivisions,
       {"divides by a sum that is zero, as it is for an empty mask",
        "keep the divisor above zero: clamp_min(1) for a count, or a small number added to any other sum"},
       kEither,
       "sum count_nonzero"},
      {kDivisions, {"divides by zero", "keep the divisor away from zero: clamp it, or add a small number to it"}},
      {"exp exp2 expm1 cosh sinh",
       {"overflows, which it does above 88 in float32 and above 11 in float16",
        "use softmax, logsumexp or softplus, which cannot overflow; or subtract the largest value, or clamp, first"},
       kInf},
      {"acos asin arccos arcsin atanh arctanh erfinv",
       {"is given a value at or beyond -1 or 1, which rounding is enough for",
        "clamp its input first, as with x.clamp(-1 + 1e-6, 1 - 1e-6)"}},
      {"acosh arccosh", {"is given a value below 1", "clamp its input first, as with x.clamp_min(1 + 1e-6)"}},
      {"logit", {"is given a value at or beyond 0 or 1", "pass it an eps, such as 1e-6"}},
      {"std var std_mean var_mean cov corrcoef",
       {"has fewer than two values to compare",
        "leave out this step for a batch or group of one, or pass a correction of 0"},
       kNaN},
      {"cross_entropy_loss nll_loss nll_loss_nd",
       {"averages over no targets: each one is the ignored index, or there is none",
        "find what masks the labels, such as truncation; only if a batch may rightly have none, sum the losses, and "
        "divide by the number of targets clamped to at least 1"},
       kNaN},
      {"ctc_loss",
       {"is given a target that is too long for its input",
        "filter out such examples or subsample less; zero_infinity drops their loss"},
       kInf},
      {"kl_div",
       {"is given a target with negative values",
        "give it probabilities as the target, or set log_target if they are logarithms"},
       kNaN},
      {"mean nanmean median mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
       "binary_cross_entropy_with_logits",
       {"averages over no values, as after a mask that selects nothing",
        "take the sum, and divide by the number of values clamped to at least 1"},
       kNaN},
      {"logdet linalg_slogdet",
       {"is given a matrix whose determinant is zero or negative", "add a small multiple of the identity first"}},
  };
  return rows;
}

const std::vector<Row>& masked_rows() {
  static const std::vector<Row> rows = {
      {kSoftmaxes,
       {"is given a row in which every entry is masked with -Inf",
        "leave one entry of each row unmasked; or mask with the type's lowest finite number, and zero the result of "
        "such rows"}},
      {"mul matmul bmm einsum kl_div cross_entropy_loss",
       {"multiplies a mask's Inf by zero",
        "select with masked_fill or where and not by a product, or mask with the type's lowest finite number"}},
  };
  return rows;
}

const std::vector<Row>& backward_rows() {
  static const std::vector<Row> rows = {
      {"sqrt rsqrt", {"is infinite at zero", "add a small number under the root, as in (x + 1e-12).sqrt()"}},
      {"pow float_power",
       {"is infinite at zero for a power below 1", "keep the base above zero, as with x.clamp_min(1e-8)"}},
      {"acos asin arccos arcsin atanh arctanh erfinv",
       {"is infinite at -1 and 1", "clamp its input first, as with x.clamp(-1 + 1e-6, 1 - 1e-6)"}},
      {"acosh arccosh", {"is infinite at 1", "clamp its input first, as with x.clamp_min(1 + 1e-6)"}},
      {"atan2 arctan2 angle hypot",
       {"is not defined at the origin", "add a small number to one coordinate where both are zero"}},
      {kLogarithms, {"is infinite at zero", "keep its input above zero, as with x.clamp_min(1e-8)"}},
      {kDivisions,
       {"overflows for a divisor at or near zero", "keep the divisor away from zero, as with x.clamp_min(1e-8)"}},
      {"svd linalg_svd linalg_eigh linalg_eig",
       {"divides by the gap between two eigenvalues or singular values, and two are equal",
        "add a little noise to the diagonal, or use eigvalsh or svdvals if the vectors are not needed"}},
  };
  return rows;
}

const std::vector<Row>& second_order_rows() {
  static const std::vector<Row> rows = {
      {"norm linalg_norm linalg_vector_norm frobenius_norm pairwise_distance",
       {"is not defined at zero", "take (x.square().sum(dim) + 1e-12).sqrt(), or leave the zero vectors out first"}},
      {"pow float_power",
       {"is infinite at zero for a power below 2", "keep the base above zero, as with x.clamp_min(1e-8)"}},
  };
  return rows;
}

const std::vector<Row>& flat_rows() {
  static const std::vector<Row> rows = {
      {kStaircases,
       {"has a derivative of zero everywhere",
        "pass the gradient straight through it, as in x + (quantised - x).detach()"}},
      {"relu threshold",
       {"is off for every input, as all are at or below zero",
        "start the layer before it with a bias above zero, or use softplus or leaky_relu, which keep a slope"}},
      {"clamp clip clamp_min clamp_max hardtanh relu6 hardsigmoid maximum minimum",
       {"has every input beyond its limit",
        "check the limits, and start the values between them; or bound them smoothly, with sigmoid, tanh or softplus"}},
      {"softmax log_softmax",
       {"gives a constant: it runs over a dimension of size one, or one entry outweighs all others",
        "check its `dim`; for a single score use sigmoid; if the scores are huge, scale them down"}},
      {"scaled_dot_product_attention",
       {"has only one key to attend to, so the scores do not matter",
        "check which dimension is the sequence, as set by batch_first, and the mask"}},
      {"cross_entropy_loss nll_loss_nd",
       {"has one class only, or ignores every target",
        "see that not all labels are the ignored index; for a single logit, use binary_cross_entropy_with_logits"}},
      {"sigmoid tanh",
       {"is saturated for every input", "scale its input down, by normalising the data or the layer before it"}},
      {"layer_norm group_norm instance_norm",
       {"normalises a single value, which always gives zero", "normalise over a dimension with several entries"}},
      {"dropout feature_dropout", {"drops every value", "its p is the share that is dropped: set it below 1"}},
      {"where masked_fill index_put",
       {"replaces every value that comes from them", "check the mask, which may be inverted"}},
      {"mse_loss l1_loss smooth_l1_loss huber_loss",
       {"compares values that are equal", "check that the target is not the prediction itself"}},
  };
  return rows;
}

bool is_among(std::string_view op, std::string_view names) {
  return !op.empty() && mentions(names, ops::out_of_place(op));
}

std::optional<Hazard> find(const std::vector<Row>& rows, std::string_view op, uint16_t classes = kEither,
                           std::string_view feeder = {}) {
  const auto row = std::ranges::find_if(rows, [&](const Row& each) {
    return is_among(op, each.ops) && (each.classes & classes) != 0 &&
           (each.feeders.empty() || is_among(feeder, each.feeders));
  });
  return row != rows.end() ? std::optional(row->hazard) : std::nullopt;
}

}  // namespace

std::optional<Hazard> forward_hazard(std::string_view op, uint16_t classes, std::string_view feeder) {
  return find(forward_rows(), op, classes, feeder);
}

std::optional<Hazard> masked_hazard(std::string_view op) { return find(masked_rows(), op); }
std::optional<Hazard> backward_hazard(std::string_view op) { return find(backward_rows(), op); }
std::optional<Hazard> second_order_hazard(std::string_view op) {
  const std::optional<Hazard> own = find(second_order_rows(), op);
  return own ? own : backward_hazard(op);
}
std::optional<Hazard> flatness(std::string_view op) { return find(flat_rows(), op); }
bool is_flat_everywhere(std::string_view op) { return is_among(op, kStaircases); }
bool takes_masked_scores(std::string_view op) { return is_among(op, kSoftmaxes); }

}  // namespace gradblame::numerics
