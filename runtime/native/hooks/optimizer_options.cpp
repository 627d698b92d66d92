#include "runtime/native/hooks/optimizer_options.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <set>

namespace gradblame::runtime::native {
namespace {

namespace optim = torch::optim;

using SettingValues = std::map<std::string, std::set<std::string>>;

// A stream writes six digits, as the Python adapter does.
template <class Options>
void add_settings(const optim::OptimizerOptions& any, SettingValues& values) {
  const auto* options = dynamic_cast<const Options*>(&any);
  if (options == nullptr) return;
  values["lr"].insert(c10::str(options->lr()));
  values["weight_decay"].insert(c10::str(options->weight_decay()));
  if constexpr (requires { options->eps(); }) values["eps"].insert(c10::str(options->eps()));
  if constexpr (requires { options->momentum(); }) values["momentum"].insert(c10::str(options->momentum()));
  if constexpr (requires { options->betas(); })
    values["betas"].insert(c10::str(std::get<0>(options->betas()), "/", std::get<1>(options->betas())));
}

template <class... States>
std::optional<int64_t> count_in(const optim::OptimizerParamState& any) {
  std::optional<int64_t> count;
  const auto take = [&](const auto* state) { count = state != nullptr ? state->step() : count; };
  (take(dynamic_cast<const States*>(&any)), ...);
  return count;
}

}  // namespace

std::string settings_of(const optim::Optimizer& optimizer) {
  SettingValues values;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups_) {
    if (!group.options_) continue;
    for (const auto add :
         {add_settings<optim::SGDOptions>, add_settings<optim::AdamOptions>, add_settings<optim::AdamWOptions>,
          add_settings<optim::AdagradOptions>, add_settings<optim::RMSpropOptions>})
      add(*group.options_, values);
  }
  std::string text;
  for (const auto& [name, found] : values) text += name + "=" + c10::Join(", ", found) + "\n";
  return text;
}

std::optional<int64_t> own_count_of(const optim::Optimizer& optimizer) {
  if (optimizer.state_.empty() || !optimizer.state_.begin()->second) return std::nullopt;
  return count_in<optim::AdamParamState, optim::AdamWParamState, optim::AdagradParamState, optim::RMSpropParamState>(
      *optimizer.state_.begin()->second);
}

}  // namespace gradblame::runtime::native
