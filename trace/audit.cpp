#include "trace/audit.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <unordered_map>

#include "trace/codec.h"

namespace gradblame::trace {
namespace {

static_assert(std::endian::native == std::endian::little);

// An entry stores only the fields that it has, or in which it differs from the one before it.
enum AuditField : uint8_t {
  kAt = 1U << 0,
  kBuffer = 1U << 1,
  kSite = 1U << 2,
  kSubject = 1U << 3,
  kPart = 1U << 4,
  kSources = 1U << 5,
  kNumbers = 1U << 6,
  kSameNumbers = 1U << 7,  // As the last that were stored for its parameter.
};

constexpr size_t kMostSources = 64;

uint8_t fields_of(const AuditEntry& entry, const AuditEntry& previous, bool repeats_numbers) {
  const uint8_t numbers = entry.numbers.empty() ? 0 : repeats_numbers ? kSameNumbers : kNumbers;
  return (entry.at != previous.at ? kAt : 0) | (entry.buffer != 0 ? kBuffer : 0) |
         (entry.stack != 0 || entry.name != 0 ? kSite : 0) | (entry.subject != 0 ? kSubject : 0) |
         (entry.part != 0 ? kPart : 0) | (entry.sources.empty() ? 0 : kSources) | numbers;
}

void append_entry(std::string& out, const AuditEntry& entry, uint8_t fields, Ordinal previous) {
  out += {static_cast<char>(entry.role), static_cast<char>(entry.flags), static_cast<char>(fields)};
  append_varint(out, entry.parameter);
  if ((fields & kAt) != 0) append_varint(out, entry.at - previous);
  if ((fields & kBuffer) != 0) append_varint(out, entry.buffer);
  if ((fields & kSite) != 0) {
    append_varint(out, entry.stack);
    append_varint(out, entry.name);
  }
  if ((fields & kSubject) != 0) append_varint(out, entry.subject);
  if ((fields & kPart) != 0) append_varint(out, entry.part);
  if ((fields & kSources) != 0) append_varint(out, entry.sources.size());
  for (const BufferId source : entry.sources) append_varint(out, source);
  if ((fields & kNumbers) != 0)
    append_text(out, {reinterpret_cast<const char*>(entry.numbers.data()), entry.numbers.size() * sizeof(float)});
}

void read_fields(Cursor& cursor, uint8_t fields, AuditEntry& entry) {
  entry.parameter = cursor.varint();
  if ((fields & kAt) != 0) entry.at += cursor.varint();
  if ((fields & kBuffer) != 0) entry.buffer = cursor.varint32();
  if ((fields & kSite) != 0) {
    entry.stack = cursor.varint32();
    entry.name = cursor.varint32();
  }
  if ((fields & kSubject) != 0) entry.subject = cursor.varint32();
  if ((fields & kPart) != 0) entry.part = cursor.varint();
  const uint64_t sources = (fields & kSources) != 0 ? cursor.varint() : 0;
  if (sources > kMostSources) throw FormatError("a write has too many sources");
  for (uint64_t index = 0; index < sources; ++index) entry.sources.push_back(cursor.varint32());
  if ((fields & kNumbers) == 0) return;
  const std::string_view numbers = cursor.text();
  if (numbers.empty() || numbers.size() % sizeof(float) != 0 || numbers.size() > kSketchSize * sizeof(float))
    throw FormatError("a sketch has a wrong size");
  entry.numbers.resize(numbers.size() / sizeof(float));
  std::memcpy(entry.numbers.data(), numbers.data(), numbers.size());
}

}  // namespace

std::string encode_audit(std::span<const AuditEntry> entries) {
  std::string out;
  const AuditEntry none;
  const AuditEntry* previous = &none;
  std::unordered_map<TensorId, const AuditEntry*> last_with_numbers;
  for (const AuditEntry& entry : entries) {
    const AuditEntry*& last = last_with_numbers[entry.parameter];
    append_entry(out, entry, fields_of(entry, *previous, last != nullptr && last->numbers == entry.numbers),
                 previous->at);
    if (!entry.numbers.empty()) last = &entry;
    previous = &entry;
  }
  return out;
}

std::vector<AuditEntry> decode_audit(std::string_view bytes) {
  std::vector<AuditEntry> entries;
  std::unordered_map<TensorId, size_t> last_with_numbers;
  for (Cursor cursor(bytes); !cursor.done();) {
    const std::string_view head = cursor.bytes(3);
    const auto fields = static_cast<uint8_t>(head[2]);
    AuditEntry entry{.role = std::min(static_cast<AuditRole>(head[0]), AuditRole::Unknown),
                     .flags = static_cast<uint8_t>(head[1]),
                     .at = entries.empty() ? 0 : entries.back().at};
    read_fields(cursor, fields, entry);
    if ((fields & kSameNumbers) != 0) {
      const auto last = last_with_numbers.find(entry.parameter);
      if (last == last_with_numbers.end()) throw FormatError("a sketch repeats one that is not there");
      entry.numbers = entries[last->second].numbers;
    }
    if (!entry.numbers.empty()) last_with_numbers[entry.parameter] = entries.size();
    entries.push_back(std::move(entry));
  }
  return entries;
}

}  // namespace gradblame::trace
