// A rank died or raised an error of its own, and what the others report is only the consequence.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

// The errors that speak of a peer.
struct PeerErrors {
  std::vector<int> ranks{};
  const Process* first = nullptr;
  StackId first_at = 0;
};

struct LostRank {
  enum class Reason : uint8_t { Raised, OutOfMemory, Vanished, AwaitedInVain, NoTrace };
  Reason reason;
  PeerErrors peer_errors;
  Failure failure{};
  std::vector<int> without_trace{};
};

Finding describe(const Process& process, const LostRank& fault);

}  // namespace gradblame
