// Short words for boxes and table headings, where a sentence has no room.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

std::string short_place(const Frame* frame);                          // "train.py:32", without folders.
std::string tag_with_place(std::string_view role, const Site& site);  // "CUT · train.py:32"
const char* function_of_backward(const Backward& backward);           // "backward" or "autograd.grad"

// The source of the expression at the site; empty unless it is known, short and on one line.
std::string expression_at(const Site& site);

std::vector<std::string> parameter_names(const Process& process);

}  // namespace gradblame
