// Copies the source around each line, with its literals masked, so that a report reads the same after the files have
// changed.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/stacks/lines.h"

namespace gradblame::resolver {

// Debug information gives one column of a call. This widens it to the function's name and its arguments.
void mark_call(Place& place, std::string_view line);

class Excerpts {
 public:
  void add(Place& place, const std::filesystem::path& binary, Lines& lines);

 private:
  std::map<std::string, std::vector<std::string>> files_;
};

}  // namespace gradblame::resolver
