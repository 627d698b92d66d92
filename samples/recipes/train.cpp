// The head is given detached features, so the body never learns.
#include <torch/torch.h>

int main() {
  torch::nn::Linear body(6, 16), head(16, 1);
  const torch::nn::Sequential model(body, head);
  torch::optim::SGD optimizer(model->parameters(), 0.01);
  for (int step = 0; step < 10; ++step) {
    optimizer.zero_grad();
    const torch::Tensor features = body(torch::randn({8, 6})).detach();
    head(features).square().mean().backward();
    optimizer.step();
  }
  return 0;
}
