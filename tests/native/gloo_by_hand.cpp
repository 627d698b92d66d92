// Calls one of torch's own backends directly, so that no c10d operator runs. Rank 0 makes one call too many.
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "model.h"
#include "ranks.h"

int main(int argc, char** argv) {
  return run_ranks(2, [&](const Group& group) {
    const auto options = c10d::ProcessGroupGloo::Options::create(std::chrono::seconds(60));
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
    const c10::intrusive_ptr<c10d::Backend> gloo =
        c10::make_intrusive<c10d::ProcessGroupGloo>(group->getStore(), group->getRank(), group->getSize(), options);
    Encoder encoder;
    encoder(torch::randn({4, 8})).sum().backward();
    for (const torch::Tensor& parameter : encoder->parameters()) {
      std::vector<torch::Tensor> gradient{parameter.grad()};
      gloo->allreduce(gradient)->wait();
    }
    std::vector<torch::Tensor> metric{torch::ones({1})};
    if (is_fixed(argc, argv) || group->getRank() == 0) {  // BUG
      gloo->allreduce(metric)->wait();
    }
  });
}
