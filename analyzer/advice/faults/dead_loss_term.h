// A term of the loss is computed from trainable parameters and gives none of them a gradient, while other terms do.
#pragma once

#include "analyzer/causes/cuts.h"

namespace gradblame {

struct DeadTerm {
  size_t backward;
  Cut cut;
  Ordinal blamed_op;
  Severity severity = Severity::Warning;
  StackId added_at = 0;
  StackId derivative_at = 0, read_at = 0;  // If the term is a derivative, to which the layer at `read_at` adds nothing.
  uint64_t from_step = 0;                  // 0 if it was never alive.
};

Finding describe(const Process& process, const DeadTerm& fault);

}  // namespace gradblame
