// What each torch::optim optimizer holds, and when it steps.
#include <c10/util/ScopeExit.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/output-archive.h>

#include <array>

#include "runtime/core/stacks.h"
#include "runtime/native/hooks/module_tree.h"
#include "runtime/native/hooks/optimizer_options.h"
#include "runtime/native/native.h"
#include "runtime/steps.h"

namespace gradblame::runtime::native {
namespace {

using torch::optim::Optimizer;
using torch::optim::OptimizerParamGroup;
using torch::serialize::OutputArchive;

constexpr std::array kStepSymbols = {"_ZN5torch5optim3SGD4stepE",     "_ZN5torch5optim4Adam4stepE",
                                     "_ZN5torch5optim5AdamW4stepE",   "_ZN5torch5optim5LBFGS4stepE",
                                     "_ZN5torch5optim7Adagrad4stepE", "_ZN5torch5optim7RMSprop4stepE"};

// By the address of their defaults, which stays the same when an optimizer is moved.
struct Optimizers {
  std::unordered_map<const void*, uint32_t> numbers;
  std::unordered_map<uint32_t, int64_t> own_counts;  // What each should have before its next step.
  uint32_t count = 0;
};

void (*torch_add_param_group)(Optimizer*, const OptimizerParamGroup&) = nullptr;
void (*torch_save_to_file)(OutputArchive*, const std::string&) = nullptr;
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
      const double rate = rate_of(group).value_or(NAN);
      highest_rate = std::fmax(highest_rate, rate);
      if (rate == 0) at_zero_rate.insert(at_zero_rate.end(), all.begin() + static_cast<ptrdiff_t>(before), all.end());
    }
  }

  std::vector<c10::TensorImpl*> all, at_zero_rate;
  double highest_rate = NAN;
};

void add_param_group(Optimizer* optimizer, const OptimizerParamGroup& group) {
  torch_add_param_group(optimizer, group);
  const Held held(*optimizer);
  with_session([&](Session& session) {
    tell_modules(session);
    auto& known = session.table<Optimizers>();
    uint32_t& number = known.numbers[optimizer->defaults_.get()];
    if (number == 0 || optimizer->param_groups_.size() == 1) number = ++known.count;
    for (c10::TensorImpl* each : held.all) add_to_memory_map(session, each);
    record_optimizer(session, Kind::Optimizer, number, optimizer_name(*optimizer), held.all, held.at_zero_rate);
  });
}

// Gives its number. Loading its state calls nothing that is watched, and shows as a jump of its own count.
uint32_t begin_step(const Optimizer& optimizer) {
  const std::optional<int64_t> own_count = own_count_of(optimizer);
  uint32_t number = 0;
  bool has_jumped = false;
  with_session([&](Session& session) {
    auto& known = session.table<Optimizers>();
    uint32_t& found = known.numbers[optimizer.defaults_.get()];
    number = found = found != 0 ? found : ++known.count;
    int64_t& expected = known.own_counts[number];
    // A parameter's count stands still in a step that brings it no gradient.
    has_jumped = own_count && *own_count > expected;
    expected = (has_jumped ? *own_count : expected) + 1;
  });
  if (has_jumped) record_own_count(number, {static_cast<double>(*own_count)});
  return number;
}

void save_to_file(OutputArchive* archive, const std::string& path) {
  record_checkpoint();
  torch_save_to_file(archive, path);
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
  const Update update{
      .optimizer = begin_step(*optimizer), .held = held.all, .is_read_late = static_cast<bool>(closure)};
  before_update(update);
  const auto pinned = pin_stack(stack);
  at::Tensor loss = torch_step<index>(optimizer, std::move(unpinned));
  after_update(update);
  with_session(tell_modules);
  record_step({update.optimizer,
               optimizer_name(*optimizer),
               held.all,
               held.at_zero_rate,
               {},
               {held.highest_rate},
               is_step_sketched() ? settings_of(*optimizer) : ""});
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
  patches.push_back(redirect("_ZN5torch9serialize13OutputArchive7save_toE", save_to_file, torch_save_to_file));
  return patches;
}

}  // namespace gradblame::runtime::native
