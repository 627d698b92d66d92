#include "analyzer/rules/loop/clipping.h"

#include "analyzer/advice/faults/idle_clipping.h"
#include "analyzer/graph/gradient_ops.h"
#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr size_t kFewestCalls = 2;
constexpr Ordinal kMostEventsExamined = 2'000'000;

// One call of a clipping function.
struct Clip {
  Ordinal first = 0, last = 0;
  StackId stack = 0;
  std::set<ParameterId> parameters{};  // Empty if there were no gradients, or they are FSDP's shards.
  bool has_operands = false;
};

using ClipFault = IdleClipping::Reason;

class Clips {
 public:
  Clips(const Process& process, Ordinal last) : process_(process) {
    std::unordered_map<StackId, bool> known;
    const auto clips = [&](StackId stack) {
      const auto [entry, is_new] = known.try_emplace(stack);
      if (is_new) entry->second = is_clipping(process.code, stack);
      return entry->second;
    };
    for (const GradientOp& op : gradient_ops(process, process.backwards[0].begin, last, clips)) {
      if (ops::has(op.name, ops::Unscales)) unscales_.push_back(op.ordinal);
      if (!clips(op.stack)) continue;
      const bool goes_on = !clips_.empty() &&
                           process.code.location(clips_.back().stack) == process.code.location(op.stack) &&
                           last_backward_before(op.ordinal, {}) < clips_.back().last &&
                           last_step_before(op.ordinal, {}) < clips_.back().last;
      Clip& clip = goes_on ? clips_.back() : clips_.emplace_back(Clip{op.ordinal, op.ordinal, op.stack});
      clip.last = op.ordinal;
      clip.parameters.insert(op.written.begin(), op.written.end());
      clip.has_operands = clip.has_operands || ops::has(op.name, ops::Norm) || !op.written.empty();
    }
  }

  const std::vector<Clip>& all() const { return clips_; }

  std::optional<ClipFault> fault_of(const Clip& clip) const {
    const Ordinal backward = last_backward_before(clip.first, clip.parameters);
    if (!clip.has_operands) return ClipFault::BeforeBackward;
    if (const Ordinal step = last_step_before(clip.first, clip.parameters); step > backward)
      return has_forward_between(step, clip.first) ? ClipFault::BeforeBackward : ClipFault::AfterStep;
    const auto unscale = std::ranges::upper_bound(unscales_, backward);
    if (unscale != unscales_.end() && *unscale > clip.last &&
        last_backward_before(*unscale, clip.parameters) == backward &&
        process_.code.code_at(clip.stack).call({api::kGetScale}) == nullptr)
      return ClipFault::StillScaled;
    return is_per_shard(clip, backward) ? std::optional(ClipFault::PerShard) : std::nullopt;
  }

 private:
  bool shares(ListId list, const std::set<ParameterId>& parameters) const {
    return parameters.empty() ||
           std::ranges::any_of(process_.list(list), [&](ParameterId id) { return parameters.contains(id); });
  }

  Ordinal last_backward_before(Ordinal ordinal, const std::set<ParameterId>& reaching) const {
    Ordinal found = 0;
    for (auto each = process_.backwards.begin(); each != process_.backwards.end() && each->begin < ordinal; ++each) {
      if (shares(each->reached, reaching)) found = each->begin;
    }
    return found;
  }

  Ordinal last_step_before(Ordinal ordinal, const std::set<ParameterId>& holding) const {
    Ordinal found = 0;
    for (auto each = process_.steps.begin(); each != process_.steps.end() && each->ordinal < ordinal; ++each) {
      if (shares(each->with_gradient, holding)) found = each->ordinal;
    }
    return found;
  }

  bool has_forward_between(Ordinal first, Ordinal last) const {
    bool found = false;
    process_.trace.visit(first, last, [&](Ordinal, const Event& event) {
      found = found || (event.kind == Kind::Op && !event.has(flag::kGradOff) && !event.outputs.empty() &&
                        event.outputs[0].has(Operand::kRequiresGrad));
    });
    return found;
  }

