#include "analyzer/lore/algebra.h"

#include <unordered_map>
#include <vector>

#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame::ops {
namespace {

enum class Form : uint8_t {
  Curved,
  Sum,             // Linear in all its operands at once.
  Gathering,       // As a Sum.
  Picking,         // As a Sum.
  Product,         // Linear in each of them.
  SumWithProduct,  // The first, plus a product of the others.
  Blend,           // Of the first two, weighed by the third.
  Ratio,
};

// tests/e2e/test_lore.py looks for each in torch.ops. An in-place form is found under the name without its underscore.
struct AlgebraRow {
  std::string_view names;
  Form form;
  bool reduces = false;
};

std::vector<AlgebraRow> algebra_rows() {
  return {
      {"add sub subtract rsub neg negative cumsum masked_fill index_fill nan_to_num pad constant_pad_nd", Form::Sum},
      {"alias clone contiguous to _to_copy type_as expand expand_as broadcast_to broadcast_tensors repeat flip roll "
       "flatten ravel unflatten reshape reshape_as view view_as squeeze unsqueeze atleast_1d t transpose permute "
       "unbind split chunk diag diag_embed",
       Form::Sum},
      {"sum mean nansum nanmean trace", Form::Sum, true},
      {"stack hstack vstack dstack column_stack cat concat concatenate where copy fill index_put index_copy index_add "
       "put scatter scatter_add masked_scatter select_scatter slice_scatter",
       Form::Gathering},
      {"select slice narrow index index_select gather take masked_select diagonal", Form::Picking},
      {"mul multiply outer", Form::Product},
      {"dot vdot inner linalg_vecdot tensordot einsum matmul mm mv bmm", Form::Product, true},
      {"addcmul addr", Form::SumWithProduct},
      {"addmm addmv baddbmm", Form::SumWithProduct, true},
      {"lerp", Form::Blend},
      {"div divide true_divide", Form::Ratio},
      {"logsumexp prod amax amin median quantile std var norm linalg_norm linalg_vector_norm dist cdist "
       "pairwise_distance cosine_similarity",
       Form::Curved, true},
  };
}

AlgebraRow algebra_of(std::string_view op) {
  static const auto index = [] {
    std::unordered_map<std::string_view, AlgebraRow> rows;
    for (const AlgebraRow& row : algebra_rows()) {
      for (const std::string_view name : words_of(row.names)) rows.emplace(name, row);
    }
    return rows;
  }();
  const auto found = index.find(out_of_place(short_op_name(op)));
  return found != index.end() ? found->second : AlgebraRow{op, Form::Curved};
}

}  // namespace

bool is_linear_in(std::string_view op, size_t operand) {
  const Form form = algebra_of(op).form;
  return form == Form::Ratio ? operand == 0 : form != Form::Curved;
}

bool are_factors(std::string_view op, size_t operand, size_t other) {
  constexpr size_t kWeightOfBlend = 2;
  if (operand == other) return false;
  switch (algebra_of(op).form) {
    case Form::Sum:
    case Form::Gathering:
    case Form::Picking:
      return false;
    case Form::SumWithProduct:
      return operand != 0 && other != 0;
    case Form::Blend:
      return operand == kWeightOfBlend || other == kWeightOfBlend;
    case Form::Curved:
    case Form::Product:
    case Form::Ratio:
      return true;
  }
  return true;
}

bool gathers(std::string_view op) { return algebra_of(op).form == Form::Gathering; }
bool picks(std::string_view op) { return algebra_of(op).form == Form::Picking; }

bool reduces(std::string_view op, size_t operands) {
  return algebra_of(op).reduces || has(op, Loss) || (has(op, PicksExtreme) && operands == 1);
}

}  // namespace gradblame::ops
