#include "analyzer/stacks/code.h"

#include <algorithm>

#include "analyzer/lore/files.h"
#include "analyzer/stacks/native_stacks.h"
#include "analyzer/stacks/quotes.h"
#include "analyzer/syntax/masking.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr uint32_t kLongestExcerpt = 8;

bool lies_in(std::string_view path, std::string_view folder) { return !folder.empty() && path.starts_with(folder); }

// The ranks of a job mostly embed the same text, and there may be thousands of them.
std::shared_ptr<const syntax::Outline> shared_outline(syntax::Language language,
                                                      const std::map<uint32_t, std::string_view>& lines) {
  thread_local std::map<std::pair<syntax::Language, std::string>, std::weak_ptr<const syntax::Outline>> known;
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  std::string text;
  for (const auto& [number, line] : lines) text.append(std::to_string(number)).append(" ").append(line).append("\n");
  std::weak_ptr<const syntax::Outline>& entry = known[{language, std::move(text)}];
  std::shared_ptr<const syntax::Outline> outline = entry.lock();
  if (!outline) entry = outline = std::make_shared<syntax::Outline>(language, lines);
  return outline;
}

}  // namespace

Code::Code(const trace::Trace& trace, const std::string& file)
    : trace_(&trace), quotes_(std::make_shared<Quotes>(file, trace.property("working_folder"))) {
  if (is_native(trace)) native_ = std::make_shared<NativeStacks>(trace, file);
}

const trace::StackNode& Code::node(StackId stack) const {
  return native_ ? native_->node(stack) : trace_->stack(stack);
}

const trace::Frame& Code::stored_frame(StackId stack) const {
  return native_ ? native_->frame(stack) : trace_->frame(trace_->stack(stack).frame);
}

std::string_view Code::text(trace::StringId id) const { return native_ ? native_->text(id) : trace_->text(id); }

Origin Code::origin_of(StackId stack) const {
  return native_ ? native_->origin(stack) : origin_of_file(stored_frame(stack).file);
}

Origin Code::origin_of_file(trace::StringId file) const {
  const auto [known, is_new] = origins_.try_emplace(file, Origin::User);
  if (!is_new) return known->second;
  const std::string_view path = trace_->text(file);
  const bool is_package = !package_path(path).empty();
  if (path.empty() || lies_in(path, trace_->property("torch_folder")) ||
      lies_in(path, trace_->property("gradblame_folder")) || lies_in(path, trace_->property("engine_folder")) ||
      is_generated(path) || (!is_package && lies_in(path, trace_->property("stdlib_folder")))) {
    return known->second = Origin::Torch;
  }
  return known->second = is_package ? Origin::Library : Origin::User;
}

FrameRoles Code::roles_of(StackId stack) const {
  const size_t id = node(stack).frame;
  if (id >= roles_.size()) roles_.resize(id + 1);
  std::optional<FrameRoles>& roles = roles_[id];
  if (!roles) roles.emplace(text(stored_frame(stack).file), text(stored_frame(stack).function), origin_of(stack));
  return *roles;
}

Call Code::call(StackId stack) const {
  const trace::Frame& frame = stored_frame(stack);
  return {native_ ? native_->canonical(stack) : stack,
          node(stack).module,
          text(frame.file),
          text(frame.function),
          frame.line,
          frame.function_line,
          frame.file,
          origin_of(stack),
          roles_of(stack)};
}

std::vector<Call> Code::calls(StackId stack) const {
  std::vector<Call> found;
  for (; node(stack).frame != 0; stack = caller(stack)) found.push_back(call(stack));
  return found;
}

std::vector<Call> Code::own_calls(StackId stack) const {
  std::vector<Call> found = calls(stack);
  std::erase_if(found, [](const Call& each) { return each.origin == Origin::Torch; });
  std::reverse(found.begin(), found.end());
  return found;
}

StackId Code::location(StackId stack) const {
  while (stack != 0 && origin_of(stack) == Origin::Torch) stack = caller(stack);
  return native_ ? native_->canonical(stack) : stack;
}

bool Code::has_module(StackId stack, ModuleId module) const {
  while (stack != 0 && node(stack).module != module) stack = caller(stack);
  return stack != 0;
}

bool Code::has_frame(StackId stack, FrameRole role) const {
  while (stack != 0 && !roles_of(stack).has(role)) stack = caller(stack);
  return stack != 0;
}

bool Code::has_any_frame(FrameRole role) const {
  for (trace::FrameId id = 1; !native_ && id < trace_->frame_count(); ++id) {
    const trace::Frame& frame = trace_->frame(id);
    if (FrameRoles(text(frame.file), text(frame.function), origin_of_file(frame.file)).has(role)) return true;
  }
  return false;
}

bool Code::is_inside(StackId stack, FrameRole role) const {
  for (; stack != 0 && origin_of(stack) == Origin::Torch; stack = caller(stack)) {
    if (roles_of(stack).has(role)) return true;
    // What a stock layer does is its own work, and not that of the wrapper which called it.
    if (roles_of(stack).has(FrameRole::ModuleCall)) break;
  }
  return false;
}

StackId Code::skip(StackId stack, FrameRole role) const {
  while (stack != 0 && roles_of(stack).has(role)) stack = caller(stack);
  return stack;
}