  // FSDP2's gradients are DTensors, whose norm asks the other ranks. FSDP1's are plain tensors.
  bool is_per_shard(const Clip& clip, Ordinal backward) const {
    const auto is_sharded = [&](ParameterId id) { return process_.parameters[id].is_sharded; };
    const auto gathers = [&](const Collective& call) {
      return process_.trace.text(call.purpose) == "weights" && process_.groups.at(call.group).size > 1;
    };
    const auto joins_shards = [&](const Collective& call) {
      return call.ordinal > backward && call.ordinal < clip.last && (call.flags & flag::kInBackward) == 0 &&
             (call.ordinal > clip.first || process_.code.has_file(call.stack, FrameRole::Fsdp));
    };
    return !process_.units.empty() && process_.units.begin()->second.kind == "FSDP1" &&
           std::ranges::all_of(clip.parameters, is_sharded) &&
           process_.code.has_file(clip.stack, FrameRole::ClippingByNorm) &&
           std::ranges::any_of(process_.collectives, gathers) &&
           std::ranges::none_of(process_.collectives, joins_shards);
  }

  const Process& process_;
  std::vector<Clip> clips_;
  std::vector<Ordinal> unscales_;
};

bool may_clip(const Process& process) {
  return process.code.native() != nullptr || process.code.has_any_frame(FrameRole::Clipping);
}

// With an infinite limit, the call only returns the norm.
bool only_measures(const Code& code, StackId stack) {
  const syntax::Expression line = code.code_at(stack);
  const syntax::Invocation* call = line.call({api::kClipGradNorm});
  if (call == nullptr || call->arguments.size() < 2) return false;
  const syntax::Expression& limit = call->arguments[1];
  const syntax::Invocation* cast = limit.call({api::kFloat});
  return limit.reads_attribute(api::kInfinity) || limit.reads_variable(api::kInfinity) ||
         (cast != nullptr && !cast->arguments.empty() && is_one_of(cast->arguments[0].literal, api::kInfinity));
}

}  // namespace

std::vector<Finding> find_idle_clipping(const Process& process) {
  if (process.steps.empty() || process.backwards.empty() || !may_clip(process)) return {};
  const auto beyond = std::ranges::find_if(process.steps, [&](const Step& step) {
    return step.step > kStepsOfClippingExamined || step.ordinal > process.backwards[0].begin + kMostEventsExamined;
  });
  const Clips clips(process, beyond != process.steps.end() ? beyond->ordinal : process.trace.end());
  std::map<StackId, std::vector<std::pair<const Clip*, std::optional<ClipFault>>>> by_line;
  std::vector<const Clip*> working;
  for (const Clip& clip : clips.all()) {
    const std::optional<ClipFault> fault = clips.fault_of(clip);
    by_line[process.code.location(clip.stack)].emplace_back(&clip, fault);
    if (!fault && !only_measures(process.code, clip.stack)) working.push_back(&clip);
  }
  std::vector<Finding> found;
  for (const auto& [line, calls] : by_line) {
    const auto& [clip, fault] = calls.back();
    const auto works = [](const auto& call) { return !call.second; };
    const auto covers = [idle = clip](const Clip* other) {
      return idle->parameters.empty() || other->parameters.empty() ||
             other->parameters.contains(*idle->parameters.begin());
    };
    // Beside a call that does clip, one that comes at another time is there for the norm that it returns.
    const bool is_for_norm =
        (fault == ClipFault::BeforeBackward || fault == ClipFault::AfterStep) && std::ranges::any_of(working, covers);
    if (calls.size() >= kFewestCalls && std::ranges::none_of(calls, works) && !is_for_norm &&
        !only_measures(process.code, clip->stack))
      found.push_back(describe(process, IdleClipping{*fault, clip->stack}));
  }
  return found;
}

}  // namespace gradblame
