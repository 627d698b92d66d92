// Proves that one variable alone held a tensor when it was written. Binding that variable to a new tensor then changes
// no value that the program reads.
#pragma once

#include <functional>

#include "analyzer/model/process.h"

namespace gradblame {

struct HeldWrite {
  Event write;
  const syntax::Statement* statement = nullptr;
  std::string variable{};  // Empty if the tensor only passed from one layer of a Sequential to the next.
};

// One write for each stack that `is_changed` picks. Empty unless the proof holds for all of them.
std::vector<HeldWrite> writes_by_sole_holder(const Process& process, Ordinal around,
                                             const std::function<bool(StackId)>& is_changed);

}  // namespace gradblame
