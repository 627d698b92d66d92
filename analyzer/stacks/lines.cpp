#include "analyzer/stacks/lines.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "analyzer/text/wording.h"
#include "trace/codec.h"

namespace gradblame {
namespace {

namespace fs = std::filesystem;
using trace::append_text;
using trace::append_varint;
using trace::Cursor;
using trace::FormatError;

constexpr std::string_view kLinesMagic = "gradblame lines 1\n";
constexpr uintmax_t kLargestFile = 256U << 20;

void append_place(std::string& out, const Place& place) {
  append_text(out, place.file);
  append_text(out, place.function);
  for (const uint32_t number : {place.line, place.column, place.end_column, place.function_line})
    append_varint(out, number);
  append_varint(out, static_cast<uint64_t>(place.origin));
}

Place read_place(Cursor& cursor) {
  Place place{std::string(cursor.text()), std::string(cursor.text()), cursor.varint32(),
              cursor.varint32(),          cursor.varint32(),          cursor.varint32()};
  const uint64_t origin = cursor.varint();
  if (origin > static_cast<uint64_t>(Origin::Torch)) throw FormatError("a frame is of an unknown kind");
  place.origin = static_cast<Origin>(origin);
  return place;
}

}  // namespace

std::string Lines::serialize() const {
  std::string body;
  append_varint(body, places.size());
  for (const auto& [address, inlined] : places) {
    append_text(body, address.first);
    append_varint(body, address.second);
    append_varint(body, inlined.size());
    for (const Place& place : inlined) append_place(body, place);
  }
  append_varint(body, source.size());
  for (const auto& [where, text] : source) {
    append_text(body, where.first);
    append_varint(body, where.second);
    append_text(body, text);
  }
  for (const auto& [file, problem] : problems) {
    append_text(body, file);
    append_text(body, problem);
  }
  std::string bytes(kLinesMagic);
  append_varint(bytes, trace::checksum(body));
  return bytes + body;
}

Lines Lines::parse(std::string_view bytes) {
  if (!bytes.starts_with(kLinesMagic)) throw FormatError("it is not a file of lines that this gradblame can read");
  Cursor cursor(bytes.substr(kLinesMagic.size()));
  const uint32_t checksum = cursor.varint32();
  if (checksum != trace::checksum(cursor.rest())) throw FormatError("it fails its checksum");
  Lines lines;
  for (uint64_t count = cursor.varint(); count > 0; --count) {
    std::vector<Place>& inlined = lines.places[{std::string(cursor.text()), cursor.varint()}];
    const uint64_t depth = cursor.varint();
    if (depth > kMostInlined || !inlined.empty()) throw FormatError("an address has too many frames");
    while (inlined.size() < depth) inlined.push_back(read_place(cursor));
  }
  for (uint64_t count = cursor.varint(); count > 0; --count) {
    std::string& text = lines.source[{std::string(cursor.text()), cursor.varint32()}];
    text = cursor.text();
  }
  while (!cursor.done()) {
    std::string& problem = lines.problems[std::string(cursor.text())];
    problem = cursor.text();
  }
  return lines;
}

fs::path Lines::path_beside(fs::path trace_file, const char* extension) {
  return trace_file.replace_extension(extension);
}

Lines Lines::read_beside(const fs::path& trace_file, const char* extension) {
  const fs::path path = path_beside(trace_file, extension);
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (!fs::exists(status)) return {};
  // A trace may come from someone else, so a link in it must not lead to a file of this machine.
  if (!fs::is_regular_file(status)) throw FormatError("it is not a regular file");
  const uintmax_t size = fs::file_size(path, error);
  if (size > kLargestFile) throw FormatError("it is too large");
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size)))
    throw FormatError("it cannot be read");
  return parse(bytes);
}

std::string address_name(std::string_view binary, uint64_t address) {
  return fmt::format("{}+{:#x}", file_name_of(binary), address);
}

}  // namespace gradblame
