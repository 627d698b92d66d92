// Edits for an op whose value or derivative is not finite, or whose derivative is zero.
#pragma once

#include "analyzer/advice/edit_site.h"

namespace gradblame {

// Each keeps the values that were finite, but rests on a guess at what the others should be.
std::optional<Edit> guard_op(const Process& process, const Finding& finding, const Event& op, const EditSite& site);

}  // namespace gradblame
