#include "trace/snapshot.h"

#include <algorithm>

#include "trace/audit.h"
#include "trace/codec.h"

namespace gradblame::trace {

std::string encode_snapshot(std::span<const SnapshotEntry> entries) {
  std::string out;
  for (size_t index = 0; index < entries.size(); ++index) {
    const SnapshotEntry& entry = entries[index];
    out += {static_cast<char>(entry.role), static_cast<char>(entry.flags)};
    for (const uint64_t number : {entry.parameter, entry.op, entry.part, entry.count, uint64_t{entry.sources.size()}})
      append_varint(out, number);
    for (const uint32_t source : entry.sources) append_varint(out, index - source);
    append_float(out, entry.norm);
    append_varint(out, entry.numbers.size());
    for (const float number : entry.numbers) append_float(out, number);
  }
  return out;
}

std::vector<SnapshotEntry> decode_snapshot(std::string_view bytes) {
  std::vector<SnapshotEntry> entries;
  for (Cursor cursor(bytes); !cursor.done();) {
    const std::string_view head = cursor.bytes(2);
    SnapshotEntry entry{std::min(static_cast<SnapshotRole>(head[0]), SnapshotRole::Unknown),
                        static_cast<uint8_t>(head[1]),
                        cursor.varint(),
                        cursor.varint(),
                        cursor.varint(),
                        cursor.varint()};
    for (uint64_t sources = cursor.varint(); sources > 0; --sources) {
      const uint64_t back = cursor.varint();
      if (back == 0 || back > entries.size()) throw FormatError("a value is made of one that is not there");
      entry.sources.push_back(static_cast<uint32_t>(entries.size() - back));
    }
    entry.norm = cursor.float32();
    const uint64_t numbers = cursor.varint();
    if (numbers > kSketchSize) throw FormatError("a sketch has a wrong size");
    entry.numbers.resize(numbers);
    for (float& number : entry.numbers) number = cursor.float32();
    entries.push_back(std::move(entry));
  }
  return entries;
}

}  // namespace gradblame::trace
