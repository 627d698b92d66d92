#include "analyzer/graph/value_graph.h"

#include <algorithm>

#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr Ordinal kWholeRunUpTo = 300'000;
constexpr Ordinal kLongestContext = 1'000'000, kLongestStretch = 6'000'000;
constexpr size_t kBackwardsOfContext = 6;

// Grad mode is off in a Function's forward anyway, so a no_grad block that stands there changes nothing.
bool is_functions_own_block(const Code& code, StackId block) {
  const Call opener = code.call(code.skip(block, FrameRole::GradMode));
  const StackId caller = code.skip(code.caller(opener.stack), FrameRole::Autocast);
  if (code.call(caller).is(FrameRole::FunctionApply)) return true;
  // In newer versions of torch, `apply` has no frame.
  if (opener.module != 0) return false;
  return opener.origin == Origin::Torch ? opener.is(FrameRole::Forward)
                                        : code.code_at(caller).call({api::kApply}) != nullptr;
}

// FSDP's and nn.DataParallel's copies stand in for the parameters, so making them is no read.
bool is_wrappers_copy(const Process& process, const Event& event) {
  const Code& code = process.code;
  if (event.kind == Kind::Function || event.has(flag::kInFunction))
    return process.has_replicas && code.has_frame(event.stack, FrameRole::Replication);
  if (process.units.empty() || !code.is_inside(event.stack, FrameRole::Fsdp)) return false;
  const bool casts_input = !event.has(flag::kGradOff) && ops::has(process.trace.text(event.name), ops::Converts) &&
                           !code.is_inside(event.stack, FrameRole::FsdpParameter);
  return !casts_input;
}

}  // namespace

bool is_in_forward(const Code& code, const ValueNode& node) {
  return (node.flags & flag::kInFunction) != 0 || is_in_forward(code, node.stack);
}

bool is_reentrant_checkpoint(const ValueNode& node) {
  return node.kind == Kind::Function && node.has(ops::ReentrantCheckpoint);
}

ValueGraph::ValueGraph(const Process& process, Ordinal first, Ordinal last, Follows follows)
    : process_(&process), follows_(follows) {
  if (last > first && last - first > kLongestStretch) first = last - kLongestStretch;
  process.trace.visit(first, last, [&](Ordinal ordinal, const Event& event) { add(ordinal, event); });
}

ValueGraph ValueGraph::leading_to(const Process& process, size_t index, Ordinal older, Follows follows) {
  const Backward& backward = process.backwards[index];
  const auto start_of = [&](size_t forward) { return forward == 0 ? 1 : process.backwards[forward - 1].begin; };
  const auto is_near = [&](size_t forward) {
    return index - forward < kBackwardsOfContext && backward.begin - start_of(forward) < kLongestContext;
  };
  size_t first = backward.begin < kWholeRunUpTo ? 0 : index;
  while (first > 0 && (is_near(first - 1) || (older != 0 && start_of(first) > older))) --first;
  return {process, start_of(first), backward.end != 0 ? backward.end : process.trace.end(), follows};
}

ValueGraph::Tensor& ValueGraph::tensor(TensorId id) {
  const auto [entry, is_new] = tensors_.try_emplace(id);
  if (is_new) {
    entry->second.base = id;
    const Meaning* meaning = process_->meaning(id);
    if (meaning != nullptr && meaning->parameters.size() == 1 &&
        !process_->parameters[meaning->parameters[0]].is_buffer) {
      entry->second.parameter = meaning->parameters[0];
    }
  }
  return entry->second;
}

void ValueGraph::add(Ordinal ordinal, const Event& event) {
  if (event.kind == Kind::Adopted) return adopt(ordinal, event);
  if (event.kind == Kind::StandIn && !event.inputs.empty() && event.outputs.size() == 1) {
    const ParameterId parameter = tensor(event.outputs[0].id).parameter;
    tensor(event.inputs[0].id) = {.base = event.inputs[0].id, .parameter = parameter};
  }
  if (event.kind != Kind::Op && event.kind != Kind::Function && event.kind != Kind::Collective &&
      event.kind != Kind::BackwardBegin)
    return;
  if (is_wrappers_copy(*process_, event)) return;
  if (event.inputs.size() != event.outputs.size() || !ops::has(process_->trace.text(event.name), ops::MapsEachOperand))
    return add_node(ordinal, event);
  Event part = event;
  for (size_t index = 0; index < event.inputs.size(); ++index) {
    part.inputs = {event.inputs[index]};
    part.outputs = {event.outputs[index]};
    add_node(ordinal, part);
  }
}

