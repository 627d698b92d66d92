// Pairs up the ranks' collectives, group by group, by their order alone: no clocks.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzer/model/job.h"

namespace gradblame {

struct LaneCall {
  size_t index = 0;     // Into Process::collectives.
  uint64_t number = 0;  // Not its place in the lane once the trace has gaps.

  static constexpr std::tuple kCounters{&LaneCall::index, &LaneCall::number};
};

// One member's collectives on one group. Point-to-point calls form a lane of their own for each ordered pair.
struct Lane {
  const Process* process = nullptr;
  Folded<LaneCall> calls{};

  Collective call_at(size_t place) const { return process->collectives[calls[place].index]; }
  size_t calls_before(Ordinal ordinal) const;
  std::optional<size_t> place_of(uint64_t number) const;
  const Collective* call_number(uint64_t number) const;  // For a few: it stays in memory.
  uint64_t count() const { return calls.empty() ? 0 : calls.back().number + 1; }
};

struct Channel {
  std::string key;
  int size = 0;
  bool is_point_to_point = false;
  std::vector<Lane> lanes{};

  const Lane& longest() const;

  // The first number from `number` on at which not all lanes repeat, for a third time, the calls that they made before.
  uint64_t next_new(uint64_t number) const;
};

// The first place in a channel where its members do not agree.
struct Mismatch {
  enum class Type : uint8_t {
    Different,   // They enqueued calls that cannot pair.
    Crossed,     // The calls pair, but carry different parameters.
    Unanswered,  // Some enqueued a call that the others have not.
  };
  Type type = Type::Different;
  const Channel* channel = nullptr;
  uint64_t number = 0;
};

std::vector<Channel> channels_of(const Job& job);
std::optional<Mismatch> first_mismatch(const Channel& channel);
std::vector<Mismatch> first_stops(const std::vector<Channel>& channels);  // Of each, the first that is not Crossed.

// Equal for calls that pair up and carry the same thing.
std::string signature_of(const Process& process, const Collective& call);

std::string_view element_type(const Process& process, const Collective& call);  // Empty if it is not known.
bool is_buffer_broadcast(const Process& process, const Collective& call);       // That of DDP's forward.
bool is_send_or_receive(const Process& process, const Collective& call);
bool is_among_ranks(const Process& process, const Collective& call);  // Its group has several.

// "all_reduce of the gradients of head.*"
std::string describe_call(const Process& process, const Collective& call);

}  // namespace gradblame
