// The causes of a job's zero gradients, each from the backward that shows it best.
#pragma once

#include "analyzer/causes/zeros.h"
#include "analyzer/model/learning.h"

namespace gradblame {

class ZeroCauses {
 public:
  ZeroCause of(const TrainedParameter& trained) {
    const Process& process = *trained.process;
    const ParameterValues& values = trained.parameter().values;
    if (values.zeroed.op == 0)
      return {.reason = ZeroCause::Reason::OpsNotRead, .stack = process.backwards[values.zeroed_in].stack};
    return by_backward_.try_emplace({&process, values.zeroed_in}, process, values.zeroed_in)
        .first->second.explain(trained.id);
  }

 private:
  std::map<std::pair<const Process*, uint32_t>, Zeros> by_backward_;
};

}  // namespace gradblame
