// One process's run, built from the landmarks of its trace. Ops are not here: ValueGraph expands them on demand.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "analyzer/lore/api.h"
#include "analyzer/model/folded.h"
#include "analyzer/model/history.h"
#include "analyzer/stacks/code.h"

namespace gradblame {

using ParameterId = uint32_t;  // Index into Process::parameters.
using ParameterList = std::vector<ParameterId>;
using trace::Life;
using ListId = uint32_t;  // Steps repeat, so lists of parameters are interned. 0 is the empty list.

inline bool has_parameter(const ParameterList& list, ParameterId id) {
  return std::ranges::find(list, id) != list.end();
}

// A buffer is kept as a Parameter too, for its name.
struct Parameter {
  TensorId tensor = 0;
  std::string name{};
  std::vector<std::string> aliases{};  // The other names of a tied weight.
  std::string_view shape{};
  ModuleId module = 0;
  StackId declared_at = 0;
  size_t declared_after_optimizers = 0;  // How many had been built by then.
  uint64_t declared_after_steps = 0;
  bool is_buffer = false;
  bool is_sharded = false, is_under_fsdp2 = false;
  bool is_zero_filled = false;  // Its .grad was once zeros that stood for no gradient.
  bool updated = false;         // Something wrote it after it got a gradient.
  bool replaced = false;        // Its module, or its place in it, now holds another.
  StackId replaced_at = 0;
  uint32_t wrap = kNone;  // The DDP wrapper whose module owns it.
  uint64_t gradients = 0;
  uint64_t clearings = 0;  // How often a gradient arrived after the earlier ones were set to None.
  uint32_t first_gradient = kNone, last_gradient = kNone;  // Indices into backwards.
  ParameterValues values{};
  History history{};

  // The program took it out of its model before anything could train it.
  bool is_dropped() const { return replaced && gradients == 0 && history.arrived.no == 0 && wrap == kNone; }
  bool is_matrix() const { return shape.find(',') != std::string_view::npos; }  // Or has more dimensions still.
  bool is_narrow() const { return (values.first_classes & (Operand::kHalf | Operand::kBFloat)) != 0; }

  static constexpr std::tuple kCounters{&Parameter::gradients, &Parameter::clearings, &Parameter::last_gradient,
                                        &Parameter::history};
  bool operator==(const Parameter&) const = default;
};

// A tensor that gets gradients, and that no module, optimizer or reducer holds.
struct LooseLeaf {
  uint32_t first_gradient = kNone, second_gradient = kNone, last_gradient = kNone;  // Indices into backwards.
  uint64_t gradients = 0;
  bool updated = false;

  static constexpr std::tuple kCounters{&LooseLeaf::last_gradient, &LooseLeaf::gradients};
  bool operator==(const LooseLeaf&) const = default;
};

struct Module {
  struct Member {
    std::string_view name;
    uint32_t id = 0;  // A ModuleId or a ParameterId.
    bool is_child = false;
    bool current = true;
    StackId replaced_at = 0;
  };
  std::string_view type{};
  StackId built_at = 0;
  std::vector<Member> members{};
  bool is_wrapper = false;
  ModuleId parent = 0;
  std::string path{};
  std::string stem{};  // Of a root whose parameters' names need one: "Net@train.py:32".
};

// One call of backward() or grad(), with the backwards nested in it.
struct Backward {
  Ordinal begin = 0, end = 0;  // `end` is 0 if it never returned.
  StackId stack = 0;
  uint32_t flags = 0;
  uint64_t step = 0;
  uint32_t index = 0, accumulating_before = 0;  // Its place in Process::backwards, and among those that accumulate.
  ListId reached = 0;                           // In the order that the gradients arrived.
  ListId continued = 0;                         // Reached on top of a .grad that an earlier backward had left.
  ListId undefined = 0;                         // Reached with None.
  std::string_view error{};
  Ordinal failed_op = 0;
  ListId behind_failure = 0;
  uint16_t loss_classes = 0;   // 0 if it was finite.
  ListId non_finite = 0;       // Reached with NaN or Inf.
  Turned turned{};             // For the first of those.
  Ordinal values_told_by = 0;  // A device's readings up to its end lie before this; 0 if some are missing.
  uint64_t work_before = 0;    // The events since the backward before it, less those that only some steps have.
  bool is_compiled = false;    // Compiled autograd ran it, so that only its results were seen.
  bool reaches_input = false;  // It gave a gradient to a leaf that is no parameter.

