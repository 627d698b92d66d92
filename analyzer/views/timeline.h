// What each rank did in one step, in order: the step of the first finding, or else the last.
#pragma once

#include "analyzer/model/job.h"

namespace gradblame {

struct Moment {
  const char* kind;  // forward, saved, backward, gradients, collective, state, step, trouble or end
  std::string text;
  StackId stack = 0;
  ParameterList parameters{};  // In the order that they were ready, or that a bucket holds them.
  size_t slot = 0;             // How many collectives of the timeline came before it. Ranks line up on this.
  bool diverges = false;       // The first collective that does not pair up, or the end that came in its place.
};

struct Timeline {
  // Ranks that did the same.
  struct Column {
    size_t process = 0;
    std::vector<int> ranks{};
    std::vector<Moment> moments{};
    size_t dropped = 0;  // Earlier moments that there was no room for.
  };

  uint64_t step = 0;
  std::vector<Column> columns{};
  std::vector<int> other_ranks{};  // Those that there was no column for.
};

Timeline timeline_of(const Job& job, const Report& report);

}  // namespace gradblame
