#include "analyzer/stacks/quotes.h"

#include <fnmatch.h>

#include "analyzer/text/wording.h"
#include "trace/codec.h"
#include "trace/format.h"
#include "trace/source_file.h"

namespace gradblame {
namespace {

// A comment may follow.
bool is_masked_form_of(std::string_view masked, const std::string& line) {
  std::string pattern;
  while (!masked.empty()) {
    const bool is_left_out = masked.starts_with(trace::kLeftOut);
    const bool is_mask = masked[0] == trace::kTextMask || masked[0] == trace::kDigitMask;
    pattern += is_left_out ? "*" : is_mask ? "?" : std::string{'\\', masked[0]};
    masked.remove_prefix(is_left_out ? trace::kLeftOut.size() : 1);
  }
  return fnmatch((pattern + "*").c_str(), line.c_str(), 0) == 0;
}

}  // namespace

const Lines& Quotes::all() {
  if (lines_) return *lines_;
  try {
    lines_ = trace_file_.empty() ? Lines() : Lines::read_beside(trace_file_, kExtension);
  } catch (const trace::FormatError&) {
    lines_.emplace();  // The masked lines are shown then.
  }
  return *lines_;
}

// The project may have been moved since the run, so the current folder is tried too.
Quotes::Text Quotes::read(const File& file) const {
  for (const std::filesystem::path& path : {working_folder_ / file.path, std::filesystem::path(file.name)}) {
    const trace::SourceFile source = trace::read_source_file(path);
    std::error_code error;
    const bool is_same = file.checksum.empty() ? last_write_time(path, error) <= last_write_time(trace_file_, error)
                                               : file.checksum == std::to_string(source.checksum);
    if (is_same && !source.text.empty()) return {path, split_lines(source.text, "\r\n")};
  }
  if (cells_.empty()) return {};
  const std::filesystem::path cell = cells_ / std::filesystem::path(file.path).filename();
  return {cell, split_lines(trace::read_source_file(cell).text, "\r\n")};
}

std::string Quotes::usual_ending(const std::string& name) {
  const auto known = all().source.find({name, 0});
  return known != all().source.end() && !known->second.empty() ? known->second : "\n";
}

const std::string* Quotes::line(const File& file, uint32_t number, std::string_view masked) {
  if (const auto known = all().source.find({file.name, number}); known != all().source.end())
    return is_masked_form_of(masked, known->second) ? &known->second : nullptr;
  if (!may_read_) return nullptr;
  const auto [text, is_new] = texts_.try_emplace(file.name);
  if (is_new) text->second = read(file);
  const std::vector<std::string>& lines = text->second.lines;
  if (number == 0 || number > lines.size() || !is_masked_form_of(masked, lines[number - 1])) return nullptr;
  files_read_.insert(text->second.path);
  lines_->source[{file.name, 0}] = lines[0].substr(without_ending(lines[0]).size());
  return &(lines_->source[{file.name, number}] = lines[number - 1]);
}

}  // namespace gradblame
