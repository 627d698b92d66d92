#include "analyzer/model/process_builder.h"

#include <algorithm>
#include <set>

namespace gradblame {
namespace {

constexpr size_t kMaxStaleReads = 256;
constexpr uint64_t kMaxWorldSize = 1U << 20;

struct ListHash {
  size_t operator()(const ParameterList& list) const {
    return std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(list.data()), list.size() * sizeof(ParameterId)});
  }
};

int bounded(uint64_t number) { return static_cast<int>(std::min(number, kMaxWorldSize)); }

class Builder {
 public:
  explicit Builder(Process& process) : process_(process) {}

  void add(Ordinal ordinal, const Event& event) {
    ordinal_ = ordinal;
    switch (event.kind) {
      case Kind::Gradient:
        return add_gradient(event);
      case Kind::Marked:
        return add_mark(event);
      case Kind::BackwardBegin:
        return begin_backward(event);
      case Kind::BackwardEnd:
        return end_backward(event);
      case Kind::StaleRead:
        return add_stale_read(event);
      case Kind::RequiresGrad:
        return note_creation(event);
      case Kind::Module:
        return add_module(event);
      case Kind::Child:
      case Kind::Parameter:
      case Kind::Buffer:
        return add_member(event);
      case Kind::Optimizer:
      case Kind::Step:
        return add_optimizer_event(event);
      case Kind::Updated:
        return add_update(event);
      case Kind::World:
        return join_world(event);
      case Kind::Group:
        return add_group(event);
      case Kind::Payload:
        return set_payload(event);
      case Kind::Collective:
        return add_collective(event);
      case Kind::Wrap:
        return add_wrap(event);
      case Kind::Reducer:
        return add_reducer(event);
      case Kind::Armed:
        return arm(event);
      case Kind::Reduced:
        return finish_reduction(event);
      case Kind::Unit:
        return add_unit(event);
      case Kind::StandIn:
        return add_stand_in(event);
      default:
        return add_remark(event);
    }
  }

  void resume_after_gap(const trace::Tallies& tallies) {
    process_.has_gaps = true;
    close_backward();
    open_reductions_.clear();
    std::fill(unreduced_in_.begin(), unreduced_in_.end(), kNone);
    for (const auto& [lane, count] : tallies) {
      if (lane.first == Kind::BackwardBegin) process_.backward_count = count;
      if (lane.first == Kind::Collective) collective_counts_[lane.second] = count;
      if (lane.first == Kind::Step) process_.optimizers[lane.second].steps = count;
      if (lane.first == Kind::Step) process_.step_count = std::max(process_.step_count, count);
    }
  }

  void finish() {
    // Nothing says which ranks an unnamed subgroup joins, so it is compared with no other.
    for (auto& [id, group] : process_.groups) {
      if (group.size < process_.world_size && group.key.find('#') != std::string::npos)
        group.key += "@" + std::to_string(process_.rank);
    }
    close_backward();
    for (const auto& [reducer, open] : open_reductions_) process_.reductions[open.index].marked = intern(open.marked);
    if (process_.step_count > 0) return;
    for (size_t index = 0; index < process_.backwards.size(); ++index) process_.backwards[index].step = index + 1;
  }

 private:
  struct OpenReduction {
    size_t index = 0;
    ParameterList marked;
  };

  std::string_view text(uint64_t id) const { return process_.trace.text(id); }
  Ordinal back(uint64_t distance) const { return distance != 0 && distance < ordinal_ ? ordinal_ - distance : 0; }
  uint32_t current_backward() const {
    return in_backward_ ? static_cast<uint32_t>(process_.backwards.size() - 1) : kNone;
  }

  ListId intern(const ParameterList& list) {
    if (list.empty()) return 0;
    const auto [entry, is_new] = list_ids_.try_emplace(list, static_cast<ListId>(process_.lists.size()));
    if (is_new) process_.lists.push_back(list);
    return entry->second;
  }

