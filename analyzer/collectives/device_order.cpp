#include "analyzer/collectives/device_order.h"

#include <algorithm>
#include <functional>

#include "analyzer/collectives/waits.h"
#include "analyzer/control/control_flow.h"
#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

constexpr StackId kUnfused = 0, kFusedWithNeighbours = UINT32_MAX;

// One call of one rank, and the meeting with its partners that completes it.
struct Issued {
  const Collective* call;
  std::string_view group;
  size_t meeting;
  StackId batch;  // Neighbours with the same one progress together.
  bool is_waited_for;
};
using Queues = std::map<const Process*, std::vector<Issued>>;

StackId batch_of(const Process& process, const Collective& call, bool is_point_to_point) {
  const Code& code = process.code;
  // A C++ program's startCoalescing() is not seen.
  const bool may_be_coalesced = code.native() != nullptr && !ops::is_nccl_call(process.trace.text(call.op));
  if ((call.flags & flag::kFused) != 0 || (may_be_coalesced && is_point_to_point)) return kFusedWithNeighbours;
  for (const Call& frame : code.calls(call.stack)) {
    if (frame.is(FrameRole::BatchOfTransfers)) return code.caller(frame.stack);
    const syntax::Outline& outline = code.outline(frame.file_id);
    for (const Statement* block = frame.origin == Origin::Torch ? nullptr : outline.at(frame.line); block != nullptr;
         block = block->parent == block->function ? nullptr : &outline[block->parent]) {
      if (block->value.call({api::kCoalescing}) != nullptr) return kFusedWithNeighbours;
    }
  }
  return kUnfused;
}

// Fills in, by meeting, how many ranks take part. A call that lacks a partner is another rule's business.
Queues queues_of(const std::vector<Channel>& channels, std::vector<size_t>& attendance) {
  Queues queues;
  for (const Channel& channel : channels) {
    // What holds ranks up in a later turn of a loop has done so in the first.
    std::vector<uint64_t> numbers;
    for (uint64_t number = 0, end = channel.longest().count(); (number = channel.next_new(number)) < end; ++number)
      numbers.push_back(number);
    const size_t first = attendance.size();
    for (const Lane& lane : channel.lanes) {
      std::map<StackId, std::pair<StackId, bool>> known;
      for (size_t index = 0; index < numbers.size() && numbers[index] < lane.calls.size(); ++index) {
        const Collective call = lane.call_at(numbers[index]);
        if ((call.flags & flag::kInOrder) == 0) continue;
        const auto [manner, is_new] = known.try_emplace(call.stack);
        if (is_new) {
          const StackId batch = batch_of(*lane.process, call, channel.is_point_to_point);
          manner->second = {batch,
                            batch == kUnfused && (channel.is_point_to_point || !is_asynchronous(*lane.process, call))};
        }
        attendance.resize(std::max(attendance.size(), first + index + 1));
        ++attendance[first + index];
        queues[lane.process].push_back({lane.call_number(numbers[index]),
                                        std::string_view(channel.key).substr(0, channel.key.find('|')), first + index,
                                        manner->second.first, manner->second.second && call.purpose == 0});
      }
    }
  }
  for (auto& [process, queue] : queues)
    std::ranges::sort(queue, {}, [](const Issued& each) { return each.call->ordinal; });
  return queues;
}

// Lets each device take its calls in turn. One that `blocks` holds back all that are not in its batch.
std::vector<StuckCall> run_queues(const Queues& queues, std::vector<size_t> absent,
                                  const std::function<bool(const Issued&)>& blocks) {
  std::map<const Process*, std::pair<size_t, size_t>> progress;  // How many calls are done, and how many have begun.
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (const auto& [process, queue] : queues) {
      for (auto& [done, begun] = progress[process]; done < queue.size(); ++done, has_moved = true) {
        const auto joins_batch = [&, end = &begun, calls = &queue] {
          return *end < calls->size() && (*calls)[*end].batch != kUnfused &&
                 (*calls)[*end].batch == (*calls)[*end - 1].batch;
        };
        for (; begun == done || joins_batch(); has_moved = true) --absent[queue[begun++].meeting];
        if (blocks(queue[done]) && absent[queue[done].meeting] > 0) break;
      }
    }
  }
  std::vector<StuckCall> stuck;
  for (const auto& [process, queue] : queues) {
    if (progress[process].first < queue.size()) stuck.push_back({process, queue[progress[process].first].call});
  }
  std::ranges::sort(stuck, {}, [](const StuckCall& each) { return each.process->rank; });
  return stuck;
}

// A real device may have found room for both calls. It did if the host has since waited for it, or has ended.
// Older traces show a wait only by `item`.
bool is_disproved(const StuckCall& stuck) {
  if ((stuck.call->flags & flag::kOnDevice) == 0) return false;
  const trace::Trace& trace = stuck.process->trace;
  bool has_read = stuck.process->exited || stuck.process->last_synchronized > stuck.call->ordinal;
  trace.visit(stuck.call->ordinal, has_read ? 0 : trace.end(), [&](Ordinal, const Event& event) {
    has_read = has_read || (event.kind == Kind::Op && ops::has(trace.text(event.name), ops::GivesNumber));
  });
  return has_read;
}

}  // namespace

std::vector<StuckCall> find_device_deadlock(const Job& job, const std::vector<Channel>& channels) {
  if (channels.size() < 2 || std::ranges::any_of(job.processes, [](const auto& each) { return each->has_gaps; }))
    return {};
  std::vector<size_t> attendance;
  const Queues queues = queues_of(channels, attendance);
  std::vector<StuckCall> stuck = run_queues(queues, attendance, std::mem_fn(&Issued::is_waited_for));
  // Calls that the program does not wait for still share their group's stream.
  std::map<std::string_view, Queues> by_group;
  for (const auto& [process, queue] : queues) {
    for (const Issued& each : queue) by_group[each.group][process].push_back(each);
  }
  for (auto group = by_group.begin(); group != by_group.end() && stuck.empty(); ++group)
    stuck = run_queues(group->second, attendance, [](const Issued&) { return true; });
  return std::ranges::any_of(stuck, is_disproved) ? std::vector<StuckCall>() : stuck;
}

}  // namespace gradblame
