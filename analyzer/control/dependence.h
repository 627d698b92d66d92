// What a value is computed from, found by following assignments, arguments and returns. A variable's name says nothing.
#pragma once

#include "analyzer/stacks/code.h"

namespace gradblame {

struct Scope {
  const Code* code = nullptr;
  Call call{};  // Its stack leads to the callers, who give the parameters their values.
};

struct Dependence {
  bool on_rank = false;
  bool on_data = false;      // On a tensor's values, a batch, chance, the clock or the file system.
  bool on_gradient = false;  // On whether a `.grad` is there.
  bool on_counter = false;
  bool on_setting = false;  // On the command line or the environment.
  bool on_unknown = false;  // On something that the embedded source does not show.
  bool on_unknown_call = false;
  bool tests_sign = false;  // `local_rank != -1` asks whether the job is distributed, and is the same on every rank.

  bool singles_out_ranks() const { return on_rank && !tests_sign; }
  bool may_differ_by_rank() const {
    return singles_out_ranks() || on_data || (on_unknown_call && !on_counter && !tests_sign);
  }
  bool is_constant() const { return !on_rank && !on_data && !on_counter && !on_setting && !on_unknown; }
};

// `value` is a part of `statement`.
Dependence dependence_of(const Scope& scope, const syntax::Statement& statement, const syntax::Expression& value);

}  // namespace gradblame