  // A tensor that an optimizer or a reducer holds is a parameter, whether or not a module owns it.
  const Meaning& declare(TensorId tensor) {
    const auto [entry, is_new] = process_.meanings.try_emplace(tensor);
    if (!is_new) return entry->second;
    entry->second.parameters = {static_cast<ParameterId>(process_.parameters.size())};
    const auto created = created_at_.find(tensor);
    process_.parameters.push_back(
        {.tensor = tensor, .declared_at = created != created_at_.end() ? created->second : 0});
    unreduced_in_.push_back(kNone);
    reached_in_.push_back(kNone);
    return entry->second;
  }

  ParameterList declare_all(const std::vector<Operand>& operands, uint8_t required_flags = 0) {
    ParameterList found;
    for (const Operand& operand : operands) {
      if ((operand.flags & required_flags) != required_flags || operand.id == 0) continue;
      const Meaning& meaning = declare(operand.id);
      found.insert(found.end(), meaning.parameters.begin(), meaning.parameters.end());
    }
    return found;
  }

  void note_creation(const Event& event) {
    constexpr size_t kMostRemembered = 1U << 16;
    if (event.inputs.empty() || !event.inputs[0].has(Operand::kRequiresGrad)) return;
    if (created_at_.size() < kMostRemembered) created_at_.try_emplace(event.inputs[0].id, event.stack);
    const Code& code = process_.code;
    if (code.call(event.stack).file.ends_with("/nn/parameter.py") &&
        code.location(event.stack) == code.caller(event.stack)) {
      declare(event.inputs[0].id);
    }
  }

  void add_module(const Event& event) {
    process_.modules[event.subject].type = text(event.name);
    process_.modules[event.subject].built_at = event.stack;
  }

  void add_member(const Event& event) {
    auto& members = process_.modules[event.subject].members;
    const auto [slot, is_new] = slots_.try_emplace({event.subject, event.name}, members.size());
    if (!is_new) {
      members[slot->second].current = false;
      members[slot->second].replaced_at = event.stack;
    }
    if (event.kind != Kind::Child && (event.inputs.empty() || declare(event.inputs[0].id).parameters.empty())) {
      slots_.erase(slot);
      return;
    }
    slot->second = members.size();
    if (event.kind == Kind::Child) {
      members.push_back({text(event.name), static_cast<ModuleId>(event.value), true});
      return;
    }
    const ParameterId id = declare(event.inputs[0].id).parameters[0];
    members.push_back({text(event.name), id, false});
    Parameter& parameter = process_.parameters[id];
    if (parameter.module != 0) return;
    parameter.module = event.subject;
    parameter.shape = text(event.value);
    parameter.is_buffer = event.kind == Kind::Buffer;
    if (event.stack != 0) parameter.declared_at = event.stack;
  }

  void begin_backward(const Event& event) {
    if (event.has(flag::kInBackward)) return;
    close_backward();
    in_backward_ = true;
    ++process_.backward_count;
    process_.backwards.push_back(
        {.begin = ordinal_, .stack = event.stack, .flags = event.flags, .step = process_.step_count + 1});
    if (!event.has(flag::kReturnsGrads)) return;
    for (const Operand& requested : event.outputs) {
      if (const Meaning* meaning = process_.meaning(requested.id)) {
        reached_.insert(reached_.end(), meaning->parameters.begin(), meaning->parameters.end());
      }
    }
  }

  void add_gradient(const Event& event) {
    const Meaning* meaning = in_backward_ && !event.inputs.empty() ? process_.meaning(event.inputs[0].id) : nullptr;
    if (meaning == nullptr || meaning->parameters.size() != 1) return;
    const ParameterId id = meaning->parameters[0];
    Parameter& parameter = process_.parameters[id];
    // A flat parameter's gradient is zeros where a view got none, so only the views count.
    if (meaning->role == Meaning::Role::Shard && parameter.tensor != event.inputs[0].id) return;
    if (event.has(flag::kUndefined)) {
      undefined_.push_back(id);
      return;
    }
    const uint32_t backward = current_backward();
    unreduced_in_[id] = backward;
    if (std::exchange(reached_in_[id], backward) == backward) return;
    reached_.push_back(id);
    ++parameter.gradients;
    parameter.last_gradient = backward;
    if (parameter.first_gradient == kNone) parameter.first_gradient = backward;
  }

