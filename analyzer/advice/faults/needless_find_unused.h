#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

// On every rank, each backward reached all parameters of a reducer that searches for unused ones.
struct NeedlessFindUnusedFault {
  const Reducer& reducer;
};

Finding describe(const Process& process, const NeedlessFindUnusedFault& fault);

}  // namespace gradblame
