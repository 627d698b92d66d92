// Each step should add up four micro-batches, but the helper that runs one begins by clearing the gradients.
#include "model.h"

namespace {

constexpr int kMicroBatches = 4;

void add_gradients(EncoderWithHead& model, bool clears) {
  if (clears) model.zero_grad();  // BUG
  const torch::Tensor input = torch::randn({8, 8});
  const torch::Tensor loss = torch::mse_loss(model.head(model.encoder(input)), input.sum(1, true));
  (loss / kMicroBatches).backward();
}

}  // namespace

int main(int argc, char** argv) {
  torch::manual_seed(0);
  const auto model = std::make_shared<EncoderWithHead>();
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  for (int step = 1; step <= 3; ++step) {
    optimizer.zero_grad();
    for (int part = 0; part < kMicroBatches; ++part) add_gradients(*model, !is_fixed(argc, argv));
    optimizer.step();
  }
}
