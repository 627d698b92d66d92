#include "analyzer/collectives/waits.h"

#include <algorithm>

#include "analyzer/lore/api.h"
#include "analyzer/lore/errors.h"

namespace gradblame {
namespace {

bool has_finished(const Process& process, const Channel& channel) {
  const bool has_left = !process.left_world.empty() && channel.key.starts_with(process.left_world);
  return (process.exited || has_left) && process.fatal_failure() == nullptr;
}

bool is_held_up(const Process& process, const Collective& call) {
  if (const Failure* failure = process.fatal_failure())
    return is_about_a_peer(failure->message) || failure->is_interrupt();
  return process.life == Life::Ended || !is_asynchronous(process, call);
}

}  // namespace

bool is_asynchronous(const Process& process, const Collective& call) {
  const Code& code = process.code;
  const syntax::Expression line = code.code_at(call.stack);
  if (line.call({api::kWait}) != nullptr || code.is_inside(call.stack, FrameRole::Pipeline)) return false;
  const syntax::Expression* async = line.argument(api::kAsyncOp);
  return line.call(api::kAsynchronous) != nullptr || (async != nullptr && async->literal != "False");
}

Waits::Waits(const std::vector<Mismatch>& mismatches) {
  for (const Mismatch& mismatch : mismatches) {
    for (const Lane& lane : mismatch.channel->lanes) {
      const Collective* call = mismatch.type == Mismatch::Type::Crossed ? nullptr : lane.call_number(mismatch.number);
      if (call == nullptr) continue;
      Wait& wait = waits_.try_emplace(lane.process, Wait{&mismatch, call}).first->second;
      if (call->ordinal < wait.call->ordinal) wait = {&mismatch, call};
    }
  }
  for (const auto& [process, wait] : waits_) {
    if (is_held_up(*process, *wait.call)) stuck_.insert(process);
  }
  for (bool changed = true; changed;) {
    changed = false;
    for (const Mismatch& mismatch : mismatches) {
      if (proves(mismatch)) continue;
      for (const Lane& lane : mismatch.channel->lanes) {
        const auto wait = waits_.find(lane.process);
        if (wait != waits_.end() && wait->second.mismatch == &mismatch && stuck_.erase(lane.process) > 0)
          changed = true;
      }
    }
  }
}

bool Waits::proves(const Mismatch& mismatch) const {
  if (mismatch.type != Mismatch::Type::Unanswered) return true;
  return std::any_of(mismatch.channel->lanes.begin(), mismatch.channel->lanes.end(), [&](const Lane& lane) {
    return lane.count() <= mismatch.number &&
           (has_finished(*lane.process, *mismatch.channel) || stuck_.contains(lane.process));
  });
}

const Collective* Waits::pending_call(const Process& process) const {
  const auto wait = waits_.find(&process);
  return wait == waits_.end() ? nullptr : wait->second.call;
}

}  // namespace gradblame