std::string Code::line_key(StackId stack) const {
  std::string key;
  for (const Call& each : own_calls(stack)) key.append(each.function).append(":" + std::to_string(each.line) + " ");
  return key;
}

const std::map<uint32_t, std::string_view>& Code::lines_of(trace::StringId file) const {
  const auto [lines, is_new] = lines_.try_emplace(file);
  const auto& sources = native_ ? native_->sources() : trace_->sources();
  for (auto run = std::ranges::lower_bound(sources, file, {}, &trace::SourceRun::file);
       is_new && run != sources.end() && run->file == file; ++run) {
    uint32_t number = run->line;
    for (std::string_view rest = run->text; !rest.empty(); ++number) {
      const size_t end = std::min(rest.find('\n'), rest.size());
      lines->second[number] = rest.substr(0, end);
      rest.remove_prefix(std::min(end + 1, rest.size()));
    }
  }
  return lines->second;
}

const syntax::Outline& Code::outline(trace::StringId file) const {
  std::shared_ptr<const syntax::Outline>& known = outlines_[file];
  if (!known) known = shared_outline(language(), lines_of(file));
  return *known;
}

const std::vector<const syntax::Outline*>& Code::users_outlines() const {
  if (users_outlines_) return *users_outlines_;
  std::vector<const syntax::Outline*>& found = users_outlines_.emplace();
  for (const trace::SourceRun& run : native_ ? native_->sources() : trace_->sources()) {
    if (!native_ && origin_of_file(run.file) != Origin::User) continue;
    if (const auto* file = &outline(run.file); found.empty() || found.back() != file) found.push_back(file);
  }
  return found;
}

std::span<const syntax::Statement> Code::statements_at(StackId stack) const {
  const trace::Frame& frame = stored_frame(location(stack));
  return outline(frame.file).on_line(frame.line);
}

syntax::Expression Code::code_at(StackId stack) const {
  const trace::Frame& frame = stored_frame(location(stack));
  return outline(frame.file).code_at(frame.line);
}

std::string Code::display_path(std::string_view file) const {
  if (const std::string_view in_package = package_path(file); !in_package.empty()) return std::string(in_package);
  const std::string folder = std::string(trace_->property("working_folder")) + "/";
  if (folder.size() > 1 && file.starts_with(folder)) file.remove_prefix(folder.size());
  while (file.starts_with("./")) file.remove_prefix(2);
  return std::string(file);
}

// Only the frame's own lines, since reports are passed on. A `with` or a `for` spans its body, which is not its own.
void Code::add_source(Frame& frame, trace::StringId file) const {
  const std::map<uint32_t, std::string_view>& lines = lines_of(file);
  if (!native_ && frame.end_line > frame.line && lines.contains(frame.line)) {
    if (const auto own = outline(file).on_line(frame.line); own.empty() || frame.end_line > own.back().last) {
      frame.end_line = frame.line;
      frame.end_column = static_cast<uint32_t>(lines.at(frame.line).size()) + 1;
    }
  }
  const uint32_t more = std::min(std::max(frame.end_line, frame.line) - frame.line, kLongestExcerpt);
  for (auto line = lines.lower_bound(frame.line); line != lines.end() && line->first - frame.line <= more; ++line)
    frame.source.emplace(*line);
  frame.file_id = file;
  frame.source_changed = !native_ && !trace_->property(trace::changed_file_key(file)).empty();
}

Frame Code::frame(StackId stack) const {
  const trace::Frame& stored = stored_frame(stack);
  Frame frame{.file = display_path(text(stored.file)),
              .function = std::string(text(stored.function)),
              .module = {},
              .line = stored.line,
              .end_line = stored.end_line,
              .column = stored.column,
              .end_column = stored.end_column,
              .origin = origin_of(stack)};
  if (frame.origin == Origin::Library) {
    frame.package = package_of(text(stored.file));
    frame.version = trace_->property(trace::version_key(frame.package));
  }
  add_source(frame, stored.file);
  return frame;
}

void Code::move_to_line(Frame& frame, trace::StringId file, uint32_t line) const {
  frame.line = frame.end_line = line;
  frame.column = frame.end_column = 0;
  frame.source.clear();
  add_source(frame, file);
}

std::string_view Code::checksum_of(trace::StringId file) const {
  return native_ ? "" : trace_->property(trace::checksum_key(file));
}

std::map<uint32_t, std::string> Code::quote(Frame& frame) const {
  const std::string_view path = text(frame.file_id);
  std::map<uint32_t, std::string> quoted;
  if (display_path(path) != frame.file) return quoted;  // The frame is of another rank's trace.
  for (auto& [number, shown] : frame.source) {
    if (const std::string* line = quotes_->line({frame.file, path, checksum_of(frame.file_id)}, number, shown))
      shown = without_ending(quoted[number] = *line);
  }
  return quoted;
}

bool Code::quote(Site& site) const {
  const Frame* location = site.location();
  if (location == nullptr) return false;
  Frame& frame = site.stack[static_cast<size_t>(location - site.stack.data())];
  if (quote(frame).empty()) return false;
  // Without columns the whole line is marked, and its comment is no part of what is blamed.
  if (const auto line = frame.source.find(frame.line); !native_ && frame.column == 0 && line != frame.source.end())
    line->second = syntax::without_python_comment(line->second);
  return true;
}

}  // namespace gradblame
