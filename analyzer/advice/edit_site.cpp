#include "analyzer/advice/edit_site.h"

#include "analyzer/lore/files.h"
#include "analyzer/stacks/quotes.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

std::string obstacle_to_changing(const Process& process, const Frame& frame) {
  const std::string_view access =
      process.code.native() != nullptr ? "" : process.trace.property(trace::access_key(frame.file_id));
  if (access == trace::kNoFile) return "it was not run from a file";
  if (access == trace::kReadOnly) return "it is read-only";
  return is_downloaded(frame.file) ? "it lies in a cache of downloaded files" : "";
}

}  // namespace

std::unique_ptr<EditSite> EditSite::at(const Process& process, const Site& site) {
  const Frame* frame = site.location();
  if (frame == nullptr || frame->origin != Origin::User || !frame->source.contains(frame->line)) return nullptr;
  if (process.code.outline(frame->file_id).at(frame->line) == nullptr) return nullptr;
  return std::make_unique<EditSite>(process, *frame);
}

EditSite::EditSite(const Process& process, Frame frame)
    : process_(process),
      frame_(std::move(frame)),
      quoted_(process.code.quote(frame_)),
      outline_(process.code.outline(frame_.file_id)),
      code_(process.code.language(), frame_) {}

bool EditSite::shares_block_with(const EditSite& other) const {
  return frame_.file_id == other.frame_.file_id && statement().parent == other.statement().parent &&
         code_.indentation() == other.code_.indentation();
}

bool EditSite::has_its_lines_to_itself() const {
  return outline_.on_line(frame_.line).size() == 1 && statement().first == frame_.source.begin()->first &&
         statement().block_end == frame_.source.rbegin()->first;
}

bool EditSite::is_only_one_in_block() const {
  return std::ranges::count(outline_.statements(), statement().parent, &syntax::Statement::parent) == 1;
}

std::string EditSite::name_of_torch(syntax::Words names) const {
  if (process_.code.native() != nullptr) return {};
  for (const std::string_view name : names) {
    const auto reads_it = [&](const syntax::Statement& each) { return each.value.reads_variable({name}); };
    if (std::ranges::any_of(outline_.statements(), reads_it)) return std::string(name);
  }
  return {};
}

std::unique_ptr<EditSite> EditSite::in_block_of(const EditSite& other) const {
  using Type = syntax::Statement::Type;
  if (!has_its_lines_to_itself()) return nullptr;
  if (shares_block_with(other)) return std::make_unique<EditSite>(process_, frame_);
  const size_t parent = statement().parent;
  if (parent == syntax::Statement::kNone || !is_only_one_in_block() || process_.code.native() != nullptr)
    return nullptr;
  const syntax::Statement& header = outline_[parent];
  const auto next = std::ranges::find(outline_.statements(), parent, &syntax::Statement::previous);
  if (!header.is({Type::If, Type::For}) || header.first + 1 != statement().first ||
      (next != outline_.statements().end() && next->is({Type::ElseIf, Type::Else})))
    return nullptr;
  Frame outer = frame_;
  process_.code.move_to_line(outer, frame_.file_id, header.first);
  outer.source.insert(frame_.source.begin(), frame_.source.end());
  return EditSite(process_, std::move(outer)).in_block_of(other);
}

syntax::Changes EditSite::removal() const {
  syntax::Changes changes;
  for (const auto& [number, text] : frame_.source) changes.push_back({.line = number, .before = text});
  return changes;
}

LineChange EditSite::line_above(const std::string& text) const {
  return {.line = statement().first,
          .after = code_.indentation() + text + (process_.code.native() != nullptr ? ";" : "")};
}

LineChange EditSite::line_below(const std::string& text) const {
  LineChange change = line_above(text);
  change.line = statement().last + 1;
  return change;
}

