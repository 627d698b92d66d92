// Edits for a write in place: one that spoils a saved tensor, or one that autograd refuses.
#pragma once

#include "analyzer/advice/edit_site.h"

namespace gradblame {

// `write` is the blamed op, and `site` its line, which is null in a library.
std::optional<Edit> write_out_of_place(const Process& process, const Finding& finding, const Event& write,
                                       const EditSite* site);
std::optional<Edit> write_without_graph(const Process& process, const Finding& finding, const Event& write,
                                        const EditSite& site);

}  // namespace gradblame
