#include "trace/codec.h"

#include <array>

namespace gradblame::trace {
namespace {

// Ages are signed (a new tensor is ahead of `newest`) and stored with the sign in the lowest bit.
char* encode_operands(const std::vector<Operand>& operands, TensorId& newest, char* out) {
  out = put_varint(out, operands.size());
  for (const Operand& operand : operands) {
    uint64_t reference = operand.id;
    if (!operand.has(Operand::kLasting)) {
      reference = operand.id > newest ? ((operand.id - newest) << 1) | 1 : (newest - operand.id) << 1;
      if (operand.id > newest) newest = operand.id;
    }
    out = put_varint(out, (reference << Operand::kFlagBits) | operand.flags);
  }
  return out;
}

void decode_operands(Cursor& cursor, TensorId& newest, std::vector<Operand>& operands) {
  const uint64_t count = cursor.varint();
  if (count > cursor.rest().size()) throw FormatError("an event has more operands than bytes");
  operands.resize(count);
  for (Operand& operand : operands) {
    const uint64_t stored = cursor.varint();
    const uint64_t reference = stored >> Operand::kFlagBits;
    operand.flags = static_cast<uint8_t>(stored & ((1U << Operand::kFlagBits) - 1));
    if (operand.has(Operand::kLasting)) {
      operand.id = reference;
    } else if ((reference & 1) != 0) {
      operand.id = newest += reference >> 1;
    } else {
      operand.id = newest - (reference >> 1);
    }
  }
}

}  // namespace

void append_varint(std::string& out, uint64_t value) {
  std::array<char, kMaxVarintBytes> bytes{};
  out.append(bytes.data(), put_varint(bytes.data(), value));
}

void append_text(std::string& out, std::string_view text) {
  append_varint(out, text.size());
  out += text;
}

std::string_view Cursor::bytes(uint64_t count) {
  if (count > rest_.size()) throw FormatError("a record is cut short");
  const std::string_view taken = rest_.substr(0, count);
  rest_.remove_prefix(count);
  return taken;
}

uint64_t Cursor::long_varint() {
  uint64_t value = 0;
  for (size_t index = 0; index < rest_.size() && index < kMaxVarintBytes; ++index) {
    const auto byte = static_cast<uint8_t>(rest_[index]);
    value |= static_cast<uint64_t>(byte & 0x7F) << (7 * index);
    if (byte < 0x80) {
      rest_.remove_prefix(index + 1);
      return value;
    }
  }
  throw FormatError("a number is cut short");
}

char* encode(const Event& event, TensorId& newest, char* out) {
  *out++ = static_cast<char>(event.kind);
  out = put_varint(out, event.flags);
  out = put_varint(out, event.stack);
  out = put_varint(out, event.name);
  out = put_varint(out, event.subject);
  out = put_varint(out, event.value);
  out = put_varint(out, event.other);
  return encode_operands(event.outputs, newest, encode_operands(event.inputs, newest, out));
}

void decode(Cursor& cursor, TensorId& newest, Event& event) {
  const uint64_t kind = cursor.varint();
  if (kind > static_cast<uint64_t>(kLastKind)) throw FormatError("an event is of an unknown kind");
  event.kind = static_cast<Kind>(kind);
  event.flags = cursor.varint32();
  event.stack = cursor.varint32();
  event.name = cursor.varint32();
  event.subject = cursor.varint32();
  event.value = cursor.varint();
  event.other = cursor.varint();
  decode_operands(cursor, newest, event.inputs);
  decode_operands(cursor, newest, event.outputs);
}

// FNV-1a.
uint32_t checksum(std::string_view bytes) {
  uint32_t hash = 2166136261U;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 16777619U;
  return hash;
}

}  // namespace gradblame::trace