void ValueGraph::add_node(Ordinal ordinal, const Event& event) {
  ValueNode node{.ordinal = ordinal,
                 .name = short_op_name(process_->trace.text(event.name)),
                 .kind = event.kind,
                 .flags = event.flags,
                 .stack = event.stack,
                 .first_edge = static_cast<uint32_t>(edges_.size())};
  if (event.kind == Kind::Op || event.kind == Kind::Function) node.grad_off_at = static_cast<StackId>(event.value);
  if (event.kind == Kind::Op && event.other != 0 && event.other < ordinal) node.derives = ordinal - event.other;
  if (node.grad_off_at != 0 && event.has(flag::kInFunction) && is_functions_own_block(process_->code, node.grad_off_at))
    node.grad_off_at = 0;
  if (node.has(ops::ChecksShallowCopy) && process_->code.location(node.stack) == node.stack) node.name = ops::kSetData;
  if (!wrapping_functions_.empty()) claim_wrapper(event);
  for (const Operand& operand : event.inputs) add_edges(operand, &operand == event.inputs.data(), node);
  const auto tracked = [](const Operand& operand) { return operand.has(Operand::kRequiresGrad); };
  node.tracks_gradient = std::any_of(event.outputs.begin(), event.outputs.end(), tracked);
  node.barrier = barrier_of(node, event);
  const auto id = static_cast<NodeId>(nodes_.size());
  nodes_.push_back(node);
  if (event.kind == Kind::Function) close_function(id, event);
  nodes_[id].edge_count = static_cast<uint32_t>(edges_.size()) - node.first_edge;
  if (event.kind != Kind::BackwardBegin) assign_outputs(id, event);
  if (event.kind == Kind::Function && !event.has(flag::kInFunction)) claim_outputs(id);
}

void ValueGraph::add_edges(const Operand& operand, bool is_first, const ValueNode& node) {
  const bool keeps_history = follows_ == Follows::History && operand.has(Operand::kWritten);
  if (node.kind == Kind::Op && !keeps_history && ops::ignores_values(node.name, is_first)) return;
  const Tensor read = tensor(operand.id);
  if (operand.has(Operand::kGradient) || read.parameter != kNone) {
    edges_.push_back({kNone, read.parameter, operand.id, operand.flags});
    // `weight.data.copy_(f(other))` and `Parameter(f(other))` make a parameter carry another's values.
    const NodeId source = read.last_write != kNone ? read.last_write : read.maker;
    if (!operand.has(Operand::kGradient) && source != kNone && brings_other_values(source, read.parameter))
      edges_.push_back({source, kNone, operand.id, Operand::kFloating});
    return;
  }
  edges_.push_back({read.value, kNone, operand.id, operand.flags});
  const NodeId write = tensor(read.base).last_write;
  if (write != kNone && (read.value == kNone || write > read.value))
    edges_.push_back({write, kNone, operand.id, operand.flags});
}

// Not an initialiser, DDP's broadcast, an average or a mask, which all leave a parameter what it was.
bool ValueGraph::brings_other_values(NodeId write, ParameterId parameter) const {
  const ValueNode& node = nodes_[write];
  const auto read = inputs(write);
  const auto is_computed = [](const ValueEdge& edge) { return edge.from != kNone && edge.requires_grad(); };
  if (std::any_of(read.begin(), read.end(), is_computed)) return true;
  if (process_->code.location(node.stack) != node.stack) return false;
  return process_->parameters[parameter].gradients == 0 ? node.has(ops::CopiesInto)
                                                        : is_in_forward(process_->code, node);
}

Barrier ValueGraph::barrier_of(const ValueNode& node, const Event& event) const {
  if (node.kind == Kind::BackwardBegin) return Barrier::None;
  if (node.kind == Kind::Op && node.has(ops::LeavesTorch)) return Barrier::Exit;
  if (node.has(ops::ReturnsGradients)) return Barrier::Detach;
  if (node.has(ops::Detaches)) {
    // torch.tensor(numbers) ends with a detach_ of what never had a history.
    if (node.has(ops::DetachesInPlace) && !nodes_.empty() && nodes_.back().has(ops::WrapsNumbers)) return Barrier::None;
    // A checkpoint detaches its inputs to recompute, and hands their gradients on itself.
    return process_->code.is_inside(node.stack, FrameRole::Checkpoint) ? Barrier::None : Barrier::Detach;
  }
  const auto writes_data = [&](const Operand& input) { return input.has(Operand::kWritten) && is_data(input.id); };
  if (node.has(ops::GivesData) || node.has(ops::SharesMemory) || node.has(ops::SetsData)) return Barrier::Data;
  if (node.kind == Kind::Op && std::any_of(event.inputs.begin(), event.inputs.end(), writes_data)) return Barrier::Data;
  // A collective has no derivative whether grad mode is on or off.
  if (node.kind == Kind::Collective)
    return event.has(flag::kInFunction) ? Barrier::InsideFunction : Barrier::Collective;
  if (event.has(flag::kGradOff) && (!event.has(flag::kInFunction) || node.grad_off_at != 0)) return Barrier::GradOff;
  if (node.kind == Kind::Function) return Barrier::None;
  const auto floating = [](const Operand& operand) { return operand.has(Operand::kFloating); };
  if (std::none_of(event.outputs.begin(), event.outputs.end(), floating) &&
      (!event.outputs.empty() || node.has(ops::TestsTruth))) {
    return Barrier::NoDerivative;
  }
  return event.has(flag::kInFunction) && event.has(flag::kGradOff) ? Barrier::InsideFunction : Barrier::None;
}

