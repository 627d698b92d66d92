#include "viz/plain_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace gradblame {
namespace {

struct Letter {
  uint32_t code = 0;
  size_t bytes = 0;  // 0 if this is no UTF-8.
};

Letter first_letter(std::string_view text) {
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const size_t bytes = lead >= 0xF8 ? 0 : lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : lead >= 0xC0 ? 2 : 0;
  if (bytes == 0 || bytes > text.size()) return {};
  uint32_t code = lead & (0x7FU >> bytes);
  for (size_t index = 1; index < bytes; ++index) {
    if ((static_cast<uint8_t>(text[index]) & 0xC0) != 0x80) return {};
    code = (code << 6) | (static_cast<uint8_t>(text[index]) & 0x3F);
  }
  const bool valid = code >= kSmallest[bytes] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
  return valid ? Letter{code, bytes} : Letter{};
}

// The two ranges above 0x2000 reorder the text around them, and XML forbids the last two codes.
bool is_control(uint32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x202A && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069) || code == 0xFFFE || code == 0xFFFF;
}

bool is_wide(uint32_t code) {
  return (code >= 0x1100 && code <= 0x115F) || (code >= 0x2E80 && code <= 0xA4CF) ||
         (code >= 0xAC00 && code <= 0xD7A3) || (code >= 0xF900 && code <= 0xFAFF) ||
         (code >= 0xFF00 && code <= 0xFF60) || (code >= 0x1F300 && code <= 0x3FFFD);
}

// The bytes of the longest start of `text` that fits.
size_t fitting(std::string_view text, size_t width) {
  size_t end = 0;
  for (size_t used = 0; end < text.size();) {
    const size_t bytes = std::max<size_t>(first_letter(text.substr(end)).bytes, 1);
    used += display_width(text.substr(end, bytes));
    if (used > width) break;
    end += bytes;
  }
  return end;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const Letter letter = first_letter(text);
    const std::string_view bytes = text.substr(0, letter.bytes == 0 ? 1 : letter.bytes);
    if (bytes == "\t") {
      shown += "    ";
    } else if (letter.bytes == 0 || is_control(letter.code)) {
      for (const char byte : bytes) shown += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
    } else {
      shown += bytes;
    }
    text.remove_prefix(bytes.size());
  }
  return shown;
}

size_t display_width(std::string_view text) {
  size_t width = 0;
  while (!text.empty()) {
    const Letter letter = first_letter(text);
    width += is_wide(letter.code) ? 2 : letter.code >= 0x300 && letter.code < 0x370 ? 0 : 1;
    text.remove_prefix(letter.bytes == 0 ? 1 : letter.bytes);
  }
  return width;
}

std::string clipped(std::string_view text, size_t width) {
  if (display_width(text) <= width) return std::string(text);
  return std::string(text.substr(0, fitting(text, width - 1))) + "…";
}

std::string clipped_in_middle(std::string_view text, size_t width) {
  const size_t whole = display_width(text), head = width / 3;
  if (whole <= width) return std::string(text);
  return clipped(text, head).append(text.substr(fitting(text, whole - (width - head) + 1)));
}

std::vector<std::string> wrapped(std::string_view text, size_t width, size_t first_line_shorter_by) {
  std::vector<std::string> lines(1);
  for (size_t used = first_line_shorter_by; !text.empty();) {
    const std::string_view word = text.substr(0, text.find(' '));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    if (!lines.back().empty() && used + 1 + display_width(word) > width) {
      lines.emplace_back();
      used = 0;
    }
    used += display_width(word) + (lines.back().empty() ? 0 : 1);
    lines.back().append(lines.back().empty() ? "" : " ").append(word);
  }
  return lines;
}

std::string markup_escaped(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (std::string_view("<>&\"'").find(letter) == std::string_view::npos) {
      escaped += letter;
    } else {
      escaped += fmt::format("&#{};", static_cast<int>(letter));
    }
  }
  return escaped;
}

}  // namespace gradblame
