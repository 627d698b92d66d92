#include "trace/tables.h"

#include <algorithm>
#include <numeric>

#include "trace/codec.h"

namespace gradblame::trace {
namespace {

// The landmarks that the analyzer keeps one by one, so that their number decides its memory.
bool is_milestone(Kind kind) {
  switch (kind) {
    case Kind::Gradient:
    case Kind::Marked:
    case Kind::RequiresGrad:
    case Kind::UnitState:
    case Kind::UnitOutput:
    case Kind::StandIn:
    case Kind::Payload:
    case Kind::StaleRead:
    case Kind::Reduced:
    case Kind::Branch:
    case Kind::ValuesLag:
    case Kind::Synchronized:
    case Kind::Moves:
    case Kind::Rate:
      return false;
    default:
      return true;
  }
}

size_t hash_of(const Definitions& definitions) {
  const auto add = [](size_t hash, const StackNode& node) { return hash * 31 + node.frame + node.module; };
  return std::accumulate(definitions.stacks.begin(), definitions.stacks.end(), definitions.strings.size(), add);
}

bool are_equal(const Definitions& one, const Definitions& other) {
  return one.stacks == other.stacks && one.frames == other.frames && one.strings == other.strings &&
         one.sources == other.sources;
}

}  // namespace

Chunk::Chunk(std::string_view stored) : bytes(stored) {
  if (bytes.empty()) throw FormatError("a chunk is empty");
  Event event;
  for (Cursor cursor(bytes); !cursor.done(); ++events) {
    const size_t left = cursor.rest().size();
    const TensorId born_before = born;
    decode(cursor, born, event);
    highest_stack = std::max(highest_stack, event.stack);
    highest_name = std::max(highest_name, event.name);
    if (!event.is_landmark()) continue;
    landmarks.push_back(
        {born_before, static_cast<uint32_t>(bytes.size() - left), static_cast<uint16_t>(events), event.kind});
    kinds |= bit_of(event.kind);
    landmark_bytes += static_cast<uint32_t>(left - cursor.rest().size());
    milestones += is_milestone(event.kind) ? 1 : 0;
  }
  landmarks.shrink_to_fit();
}

const Chunk& Pool::chunk(std::string_view bytes) {
  std::unique_lock lock(mutex_);
  if (const auto known = chunks_.find(bytes); known != chunks_.end()) return *known->second;
  lock.unlock();
  auto made = std::make_unique<Chunk>(bytes);
  const std::string_view key = made->bytes;
  lock.lock();
  return *chunks_.try_emplace(key, std::move(made)).first->second;
}

const Definitions& Pool::intern(std::unique_ptr<Definitions> definitions) {
  const size_t hash = hash_of(*definitions);
  const std::lock_guard lock(mutex_);
  // Only the first with this hash is compared, so that ranks which all differ a little take linear time.
  const auto known = definitions_.find(hash);
  if (known != definitions_.end() && are_equal(*known->second, *definitions)) return *known->second;
  [](auto&... tables) { (tables.shrink_to_fit(), ...); }(definitions->strings, definitions->frames, definitions->stacks,
                                                         definitions->sources);
  return *definitions_.emplace(hash, std::move(definitions))->second;
}

}  // namespace gradblame::trace
