// One model, trained in several ways for `diff --values`. A comment with a way's name marks the line to be named.
#include <iostream>

#include "scenarios.h"

namespace {

struct Square : torch::autograd::Function<Square> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& x, double slope) {
    context->save_for_backward({x});
    context->saved_data["slope"] = slope;
    return x * x;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    return {gradients[0] * context->get_saved_variables()[0] * context->saved_data["slope"].toDouble(), {}};
  }
};

torch::Tensor loss_by_way(EncoderWithHead& model, const torch::Tensor& x, const std::string& way) {
  torch::Tensor features = model.encoder(x);
  if (way == "other_factor") features = features * 1.25;                                       // other_factor
  const torch::Tensor squares = Square::apply(features, way == "wrong_backward" ? 1.0 : 2.0);  // wrong_backward
  return (model.head(features + squares) - 1).square().mean();
}

int train_by_way(const std::string& way) {
  constexpr int kSteps = 40, kSavedAfter = 10, kSpikeAt = 25;
  const auto model = std::make_shared<EncoderWithHead>();
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1e-3).weight_decay(
                                                         way == "other_decay" ? 0.5 : 0.01));  // other_decay
  const torch::Tensor data = torch::randn({kSteps, 16, 8});
  const bool is_resumed = way.starts_with("resumed");
  if (is_resumed) {
    torch::serialize::InputArchive weights;
    weights.load_from("weights.pt");
    model->load(weights);
  }
  if (way == "resumed") torch::load(optimizer, "optimizer.pt");
  for (int step = is_resumed ? kSavedAfter + 1 : 1; step <= kSteps; ++step) {
    const int parts = way == "accumulated" ? 4 : 1;
    optimizer.zero_grad();
    for (const torch::Tensor& x : data[step - 1].chunk(parts))
      (loss_by_way(*model, x, way) * (way == "spike" && step == kSpikeAt ? 300.0 : 1.0) / parts).backward();
    const double norm = torch::nn::utils::clip_grad_norm_(model->parameters(), 1);
    std::cout << norm << "\n";
    optimizer.step();
    if (step != kSavedAfter || way != "plain") continue;
    torch::save(model, "weights.pt");
    torch::save(optimizer, "optimizer.pt");
  }
  return 0;
}

}  // namespace

Scenarios two_run_scenarios() {
  Scenarios all;
  for (const std::string way : {"plain", "accumulated", "resumed", "resumed_without_moments", "other_factor",
                                "wrong_backward", "other_decay", "spike"})
    all["way_" + way] = [way](bool) { return train_by_way(way); };
  return all;
}
