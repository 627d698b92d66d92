// Edits that remove a cut. They change what learns, so none is proved safe.
#pragma once

#include "analyzer/advice/edit_site.h"

namespace gradblame {

// `op` is the blamed one, and `site` the cause's line. Nothing if the program could not run without the cut.
std::optional<Edit> remove_cut(const Process& process, const Finding& finding, const Event& op, const EditSite& site);

}  // namespace gradblame
