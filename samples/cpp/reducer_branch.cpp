// Two processes average their gradients with c10d::Reducer. One of them meets a batch without labels for the second
// head and leaves that head out, so the reducer waits for gradients that never come.
#include "model.h"
#include "ranks.h"

struct Regressor : EncoderWithHead {
  torch::nn::Linear extra_head = register_module("extra_head", torch::nn::Linear(16, 1));

  torch::Tensor loss(const torch::Tensor& input, bool has_extra_labels) {
    const torch::Tensor features = encoder(input);
    torch::Tensor total = torch::mse_loss(head(features), input.sum(1, true));
    if (has_extra_labels) {  // BUG
      total = total + torch::mse_loss(extra_head(features), input.mean(1, true));
    }
    return total;
  }
};

int main(int argc, char** argv) {
  const bool find_unused_parameters = is_fixed(argc, argv);
  return run_ranks(2, [&](const Group& group) {
    torch::manual_seed(0);
    Regressor model;
    const auto reducer = make_reducer(model.parameters(), group, find_unused_parameters);
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    torch::manual_seed(1 + group->getRank());
    for (int step = 1; step <= 4; ++step) {
      reducer->prepare_for_forward();
      reducer->rebuild_buckets();
      const torch::Tensor loss = model.loss(torch::randn({32, 8}), group->getRank() == 0 || step != 2);
      reducer->prepare_for_backward({loss});
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
    }
    std::printf("rank %d: weights sum to %.9g\n", group->getRank(), model.head->weight.sum().item<double>());
  });
}
