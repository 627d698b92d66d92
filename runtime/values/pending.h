// Events that wait for a device's readings. They are written in the order in which they were asked for.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>

#include "runtime/values/readings.h"

namespace gradblame::runtime {

using Readings = std::vector<Reading>;

class PendingReadings {
 public:
  using Tell = std::function<void(Session&, const Readings&)>;

  void when_ready(Session& session, Readings readings, Tell tell) {
    waiting_.push_back({std::move(readings), std::move(tell), backwards_});
    if (waiting_.size() == 1) tell_ready(session);
  }

  void tell_ready(Session& session) {
    while (!waiting_.empty() && std::ranges::all_of(waiting_.front().readings, &Reading::is_ready)) {
      waiting_.front().tell(session, waiting_.front().readings);
      waiting_.pop_front();
    }
  }

  // Says in the trace how far the readings lag, so that a reader does not take one that is missing for a good one.
  void tell_lag(Session& session) {
    const uint64_t lag = waiting_.empty() ? 0 : backwards_ + 1 - waiting_.front().backwards_before;
    if (std::exchange(told_lag_, lag) != lag) session.emit({.kind = Kind::ValuesLag, .value = lag});
  }

  void end_backward(Session& session) {
    tell_lag(session);
    ++backwards_;
  }

 private:
  struct Waiting {
    Readings readings;
    Tell tell;
    uint64_t backwards_before;
  };

  std::deque<Waiting> waiting_;
  uint64_t backwards_ = 0, told_lag_ = 0;
};

}  // namespace gradblame::runtime
