// tanh saves its result for backward, and the scaling then overwrites it.
#include "model.h"

struct Regressor : EncoderWithHead {
  bool fixed = false;

  torch::Tensor forward(const torch::Tensor& input) {
    torch::Tensor features = encoder(input);
    if (fixed) return head(features * 0.5);
    features.mul_(0.5);  // BUG
    return head(features);
  }
};

int main(int argc, char** argv) {
  torch::manual_seed(0);
  Regressor model;
  model.fixed = is_fixed(argc, argv);
  train(model);
}
