// Two ranks, with a reducer or with gradients averaged by hand.
#include "ranks.h"
#include "scenarios.h"

namespace {

void backward_under(c10d::Reducer& reducer, EncoderWithHead& model, bool arms) {
  reducer.prepare_for_forward();
  reducer.rebuild_buckets();
  const torch::Tensor loss = model.head(model.encoder(batch())).sum();
  if (arms) reducer.prepare_for_backward({loss});
  loss.backward();  // unarmed
}

int fit_under(c10d::Reducer& reducer, EncoderWithHead& model, bool arms = true) {
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    backward_under(reducer, model, arms);
    optimizer.step();
  }
  return 0;
}

int frozen_after_reducer(bool fixed) {
  EncoderWithHead model;  // Before the fork, so the ranks inherit it.
  return run_ranks(2, [&](const Group& group) {
    const auto reducer = make_reducer(fixed ? model.head->parameters() : model.parameters(), group, false);
    for (torch::Tensor& parameter : model.encoder->parameters()) {
      parameter.requires_grad_(false);  // frozen_after_reducer
    }
    fit_under(*reducer, model);
  });
}

int unarmed(bool fixed) {
  return run_ranks(2, [&](const Group& group) {
    EncoderWithHead model;
    fit_under(*make_reducer(model.parameters(), group, false), model, fixed);
  });
}

void average(const Group& group, const torch::nn::Module& model) {
  for (const torch::Tensor& parameter : model.parameters()) {
    if (!parameter.grad().defined()) continue;  // crossed_layers
    std::vector<torch::Tensor> gradient{parameter.grad()};
    group->allreduce(gradient)->wait();
    gradient[0].div_(group->getSize());
  }
}

int skipped_step(bool fixed) {
  return run_ranks(2, [&](const Group& group) {
    Encoder encoder;
    torch::optim::SGD optimizer(encoder->parameters(), 0.1);
    for (int step = 0; step < 3; ++step) {
      const torch::Tensor loss = encoder(batch()).sum();
      if (!fixed && step == 1 && group->getRank() == 1) {  // skipped_step
        continue;
      }
      optimizer.zero_grad();
      loss.backward();
      average(group, *encoder);
      optimizer.step();
    }
    std::vector<torch::Tensor> metric{torch::ones({1})};
    group->allreduce(metric)->wait();
  });
}

// The two layers have one shape, so each rank's gradients pair up with the other layer's and nothing fails.
int crossed_layers(bool fixed) {
  return run_ranks(2, [&](const Group& group) {
    torch::nn::Module model;
    auto left = model.register_module("left", torch::nn::Linear(8, 8));
    auto right = model.register_module("right", torch::nn::Linear(8, 8));
    torch::Tensor output = batch();
    if (fixed || group->getRank() == 0) {
      output = left->forward(output);
    } else {
      output = right->forward(output);
    }
    output.sum().backward();
    average(group, model);
  });
}

}  // namespace

Scenarios distributed_scenarios() {
  return {{"frozen_after_reducer", frozen_after_reducer},
          {"unarmed", unarmed},
          {"skipped_step", skipped_step},
          {"crossed_layers", crossed_layers}};
}
