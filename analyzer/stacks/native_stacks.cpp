#include "analyzer/stacks/native_stacks.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "analyzer/lore/files.h"
#include "analyzer/lore/frames.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr size_t kMostNodes = 1U << 21;

}  // namespace

bool is_native(const trace::Trace& trace) { return trace.property("language") == "c++"; }

NativeStacks::NativeStacks(const trace::Trace& trace, const std::string& trace_file) : nodes_(trace.stack_count()) {
  const std::filesystem::path folder = std::filesystem::path(trace_file).parent_path();
  std::string unresolved =
      fmt::format("The lines are not known yet. Where the program's binary is, run: gradblame resolve {}",
                  folder.empty() ? "." : folder.string());
  try {
    if (!trace_file.empty()) lines_ = Lines::read_beside(trace_file);
  } catch (const trace::FormatError& error) {
    unresolved =
        fmt::format("{} is of no use: {}. {}", Lines::path_beside(trace_file).string(), error.what(), unresolved);
  }
  std::vector<std::vector<trace::FrameId>> inlined(trace.frame_count());
  for (trace::FrameId id = 1; id < inlined.size(); ++id) {
    for (const Place& place : places_of(trace, trace.frame(id), unresolved)) inlined[id].push_back(intern(place));
  }
  std::vector<FrameRoles> roles;
  roles.reserve(frames_.size());
  for (const auto& [frame, whose] : frames_) roles.emplace_back(text(frame.file), text(frame.function), whose);
  std::vector<bool> restoring{false};
  for (size_t id = 1; id < trace.stack_count(); ++id) {
    const trace::StackNode& recorded = trace.stack(id);
    trace::StackId stack = canonical_[recorded.caller];
    bool restores = restoring[recorded.caller];
    for (const trace::FrameId frame : inlined[recorded.frame]) {
      // The end of a block that switched grad mode on switches it off again, but is never the line to blame for that.
      restores = restores || roles[frame].has(FrameRole::GradModeRestoring);
      if (frames_[frame].second != Origin::Torch || origin(stack) != Origin::Torch ||
          roles[frame].has(FrameRole::Interface))
        stack = extend(stack, frame);
    }
    restoring.push_back(restores);
    canonical_.push_back(restores ? 0 : stack);
  }
  for (const auto& [where, line] : lines_.source) sources_.push_back({intern(where.first), where.second, line});
  std::ranges::sort(sources_, {}, &trace::SourceRun::place);
}

trace::StackId NativeStacks::canonical(trace::StackId stack) const {
  return stack < canonical_.size() ? canonical_[stack] : stack < nodes_.size() ? stack : 0;
}

std::vector<Place> NativeStacks::places_of(const trace::Trace& trace, const trace::Frame& frame,
                                           const std::string& unresolved) {
  const std::string binary(trace.text(frame.file)), build_id(trace.text(frame.function));
  // The recorder names a frame itself where it stands in for one of torch's functions.
  if (frame.address == 0) return {{.file = binary, .function = build_id, .origin = Origin::Torch}};
  if (const auto found = lines_.places.find({build_id, frame.address}); found != lines_.places.end())
    return found->second;
  lines_.problems.try_emplace(binary, unresolved);
  return {{.file = binary,
           .function = address_name(binary, frame.address),
           .origin = is_torch_or_system_binary(binary) ? Origin::Torch : Origin::User}};
}

trace::StringId NativeStacks::intern(const std::string& text) {
  const auto [known, is_new] = text_ids_.try_emplace(text, texts_.size());
  if (is_new) texts_.emplace_back(known->first);
  return known->second;
}

trace::FrameId NativeStacks::intern(const Place& place) {
  const trace::Frame frame{intern(place.file), intern(place.function), place.line,         place.line,
                           place.column,       place.end_column,       place.function_line};
  const auto [known, is_new] = frame_ids_.try_emplace(frame, frames_.size());
  if (is_new) frames_.emplace_back(frame, place.origin);
  return known->second;
}

trace::StackId NativeStacks::extend(trace::StackId caller, trace::FrameId frame) {
  if (stack_ids_.size() >= kMostNodes) return 0;
  const auto [known, is_new] = stack_ids_.try_emplace({caller, frame}, nodes_.size());
  if (is_new) nodes_.push_back({caller, frame});
  return known->second;
}

}  // namespace gradblame
