#include "analyzer/rules/optimizers/unapplied.h"

#include <algorithm>
#include <set>

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/causes/members.h"
#include "analyzer/lore/api.h"
#include "analyzer/model/names.h"
#include "analyzer/model/variables.h"

namespace gradblame {
namespace {

constexpr size_t kBackwardsCompared = 8;

// From the time at which `rival` gets its first.
bool gets_no_gradients(const Process& process, const Optimizer& optimizer, ParameterId rival) {
  return std::ranges::none_of(process.list(optimizer.held), [&](ParameterId id) {
    const Parameter& held = process.parameters[id];
    return held.gradients > 0 && held.last_gradient >= process.parameters[rival].first_gradient;
  });
}

// How many of the modules around the parameter also hold one of the optimizer's; 0 if those are in another model.
size_t shared_modules(const Process& process, const Optimizer& optimizer, ParameterId id) {
  const ParameterList& held = process.list(optimizer.held);
  size_t shared = 0;
  for (ModuleId module = process.parameters[id].module; module != 0; module = process.module(module).parent) {
    if (std::any_of(held.begin(), held.end(), [&](ParameterId other) { return process.owns(module, other); })) ++shared;
  }
  return shared;
}

// The optimizers that step after the backward which is most the parameter's own, as a critic's is in a GAN.
std::set<uint32_t> stepping_after(const Process& process, ParameterId id) {
  size_t own = process.parameters[id].first_gradient;
  const size_t end = std::min(own + kBackwardsCompared, process.backwards.size());
  const auto reached = [&](size_t index) -> const auto& { return process.list(process.backwards[index].reached); };
  for (size_t index = own; index < end; ++index) {
    if (has_parameter(reached(index), id) && reached(index).size() < reached(own).size()) own = index;
  }
  std::set<uint32_t> found;
  const Ordinal next = own + 1 < process.backwards.size() ? process.backwards[own + 1].begin : UINT64_MAX;
  for (const Step& step : process.steps) {
    if (step.ordinal > next && !found.empty()) break;
    if (step.ordinal > process.backwards[own].begin) found.insert(step.optimizer);
  }
  return found;
}

const Optimizer& optimizer_that_should_hold(const Process& process, ParameterId id) {
  const std::set<uint32_t> stepping = stepping_after(process, id);
  const Optimizer* best = &process.optimizers.at(process.steps.front().optimizer);
  std::tuple<bool, size_t, bool, bool> best_score;
  std::set<ParameterId> seen;
  for (const auto& [number, optimizer] : process.optimizers) {
    if (optimizer.steps == 0) continue;
    bool repeats = false;
    for (const ParameterId held : process.list(optimizer.held)) repeats |= !seen.insert(held).second;
    const bool steps = stepping.contains(number);
    const std::tuple score(steps && gets_no_gradients(process, optimizer, id), shared_modules(process, optimizer, id),
                           steps, repeats);
    if (score <= best_score) continue;
    best = &optimizer;
    best_score = score;
  }
  return *best;
}

// The same place in the model, or a layer that the new parameter's layer took the place of.
bool replaces(const Process& process, const Parameter& next, const Parameter& old) {
  if (!old.replaced || old.tensor > next.tensor) return false;
  const std::string& path = process.module(old.module).path;
  const bool same_line =
      old.replaced_at != 0 && process.code.line_key(old.replaced_at) == process.code.line_key(next.declared_at);
  return old.name == next.name || same_line || (!path.empty() && next.name.starts_with(path + "."));
}

UnappliedGradients::Reason how_replaced(const Code& code, const Parameter& next, const Parameter& old) {
  const StackId swapped = old.replaced_at != 0 ? old.replaced_at : old.name != next.name ? next.declared_at : 0;
  if (swapped == 0) return UnappliedGradients::LeftOut{UnappliedGradients::LeftOut::Reason::SwappedUnseen};
  return UnappliedGradients::Replaced{.at = swapped,
                                      .is_in_forward = is_in_forward(code, swapped),
                                      .is_assigned_by_loading = code.call(swapped).is(FrameRole::StateDictLoading) ||
                                                                code.code_at(swapped).argument(api::kAssign) != nullptr,
                                      .fits_old = old.name == next.name && old.shape == next.shape};
}

ParameterList parameters_under(const Process& process, ModuleId module) {
  ParameterList found;
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    if (!process.parameters[id].is_buffer && process.owns(module, id)) found.push_back(id);
  }
  return found;
}

// A module of the same build that the optimizer holds. It does so `in_vain` if that gets no gradient, or if another
// optimizer has it too.
ModuleId held_lookalike(const Process& process, const Optimizer& optimizer, ModuleId own, bool in_vain) {
  const ParameterList& held = process.list(optimizer.held);
  const auto shape_of = [&](ParameterId id) { return process.parameters[id].shape; };
  const auto is_held_so = [&](ParameterId id) {
    const auto holders = std::ranges::count_if(
        process.optimizers, [&](const auto& each) { return has_parameter(process.list(each.second.held), id); });
    return has_parameter(held, id) && (process.parameters[id].gradients == 0 || holders > 1) == in_vain;
  };
  const ParameterList ours = parameters_under(process, own);
  std::set<ModuleId> tried{0, own};
  for (const ParameterId id : held) {
    for (ModuleId other = process.parameters[id].module; tried.insert(other).second;
         other = process.module(other).parent) {
      if (process.module(other).type != process.module(own).type || !is_held_so(id)) continue;
      const ParameterList theirs = parameters_under(process, other);
      if (std::ranges::equal(ours, theirs, {}, shape_of, shape_of) && std::ranges::all_of(theirs, is_held_so))
        return other;
    }
  }
  return 0;
}

// The largest module around the parameter of which no optimizer holds anything.
ModuleId unheld_module(const Process& process, ParameterId id) {
  ModuleId found = 0;
  for (ModuleId module = process.parameters[id].module; module != 0; module = process.module(module).parent) {
    const auto holds_some = [&](const auto& entry) {
      return std::ranges::any_of(process.list(entry.second.held),
                                 [&](ParameterId held) { return process.owns(module, held); });
    };
    if (std::ranges::any_of(process.optimizers, holds_some)) break;
    found = module;
  }
  return found;
}

// One line makes one after another, and each serves one backward.
bool is_made_for_each_step(const Process& process, ParameterId id) {
  constexpr size_t kFewestSteps = 3;
  if (process.parameters[id].gradients > 1) return false;
  const std::string origin = process.code.line_key(process.parameters[id].declared_at);
  std::set<uint32_t> served;
  for (const Parameter& each : process.parameters) {
    if (each.gradients == 0 || process.code.line_key(each.declared_at) != origin) continue;
    if (each.gradients > 1) return false;
    served.insert(each.first_gradient);
  }
  return !origin.empty() && served.size() >= kFewestSteps;
}

// A Parameter around a batch's values, in a module that is no part of the model, as some geometry libraries
// keep them. No layer of torch's made it.
bool is_wrapped_input(const Process& process, ParameterId id) {
  const Parameter& parameter = process.parameters[id];
  if (parameter.module == 0 || unheld_module(process, id) != process.root_of(parameter.module)) return false;
  if (is_in_forward(process.code, parameter.declared_at) || !is_made_for_each_step(process, id)) return false;
  return !process.code.is_inside(parameter.declared_at, FrameRole::Constructor) &&
         !process.code.is_inside(parameter.declared_at, FrameRole::ModuleReset);
}

// Why the optimizer that should hold a parameter was not given it.
class Omission {
 public:
  Omission(const Process& process, ParameterId id, const Optimizer& optimizer)
      : process_(process),
        id_(id),
        parameter_(process.parameters[id]),
        optimizer_(optimizer),
        held_(process.list(optimizer.held)),
        unheld_(unheld_module(process, id)),
        made_at_(process.module(unheld_).built_at != 0 ? process.module(unheld_).built_at : parameter_.declared_at) {}

