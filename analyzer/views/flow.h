// The ops between parameters and losses in one step, as a tree of module calls. What a loop repeats is one part.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "analyzer/views/turns.h"

namespace gradblame {

using PartId = uint32_t;                                  // 0 is the root, and a parent precedes its children.
using Links = std::map<std::pair<PartId, PartId>, bool>;  // From, to, and whether gradient flows back.

// A call of a module, or the ops that one expression ran.
struct Part {
  PartId parent = 0;
  ModuleId module = 0;  // 0 for ops.
  StackId stack = 0;    // Of the ops, or of the call.
  size_t backward = 0;  // The next one after it ran.
  std::vector<PartId> children{};
  std::vector<std::string_view> ops{};
  bool is_loss = false, is_cause = false, is_victim = false;
  bool is_unread = false;   // No op, but harmed parameters that none read.
  bool has_inside = false;  // More than a stock layer's few ops.

  // These include all that lies below it.
  std::set<ParameterId> parameters{}, harmed{};
  bool live = false, trainable = false, live_parameters = false;
  int marks = 0;  // Losses, causes, victims and the unread.
};

struct Flow {
  struct Request {
    size_t backward = 0;
    Ordinal cause = 0, victim = 0;
    std::set<ParameterId> harmed{};
    bool every_op = false;  // Also what depends on no parameter, and each turn of a loop.
  };

  Flow(const Process& source, const Request& request);

  const Process& process;
  Turns turns;
  Round round;
  std::vector<Part> parts{1};
  Links links;
};

}  // namespace gradblame