  bool is_non_finite() const { return loss_classes != 0 || non_finite != 0; }
  bool failed() const { return (flags & flag::kFailed) != 0; }
  bool completed() const { return end != 0 && !failed(); }
  bool has_ops() const { return (flags & flag::kLight) == 0; }  // Those since the backward before it.
  bool has_all_values() const { return has_ops() && (flags & flag::kUnreadResult) == 0; }
  bool accumulates() const { return (flags & flag::kReturnsGrads) == 0; }

  static constexpr std::tuple kCounters{
      &Backward::begin,     &Backward::end,           &Backward::step, &Backward::index, &Backward::accumulating_before,
      &Backward::failed_op, &Backward::values_told_by};
  void operator&() const = delete;
  bool operator==(const Backward&) const = default;
};

// How many edges of earlier steps' graphs still led to one parameter.
struct OldGraphs {
  uint64_t step = 0, edges = 0;

  static constexpr std::tuple kCounters{&OldGraphs::step};
  bool operator==(const OldGraphs&) const = default;
};

// Graphs that piled up between two backwards, or without any: those of the ops that read one leaf.
struct GraphPile {
  Ordinal ordinal = 0;  // Just before one of those ops.
  StackId stack = 0;
  TensorId leaf = 0;
  uint64_t graphs = 0;
  size_t next_backward = 0;  // An index into backwards, or their number.
  bool was_dropped = false;  // While the reads went on.

  static constexpr uint64_t kFewestInInference = 32;
  bool is_growing() const { return !was_dropped && graphs >= kFewestInInference; }
};

struct Optimizer {
  std::string_view type{};
  Ordinal built = 0;
  StackId built_at = 0;           // 0 if that was before recording began.
  StackId scheduled_at = 0;       // Where its last schedule of rates was built.
  uint32_t backwards_before = 0;  // It was built.
  size_t order = 0;               // From 1.
  uint64_t steps = 0;
  Trend rate{};  // Of its highest, while that was not zero.
  ListId held = 0;
  ListId stand_ins = 0;  // Parameters that it holds through an object which FSDP does not train.

  static constexpr std::tuple kCounters{&Optimizer::steps};
  bool operator==(const Optimizer&) const = default;
};

struct Step {
  Ordinal ordinal = 0;
  StackId stack = 0;
  uint32_t optimizer = 0;
  uint32_t number = 0;  // Among its optimizer's, from 1.
  uint64_t step = 0;
  ListId trainable = 0, with_gradient = 0;
  ListId unreduced = 0;  // Under DDP, and holding a gradient that no reducer averaged.
  uint32_t unreduced_backward = kNone;
  bool has_rate = false;  // Other than zero, for some parameter with a gradient.

  static constexpr std::tuple kCounters{&Step::ordinal, &Step::number, &Step::step, &Step::unreduced_backward};
  void operator&() const = delete;
  bool operator==(const Step&) const = default;
};

// A backward whose gradients were far larger than usual.
struct Surge {
  uint32_t backward = 0;
  uint32_t factor = 0;
  ParameterId onset = kNone;  // The first, from the loss backwards, whose gradient was.
};

// The kinds of Wrap and Unit, as a trace spells them.
inline constexpr std::string_view kDdp = "DDP", kFsdp1 = "FSDP1", kFsdp2 = "FSDP2";

struct Wrap {
  Ordinal ordinal = 0;
  StackId stack = 0;
  std::string_view kind;
  ModuleId wrapper = 0, module = 0;
  ParameterList parameters{}, frozen{}, buffers{};
  uint32_t reducer = 0;

