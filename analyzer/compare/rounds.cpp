#include "analyzer/compare/rounds.h"

#include "analyzer/compare/distances.h"
#include "analyzer/model/names.h"

namespace gradblame::compare {
namespace {

constexpr double kMostBetweenReplicas = 1e-4;

class TensorJoiner {
 public:
  explicit TensorJoiner(Tensors& joined) : joined_(joined) {}

  void add(const std::string& name, const SnapshotEntry& entry, const ParameterTensor& tensor) {
    const int rank = tensor.process->rank;
    const bool is_partial = entry.has(snapshot_flag::kPartial),
               is_part = is_partial || entry.has(snapshot_flag::kShard);
    // Replicas of a shard count once, as does what an optimizer and one that it wraps have both sketched.
    if (!seen_.emplace(name, entry.part, is_part && !is_partial ? kAnyRank : rank).second) return;
    const auto [known, is_new] = joined_.try_emplace({name, kAnyRank}, tensor);
    ParameterTensor& whole = known->second;
    if (is_new) return;
    if (!is_part) {
      if (distance_between(whole, tensor) > kMostBetweenReplicas) joined_.try_emplace({name, rank}, tensor);
      return;
    }
    whole.sketch += tensor.sketch;
    whole.norm = is_partial ? NAN : std::hypot(whole.norm, tensor.norm);
  }

 private:
  Tensors& joined_;
  std::set<std::tuple<std::string, uint64_t, int>> seen_;
};

bool is_of_parameter(const SnapshotEntry& entry) { return entry.role <= SnapshotRole::Frozen; }

const Step* step_at(const Process& process, Ordinal ordinal) {
  const auto found = std::ranges::lower_bound(process.steps, ordinal, {}, &Step::ordinal);
  return found != process.steps.end() && found->ordinal == ordinal ? found.pin() : nullptr;
}

}  // namespace

Measured Measured::of(const SnapshotEntry& entry) {
  Measured measured{{.size = static_cast<uint8_t>(std::min(entry.numbers.size(), trace::kSketchSize)),
                     .is_narrow = entry.has(snapshot_flag::kNarrow)},
                    entry.norm,
                    entry.count};
  std::copy_n(entry.numbers.begin(), measured.sketch.size, measured.sketch.numbers.begin());
  return measured;
}

Round::Round(const Job& of, const StoredRound& stored) : job(of), recorded_step(stored.at(0).step->step) {
  std::array joiners = {TensorJoiner(weights), TensorJoiner(gradients), TensorJoiner(updated), TensorJoiner(frozen)};
  for (const auto& [process, step, ordinal] : stored) {
    const Event event = process->event_at(ordinal);
    std::vector<SnapshotEntry> entries = trace::decode_snapshot(process->trace.payload_at(ordinal));
    settings.try_emplace(step->optimizer, process->trace.text(event.name));
    is_narrow = is_narrow || event.has(flag::kAutocast);
    is_compiled = is_compiled || event.has(flag::kCompiled);
    for (const SnapshotEntry& entry : entries) {
      const Meaning* meaning = is_of_parameter(entry) ? process->meaning(entry.parameter) : nullptr;
      if (meaning == nullptr || meaning->parameters.size() != 1) continue;
      const ParameterTensor tensor{Measured::of(entry), process, meaning->parameters[0], step->optimizer};
      is_narrow = is_narrow || (tensor.sketch.is_narrow && entry.role != SnapshotRole::Frozen);
      joiners.at(static_cast<size_t>(entry.role)).add(lasting_name(*process, tensor.name()), entry, tensor);
    }
    if (event.other > 0 && (ranks.empty() || ranks.back().process != process))
      ranks.push_back({process, event.other, std::move(entries)});
  }
}

const CurvePoint* Round::point(uint32_t optimizer) const {
  for (const Curve& curve : job.curves()) {
    const auto found = std::ranges::lower_bound(curve.points, recorded_step, {},
                                                [](const CurvePoint& each) { return each.made_by->step; });
    if (found != curve.points.end() && found->made_by->step == recorded_step && found->made_by->optimizer == optimizer)
      return &*found;
  }
  return nullptr;
}

StoredSteps sketched_steps_of(const Job& job) {
  StoredSteps steps;
  std::set<const Process*> sketching;
  for (const auto& process : job.processes) {
    const Step* previous = nullptr;
    size_t round = 0;
    process->trace.visit_landmarks_of({Kind::Snapshot}, [&](Ordinal ordinal, const Event& event) {
      const Step* step = event.value < ordinal ? step_at(*process, ordinal - event.value) : nullptr;
      if (step == nullptr) return;
      const bool is_same_step = previous != nullptr && previous->step == step->step;
      const bool is_same_round =
          is_same_step && process->backward_before(previous->ordinal) == process->backward_before(step->ordinal);
      round = is_same_round ? round : is_same_step ? round + 1 : 0;
      previous = step;
      std::vector<StoredRound>& rounds = steps[process->own_count(step->step)];
      // A run that goes back to a checkpoint makes a step a second time.
      if (!rounds.empty() && rounds[0][0].step->step != step->step) return;
      if (rounds.size() <= round) rounds.emplace_back();
      rounds[std::min(round, rounds.size() - 1)].push_back({process.get(), step, ordinal});
      sketching.insert(process.get());
    });
  }
  std::erase_if(steps, [&](const auto& each) {
    std::set<const Process*> present;
    for (const StoredSnapshot& snapshot : each.second[0]) present.insert(snapshot.process);
    return present.size() < sketching.size();
  });
  return steps;
}

}  // namespace gradblame::compare
