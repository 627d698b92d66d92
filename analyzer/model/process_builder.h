// Fills a Process from the landmarks of its trace, in one pass.
#pragma once

#include <set>

#include "analyzer/model/process.h"

namespace gradblame {

// What the builder carries from one ordinary step to the next.
struct BuildState {
  struct OpenBackward {
    uint64_t lane = 0;
    uint32_t index = 0;
    ParameterList reached{}, continued{}, undefined{};
    bool reaches_input = false;

    static constexpr std::tuple kCounters{&OpenBackward::index};
    bool operator==(const OpenBackward&) const = default;
  };
  struct OpenReduction {
    size_t index = 0;
    ParameterList marked;

    static constexpr std::tuple kCounters{&OpenReduction::index};
    bool operator==(const OpenReduction&) const = default;
  };
  // Of one parameter's gradient.
  struct Progress {
    uint32_t reached_in = kNone, unreduced_in = kNone;  // Indices into Process::backwards.
    uint32_t arrived_in = kNone;                        // Also through autograd.grad.
    bool accumulated_since_step = false;
    bool frozen_in_flat_parameter = false;
    TensorId shard = 0;  // The newest, under FSDP2, which has one at a time.

    static constexpr std::tuple kCounters{&Progress::reached_in, &Progress::unreduced_in, &Progress::arrived_in};
    bool operator==(const Progress&) const = default;
  };
  // A kind of backward is its line, and whether it asks about an input, as attribution does.
  using BackwardKind = std::pair<StackId, bool>;
  struct Round {
    uint32_t first_backward = 0;     // Of the next.
    std::set<BackwardKind> kinds{};  // Of the last.

    static constexpr std::tuple kCounters{&Round::first_backward};
    bool operator==(const Round&) const = default;
  };

  Ordinal ordinal = 0;
  uint64_t unusual_events = 0;  // Those that change more than this and Totals.
  std::vector<OpenBackward> open_backwards;
  size_t backwards_at_last_end = 0;
  std::set<BackwardKind> kinds_so_far;  // Or each new optimizer would take a pass over the run.
  std::vector<Progress> progress;
  std::map<uint32_t, Round> rounds;  // By optimizer, and at 0 for updates by hand.
  uint32_t non_finite_in = kNone;    // The backward whose list is still growing.
  ParameterList non_finite;
  uint64_t readings_and_waits = 0, work_at_last_backward = 0;
  uint32_t accumulating_backwards = 0;
  size_t told_backwards = 0;  // All of whose readings have come.
  std::map<uint32_t, uint64_t> collective_counts;
  std::map<uint32_t, OpenReduction> open_reductions;
  trace::StringId purpose = 0;
  ListId payload = 0;

  static constexpr std::tuple kCounters{&BuildState::ordinal,
                                        &BuildState::open_backwards,
                                        &BuildState::backwards_at_last_end,
                                        &BuildState::progress,
                                        &BuildState::rounds,
                                        &BuildState::readings_and_waits,
                                        &BuildState::work_at_last_backward,
                                        &BuildState::accumulating_backwards,
                                        &BuildState::told_backwards,
                                        &BuildState::collective_counts,
                                        &BuildState::open_reductions};
  bool operator==(const BuildState&) const = default;
};

class ProcessBuilder {
 public:
  static void build(Process& process);

 private:
  struct ListHash {
    size_t operator()(const ParameterList& list) const {
      return std::hash<std::string_view>{}(
          {reinterpret_cast<const char*>(list.data()), list.size() * sizeof(ParameterId)});
    }
  };
  using OpenBackward = BuildState::OpenBackward;
  using Progress = BuildState::Progress;

  explicit ProcessBuilder(Process& process) : process_(process) {}

  std::string_view text(uint64_t id) const { return process_.trace.text(id); }
  Ordinal back(uint64_t distance) const {
    return distance != 0 && distance < state_.ordinal ? state_.ordinal - distance : 0;
  }
  bool in_backward() const { return !state_.open_backwards.empty(); }
  uint32_t current_backward() const { return in_backward() ? state_.open_backwards.back().index : kNone; }
  std::string world_prefix() const { return std::to_string(worlds_) + "/"; }  // The start of a group's key.
  uint32_t last_backward() const { return static_cast<uint32_t>(process_.backwards.size() - 1); }  // Or kNone.

  void add(Ordinal ordinal, const Event& event);
  void resume_after_gap(const trace::Tallies& tallies);
  void finish();
  void number_backwards_as_steps();
  ListId intern(const ParameterList& list);
  const Meaning& declare(TensorId tensor);
  ParameterList declare_all(const std::vector<Operand>& operands);
  void add_simple_event(const Event& event);

  // build_modules.cpp
  void note_creation(const Event& event);
  void note_flat_switch(const Event& event);
  void add_module(const Event& event);
  void add_member(const Event& event);
  void add_wrap(const Event& event);
  void add_unit(const Event& event);
  void add_stand_in(const Event& event);

  // build_steps.cpp
  OpenBackward* open_backward(uint64_t lane);
  void begin_backward(const Event& event);
  void add_gradient(const Event& event);
  void add_loose_gradient(TensorId tensor, uint32_t backward);
  void end_backward(const Event& event);
  void close_backward(const OpenBackward& open);
  void add_pile(const Event& event);
  void add_stale_read(const Event& event);
  void add_optimizer_event(const Event& event);
  uint64_t count_step(uint64_t number);
  void place_resumes();
  void add_update(const Event& event);

  // build_values.cpp
  void add_loss_values(const Event& event);
  void add_gradient_values(const Event& event);
  void add_weight_values(const Event& event);
  void add_surge(const Event& event);
  void close_non_finite();
  void note_told_values();

  // build_history.cpp
  void note_reached(const OpenBackward& open);
  uint32_t end_round(uint32_t optimizer);
  void note_step(const Step& step);
  void note_applied(ParameterId id, const Event& step, const Operand& weight);
  void note_update(ParameterId id);
  void add_moves(const Event& event);
  void add_change(const Event& event);
  void finish_histories();

  // build_ranks.cpp
  void join_world(const Event& event);
  void add_group(const Event& event);
  void finish_groups();
  void set_payload(const Event& event);
  void add_collective(const Event& event);
  void add_reducer(const Event& event);
  void close_reduction(uint32_t reducer);
  void arm(const Event& event);
  void add_mark(const Event& event);
  void finish_reduction(const Event& event);

  Process& process_;
  BuildState state_;
  std::unordered_map<ParameterList, ListId, ListHash> list_ids_;
  std::unordered_map<TensorId, StackId> created_at_;
  std::map<std::pair<ModuleId, trace::StringId>, size_t> slots_;

  std::map<uint32_t, uint64_t> steps_before_;  // By optimizer, the steps that were done when it was built.
  std::map<std::pair<uint32_t, uint64_t>, uint64_t> own_counts_;  // By optimizer and Step::number.
  std::set<std::tuple<StackId, trace::StringId, TensorId, bool>> stale_lines_;
  bool has_light_backwards_ = false;

  bool world_is_declared_ = false;
  int worlds_ = 0;
  std::map<std::string, int> unnamed_groups_;
  std::map<std::string, uint64_t> members_;  // By the start of a group's key.
  bool is_unwinding_ = false;
};

}  // namespace gradblame
