// Captures native stacks. Use it under the session's lock.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <string>
#include <vector>

#include "runtime/core/session.h"

namespace gradblame::runtime::native {

// A stack as the process knows it. Unlike a StackId it is still valid in the session of a forked child.
using PathId = uint32_t;

class CallPaths {
 public:
  static CallPaths& instance();

  PathId capture();
  PathId latest() const { return latest_; }
  StackId stack_of(Session& session, PathId path);

 private:
  struct Binary {
    uintptr_t base = 0, begin = 0, end = 0;
    std::string path{}, build_id{};
  };
  struct Call {
    uint32_t binary;
    uint64_t offset;

    auto operator<=>(const Call&) const = default;
  };
  // Where the next return address lies, after those read so far. At the end of a stack, its layout.
  struct Hint {
    uint32_t id = 0, layout = 0;
    const uintptr_t* slot = nullptr;
  };
  // One stack's return addresses and their places, and which stack came next the last time. Steps repeat, so that one
  // is tried first.
  struct Layout {
    uintptr_t frame = 0;
    std::vector<std::pair<const uintptr_t*, uintptr_t>> slots{};
    PathId path = 0;
    uint32_t next = 0;
  };
  using HintKey = std::pair<uint32_t, uintptr_t>;
  struct HintHash {
    size_t operator()(const HintKey& key) const { return key.second + (uint64_t{key.first} << 40) + key.first; }
  };

  PathId unwind(uintptr_t frame);
  Hint& hint_after(uint32_t id, uintptr_t value);
  const Binary* binary_at(uintptr_t address);

  ska::flat_hash_map<HintKey, Hint, HintHash> hints_;
  std::vector<Binary> binaries_;
  std::map<std::vector<Call>, PathId> path_ids_;
  std::vector<const std::vector<Call>*> paths_{nullptr};  // Innermost first.
  std::vector<Layout> layouts_{1};
  uint32_t latest_layout_ = 0;
  PathId latest_ = 0;
};

// While it is not 0, this is the stack of everything that the thread does.
inline thread_local StackId pinned_stack = 0;

StackId walk_native_stack(Session& session);

}  // namespace gradblame::runtime::native