  bool is_earlier() const { return stack == 0; }  // It was built before recording began.
};

struct Reducer {
  StackId built_at = 0;
  uint32_t group = 0;
  ParameterList parameters{};
};

// From a reducer's being armed until it finishes or is armed again.
struct Reduction {
  uint32_t reducer = 0;
  Ordinal armed = 0;
  uint32_t flags = 0;
  uint32_t first_backward = kNone, last_backward = kNone;  // Those that marked a parameter.
  ListId marked = 0;
  bool finished = false;

  static constexpr std::tuple kCounters{&Reduction::armed, &Reduction::first_backward, &Reduction::last_backward};
  void operator&() const = delete;
  bool operator==(const Reduction&) const = default;
};

struct Group {
  std::string key{};  // The same on every member.
  int rank = 0, size = 0;
  uint64_t members = 0;  // A digest, if they are known.
};

struct Collective {
  Ordinal ordinal = 0;
  uint64_t work_before = 0;  // The events before it, less the landmarks whose place depends on a device's pace.
  uint64_t number = 0;       // Among the group's calls, from 0.
  uint64_t bytes = 0;
  uint32_t group = 0, flags = 0, step = 0, forwards = 0;
  StackId stack = 0;
  trace::StringId op = 0, purpose = 0;  // The purpose is "gradients" or "weights", where DDP or FSDP said so.
  trace::StringId layout = 0;           // "Float[4, 8]"
  ListId payload = 0;
  int peer = -1;  // Or the root.

  static constexpr std::tuple kCounters{&Collective::ordinal, &Collective::work_before, &Collective::number,
                                        &Collective::step, &Collective::forwards};
  void operator&() const = delete;
  bool operator==(const Collective&) const = default;
};

struct StaleRead {
  Ordinal ordinal = 0;
  uint32_t backward = kNone;
  Event event{};
};

struct Unit {
  std::string_view kind{};
  ModuleId module = 0;
  StackId built_at = 0;
  ParameterList parameters{};
};

struct Failure {
  Ordinal ordinal = 0;
  StackId stack = 0;
  std::string_view message;
  bool uncaught = false, ended_thread = false;

  bool is_interrupt() const { return message.starts_with(api::kKeyboardInterrupt); }
};

// `run --steps` ends a program after enough steps, or after waiting in vain for one.
enum class EndedBy : uint8_t { Itself, Steps, Waiting };

// What a tensor is to the user's parameters.
struct Meaning {
  enum class Role : uint8_t { Itself, Shard, Gathered };
  ParameterList parameters{};
  Role role = Role::Itself;
};

// The last change of a parameter's requires_grad.
struct Switch {
  Ordinal ordinal = 0;
  StackId stack = 0;
  bool trainable = false;
};

// What the events of an ordinary step change, beside the sequences that they add to.
struct Totals {
  bool ends_light = false;  // The ops after its last backward were not recorded.
  uint64_t backward_count = 0, step_count = 0, scaler_updates = 0;
  uint64_t values_lag = 0;        // The readings of so many backwards at the end never came from the device.
  Ordinal last_synchronized = 0;  // When the host last waited for its device, after a collective.
  Ordinal last_failed_op = 0;
  std::vector<Parameter> parameters;
  std::map<TensorId, LooseLeaf> loose_leaves;  // Those of the first backwards.
  std::map<uint32_t, Optimizer> optimizers;

  static constexpr std::tuple kCounters{&Totals::backward_count,    &Totals::step_count,     &Totals::scaler_updates,
                                        &Totals::last_synchronized, &Totals::last_failed_op, &Totals::parameters,
                                        &Totals::loose_leaves,      &Totals::optimizers};
  bool operator==(const Totals&) const = default;
};

struct Process : Totals {
  Process(trace::Trace recorded, std::string file);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  trace::Trace trace;
  Code code;
  std::string file;