  void end_backward(const Event& event) {
    if (event.has(flag::kInBackward) || !in_backward_) return;
    Backward& backward = process_.backwards.back();
    backward.end = ordinal_;
    if (event.has(flag::kFailed)) {
      backward.flags |= flag::kFailed;
      backward.error = text(event.name);
      backward.failed_op = back(event.value);
      ParameterList behind;
      for (const Operand& leaf : event.inputs) {
        if (const Meaning* meaning = process_.meaning(leaf.id))
          behind.insert(behind.end(), meaning->parameters.begin(), meaning->parameters.end());
      }
      std::sort(behind.begin(), behind.end());
      backward.behind_failure = intern(behind);
    }
    close_backward();
  }

  void close_backward() {
    if (!std::exchange(in_backward_, false)) return;
    process_.backwards.back().reached = intern(reached_);
    process_.backwards.back().undefined = intern(undefined_);
    reached_.clear();
    undefined_.clear();
  }

  void add_stale_read(const Event& event) {
    const bool is_noticed = event.has(flag::kNoticed);
    if (!in_backward_ || (!is_noticed && process_.stale_reads.size() >= kMaxStaleReads)) return;
    const TensorId written =
        !event.outputs.empty() && process_.meaning(event.outputs[0].id) != nullptr ? event.outputs[0].id : 0;
    // FSDP frees the gathered weights after forward and fills them again for backward.
    if (!is_noticed && process_.code.is_inside(event.stack, "/distributed/fsdp/")) return;
    if (stale_lines_.insert({event.stack, event.name, written, is_noticed}).second) {
      process_.stale_reads.push_back({ordinal_, current_backward(), event});
    }
  }

  void add_optimizer_event(const Event& event) {
    Optimizer& optimizer = process_.optimizers[event.subject];
    optimizer.type = text(event.name);
    if (event.kind == Kind::Optimizer) optimizer.built_at = event.stack;
    ParameterList held, stand_ins, trainable, with_gradient, unreduced;
    Step step{.ordinal = ordinal_, .stack = event.stack, .optimizer = event.subject};
    for (const Operand& operand : event.inputs) {
      const Meaning& meaning = declare(operand.id);
      for (const ParameterId id : meaning.parameters) {
        const bool is_trained = !process_.parameters[id].is_sharded || meaning.role == Meaning::Role::Shard;
        (is_trained ? held : stand_ins).push_back(id);
        if (!is_trained || event.kind != Kind::Step) continue;
        if (operand.has(Operand::kRequiresGrad)) trainable.push_back(id);
        const uint32_t unreduced_in = std::exchange(unreduced_in_[id], kNone);
        if (!operand.has(Operand::kGradient)) continue;
        with_gradient.push_back(id);
        if (unreduced_in == kNone || process_.reducers.empty()) continue;
        unreduced.push_back(id);
        step.unreduced_backward = unreduced_in;
      }
    }
    optimizer.held = intern(held);
    optimizer.stand_ins = intern(stand_ins);
    if (event.kind != Kind::Step) return;
    step.step = ++optimizer.steps;
    step.trainable = intern(trainable);
    step.with_gradient = intern(with_gradient);
    step.unreduced = intern(unreduced);
    process_.step_count = std::max(process_.step_count, optimizer.steps);
    process_.steps.push_back(step);
  }

  void add_update(const Event& event) {
    const Meaning* meaning = event.inputs.empty() ? nullptr : process_.meaning(event.inputs[0].id);
    if (meaning != nullptr && meaning->role == Meaning::Role::Itself)
      process_.parameters[meaning->parameters[0]].updated = true;
  }

