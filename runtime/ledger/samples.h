// Reads the numbers of which a sketch is made. Not under the session's lock.
#pragma once

#include "runtime/ledger/buffers.h"
#include "runtime/values/readings.h"

namespace gradblame::runtime::ledger {

struct Sample {
  Sample() = default;
  Sample(const Place& place, const Piece& piece);

  Reading reading;
  std::vector<uint8_t> slots;  // Those that lie in this rank's piece.
  int64_t count = 0;           // Of the whole.

  std::vector<float> sketch() const;  // Empty if it could not be read.
};

int64_t count_of(const Piece& piece);  // Of the whole.
uint64_t position_of_corner(const Piece& piece);

}  // namespace gradblame::runtime::ledger