void ValueGraph::assign_outputs(NodeId id, const Event& event) {
  const auto write = [&](const Operand& operand) {
    if (operand.has(Operand::kGradient)) return;
    tensor(operand.id).value = id;
    tensor(tensor(operand.id).base).last_write = id;
  };
  for (const Operand& input : event.inputs) {
    if (input.has(Operand::kWritten)) write(input);
  }
  if (nodes_[id].has(ops::SetsData) && !event.inputs.empty() && !event.inputs[0].has(Operand::kGradient))
    tensor(tensor(event.inputs[0].id).base).last_write = id;
  for (const Operand& output : event.outputs) {
    const bool is_input = std::any_of(event.inputs.begin(), event.inputs.end(),
                                      [&](const Operand& input) { return input.id == output.id; });
    if (event.kind == Kind::Collective) {
      write(output);
    } else if (!is_input) {
      const TensorId base =
          output.has(Operand::kAlias) && !event.inputs.empty() && !event.inputs[0].has(Operand::kGradient)
              ? tensor(event.inputs[0].id).base
              : output.id;
      Tensor& made = tensor(output.id);
      made.maker = made.value = id;
      if (event.has(flag::kInFunction)) made_in_function_.push_back(output.id);
      made.base = made.parameter == kNone ? base : output.id;
      made.is_data = made.base != output.id && (nodes_[id].has(ops::GivesData) || is_data(event.inputs[0].id));
    } else if (nodes_[id].has(ops::DetachesInPlace)) {
      tensor(output.id).value = id;
    }
  }
}

// Gradient passes through a Function as a whole. But where its inside is known to be what backward differentiates
// (a checkpoint; torch's own pass-through Functions), the inside is more exact, and a cut can lie there.
void ValueGraph::close_function(NodeId id, const Event& event) {
  const NodeId first =
      event.other == 0 || event.other >= nodes_[id].ordinal ? id : first_node_from(nodes_[id].ordinal - event.other);
  const bool has_live_input = std::any_of(event.inputs.begin(), event.inputs.end(),
                                          [](const Operand& input) { return input.has(Operand::kRequiresGrad); });
  const bool passes_through = nodes_[id].has(ops::PassesGradientThrough);
  const bool is_open =
      has_live_input && nodes_[id].barrier == Barrier::None && (passes_through || is_reentrant_checkpoint(nodes_[id]));
  for (NodeId inner = first; inner < id; ++inner) {
    nodes_[inner].function = id;
    const bool is_hidden = !is_open && nodes_[id].barrier == Barrier::None && nodes_[inner].barrier == Barrier::GradOff;
    if (is_hidden) nodes_[inner].barrier = Barrier::InsideFunction;
    if (is_open && nodes_[inner].barrier == Barrier::InsideFunction) nodes_[inner].barrier = Barrier::None;
    if (is_open) nodes_[inner].flags |= kInOpenFunction;
  }
  if (nodes_[id].has(ops::CompiledRegion)) last_compiled_ = id;
  if (is_open) {
    nodes_[id].flags |= kInOpenFunction;
    return;
  }
  // What it read without being given it (a module's own weights) also shapes its outputs.
  for (NodeId inner = first; inner < id; ++inner) {
    const auto from_outside = [&](const ValueEdge& edge) {
      return edge.parameter != kNone || (edge.from != kNone && edge.from < first);
    };
    const auto read = inputs(inner);
    if (std::any_of(read.begin(), read.end(), from_outside)) edges_.push_back({inner, kNone, 0, Operand::kFloating});
  }
}

// A Function that runs without a graph leaves no node by which to know its outputs, and its kernel may hide its work.
void ValueGraph::claim_outputs(NodeId function) {
  const ValueNode& node = nodes_[function];
  const auto read = inputs(function);
  const bool has_node =
      node.barrier == Barrier::None &&
      std::any_of(read.begin(), read.end(), [](const ValueEdge& edge) { return edge.requires_grad(); });
  if (!has_node && !is_reentrant_checkpoint(node)) {
    for (const TensorId made : made_in_function_) tensor(made).value = function;
    if (node.has(ops::MakesDTensor)) wrapping_functions_.push_back(function);
  }
  made_in_function_.clear();
}

