// What the fuzzer does with one input. The unit tests do the same with the inputs that it found.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include "analyzer/compare/value_comparison.h"
#include "analyzer/rules/analyze.h"
#include "analyzer/views/parameter_story.h"
#include "analyzer/views/pictures.h"
#include "analyzer/views/timeline.h"

namespace gradblame {

// A mutated block or tail would stop at its checksum, and nothing behind that would be tried.
inline std::string with_valid_checksums(std::string bytes) {
  trace::FileHeader header;
  if (bytes.size() < sizeof header) return bytes;
  std::memcpy(&header, bytes.data(), sizeof header);
  std::memset(&bytes[offsetof(trace::FileHeader, tail_check)], 0, sizeof header.tail_check);
  trace::BlockHeader block;
  for (size_t at = sizeof header + header.tail_capacity; at + sizeof block <= bytes.size(); at += block.size) {
    std::memcpy(&block, &bytes[at], sizeof block);
    block.checksum = trace::checksum(std::string_view(bytes).substr(at + sizeof block, block.size));
    std::memcpy(&bytes[at], &block, sizeof block);
    at += sizeof block;
  }
  return bytes;
}

// A job need not have a parameter to tell of, or a step to draw.
void unless_refused(const auto& show) try { show(); } catch (const std::invalid_argument&) {
  return;
}

// The input is the files of a job, end to end. Returns how many of them opened.
inline size_t judge_bytes(std::string_view bytes) {
  constexpr size_t kMostFiles = 4, kMostEvents = 200'000;
  const std::string_view magic(trace::kMagic.data(), trace::kMagic.size());
  Job job;
  for (size_t files = 0; !bytes.empty() && files < kMostFiles; ++files) {
    const std::string_view file = bytes.substr(0, bytes.find(magic, 1));
    bytes.remove_prefix(file.size());
    try {
      trace::Trace parsed = trace::Trace::parse(with_valid_checksums(std::string(file)));
      // A few bytes can stand for a long run. That is no fault, and would use up the fuzzer's time.
      if (parsed.end() < kMostEvents) job.processes.push_back(std::make_unique<Process>(std::move(parsed), ""));
    } catch (const trace::FormatError&) {
      continue;
    }
  }
  if (job.processes.empty()) return 0;
  const Report report = analyze(job);
  compare_values(job, job);
  timeline_of(job, report);
  unless_refused([&] { stories_of(job, report, "*"); });
  unless_refused([&] { picture_of(job, report, {}); });
  return job.processes.size();
}

}  // namespace gradblame
