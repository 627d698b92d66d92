#pragma once

#include <variant>

#include "analyzer/causes/lost_gradients.h"

namespace gradblame {

// A call of autograd.grad failed on one of the inputs that it was asked about.
struct InputNotReachedFault {
  // It does not require grad.
  struct Untracked {};
  struct Frozen {
    ParameterList parameters{};
    std::optional<Switch> freeze{};  // Of the first.
  };
  // The output does not depend on it.
  struct TrackedTooLate {
    StackId switched_at = 0, read_at = 0;
  };
  struct Derived {  // From the tensor that the output does depend on, perhaps.
    ValueNode maker{};
  };
  struct Unused {
    bool is_read = false;
  };
  using Input = std::variant<Untracked, Frozen, TrackedTooLate, Cut, Derived, Unused, LostGradient>;

  size_t backward = 0;
  StackId call = 0;
  Input input;  // A LostGradient for parameters, and a Cut for another tensor.
};

Finding describe(const Job& job, const Process& process, const InputNotReachedFault& fault);

}  // namespace gradblame