uint32_t EditSite::end_of_sibling_running(StackId stack) const {
  for (const Call& call : process_.code.own_calls(stack)) {
    const syntax::Statement* running = call.file_id == frame_.file_id ? outline_.at(call.line) : nullptr;
    while (running != nullptr && running->parent != statement().parent)
      running = running->parent != syntax::Statement::kNone ? &outline_[running->parent] : nullptr;
    if (running == nullptr) continue;
    if (running->last_child == syntax::Statement::kNone) return running->last;
    // The embedded source may break off inside a block, and an `else` goes on with its `if`.
    const auto next =
        std::ranges::upper_bound(outline_.statements(), running->block_end, {}, &syntax::Statement::first);
    const bool has_ended = next != outline_.statements().end()
                               ? !next->is_condition() || next->type == syntax::Statement::Type::If
                               : running->block_end < call.line + trace::kLinesAfterFrame / 2;
    return has_ended ? running->block_end : 0;
  }
  return 0;
}

std::optional<Edit> EditSite::edit(syntax::Changes changes, std::string doubt) const {
  std::erase_if(changes, [](const LineChange& each) { return each.before == each.after; });
  if (changes.empty()) return std::nullopt;
  std::ranges::stable_sort(changes, {}, &LineChange::line);
  Edit edit{frame_.file, std::string(process_.code.checksum_of(frame_.file_id)), std::move(changes), std::move(doubt),
            obstacle_to_changing(process_, frame_)};
  if (quoted_.size() < frame_.source.size()) return edit;
  std::map<uint32_t, std::string> lines = quoted_;
  if (const LineChange& last = edit.changes.back(); !last.before && last.line > lines.rbegin()->first + 1) {
    Frame above = frame_;
    process_.code.move_to_line(above, frame_.file_id, last.line - 1);
    lines.merge(process_.code.quote(above));
  }
  if (const auto& [number, line] = *lines.rbegin(); without_ending(line) == line) edit.unended = {number, line};
  edit.ending = process_.code.quotes().usual_ending(frame_.file);
  return edit;
}

std::optional<Edit> EditSite::move_above(uint32_t line, std::string doubt) const {
  const auto is_moved = [&](const syntax::Statement& each) { return frame_.source.contains(each.first); };
  syntax::Expression moved;
  std::vector<syntax::Access> assigned;
  for (const syntax::Statement& each : outline_.statements()) {
    if (!is_moved(each)) continue;
    moved.add(each.value);
    moved.add(each.condition);
    std::ranges::copy_if(each.targets, std::back_inserter(assigned), &syntax::Access::is_plain);
  }
  const auto [first, end] = std::minmax(line, frame_.line);
  const auto is_read = [&](const syntax::Access& target) {
    return std::ranges::any_of(moved.reads, [&](const syntax::Access& read) { return read.starts_with(target); });
  };
  for (const syntax::Statement& each : outline_.statements()) {
    const auto reads_it = [&](const syntax::Access& target) { return each.value.reads_variable({target.variable}); };
    if (each.first >= first && each.first < end && !is_moved(each) &&
        (std::ranges::any_of(each.targets, is_read) || std::ranges::any_of(assigned, reads_it)))
      return std::nullopt;
  }
  syntax::Changes changes = removal();
  for (const auto& [number, text] : frame_.source) changes.push_back({.line = line, .after = text});
  return edit(std::move(changes), std::move(doubt));
}

bool is_same_line(const Code& code, StackId one, StackId other) {
  const Call left = code.own_call(one), right = code.own_call(other);
  return left.file_id == right.file_id && left.line == right.line;
}

void visit_sample(const Process& process, Ordinal around, const trace::Trace::Visitor& visit) {
  constexpr Ordinal kEventsToEachSide = 250'000;
  Ordinal next = 1;
  for (const Ordinal middle : {Ordinal{1}, around, process.trace.end()}) {
    const Ordinal first = std::max(next, middle - std::min(middle, kEventsToEachSide));
    next = std::max(next, std::min(middle + kEventsToEachSide, process.trace.end()));
    if (first < next) process.trace.visit(first, next - 1, visit);
  }
}

}  // namespace gradblame
