// Events as bytes. Operands are numbered by age, so the same work at another step gives the same bytes.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "trace/event.h"

namespace gradblame::trace {

class FormatError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr size_t kMaxVarintBytes = 10;

inline char* put_varint(char* out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) *out++ = static_cast<char>(value | 0x80);
  *out++ = static_cast<char>(value);
  return out;
}

void append_varint(std::string& out, uint64_t value);
void append_text(std::string& out, std::string_view text);
void append_float(std::string& out, float number);

// Reads bytes that cannot be trusted; throws FormatError at their end.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }
  std::string_view bytes(uint64_t count);
  std::string_view text() { return bytes(varint()); }
  float float32();
  uint32_t varint32() {
    const uint64_t value = varint();
    if (value > UINT32_MAX) throw FormatError("a number is out of range");
    return static_cast<uint32_t>(value);
  }
  uint64_t varint() {
    if (rest_.empty() || static_cast<uint8_t>(rest_.front()) >= 0x80) return long_varint();
    const auto value = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    return value;
  }

 private:
  uint64_t long_varint();

  std::string_view rest_;
};

inline size_t max_encoded_size(const Event& event) {
  return (15 + 2 * (event.inputs.size() + event.outputs.size())) * kMaxVarintBytes + event.payload.size();
}

// `newest` is the highest id that was stored by age so far; these advance it.
char* encode(const Event& event, TensorId& newest, char* out);
std::string encoded(const Event& event, TensorId& newest);
void decode(Cursor& cursor, TensorId& newest, Event& event);

// FNV-1a. It continues `hash`, the checksum of the bytes before.
inline constexpr uint32_t kEmptyChecksum = 2166136261U;
uint32_t checksum(std::string_view bytes, uint32_t hash = kEmptyChecksum);
// Of no bytes. It differs from block to block, so that a tail that was published does not pass for the next.
inline uint32_t empty_tail_checksum(uint64_t block) { return kEmptyChecksum ^ static_cast<uint32_t>(block); }

}  // namespace gradblame::trace
