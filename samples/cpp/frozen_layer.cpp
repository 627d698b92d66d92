// Fine-tuning should freeze all but the head, but the test names a layer that does not exist, so the head is frozen
// too.
#include "model.h"

struct Regressor : EncoderWithHead {
  torch::Tensor forward(const torch::Tensor& input) { return head(encoder(input)); }
};

int main(int argc, char** argv) {
  torch::manual_seed(0);
  const auto model = std::make_shared<Regressor>();
  const std::string trained_layer = is_fixed(argc, argv) ? "head." : "classifier.";
  for (auto& parameter : model->named_parameters()) {
    if (parameter.key().rfind(trained_layer, 0) == 0) continue;
    parameter.value().set_requires_grad(false);  // BUG
  }
  train(*model);
}
