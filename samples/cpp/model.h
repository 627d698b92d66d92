// What the samples share.
#pragma once

#include <torch/torch.h>

#include <cstdio>
#include <string_view>

struct EncoderImpl : torch::nn::Module {
  torch::nn::Linear fc1 = register_module("fc1", torch::nn::Linear(8, 16));
  torch::nn::Linear fc2 = register_module("fc2", torch::nn::Linear(16, 16));

  torch::Tensor forward(const torch::Tensor& input) { return torch::tanh(fc2(torch::relu(fc1(input)))); }
};
TORCH_MODULE(Encoder);

struct EncoderWithHead : torch::nn::Module {
  Encoder encoder = register_module("encoder", Encoder());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(16, 1));
};

inline bool is_fixed(int argc, char** argv) { return argc > 1 && std::string_view(argv[argc - 1]) == "--fixed"; }

template <class Model>
void train(Model& model) {
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  for (int step = 1; step <= 3; ++step) {
    const torch::Tensor input = torch::randn({32, 8});
    const torch::Tensor loss = torch::mse_loss(model.forward(input), input.sum(1, true));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    std::printf("step %d: loss %.9g\n", step, loss.item<double>());
  }
}
