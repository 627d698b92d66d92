// A C++ program's stacks with lines in place of addresses, so that the rules read them as they do Python's.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/stacks/lines.h"
#include "trace/reader.h"

namespace gradblame {

bool is_native(const trace::Trace& trace);

class NativeStacks {
 public:
  NativeStacks(const trace::Trace& trace, const std::string& trace_file);
  NativeStacks(const NativeStacks&) = delete;
  NativeStacks& operator=(const NativeStacks&) = delete;

  // The compiler repeats a line at many addresses. Stacks through the same lines have one canonical id.
  trace::StackId canonical(trace::StackId stack) const;

  const trace::StackNode& node(trace::StackId stack) const { return nodes_[canonical(stack)]; }
  const trace::Frame& frame(trace::StackId stack) const { return frames_[node(stack).frame].first; }
  Origin origin(trace::StackId stack) const { return frames_[node(stack).frame].second; }
  std::string_view text(trace::StringId id) const { return id < texts_.size() ? texts_[id] : std::string_view(); }
  const std::vector<trace::SourceRun>& sources() const { return sources_; }

  // By binary or source file, why it has no lines or no text, and what to do.
  const std::map<std::string, std::string>& problems() const { return lines_.problems; }

 private:
  std::vector<Place> places_of(const trace::Trace& trace, const trace::Frame& frame, const std::string& unresolved);
  trace::StringId intern(const std::string& text);
  trace::FrameId intern(const Place& place);
  trace::StackId extend(trace::StackId caller, trace::FrameId frame);

  Lines lines_;
  std::vector<trace::StackId> canonical_{0};  // For the trace's own ids. Canonical ones follow them.
  std::vector<trace::StackNode> nodes_;
  std::vector<std::pair<trace::Frame, Origin>> frames_{{{}, Origin::Torch}};
  std::vector<std::string_view> texts_{1};
  std::vector<trace::SourceRun> sources_;

  std::map<std::string, trace::StringId> text_ids_;
  std::map<trace::Frame, trace::FrameId> frame_ids_;
  std::map<std::pair<trace::StackId, trace::FrameId>, trace::StackId> stack_ids_;
};

}  // namespace gradblame
