#pragma once

#include "analyzer/advice/edit_site.h"

namespace gradblame {

// Parts the saved tensor from the one that is written, with a .clone() at the op that saves it. The write then reaches
// every holder as before, so no value changes. `written` is how the write's line spells its tensor, if that is known.
std::optional<Edit> copy_at_saver(const Process& process, const Finding& finding, const std::string& written);

}  // namespace gradblame
