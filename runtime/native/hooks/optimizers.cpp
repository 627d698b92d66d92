// What each torch::optim optimizer holds, and when it steps.
#include <c10/util/ScopeExit.h>
#include <torch/optim/optimizer.h>

#include <array>

#include "runtime/core/stacks.h"
#include "runtime/native/hooks/module_tree.h"
#include "runtime/native/native.h"

namespace gradblame::runtime::native {
namespace {

using torch::optim::Optimizer;
using torch::optim::OptimizerParamGroup;

constexpr std::array kStepSymbols = {"_ZN5torch5optim3SGD4stepE",     "_ZN5torch5optim4Adam4stepE",
                                     "_ZN5torch5optim5AdamW4stepE",   "_ZN5torch5optim5LBFGS4stepE",
                                     "_ZN5torch5optim7Adagrad4stepE", "_ZN5torch5optim7RMSprop4stepE"};

// By the address of their defaults, which stays the same when an optimizer is moved.
struct Optimizers {
  std::unordered_map<const void*, uint32_t> numbers;
  uint32_t count = 0;
};

void (*torch_add_param_group)(Optimizer*, const OptimizerParamGroup&) = nullptr;
template <size_t index>
at::Tensor (*torch_step)(Optimizer*, Optimizer::LossClosure) = nullptr;

// In the constructor an optimizer has no type of its own yet, but its options do.
std::string optimizer_name(const Optimizer& optimizer) {
  if (typeid(optimizer) != typeid(Optimizer) || !optimizer.defaults_) return class_name(typeid(optimizer));
  const auto& defaults = *optimizer.defaults_;
  const std::string options = class_name(typeid(defaults));
  return options.substr(0, options.rfind("Options"));
}

// The options of an optimizer that is not torch's own need not have a rate.
std::optional<double> rate_of(const OptimizerParamGroup& group) try {
  const bool is_torchs =
      group.options_ && std::string_view(typeid(group.options()).name()).starts_with("N5torch5optim");
  return is_torchs ? std::optional(group.options_->get_lr()) : std::nullopt;
} catch (const c10::Error&) {
  return std::nullopt;
}

struct Held {
  explicit Held(const Optimizer& optimizer) {
    for (const OptimizerParamGroup& group : optimizer.param_groups_) {
      const size_t before = all.size();
      for (const at::Tensor& parameter : group.params_) {
        if (parameter.defined()) all.push_back(parameter.unsafeGetTensorImpl());
      }
      const double rate = rate_of(group).value_or(-1);
      highest_rate = std::max(highest_rate, rate);
      if (rate == 0) at_zero_rate.insert(at_zero_rate.end(), all.begin() + static_cast<ptrdiff_t>(before), all.end());
    }
  }

  std::vector<c10::TensorImpl*> all, at_zero_rate;
  double highest_rate = -1;
};

void tell_optimizer(Kind kind, const Optimizer& optimizer) {
  const Held held(optimizer);
  uint32_t told = 0;
  Ordinal event = 0;
  with_session([&](Session& session) {
    tell_modules(session);
    auto& known = session.table<Optimizers>();
    uint32_t& number = known.numbers[optimizer.defaults_.get()];
    if (number == 0 || (kind == Kind::Optimizer && optimizer.param_groups_.size() == 1)) number = ++known.count;
    for (size_t index = 0; kind == Kind::Optimizer && index < held.all.size(); ++index)
      add_to_memory_map(session, held.all[index]);
    told = number;
    if (kind == Kind::Step) record_rate(session, number, held.highest_rate);
    event = record_optimizer(session, kind, number, optimizer_name(optimizer), held.all, held.at_zero_rate);
  });
  if (kind != Kind::Step) return;
  audit_next_step(told, held.all);
  read_stepped_weights(told, event, held.all);
}

uint32_t number_of(const Optimizer& optimizer) {
  uint32_t number = 0;
  with_session([&](Session& session) { number = session.table<Optimizers>().numbers[optimizer.defaults_.get()]; });
  return number;
}

void add_param_group(Optimizer* optimizer, const OptimizerParamGroup& group) {
  torch_add_param_group(optimizer, group);
  tell_optimizer(Kind::Optimizer, *optimizer);
}

// One stack for all of a step's arithmetic, which tells the observers that only its writes matter.
StackId stack_inside_step(Session& session) {
  auto& stacks = session.table<Stacks>();
  const trace::Frame frame{.file = session.intern("torch/optim"),
                           .function = session.intern("torch::optim::Optimizer::step")};
  return stacks.extend(session, current_stack(session), stacks.intern(session, frame, {.in_optimizer = true}), 0);
}

auto pin_stack(StackId stack) {
  return c10::make_scope_exit([before = std::exchange(pinned_stack, stack)] { pinned_stack = before; });
}

template <size_t index>
at::Tensor step(Optimizer* optimizer, Optimizer::LossClosure closure) {  // NOLINT(*-value-param): torch's signature.
  StackId stack = 0;
  with_session([&](Session& session) { stack = stack_inside_step(session); });
  Optimizer::LossClosure unpinned;
  if (closure) {
    unpinned = [&] {
      const auto pinned = pin_stack(0);
      return closure();
    };
  }
  const Held held(*optimizer);
  read_first_weights(held.all);
  audit_before_update(number_of(*optimizer), held.all, {}, static_cast<bool>(closure));
  const auto pinned = pin_stack(stack);
  at::Tensor loss = torch_step<index>(optimizer, std::move(unpinned));
  audit_after_update(number_of(*optimizer), held.all, {});
  tell_optimizer(Kind::Step, *optimizer);
  return loss;
}

template <size_t... index>
std::vector<SymbolPatch> step_patches(std::index_sequence<index...>) {
  return {redirect(kStepSymbols[index], step<index>, torch_step<index>).also_in_vtables()...};
}

}  // namespace

std::vector<SymbolPatch> optimizer_patches() {
  std::vector<SymbolPatch> patches = step_patches(std::make_index_sequence<kStepSymbols.size()>());
  patches.push_back(redirect("_ZN5torch5optim9Optimizer15add_param_groupE", add_param_group, torch_add_param_group));
  return patches;
}

}  // namespace gradblame::runtime::native
