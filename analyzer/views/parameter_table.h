// The job's parameters by name, with the losses that reach each and whoever reduces, steps or freezes it.
#pragma once

#include <set>

#include "analyzer/model/job.h"

namespace gradblame {

struct ParameterTable {
  // The backwards of one turn, on all ranks.
  struct Loss {
    std::string label;
    const Process* process = nullptr;  // With `backward`, the first of them.
    size_t backward = 0;
    uint64_t count = 0;
  };
  struct Fact : Evidence {
    std::string agent;  // "DDP" or "Adam": the label without what two runs of one program may differ in.
  };
  struct Entry {
    const Process* process = nullptr;  // The first that has it.
    ParameterId id = 0;
    std::vector<uint64_t> reached{};  // By loss, in how many of its backwards.
    std::vector<size_t> facts{};

    const Parameter& parameter() const { return process->parameters[id]; }
  };

  explicit ParameterTable(const Job& job);

  bool is_frozen(const Entry& entry) const;

  std::vector<Loss> losses;
  std::vector<Entry> entries;
  std::vector<Fact> facts;                      // Who reduces, steps or freezes them.
  std::vector<std::vector<uint32_t>> entry_of;  // By process and ParameterId; kNone for a buffer.
  std::vector<std::vector<uint32_t>> loss_of;   // By process and backward.
};

// One of the things that are summed into a loss.
struct LossTerm {
  std::string label;
  Site site;
  std::set<ParameterId> reaches;
};

// As in that loss's first backward. Empty unless there are several, and for a step of very many ops.
std::vector<LossTerm> terms_of(const ParameterTable::Loss& loss);

}  // namespace gradblame
