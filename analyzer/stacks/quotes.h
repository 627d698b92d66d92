// A trace holds source with its literals masked. The lines that findings show are kept as they were written, in a file
// beside it.
#pragma once

#include <set>

#include "analyzer/stacks/lines.h"

namespace gradblame {

class Quotes {
 public:
  static constexpr const char* kExtension = ".quotes";

  struct File {
    std::string name;           // As in a Frame.
    std::string_view path;      // As in the trace.
    std::string_view checksum;  // Empty if it is not known.
  };

  Quotes(std::filesystem::path trace_file, std::filesystem::path working_folder)
      : trace_file_(std::move(trace_file)), working_folder_(std::move(working_folder)) {}

  // A trace may come from someone else, so the files that it names are not opened unless this was called.
  // `cells` is a folder with copies of a notebook's cells, or empty.
  void allow_reading(std::filesystem::path cells) {
    may_read_ = true;
    cells_ = std::move(cells);
  }

  // With its ending. Null if it is not known, or is not the line that `masked` was made of.
  const std::string* line(const File& file, uint32_t number, std::string_view masked);

  std::string usual_ending(const std::string& name);  // That of the file's first line.

  const Lines& all();
  const std::set<std::filesystem::path>& files_read() const { return files_read_; }  // Empty if nothing is new.

 private:
  struct Text {
    std::filesystem::path path{};
    std::vector<std::string> lines{};
  };

  Text read(const File& file) const;

  std::filesystem::path trace_file_, working_folder_, cells_;
  bool may_read_ = false;
  std::optional<Lines> lines_;
  std::map<std::string, Text> texts_;
  std::set<std::filesystem::path> files_read_;
};

}  // namespace gradblame