  void join_world(const Event& event) {
    process_.joined = world_is_declared_ = true;
    process_.rank = bounded(event.value);
    process_.world_size = bounded(event.other);
    ++worlds_;
  }

  // Names start again at "0" when a program destroys its groups and makes new ones.
  void add_group(const Event& event) {
    std::string key = std::to_string(worlds_) + "/" + std::string(text(event.name)) + "/" + std::to_string(event.other);
    // A C++ program need not name its groups. They are then paired in the order of their first use.
    if (event.name == 0) key += "#" + std::to_string(++unnamed_groups_[key]);
    process_.groups[event.subject] = {key, bounded(event.value), bounded(event.other)};
    if (world_is_declared_ || (process_.joined && bounded(event.other) <= process_.world_size)) return;
    process_.joined = true;
    process_.rank = bounded(event.value);
    process_.world_size = bounded(event.other);
  }

  void set_payload(const Event& event) {
    purpose_ = event.name;
    payload_ = intern(declare_all(event.inputs));
  }

  void add_collective(const Event& event) {
    if (!process_.groups.contains(event.subject)) return;
    Collective collective{.ordinal = ordinal_,
                          .number = collective_counts_[event.subject]++,
                          .bytes = event.value,
                          .group = event.subject,
                          .flags = event.flags,
                          .step = static_cast<uint32_t>(process_.step_count + 1),
                          .forwards = static_cast<uint32_t>(process_.reductions.size()),
                          .stack = event.stack,
                          .op = event.name,
                          .purpose = purpose_,
                          .payload = payload_,
                          .peer = bounded(event.other) - 1};
    const Meaning* direct = payload_ == 0 && event.inputs.size() == 1 ? process_.meaning(event.inputs[0].id) : nullptr;
    if (direct != nullptr && event.inputs[0].has(Operand::kGradient)) collective.payload = intern(direct->parameters);
    process_.collectives.push_back(collective);
  }

  void add_wrap(const Event& event) {
    Wrap wrap{.ordinal = ordinal_,
              .stack = event.stack,
              .kind = text(event.name),
              .wrapper = event.subject,
              .module = static_cast<ModuleId>(event.value),
              .parameters = declare_all(event.inputs)};
    wrap.buffers = declare_all(event.outputs);
    for (const Operand& operand : event.inputs) {
      const ParameterList& meant = declare(operand.id).parameters;
      if (!operand.has(Operand::kRequiresGrad)) wrap.frozen.insert(wrap.frozen.end(), meant.begin(), meant.end());
    }
    if (wrap.wrapper != 0) process_.modules[wrap.wrapper].is_wrapper = true;
    if (wrap.wrapper != 0 || wrap.kind == "DDP") {  // A C++ program has a reducer and no wrapper.
      for (const ParameterId id : wrap.parameters)
        process_.parameters[id].wrap = static_cast<uint32_t>(process_.wraps.size());
    }
    process_.wraps.push_back(std::move(wrap));
  }

  void add_reducer(const Event& event) {
    process_.reducers[event.subject] = {event.stack, static_cast<uint32_t>(event.value), declare_all(event.inputs)};
    if (!process_.wraps.empty() && process_.wraps.back().reducer == 0) process_.wraps.back().reducer = event.subject;
  }

  void close_reduction(uint32_t reducer) {
    const auto open = open_reductions_.find(reducer);
    if (open == open_reductions_.end()) return;
    process_.reductions[open->second.index].marked = intern(open->second.marked);
    open_reductions_.erase(open);
  }

  void arm(const Event& event) {
    if (!process_.reducers.contains(event.subject)) return;
    close_reduction(event.subject);
    open_reductions_[event.subject].index = process_.reductions.size();
    process_.reductions.push_back(
        {.reducer = event.subject, .armed = ordinal_, .armed_at = event.stack, .flags = event.flags});
  }

