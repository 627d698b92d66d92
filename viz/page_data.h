// All that the page's scripts show, as JSON that is safe inside a <script> element.
#pragma once

#include <string>

#include "analyzer/model/job.h"

namespace gradblame {

std::string page_data(const Job& job, const Report& report);

// The findings and the ranks only.
std::string page_data_without_views(const Report& report);

}  // namespace gradblame
