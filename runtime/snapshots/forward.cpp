// Follows the ops of a forward. Data is whatever is made of no weight, and meets something that is.
#include <ATen/Context.h>

#include "runtime/observers/identities.h"
#include "runtime/observers/light.h"
#include "runtime/observers/observers.h"
#include "runtime/snapshots/followed_values.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::snapshots {
namespace {

using Value = FollowedValues::Value;
using TensorList = std::vector<const c10::TensorImpl*>;

constexpr Ordinal kOpenOp = UINT64_MAX;  // The op in progress, whose ordinal is not known yet.

// An op or a compiled region, from its inputs to its results.
struct Computation {
  struct Data {
    uint32_t value;
    size_t place;
    const c10::TensorImpl* tensor;  // Only until it is read.
    OpenEntry digest{};
    std::optional<OpenEntry> sketch{};
  };

  Value made{};
  std::vector<Data> data{};  // That no earlier op has read.
  bool has_graph = false, is_sketched = false;
};

thread_local std::optional<Computation> open_computation;

// What was loaded into it, or drawn for it, is no data of this step.
bool is_weight(Session& session, const c10::TensorImpl* tensor) {
  const Identities::Entry* entry = session.table<Identities>().find(tensor);
  return entry != nullptr && (entry->announced_as_stand_in || (entry->declared && compat::node_of(tensor) == nullptr));
}

void sort_inputs(Session& session, const TensorList& inputs, Computation& computation) {
  auto& followed = session.table<FollowedValues>();
  if (followed.values.size() >= FollowedValues::kMostValues) followed = {.readings = followed.readings};
  Value& made = computation.made;
  std::vector<std::pair<size_t, trace::TensorId>> others;
  for (size_t place = 0; place < inputs.size(); ++place) {
    const c10::TensorImpl* tensor = inputs[place];
    if (tensor == nullptr || tensor->is_wrapped_number_) continue;
    if (is_weight(session, tensor)) {
      made.is_of_weights = true;
      continue;
    }
    const trace::TensorId id = session.table<Identities>().describe(tensor).id;
    const auto known = followed.by_tensor.find(id);
    const Value* value = known != followed.by_tensor.end() ? &followed.values[known->second] : nullptr;
    if (value != nullptr ? value->is_of_weights : compat::node_of(tensor) != nullptr) {
      made.is_of_weights = true;
      if (value != nullptr) made.sources.push_back(known->second);
    } else {
      others.emplace_back(place, id);
      if (value != nullptr && made.drawn_by == 0) made.drawn_by = value->drawn_by;
    }
    const auto write = followed.last_write.find(compat::storage_of(tensor));
    if (write != followed.last_write.end() && value != nullptr && write->second > known->second) {
      made.is_of_weights = true;
      made.sources.push_back(write->second);
    }
  }
  if (!made.is_of_weights) return;
  made.drawn_by = 0;
  for (const auto& [place, id] : others) {
    const uint32_t index = followed.by_tensor.count(id) > 0 ? followed.by_tensor.at(id) : followed.add(id, {});
    made.sources.push_back(index);
    const bool is_new = !followed.values[index].digest && inputs[place]->numel_ > 0;
    if (is_new && followed.take_reading(computation.has_graph))
      computation.data.push_back({index, place, inputs[place]});
  }
}

Computation begin_computation(const TensorList& inputs, bool has_graph) {
  Computation computation{.has_graph = has_graph};
  with_session([&](Session& session) {
    sort_inputs(session, inputs, computation);
    computation.is_sketched = computation.made.is_of_weights && sketches_ops(session);
  });
  for (Computation::Data& each : computation.data) {
    // A single number is a count or a factor.
    each.digest = compat::sizes_of(each.tensor).empty() ? OpenEntry{} : digest_of(each.tensor);
    if (computation.is_sketched && dense_numbers_of(each.tensor) != nullptr)
      each.sketch = sketch_of({.role = SnapshotRole::Input}, dense_numbers_of(each.tensor));
  }
  return computation;
}

void keep_data(FollowedValues& followed, Computation& computation, Ordinal op, bool makes_one_number) {
  for (Computation::Data& each : computation.data) {
    if (each.value >= followed.values.size()) continue;  // Another thread has made a step.
    Value& value = followed.values[each.value];
    SnapshotEntry& digest = each.digest.entry;
    digest.op = op;
    digest.part = each.place;
    digest.flags |= (makes_one_number ? snapshot_flag::kTarget : 0) | (value.drawn_by != 0 ? snapshot_flag::kDrawn : 0);
    if (digest.role == SnapshotRole::Data) value.digest = std::move(each.digest);
    if (each.sketch) each.sketch->entry.op = op;
    if (each.sketch && !value.entry) value.sketch = std::move(each.sketch);
  }
}

void end_computation(Computation computation, const TensorList& results, Ordinal op, bool writes) {
  with_session([&](Session& session) {
    if (computation.is_sketched && !session.table<FollowedValues>().take_reading(computation.has_graph))
      computation.made.sketch = {{.role = SnapshotRole::Result, .op = op}};
  });
  std::vector<Value> made(results.size(), computation.made);
  for (size_t index = 0; index < results.size() && computation.is_sketched && !computation.made.sketch; ++index) {
    const bool is_exact =
        c10::isIntegralType(type_of(results[index]), /*includeBool=*/true) || results[index]->numel_ == 0;
    made[index].sketch =
        sketch_of({.role = SnapshotRole::Result, .flags = is_exact ? snapshot_flag::kIntegers : uint8_t{0}, .op = op},
                  dense_numbers_of(results[index]));
  }
  with_session([&](Session& session) {
    auto& followed = session.table<FollowedValues>();
    keep_data(followed, computation, op, !results.empty() && results[0]->numel_ == 1);
    for (size_t index = 0; index < results.size(); ++index) {
      std::erase_if(made[index].sources, [&](uint32_t source) { return source >= followed.values.size(); });
      const bool is_of_weights = made[index].is_of_weights;
      if (is_of_weights && format_flag(type_of(results[index])) != 0)
        session.table<Snapshot>().flags |= flag::kAutocast;
      const uint32_t added =
          followed.add(session.table<Identities>().describe(results[index]).id, std::move(made[index]));
      if (writes && is_of_weights) followed.last_write[compat::storage_of(results[index])] = added;
    }
  });
}

// Dropout and attention may draw, but do not at a probability of zero or outside training.
bool draws_numbers(const at::RecordFunction& record) {
  const c10::FunctionSchema& schema = *compat::schema_of(record);
  if (!compat::has_tag(schema, at::Tag::nondeterministic_seeded)) return false;
  for (size_t index = 0; index < std::min(record.inputs().size(), schema.arguments().size()); ++index) {
    const std::string& name = schema.arguments()[index].name();
    const c10::IValue& value = record.inputs()[index];
    if ((name == "p" || name.starts_with("dropout")) && value.isDouble() && value.toDouble() == 0) return false;
    if (name.starts_with("train") && value.isBool() && !value.toBool()) return false;
  }
  return true;
}

// Unless it is told not to, cuDNN computes float32 with ten bits of precision.
bool may_use_tf32(const at::RecordFunction& record, const TensorList& results) try {
  if (results.empty() || !is_on_device(results[0])) return false;
  const std::string_view name = record.name();
  const bool is_cudnns = std::ranges::any_of(std::array{"conv", "lstm", "gru", "rnn"},
                                             [&](const char* part) { return name.find(part) != name.npos; });
  return is_cudnns || at::globalContext().allowTF32CuBLAS();
} catch (const c10::Error&) {
  return true;  // Newer versions refuse the question once their own setting has been used.
}

}  // namespace

