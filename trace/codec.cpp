#include "trace/codec.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace gradblame::trace {
namespace {

constexpr uint32_t kHasFields = 1U << 30;  // Among an event's stored flags.
constexpr uint16_t kPackedFlags = (1U << Operand::kFlagBits) - 1;

enum Field : uint8_t { kDetail = 1, kOperandFlags = 2, kPayload = 3 };

bool has_further_flags(const Event& event) {
  const auto has_some = [](const Operand& operand) { return operand.flags > kPackedFlags; };
  return std::ranges::any_of(event.inputs, has_some) || std::ranges::any_of(event.outputs, has_some);
}

void append_field(std::string& out, Field field, std::string_view content) {
  append_varint(out, field);
  append_text(out, content);
}

char* encode_fields(const Event& event, char* out) {
  std::string fields, detail, further_flags;
  append_varint(detail, event.detail);
  if (event.detail != 0) append_field(fields, kDetail, detail);
  for (const auto* operands : {&event.inputs, &event.outputs}) {
    for (const Operand& operand : *operands) append_varint(further_flags, operand.flags >> Operand::kFlagBits);
  }
  if (has_further_flags(event)) append_field(fields, kOperandFlags, further_flags);
  if (!event.payload.empty()) append_field(fields, kPayload, event.payload);
  return std::ranges::copy(fields, put_varint(out, fields.size())).out;
}

void decode_fields(Cursor fields, Event& event) {
  while (!fields.done()) {
    const uint64_t field = fields.varint();
    Cursor content(fields.text());
    if (field == kDetail) event.detail = content.varint32();
    if (field == kPayload) event.payload = content.rest();
    if (field != kOperandFlags) continue;
    for (auto* operands : {&event.inputs, &event.outputs}) {
      for (Operand& operand : *operands) operand.flags |= static_cast<uint16_t>(content.varint() << Operand::kFlagBits);
    }
  }
}

// Ages are signed (a new tensor is ahead of `newest`) and stored with the sign in the lowest bit.
char* encode_operands(const std::vector<Operand>& operands, TensorId& newest, char* out) {
  out = put_varint(out, operands.size());
  for (const Operand& operand : operands) {
    uint64_t reference = operand.id;
    if (!operand.has(Operand::kLasting)) {
      reference = operand.id > newest ? ((operand.id - newest) << 1) | 1 : (newest - operand.id) << 1;
      if (operand.id > newest) newest = operand.id;
    }
    out = put_varint(out, (reference << Operand::kFlagBits) | (operand.flags & kPackedFlags));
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
    operand.flags = static_cast<uint16_t>(stored & kPackedFlags);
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

void append_float(std::string& out, float number) { out.append(reinterpret_cast<const char*>(&number), sizeof number); }

float Cursor::float32() {
  float number = 0;
  std::memcpy(&number, bytes(sizeof number).data(), sizeof number);
  return number;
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
  const bool has_fields = event.detail != 0 || !event.payload.empty() || has_further_flags(event);
  *out++ = static_cast<char>(event.kind);
  out = put_varint(out, event.flags | (has_fields ? kHasFields : 0));
  out = put_varint(out, event.stack);
  out = put_varint(out, event.name);
  out = put_varint(out, event.subject);
  out = put_varint(out, event.value);
  out = put_varint(out, event.other);
  out = encode_operands(event.outputs, newest, encode_operands(event.inputs, newest, out));
  return has_fields ? encode_fields(event, out) : out;
}

std::string encoded(const Event& event, TensorId& newest) {
  std::string bytes(max_encoded_size(event), '\0');
  bytes.resize(static_cast<size_t>(encode(event, newest, bytes.data()) - bytes.data()));
  return bytes;
}

void decode(Cursor& cursor, TensorId& newest, Event& event) {
  event.kind = static_cast<Kind>(std::min(cursor.varint(), static_cast<uint64_t>(Kind::Unknown)));
  const uint64_t flags = cursor.varint();
  event.flags = static_cast<uint32_t>(flags & (kHasFields - 1));
  event.stack = cursor.varint32();
  event.name = cursor.varint32();
  event.subject = cursor.varint32();
  event.value = cursor.varint();
  event.other = cursor.varint();
  decode_operands(cursor, newest, event.inputs);
  decode_operands(cursor, newest, event.outputs);
  event.detail = 0;
  event.payload.clear();
  if ((flags & kHasFields) != 0) decode_fields(Cursor(cursor.text()), event);
}

// FNV-1a.
uint32_t checksum(std::string_view bytes, uint32_t hash) {
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 16777619U;
  return hash;
}

}  // namespace gradblame::trace