  int rank = 0, world_size = 1, exit_status = 0;
  Life life;
  EndedBy ended_by;
  bool joined = false, exited = false, has_gaps = false, has_replicas = false;
  bool has_engine = false;      // A library averages, clears and clips the gradients, and steps on copies.
  bool hides_training = false;  // As that, in a trace whose recorder could not follow it.
  std::string left_world{};     // The start of its groups' keys, once it has begun to destroy them.
  uint64_t work = 0;            // Its events, less the landmarks whose number depends on the values.

  std::unordered_map<TensorId, Meaning> meanings;
  std::map<ModuleId, Module> modules;
  Folded<Backward> backwards;
  Folded<Step> steps;
  std::map<uint64_t, uint64_t> resumes;  // By step: its number by the optimizer's own count, where that was loaded.
  std::vector<Surge> surges;
  Folded<OldGraphs> old_graphs;
  std::vector<GraphPile> piles;  // Of those that one stack makes again and again, only ever larger ones.
  std::vector<Wrap> wraps;
  std::map<uint32_t, Reducer> reducers;
  Folded<Reduction> reductions;
  std::map<uint32_t, Group> groups;
  Folded<Collective> collectives;
  std::vector<StaleRead> stale_reads;  // One for each pair of lines.
  std::map<uint32_t, Unit> units;
  std::vector<Failure> failures;
  std::vector<Ordinal> labels;
  std::map<std::string_view, StackId> unobserved;
  std::string_view unread_device;  // The kind of one that it trained on, if its values cannot be read.
  std::vector<ParameterList> lists{1};

  const ParameterList& list(ListId id) const { return lists[id]; }
  const Meaning* meaning(TensorId tensor) const;
  const Meaning* meaning_of_first_input(const Event& event) const;
  std::optional<ParameterId> gradient_owner(const Event& event) const;  // Of the gradient that the event tells of.
  std::optional<ParameterId> parameter_named(const std::string& name) const;
  std::vector<std::string> names(const ParameterList& chosen) const;
  std::string spoken(std::string_view name) const;  // For text: with its root as the program calls it.
  const Module& module(ModuleId id) const;
  std::string module_label(ModuleId id) const;  // Its path; of a root, its class or its variable.
  ModuleId root_of(ModuleId id) const;
  bool owns(ModuleId module, ParameterId parameter) const;

  uint64_t own_count(uint64_t step) const;  // The step itself, unless an optimizer's state was loaded before it.
  const Step* step_before(const Step& step) const;  // Of its optimizer; null if there is none.
  bool has_ops_in(uint64_t step) const;
  size_t with_ops_like(size_t backward) const;  // It, or one soon after that has ops and reaches the same.
  size_t backwards_with_values() const { return backwards.size() - std::min<size_t>(values_lag, backwards.size()); }
  Ordinal values_end() const;                       // From here on, readings may be missing.
  uint32_t backward_before(Ordinal ordinal) const;  // The last that began by then; kNone if none did.
  Ordinal after_backwards(size_t count) const;  // Where the last of so many ended, or began if it never did; else 1.

  Folded<Collective>::Range collectives_in(Ordinal first, Ordinal last) const;

  Event event_at(Ordinal ordinal) const { return trace.event_at(ordinal).value_or(Event{}); }  // Empty if it is gone.
  Site site(StackId stack) const;
  Site site_at_line(StackId stack, uint32_t line) const;  // Another line of the stack's innermost function.
  Site site_of(Ordinal event) const;
  Ordinal last_event_with_stack() const;
  const Failure* fatal_failure() const;
  std::map<ParameterId, Switch> switches_before(Ordinal ordinal) const;
  void visit_switches(Ordinal end, const std::function<void(ParameterId, const Switch&)>& visit) const;

 private:
  mutable std::unordered_map<std::string, ParameterId> by_name_;
  mutable std::optional<std::map<std::string, std::string>> variables_;
  mutable std::optional<std::set<StackId>> training_calls_;
};

}  // namespace gradblame
