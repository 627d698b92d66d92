// A job's snapshots, joined over its ranks. A round is some backwards and the optimizers' steps that follow them.
#pragma once

#include "analyzer/ledger/sketch.h"
#include "analyzer/model/job.h"
#include "trace/snapshot.h"

namespace gradblame::compare {

using trace::SnapshotEntry;
using trace::SnapshotRole;
namespace snapshot_flag = trace::snapshot_flag;

// A whole tensor.
struct Measured {
  ledger::Sketch sketch{};
  double norm = NAN;
  uint64_t count = 0;

  static Measured of(const SnapshotEntry& entry);
  bool was_read() const { return sketch.size != 0; }
};

struct ParameterTensor : Measured {
  const Process* process = nullptr;
  ParameterId id = 0;
  uint32_t optimizer = 0;

  const std::string& name() const { return process->parameters[id].name; }
};

// By name, and by rank where that rank has other numbers under the name than the first.
inline constexpr int kAnyRank = -1;
using TensorKey = std::pair<std::string, int>;
using Tensors = std::map<TensorKey, ParameterTensor>;

// One Snapshot event.
struct StoredSnapshot {
  const Process* process;
  const Step* step;
  Ordinal ordinal;
};
using StoredRound = std::vector<StoredSnapshot>;

struct RankValues {
  const Process* process;
  uint64_t backwards;
  std::vector<SnapshotEntry> entries;
};

struct Round {
  Round(const Job& of, const StoredRound& stored);  // Throws trace::FormatError.

  const Job& job;
  uint64_t recorded_step;
  Tensors weights, gradients, updated, frozen;
  std::vector<RankValues> ranks;                  // Those whose forwards were followed.
  std::map<uint32_t, std::string_view> settings;  // By optimizer.
  bool is_narrow = false, is_compiled = false;

  const CurvePoint* point(uint32_t optimizer) const;  // Null if there is none.
  const CurvePoint* point() const { return point(settings.begin()->first); }
};

// By step, as the curves number it. Only those that every rank has.
using StoredSteps = std::map<uint64_t, std::vector<StoredRound>>;
StoredSteps sketched_steps_of(const Job& job);

}  // namespace gradblame::compare
