#include "analyzer/lore/ops.h"

#include <bitset>
#include <unordered_map>
#include <vector>

#include "analyzer/text/wording.h"

namespace gradblame::ops {
namespace {

// Each op has one row. tests/e2e/test_lore.py reads them, and looks for each in torch.ops unless its note says
// otherwise.
struct OpRow {
  std::string_view names;  // Separated by spaces.
  std::vector<Property> properties;
  std::string_view note{};  // Also "since torch 2.9", or "only in PACKAGE" for one that the tests do not install.
};

constexpr std::string_view kFunction = "an autograd Function", kRecorders = "a word of the recorder";

std::vector<OpRow> op_rows() {
  return {
      {"detach", {Detaches, OnlyMovesValues}},
      {"detach_", {Detaches, DetachesInPlace}},
      {"data", {GivesData, OnlyMovesValues}},
      {"_has_compatible_shallow_copy_type", {ChecksShallowCopy, TakesShapeOfFirst, TakesShapeOfOthers}},
      {"item _local_scalar_dense", {LeavesTorch, GivesNumber}},
      {"resolve_neg", {LeavesTorch, GivesArray}},
      {"is_nonzero", {TestsTruth}},
      {"lift_fresh", {WrapsNumbers}},
      {"zeros_like ones_like new_zeros new_ones", {TakesShapeOfFirst}},
      {"rand_like randn_like randint_like", {TakesShapeOfFirst, Draws}},
      {"rand randn randint randperm normal", {Draws}},
      {"gt ge lt le eq ne greater greater_equal less less_equal", {Compares}},
      {"empty_like new_empty new_empty_strided", {TakesShapeOfFirst, OnlyAllocates}},
      {"full_like new_full", {TakesShapeOfFirst, Fills}},
      {"zero_", {TakesShapeOfFirst, Refills, Zeroes}},
      {"fill_", {TakesShapeOfFirst, Fills, Refills, Zeroes}},
      {"normal_ uniform_", {TakesShapeOfFirst, Refills, Draws}},
      {"is_same_size", {TakesShapeOfFirst, TakesShapeOfOthers}},
      {"type_as", {TakesShapeOfOthers, Converts}},
      {"view_as", {TakesShapeOfOthers, OnlyReshapes, OnlyMovesValues, ViewsAs}},
      {"expand_as reshape_as resize_as_", {TakesShapeOfOthers}},
      {"to", {TakesShapeOfOthers, OnlyReshapes, OnlyMovesValues, Converts}},
      {"topk", {PicksTop}},
      {"argmax argmin", {PicksExtreme}},
      {"max min", {PicksExtreme, Statistic, Bounds}},
      {"multinomial bernoulli", {Samples}},
      {"round floor ceil", {Rounds}},
      {"sign", {Rounds, OnlyMovesValues}},
      {"add", {Adds, OnlyMovesValues}},
      {"add_", {Adds, OnlyMovesValues, HasOutOfPlaceForm}},
      {"sub", {Adds, Subtracts, OnlyMovesValues}},
      {"sub_", {Adds, Subtracts, OnlyMovesValues, HasOutOfPlaceForm}},
      {"rsub", {Adds, Subtracts}},
      {"mul", {Scales, Product, Multiplies, TakesFactor, OnlyMovesValues}},
      {"mul_", {Scales, Product, Multiplies, OnlyMovesValues, HasOutOfPlaceForm}},
      {"div", {Scales, Quotient, TakesFactor, OnlyMovesValues}},
      {"div_", {Scales, Quotient, OnlyMovesValues, HasOutOfPlaceForm}},
      {"neg", {Scales, OnlyMovesValues}},
      {"multiply multiply_", {Product, Multiplies}},
      {"einsum addcmul baddbmm dot outer baddbmm_", {Multiplies}},
      {"lstm", {Multiplies, StateIsPair}},
      {"gru rnn_tanh rnn_relu", {Multiplies, StateIsTensor}},
      {"lstm_cell", {Multiplies, StateIsPair, ReturnsOnlyState}},
      {"gru_cell", {Multiplies, StateIsTensor, ReturnsOnlyState}},
      {"addcmul_", {Multiplies, HasOutOfPlaceForm}},
      {"linear bilinear conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution "
       "prelu",
       {Multiplies, AppliesWeights}},
      {"layer_norm group_norm batch_norm", {Multiplies, AppliesWeights, HasSlopeOfItsInput}},
      {"matmul mm bmm mv addmm", {Multiplies, MultipliesMatrices}},
      {"embedding", {Embeds}},
      {"exp", {TakesFactor, SavesResult}},
      {"sigmoid", {TakesFactor, SavesResult, HasSlopeOfItsInput}},
      {"sum mean", {SumsUp}},
      {"amax amin abs std var quantile", {Statistic}},
      {"norm linalg_vector_norm", {Statistic, Norm}},
      {"linalg_norm _foreach_norm", {Norm}},
      {"cross_entropy_loss nll_loss nll_loss_nd", {Loss, IgnoresTargets}},
      {"binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss ctc_loss "
       "_ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss "
       "multilabel_margin_loss poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss",
       {Loss}},
      {"log", {Logarithm, NaturalLogarithm}},
      {"log2 log10", {Logarithm}},
      {"sqrt", {SquareRoot, SavesResult}},
      {"softmax", {Softmax, SavesResult}},
      {"tanh", {SavesResult, HasSlopeOfItsInput}},
      {"log_softmax relu rsqrt reciprocal", {SavesResult}},
      {"pow square gelu silu cos sin rms_norm instance_norm square_ gelu_ silu_ cos_ sin_", {HasSlopeOfItsInput}},
      {"scaled_dot_product_attention", {HasSlopeOfItsInput, ChoosesKernel}},
      {"pow_ tanh_ sigmoid_", {HasSlopeOfItsInput, HasOutOfPlaceForm}},
      {"rnn_relu_cell rnn_tanh_cell", {StateIsTensor, ReturnsOnlyState}},
      {"empty empty_permuted empty_strided", {OnlyAllocates}},
      {"ones zeros", {MakesConstant}},
      {"full", {MakesConstant, Fills}},
      {"masked_fill fill index_fill where scalar_tensor scatter index_fill_ fill_diagonal_", {Fills}},
      {"pad constant_pad_nd", {Fills, OnlyMovesValues}},
      {"masked_fill_", {Fills, HasOutOfPlaceForm}},
      {"scatter_", {Fills, HasOutOfPlaceForm, SizesMayDiffer}},
      {"alias contiguous expand flatten permute reshape select slice squeeze t transpose unflatten unsqueeze view",
       {OnlyReshapes, OnlyMovesValues}},
      {"cat flatten_dense_tensors narrow _foreach_copy_ _foreach_div_ coalesce", {OnlyMovesValues}},
      {"stack", {OnlyMovesValues, Stacks}},
      {"clone", {OnlyMovesValues, Clones}},
      {"copy_", {OnlyMovesValues, CopiesInto, AssignsInto}},
      {"broadcast_tensors meshgrid", {MapsEachOperand}},
      {"_to_copy", {Converts}},
      {"index_put_", {AssignsInto}},
      {"_foreach_zero_", {Zeroes}},
      {"embedding_renorm_", {RenormsEmbedding}},
      {"neg_ abs_ exp_ sqrt_ relu_ round_ scatter_add_ index_add_ squeeze_ unsqueeze_ "
       "lerp_",
       {HasOutOfPlaceForm}},
      {"clamp_ clamp_min_ clamp_max_", {Bounds, HasOutOfPlaceForm}},
      {"clamp clamp_min clamp_max clip maximum minimum", {Bounds}},
      {"_amp_foreach_non_finite_check_and_unscale_", {Unscales}},
      {"_amp_update_scale_", {UpdatesScale}},
      {"allreduce_ allreduce_coalesced_", {AllReduces}},
      {"allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_", {AllGathers, Gathers}},
      {"reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_", {ReduceScatters}},
      {"alltoall_ alltoall_base_", {AllToAll, SizesMayDiffer}},
      {"broadcast_", {Broadcasts}},
      {"gather_", {Gathers, SizesMayDiffer}},
      {"gather_into_tensor_", {Gathers, SizesMayDiffer}, "since torch 2.16"},
      {"send", {Sends}},
      {"recv_", {Receives}},
      {"recv_any_source_", {Receives, FromAnySource}},
      {"wait_tensor", {AwaitsCollective}},
      {"_DDPSink", {PassesGradientThrough, DdpSink}, kFunction},
      {"RegisterPostBackwardFunction BackwardHookFunction", {PassesGradientThrough}, kFunction},
      {"CheckpointFunction", {ReentrantCheckpoint}, kFunction},
      {"_CheckpointFunction", {ReentrantCheckpoint}, "only in transformer_engine"},
      {"CompiledFunction CompiledFunctionBackward", {CompiledRegion}, kFunction},
      {"_FromTorchTensor Redistribute", {MakesDTensor}, kFunction},
      {kSetData, {SetsData, TakesShapeOfFirst}, kRecorders},
      {"from_blob", {SharesMemory}, kRecorders},
      {"autograd.grad", {ReturnsGradients}, kRecorders},
      {"cuda_graph_replay", {ReplaysGraph}, kRecorders},
  };
}

using PropertiesByOp = std::unordered_map<std::string_view, std::bitset<kPropertyCount>>;

PropertiesByOp index_ops() {
  PropertiesByOp index;
  for (const OpRow& row : op_rows()) {
    for (const std::string_view name : row.names == kSetData ? std::vector{kSetData} : words_of(row.names)) {
      for (const Property property : row.properties) index[name].set(property);
    }
  }
  return index;
}

}  // namespace

bool has(std::string_view op, Property property) {
  static const PropertiesByOp index = index_ops();
  const auto found = index.find(short_op_name(op));
  return found != index.end() && found->second[property];
}

bool ignores_values(std::string_view op, bool of_first_operand) {
  return has(op, of_first_operand ? TakesShapeOfFirst : TakesShapeOfOthers);
}

std::string_view tracked_twin_of(std::string_view op) {
  if (op == "_values") return ".coalesce().values()";
  return op == "_coalesced_" ? ".coalesce()" : "";
}

bool is_in_place(std::string_view op) { return op.ends_with('_'); }
std::string_view out_of_place(std::string_view op) { return is_in_place(op) ? op.substr(0, op.size() - 1) : op; }
bool is_torch_collective(std::string_view full_name) { return full_name.starts_with("c10d::"); }
bool is_nccl_call(std::string_view full_name) { return full_name.starts_with("nccl::"); }

std::string_view collective_name(std::string_view op) {
  if (has(op, AllReduces)) return "all_reduce";
  if (has(op, AllGathers)) return "all_gather";
  if (has(op, ReduceScatters)) return "reduce_scatter";
  if (has(op, AllToAll)) return "all_to_all";
  op = short_op_name(op);
  return op.substr(0, op.find_last_not_of('_') + 1);
}

bool keeps_running_statistics(std::string_view grad_fn) {
  return contains(grad_fn, "BatchNorm") || contains(grad_fn, "InstanceNorm");
}

}  // namespace gradblame::ops