  UnappliedGradients::Reason reason(StackId reader, const std::map<ParameterId, Switch>& switches) const {
    using LeftOut = UnappliedGradients::LeftOut;
    using enum LeftOut::Reason;
    const Code& code = process_.code;
    if (is_in_forward(code, parameter_.declared_at)) return LeftOut{MadeInForward, made_at_};
    if (is_made_for_each_step(process_, id_)) return LeftOut{MadeForEachStep, made_at_};
    const bool is_younger = parameter_.declared_after_optimizers >= optimizer_.order;
    if (is_younger && code.has_frame(made_at_, FrameRole::Copying) && gets_no_gradients(process_, optimizer_, id_))
      return LeftOut{CopiedLater, made_at_};
    const bool is_added_layer = is_younger && process_.module(unheld_).parent != 0;
    if (const ModuleId held = unheld_ != 0 && !is_added_layer ? held_lookalike(process_, optimizer_, unheld_, true) : 0)
      return lookalike(held);
    const bool is_in_same_model = shared_modules(process_, optimizer_, id_) > 0;
    if (gets_no_gradients(process_, optimizer_, id_)) {
      if (code.has_frame(optimizer_.built_at, FrameRole::Serialization) ||
          code.has_frame(optimizer_.built_at, FrameRole::Copying))
        return LeftOut{OptimizerCopied};
      if (!held_.empty() && !is_in_same_model)
        return LeftOut{HoldsOtherModel, process_.parameters[held_[0]].declared_at};
    }
    if (is_unregistered(reader)) return LeftOut{keeps_result() ? ResultKept : Unregistered, made_at_};
    if (is_younger) return is_in_same_model ? LeftOut{MadeLater, parameter_.declared_at} : LeftOut{NotGiven};
    const Switch last = switches.contains(id_) ? switches.at(id_) : Switch{};
    const bool is_thawed = last.trainable && last.stack != 0 && optimizer_.built != 0 &&
                           last.ordinal > optimizer_.built && !code.is_inside(last.stack, FrameRole::NewParameter);
    if (is_thawed) return LeftOut{Thawed, last.stack};
    const bool is_network =
        unheld_ != 0 && std::ranges::any_of(process_.module(unheld_).members, &Module::Member::is_child);
    const ModuleId twin = is_network ? held_lookalike(process_, optimizer_, unheld_, false) : 0;
    return twin != 0 ? UnappliedGradients::Reason(UnappliedGradients::Twin{unheld_, twin}) : LeftOut{NotGiven};
  }

