// Many small programs in one, because each file that includes torch is slow to build: scenarios NAME [--fixed].
// A comment with a scenario's name marks the line that gradblame must blame.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "model.h"

using Scenarios = std::map<std::string, std::function<int(bool fixed)>>;

Scenarios module_scenarios();
Scenarios member_scenarios();
Scenarios training_scenarios();
Scenarios distributed_scenarios();
Scenarios two_run_scenarios();

inline torch::Tensor batch() { return torch::randn({4, 8}); }

template <class Loss>
int fit(torch::optim::Optimizer& optimizer, Loss loss) {
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    loss().backward();
    optimizer.step();
  }
  return 0;
}

template <class Loss>
int fit(const std::vector<torch::Tensor>& parameters, Loss loss) {
  torch::optim::Adam optimizer(parameters);
  return fit(optimizer, loss);
}
