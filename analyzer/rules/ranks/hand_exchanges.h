// What a program exchanges by itself: a hand-written all_reduce, local SGD, an optimizer that shards.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

enum class Exchanged : uint8_t { Either, Weights };

// By parameter, whether its values or gradients go into one of the program's own collectives after `from`.
std::vector<bool> exchanged_by_hand(const Process& process, Ordinal from, Exchanged what = Exchanged::Either);

// A hook that reduces a gradient on its way cannot be tied to a parameter, so nothing can be said.
bool reduces_in_hooks(const Process& process, const Backward& backward);

}  // namespace gradblame
