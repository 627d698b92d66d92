// The features are detached to be kept for a plot, and the head is then given the detached ones. Nothing fails.
#include "model.h"

struct Regressor : EncoderWithHead {
  bool fixed = false;
  torch::Tensor features_to_plot;

  torch::Tensor forward(const torch::Tensor& input) {
    const torch::Tensor features = encoder(input);
    features_to_plot = features.detach();  // BUG
    return head(fixed ? features : features_to_plot);
  }
};

int main(int argc, char** argv) {
  torch::manual_seed(0);
  Regressor model;
  model.fixed = is_fixed(argc, argv);
  train(model);
}