void before_op(const ThreadState& thread, const at::RecordFunction& record) {
  open_computation =
      begin_computation(thread.op_inputs, !thread.op.has(flag::kGradOff) || thread.op.has(flag::kInFunction));
  if (draws_numbers(record)) open_computation->made.drawn_by = kOpenOp;
}

void after_op(const ThreadState& thread, const at::RecordFunction& record, Ordinal op) {
  std::optional<Computation> computation = std::exchange(open_computation, std::nullopt);
  if (!computation) return;
  if (computation->made.drawn_by == kOpenOp) computation->made.drawn_by = op;
  TensorList results;
  for (const c10::IValue& result : record.outputs())
    compat::for_each_tensor(result, [&](const c10::TensorImpl* tensor) { results.push_back(tensor); });
  if (computation->has_graph && may_use_tf32(record, results))
    with_session([](Session& session) { session.table<Snapshot>().flags |= flag::kAutocast; });
  const bool writes =
      std::ranges::any_of(thread.op.inputs, [](const Operand& each) { return each.has(Operand::kWritten); });
  end_computation(std::move(*computation), results, op, writes);
}

void note_region(Tensors arguments, Tensors results, Ordinal region) {
  TensorList made;
  std::ranges::copy_if(results, std::back_inserter(made), [&](const c10::TensorImpl* each) {
    return each != nullptr && std::ranges::count(arguments, each) == 0;
  });
  const bool has_graph = c10::GradMode::is_enabled();
  end_computation(begin_computation({arguments.begin(), arguments.end()}, has_graph), made, region, false);
  const uint32_t context = context_flags(this_thread()) & flag::kAutocast;
  with_session([&](Session& session) { session.table<Snapshot>().flags |= has_graph ? flag::kCompiled | context : 0; });
}

void begin_backward(const std::vector<Operand>& roots) {
  if (!are_values_followed() || Light::skips_ops()) return;
  with_session([&](Session& session) {
    ++session.table<Snapshot>().backwards;
    session.table<FollowedValues>().keep_way_to(roots, session.table<Snapshot>());
  });
}

}  // namespace gradblame::runtime::snapshots
