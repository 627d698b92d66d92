// Reads the gradient's norm before and after clipping, in as few passes as the program allows.
//
// Whatever clips must first fetch a .grad. So the gradients are read at the first fetch after a backward, and again
// as the optimizer takes them. If nothing fetches one before that, one pass serves for both. If torch's own clipping
// gives the norm, none is needed.
#include "runtime/core/mixing.h"
#include "runtime/core/stacks.h"
#include "runtime/ledger/buffers.h"
#include "runtime/metrics/metrics.h"
#include "runtime/observers/observers.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace metrics {
namespace {

// A logged loss or a norm may be averaged between backward and the step. Anything larger may be the gradients.
constexpr uint64_t kMostBytesOfMetrics = 64;

using Address = std::pair<const c10::StorageImpl*, int64_t>;

struct AddressHash {
  size_t operator()(const Address& address) const { return std::hash<const void*>{}(address.first) + address.second; }
};

Address address_of(const WeakNumbers& numbers) { return {numbers.memory._unsafe_get_target(), numbers.offset}; }

// The same for two lists in which the same parameters have gradients.
uint64_t signature_of(Tensors parameters) {
  uint64_t sum = 0;
  for (const c10::TensorImpl* each : parameters) {
    if (compat::gradient_of(each) != nullptr) sum += mixed(reinterpret_cast<uintptr_t>(each));
  }
  return sum;
}

struct OwnClip {
  uint64_t signature;  // 0 for all gradients.
  Norm norm;
  std::optional<double> limit;  // Until a gradient is fetched again.
};

struct Norms {
  std::unordered_map<trace::TensorId, WeakNumbers> arrived;
  // The next two are of the last backward.
  ska::flat_hash_map<Address, Reading, AddressHash> fetched;
  std::vector<OwnClip> clips;
  std::unordered_map<uint32_t, StepNorms> of_open_steps;
  bool is_in_late_step = false;
  bool is_fetched_by_optimizer = false;  // It made the first fetch after the backward.
  bool wants_fetched = true;             // As far as the last step tells.
  bool has_fetch = false;
};

void append(std::optional<Norm>& norm, const std::optional<Norm>& more) {
  if (!more) return;
  if (!norm) norm.emplace(Norm{.scale = more->scale});
  norm->parts.insert(norm->parts.end(), more->parts.begin(), more->parts.end());
  norm->shards.insert(norm->shards.end(), more->shards.begin(), more->shards.end());
}

struct HeldGradients {
  explicit HeldGradients(Tensors held) {
    std::vector<const c10::TensorImpl*> owners;
    for (const c10::TensorImpl* each : held) {
      const c10::TensorImpl* gradient = compat::gradient_of(each);
      if (gradient == nullptr || gradient->numel_ == 0) continue;
      const std::optional<WeakNumbers> adjacent = adjacent_numbers(numbers_of(gradient));
      are_readable = are_readable && adjacent;
      if (adjacent) numbers.push_back(*adjacent);
      if (adjacent) owners.push_back(each);
    }
    shards.assign(owners.size(), 1);
    with_session([&](Session& session) {
      const auto& placed = session.table<ledger::Placements>().by_tensor;
      for (size_t index = 0; index < owners.size() && !placed.empty(); ++index) {
        const Identities::Entry* entry = session.table<Identities>().find(owners[index]);
        if (const auto found = entry != nullptr ? placed.find(entry->id) : placed.end(); found != placed.end())
          shards[index] = static_cast<double>(found->second->shards);
      }
    });
  }

  std::optional<Norm> as_they_are(Number scale) const {
    if (!are_readable) return std::nullopt;
    Norm norm{.shards = shards, .scale = read(scale)};
    norm.parts.reserve(numbers.size());
    for (const WeakNumbers& each : numbers) norm.parts.push_back(read_norm(each, kOfWeight));
    values::release_held();  // The optimizer may write to them.
    return norm;
  }

  // Nothing if one has been put in another's place since.
  std::optional<Norm> as_first_fetched(Session& session) const {
    const auto& fetched = session.table<Norms>().fetched;
    if (fetched.empty() || !are_readable) return std::nullopt;
    Norm norm{.shards = shards, .scale = loss_scale(session)};
    for (const WeakNumbers& each : numbers) {
      const auto found = fetched.find(address_of(each));
      if (found == fetched.end()) return std::nullopt;
      norm.parts.push_back(found->second);
    }
    return norm;
  }

  std::vector<WeakNumbers> numbers;
  std::vector<double> shards;
  bool are_readable = true;
};

StepNorms read_norms(Tensors held, Number scale) {
  StepNorms found;
  bool is_final = false;
  with_session([&](Session& session) {
    auto& norms = session.table<Norms>();
    const uint64_t signature = norms.clips.empty() ? 0 : signature_of(held);
    const auto clip = std::ranges::find_if(
        norms.clips, [&](const OwnClip& each) { return each.signature == signature || each.signature == 0; });
    if (clip != norms.clips.end()) found = {clip->norm, std::nullopt, clip->limit, true};
    norms.wants_fetched = !found.is_from_clip && norms.has_fetch;
    is_final = norms.is_fetched_by_optimizer;
  });
  if (found.limit) return found;
  const HeldGradients gradients(held);
  if (!found.is_from_clip) with_session([&](Session& session) { found.before = gradients.as_first_fetched(session); });
  if (!found.before || !is_final) found.after = gradients.as_they_are(scale);
  return found;
}

}  // namespace

