// What the findings of all kinds have in common.
#pragma once

#include "analyzer/causes/lost_gradients.h"

namespace gradblame {

std::string subject_of(const Job& job, const std::vector<std::string>& names);  // "head.* (2 parameters)"

// A finding with the cause, story, trails and parameters of a lost gradient.
Finding finding_from(const Job& job, const Process& process, size_t backward, FindingKind kind,
                     const LostGradient& lost);

// In the place of a cause that only ops could show, in a step for which --light left them out.
void ask_for_ops(const Process& process, Finding& finding);

// Once all ranks are in: the program's labels, the quoted lines, the edit, the ranks and the step.
void complete(const Job& job, Finding& finding, bool is_about_parameters);

}  // namespace gradblame
