// Why a gradient that arrives is exactly zero.
#pragma once

#include <map>
#include <set>

#include "analyzer/graph/value_classes.h"

namespace gradblame {

struct ZeroCause {
  enum class Reason : uint8_t {
    Cancels,         // Its terms do, as for a bias before a normalisation. No line is at fault.
    WrittenZero,     // The program multiplies by a literal 0, and so means it.
    FlatEverywhere,  // Like `round`.
    FlatHere,        // For these inputs, like a dead ReLU.
    ZeroParameter,   // `factor` is zero and stays so.
    ZeroNumber,
    ZeroTensor,  // `made_at` made it.
    Underflow,
    CustomBackward,
    UnusedPart,  // The loss does not depend on the part of the op's result that comes from the parameter.
    InCompiledRegion,
    OpsNotRead,
  };

  Reason reason = Reason::Cancels;
  Ordinal op = 0;
  std::string_view name{};
  StackId stack = 0, made_at = 0;
  ParameterId factor = kNone;
  ModuleId stock_layer = 0;      // No line calls it, as it stands in a Sequential.
  bool zeroes_its_term = false;  // The op's result is zero, and stays so until it is added to the rest.
  bool follows_weights = false;  // The zero depends on what has been learned, as that of a satisfied margin does.

  bool is_for_any_input() const { return reason == Reason::FlatEverywhere || reason == Reason::WrittenZero; }
};

// A factor may warm up after the end of a run that was cut off.
inline bool may_warm_up(const Process& process, const ZeroCause& cause) {
  return cause.reason == ZeroCause::Reason::ZeroNumber && process.ended_by != EndedBy::Itself;
}

// Explains the zeros of one backward.
class Zeros {
 public:
  Zeros(const Process& process, size_t backward);
  Zeros(const Zeros&) = delete;
  Zeros& operator=(const Zeros&) = delete;

  ZeroCause explain(ParameterId id);

 private:
  ZeroCause at(NodeId node, ZeroCause::Reason reason) const;
  ZeroCause explain_op(NodeId node, ParameterId id) const;
  ZeroCause explain_region(NodeId end, ParameterId id);
  ZeroCause explain_product(NodeId node, const ValueEdge& zero) const;
  bool depends_on(NodeId node, ParameterId id);
  bool is_zero(NodeId node) const;
  bool zeroes_its_term(NodeId node) const;
  bool adds_two_terms(NodeId node) const;
  bool is_masked_by_data(NodeId node) const;
  bool is_saturated(ParameterId id) const;
  bool blocks_gradient(NodeId node) const;
  const ValueEdge* zero_factor(NodeId node) const;
  const ValueEdge* whole_factor(NodeId node) const;
  NodeId first_zero(const ValueEdge& edge) const;
  StackId where_zeroed(ParameterId id) const;

  const Process& process_;
  Backward backward_;
  ValueGraph graph_;
  ValueClasses classes_;
  std::vector<bool> live_;
  std::map<NodeId, std::set<ParameterId>> parameters_behind_;
};

}  // namespace gradblame