std::optional<float> Norm::value() const {
  double squares = 0;
  for (size_t index = 0; index < parts.size(); ++index) {
    if (!parts[index].is_known()) return std::nullopt;
    squares += shards[index] * parts[index].number() * parts[index].number();
  }
  return static_cast<float>(std::sqrt(squares) / (scale.is_known() ? scale.number() : 1));
}

void note_gradient(Session& session, trace::TensorId parameter, const c10::TensorImpl* gradient) {
  auto& norms = session.table<Norms>();
  if (!norms.wants_fetched || compat::is_subclass(gradient)) return;
  if (const std::optional<WeakNumbers> numbers = adjacent_numbers(numbers_of(gradient)))
    norms.arrived.insert_or_assign(parameter, *numbers);
}

void await_fetch() {
  with_session([](Session& session) {
    auto& norms = session.table<Norms>();
    norms.fetched.clear();
    norms.clips.clear();
    norms.has_fetch = norms.is_fetched_by_optimizer = false;
  });
  awaits_fetch = true;
}

void note_first_fetch() {
  if (in_backward() || !at_top_level()) return;
  awaits_fetch = false;
  std::vector<WeakNumbers> gradients;
  with_session([&](Session& session) {
    auto& norms = session.table<Norms>();
    const bool is_optimizers =
        norms.is_in_late_step && session.table<Stacks>().traits(current_stack(session)).in_optimizer;
    if (!is_optimizers && !norms.clips.empty()) norms.clips.back().limit.reset();
    if (!norms.clips.empty()) return;
    norms.has_fetch = true;
    norms.is_fetched_by_optimizer = is_optimizers;
    std::erase_if(norms.arrived,
                  [&](const auto& each) { return !norms.wants_fetched || each.second.memory.expired(); });
    for (const auto& [parameter, numbers] : norms.arrived) gradients.push_back(numbers);
  });
  if (gradients.empty()) return;
  Readings readings;
  for (const WeakNumbers& each : gradients) readings.push_back(read_norm(each, kOfWeight));
  values::release_held();
  with_session([&](Session& session) {
    for (size_t index = 0; index < gradients.size(); ++index)
      session.table<Norms>().fetched[address_of(gradients[index])] = readings[index];
  });
}

// Before gradients are averaged by hand, their norm is that of one rank's.
void note_collective(Session& session, const Event& collective) {
  const bool sends_gradient = !collective.inputs.empty() && collective.inputs[0].has(Operand::kGradient);
  if (!collective.has(flag::kInBackward) && (sends_gradient || collective.value > kMostBytesOfMetrics))
    session.table<Norms>().fetched.clear();
}

void before_update(const Update& update) {
  with_session([&](Session& session) { session.table<Norms>().is_in_late_step |= update.is_read_late; });
  if (update.is_read_late) return;
  awaits_fetch = false;
  const StepNorms found = read_norms(update.held, update.gradient_scale);
  with_session([&](Session& session) {
    // An engine's calls are for one group each.
    const auto [open, is_first] = session.table<Norms>().of_open_steps.try_emplace(update.optimizer, found);
    if (!is_first) append(open->second.after, found.after);
  });
}

StepNorms take_norms(const FinishedStep& step) {
  awaits_fetch = false;
  std::optional<StepNorms> found;
  with_session([&](Session& session) {
    auto& norms = session.table<Norms>();
    norms.is_in_late_step = false;
    const auto open = norms.of_open_steps.extract(step.optimizer);
    if (open) found = std::move(open.mapped());
    // An engine tells its norm only after the update.
    if (found && !step.in_engine.empty() && !norms.clips.empty())
      std::tie(found->before, found->is_from_clip) = std::pair(norms.clips.back().norm, true);
  });
  return found ? *found : step.in_engine.empty() ? read_norms(step.held, {}) : StepNorms{};
}

}  // namespace metrics

void record_clip(const Clip& clip) {
  if (!values::are_checked()) return;
  const bool is_whole = clip.shards == 1 && !std::isnan(clip.limit);
  metrics::OwnClip own{metrics::signature_of(clip.parameters),
                       {{metrics::read(clip.norm)}, {static_cast<double>(clip.shards)}},
                       is_whole ? std::optional(clip.limit) : std::nullopt};
  if (own.signature == 0 && !clip.parameters.empty()) return;
  with_session([&](Session& session) {
    constexpr size_t kMostClipsKept =
        1024;  // A backward empties the list, but one that a CUDA graph replays is not seen.
    auto& clips = session.table<metrics::Norms>().clips;
    if (clips.size() == kMostClipsKept) clips.erase(clips.begin(), clips.begin() + kMostClipsKept / 2);
    clips.push_back(std::move(own));
  });
  metrics::awaits_fetch = true;
}

}  // namespace gradblame::runtime