  void add_mark(const Event& event) {
    const auto open = open_reductions_.find(event.subject);
    const Meaning* meaning = event.inputs.empty() ? nullptr : process_.meaning(event.inputs[0].id);
    if (open == open_reductions_.end() || !in_backward_ || meaning == nullptr || meaning->parameters.empty()) return;
    Reduction& reduction = process_.reductions[open->second.index];
    reduction.last_backward = current_backward();
    if (reduction.first_backward == kNone) reduction.first_backward = reduction.last_backward;
    open->second.marked.push_back(meaning->parameters[0]);
  }

  void finish_reduction(const Event& event) {
    if (!process_.reducers.contains(event.subject)) return;
    for (const ParameterId id : process_.reducers[event.subject].parameters) unreduced_in_[id] = kNone;
    if (const auto open = open_reductions_.find(event.subject); open != open_reductions_.end()) {
      Reduction& reduction = process_.reductions[open->second.index];
      reduction.finished = true;
      if (reduction.first_backward == kNone) reduction.first_backward = reduction.last_backward = current_backward();
    }
    close_reduction(event.subject);
  }

  void add_unit(const Event& event) {
    Unit& unit = process_.units[event.subject] = {text(event.name), static_cast<ModuleId>(event.value), event.stack,
                                                  declare_all(event.inputs)};
    for (const ParameterId id : unit.parameters) process_.parameters[id].is_sharded = true;
  }

  // Stand-ins that last only a step are ValueGraph's business.
  void add_stand_in(const Event& event) {
    if (event.inputs.empty() || !event.inputs[0].has(Operand::kLasting)) return;
    const bool is_shard = event.value == static_cast<uint64_t>(trace::StandInRole::Shard);
    ParameterList parameters = declare_all(event.outputs);
    if (parameters.empty()) return;
    process_.meanings[event.inputs[0].id] = {std::move(parameters),
                                             is_shard ? Meaning::Role::Shard : Meaning::Role::Gathered};
  }

  void add_remark(const Event& event) {
    if (event.kind == Kind::Failure)
      process_.failures.push_back({ordinal_, event.stack, text(event.name), event.has(flag::kUncaught)});
    if (event.kind == Kind::Exit) process_.exited = true;
    if (event.kind == Kind::Unobserved) process_.unobserved.try_emplace(text(event.name), event.stack);
    if (event.kind == Kind::Label) process_.labels.push_back(ordinal_);
    if (event.kind == Kind::Op && event.has(flag::kFailed)) process_.last_failed_op = ordinal_;
    if (event.kind == Kind::Op && text(event.name) == "aten::_amp_update_scale_") ++process_.scaler_updates;
  }

  Process& process_;
  Ordinal ordinal_ = 0;
  std::unordered_map<ParameterList, ListId, ListHash> list_ids_;
  std::unordered_map<TensorId, StackId> created_at_;
  std::map<std::pair<ModuleId, trace::StringId>, size_t> slots_;

  bool in_backward_ = false;
  ParameterList reached_, undefined_;
  std::vector<uint32_t> reached_in_, unreduced_in_;  // By parameter, the index of a backward.
  std::set<std::tuple<StackId, trace::StringId, TensorId, bool>> stale_lines_;

  bool world_is_declared_ = false;
  int worlds_ = 0;
  std::map<std::string, int> unnamed_groups_;
  std::map<uint32_t, uint64_t> collective_counts_;
  std::map<uint32_t, OpenReduction> open_reductions_;
  trace::StringId purpose_ = 0;
  ListId payload_ = 0;
};

}  // namespace

void build_from_landmarks(Process& process) {
  Builder builder(process);
  process.trace.visit_landmarks([&](Ordinal ordinal, const Event& event) { builder.add(ordinal, event); },
                                [&](const trace::Tallies& tallies) { builder.resume_after_gap(tallies); });
  builder.finish();
}

}  // namespace gradblame