void ValueGraph::claim_wrapper(const Event& event) {
  // Without a graph, to_local() is no Function, and its result is first seen inside the next from_local().
  if (event.has(flag::kInFunction) && !ops::has(process_->trace.text(event.name), ops::ViewsAs)) return;
  for (const Operand& input : event.inputs) {
    if (wrapping_functions_.empty() || input.has(Operand::kLasting) || tensors_.contains(input.id)) continue;
    tensor(input.id).maker = tensor(input.id).value = wrapping_functions_.back();
    wrapping_functions_.pop_back();
  }
}

void ValueGraph::adopt(Ordinal ordinal, const Event& event) {
  if (event.outputs.empty()) return;
  Tensor& adopted = tensor(event.outputs[0].id);
  NodeId maker = event.value != 0 && event.value < ordinal ? node_at(ordinal - event.value) : kNone;
  // Compiling moves the counter by which the recorder finds a node's op.
  if (maker == kNone) maker = adopted.value != kNone ? nodes_[adopted.value].function : last_compiled_;
  if (maker == kNone) return;
  // Which result of a compiled region it is, is not known. The last that has a gradient is the likeliest.
  for (NodeId op = maker; nodes_[maker].ends_region() && op-- > 0 && nodes_[op].is_compiled();) {
    if (nodes_[op].tracks_gradient) maker = op;
  }
  if (adopted.value != kNone && (nodes_[maker].kind != Kind::Function || (nodes_[maker].flags & kInOpenFunction) != 0))
    return;
  adopted.value = maker;
  if (adopted.maker == kNone || adopted.maker > maker || nodes_[adopted.maker].function == maker) adopted.maker = maker;
  nodes_[maker].tracks_gradient = true;
}

NodeId ValueGraph::first_node_from(Ordinal ordinal) const {
  const auto found =
      std::partition_point(nodes_.begin(), nodes_.end(), [&](const ValueNode& node) { return node.ordinal < ordinal; });
  return static_cast<NodeId>(found - nodes_.begin());
}

NodeId ValueGraph::node_at(Ordinal ordinal) const {
  const NodeId id = first_node_from(ordinal);
  return id < nodes_.size() && nodes_[id].ordinal == ordinal ? id : kNone;
}

NodeId ValueGraph::maker_of(TensorId id) const {
  const auto found = tensors_.find(id);
  return found == tensors_.end() ? kNone : found->second.maker;
}

TensorId ValueGraph::base_of(TensorId id) const {
  const auto found = tensors_.find(id);
  return found == tensors_.end() ? id : found->second.base;
}

bool ValueGraph::is_data(TensorId id) const {
  const auto found = tensors_.find(id);
  return found != tensors_.end() && found->second.is_data;
}

std::vector<NodeId> ValueGraph::losses(const Backward& backward) const {
  const NodeId loss = node_at(backward.begin);
  return loss == kNone ? std::vector<NodeId>() : std::vector{loss};
}

bool ValueGraph::carries(NodeId consumer, const ValueEdge& edge) const {
  const ValueNode& node = nodes_[consumer];
  if (edge.is_gradient()) return false;
  // A write that autograd does not see leaves the tensor's history as it was.
  const bool keeps_history = (edge.written() && node.barrier == Barrier::GradOff) ||
                             (node.barrier == Barrier::Collective && node.tracks_gradient);
  if (node.barrier != Barrier::None && !keeps_history) return false;
  // Inside an open Function no tensor says that it requires grad.
  const bool from_inside = edge.from != kNone && nodes_[edge.from].barrier == Barrier::None &&
                           (nodes_[edge.from].flags & kInOpenFunction) != 0;
  return edge.requires_grad() || (from_inside && edge.floating() && (node.flags & kInOpenFunction) != 0);
}

std::vector<bool> ValueGraph::ancestors(const std::vector<NodeId>& from, bool carrying_only) const {
  std::vector<bool> marked(nodes_.size());
  for (const NodeId id : from) marked[id] = true;
  for (auto id = static_cast<NodeId>(nodes_.size()); id-- > 0;) {
    if (!marked[id]) continue;
    for (const ValueEdge& edge : inputs(id)) {
      if (edge.from != kNone && (!carrying_only || carries(id, edge))) marked[edge.from] = true;
    }
  }
  return marked;
}

Ordinal ValueGraph::forward_start(size_t index) const {
  const std::vector<bool> live = ancestors(losses(process_->backwards[index]), true);
  const auto earliest = std::find(live.begin(), live.end(), true);
  const Ordinal first = earliest == live.end() ? process_->backwards[index].begin
                                               : nodes_[static_cast<size_t>(earliest - live.begin())].ordinal;
  while (index > 0 && (process_->backwards[index - 1].begin > first || !process_->backwards[index - 1].accumulates()))
    --index;
  return process_->after_backwards(index);
}

}  // namespace gradblame
