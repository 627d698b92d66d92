// The source lines behind a C++ program's addresses. `gradblame resolve` writes them to a file beside the trace.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/report/finding.h"

namespace gradblame {

struct Place {
  std::string file{};  // The binary, if there is no line.
  std::string function{};
  uint32_t line = 0, column = 0, end_column = 0, function_line = 0;
  Origin origin = Origin::User;

  bool operator==(const Place&) const = default;
};

struct Lines {
  static constexpr size_t kMostInlined = 256;
  static constexpr const char* kExtension = ".lines";

  // By build id and address; outermost first, through the inlined calls.
  std::map<std::pair<std::string, uint64_t>, std::vector<Place>> places{};
  std::map<std::pair<std::string, uint32_t>, std::string> source{};  // By file and line.
  std::map<std::string, std::string> problems{};                     // By binary or source file: what is missing.

  bool operator==(const Lines&) const = default;

  std::string serialize() const;
  static Lines parse(std::string_view bytes);  // Throws trace::FormatError.

  // Empty if there is no such file. Throws trace::FormatError if it is damaged, or a link.
  static Lines read_beside(const std::filesystem::path& trace_file, const char* extension = kExtension);
  static std::filesystem::path path_beside(std::filesystem::path trace_file, const char* extension = kExtension);
};

std::string address_name(std::string_view binary, uint64_t address);  // "train+0x4f2a"

}  // namespace gradblame