 private:
  // The trained model uses them without owning them. C++ frames know no module, so there the constructor tells.
  bool is_unregistered(StackId reader) const {
    if (process_.code.native() != nullptr) {
      const Call maker = process_.code.own_call(made_at_);
      const auto is_makers = [&](ParameterId id) {
        const std::string_view type = process_.module(process_.root_of(process_.parameters[id].module)).type;
        return !type.empty() && maker.function.starts_with(type);
      };
      // A module that registers nothing is never declared, so its constructor must count by itself.
      return process_.module(unheld_).parent == 0 && (is_constructor(maker) || builds_module(process_, maker)) &&
             (held_.empty() || std::ranges::any_of(held_, is_makers));
    }
    return std::ranges::any_of(process_.code.calls(reader), [&](const Call& call) {
      return call.module != 0 && !process_.owns(call.module, id_) &&
             std::ranges::any_of(held_, [&](ParameterId held) { return process_.owns(call.module, held); });
    });
  }

  // As in `nn.Parameter(torch.ones(4)).to(device)`.
  bool keeps_result() const {
    if (process_.code.native() != nullptr || parameter_.module != 0) return false;
    const syntax::Expression line = process_.code.code_at(made_at_);
    return line.calls.size() > 2 && line.calls.back().function != api::kParameter;
  }

  UnappliedGradients::Lookalike lookalike(ModuleId held) const {
    const Module& other = process_.module(held);
    const ParameterList theirs = parameters_under(process_, held);
    const bool is_same_member =
        process_.code.native() != nullptr && other.parent != 0 &&
        other.path.substr(other.path.rfind('.') + 1) == assigned_variable(process_.code, made_at_);
    return {unheld_, held, process_.parameters[theirs[0]].gradients > 0 ? ParameterList() : theirs,
            is_same_member ? made_at_ : 0};
  }

  const Process& process_;
  ParameterId id_;
  const Parameter& parameter_;
  const Optimizer& optimizer_;
  const ParameterList& held_;
  ModuleId unheld_;
  StackId made_at_;
};

// `layer.weight = Parameter(generator(z))` is a cut, and unused-parameter tells it from the generator's side.
bool is_generated(const ValueGraph& graph, ParameterId id) {
  const Process& process = graph.process();
  const Parameter& parameter = process.parameters[id];
  if (!is_in_forward(process.code, parameter.declared_at)) return false;
  const NodeId maker = graph.maker_of(parameter.tensor);
  if (maker == kNone || graph.inputs(maker).empty() || graph.inputs(maker)[0].from == kNone) return false;
  const std::vector<bool> upstream = graph.ancestors({graph.inputs(maker)[0].from}, true);
  for (NodeId node = 0; node < maker; ++node) {
    for (const ValueEdge& edge : upstream[node] ? graph.inputs(node) : std::span<const ValueEdge>()) {
      if (edge.parameter == kNone || !graph.carries(node, edge)) continue;
      if (process.parameters[edge.parameter].gradients == 0 && !process.parameters[edge.parameter].replaced)
        return true;
    }
  }
  return false;
}

UnappliedGradients why_unapplied(const Process& process, ParameterId id, StackId reader,
                                 const std::map<ParameterId, Switch>& switches) {
  using LeftOut = UnappliedGradients::LeftOut;
  for (const auto& [number, optimizer] : process.optimizers) {
    if (has_parameter(process.list(optimizer.stand_ins), id))
      return {id, &optimizer, LeftOut{LeftOut::Reason::HoldsStandIns}};
    for (const ParameterId old : process.list(optimizer.held)) {
      if (replaces(process, process.parameters[id], process.parameters[old]))
        return {id, &optimizer, how_replaced(process.code, process.parameters[id], process.parameters[old])};
    }
  }
  const Optimizer& optimizer = optimizer_that_should_hold(process, id);
  return {id, &optimizer, Omission(process, id, optimizer).reason(reader, switches)};
}

}  // namespace

std::vector<Finding> UnappliedExplainer::explain(ParameterId id) {
  if (is_wrapped_input(process_, id)) return {};
  if (const size_t first = process_.with_ops_like(process_.parameters[id].first_gradient);
      !graph_ || first != backward_) {
    backward_ = first;
    reads_ = first_reads(graph_.emplace(ValueGraph::leading_to(process_, first)), first);
  }
  const ParameterId original = original_of(*graph_, id);
  // An original that has trained before would only get a note, as for a later stage.
  const bool is_told_of_original =
      original != kNone && process_.parameters[original].gradients == 0 && copies_.cut_of(original) != nullptr;
  if (is_generated(*graph_, id) || is_told_of_original) return {};
  return {describe(process_, why_unapplied(process_, id, reads_[id], switches_))};
}

}  // namespace gradblame
