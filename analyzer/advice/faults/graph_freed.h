#pragma once

#include "analyzer/graph/value_graph.h"

namespace gradblame {

// A backward entered a graph whose saved tensors an earlier backward had freed.
struct GraphFreedFault {
  // How the two backwards came to share a graph.
  enum class Reason : uint8_t {
    Unknown,
    AutogradGrad,  // That was the earlier one.
    // One call of backward, in two steps:
    StateCarried,
    StateRefilled,  // The carrier resets its values.
    LossAccumulated,
    ComputedOnce,  // Before the loop.
    // Two calls:
    FrameworkRepeats,
    SameLoss,
    AddedToLoss,
    SharedTensor,
  };

  size_t backward = 0;
  const Backward* earlier = nullptr;  // Null if it was not recorded.
  Reason reason = Reason::Unknown;
  ValueNode shared{};                    // The op that made a tensor of both graphs.
  ValueNode carrier{};                   // The op that takes it into the second.
  std::optional<ValueNode> first_use{};  // Of a SharedTensor by the first loss, if an optimizer stepped in between.
};

Finding describe(const Process& process, const GraphFreedFault& fault);

}  // namespace gradblame
