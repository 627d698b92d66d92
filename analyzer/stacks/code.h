// A trace's stacks and source text, in the terms that rules ask about.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/lore/frames.h"
#include "analyzer/report/finding.h"
#include "analyzer/syntax/outline.h"
#include "trace/reader.h"

namespace gradblame {

using trace::Event;
using trace::Kind;
using trace::ModuleId;
using trace::Operand;
using trace::Ordinal;
using trace::StackId;
using trace::TensorId;
namespace flag = trace::flag;

// One frame of one stack. `stack` is the part of the stack that ends in it.
struct Call {
  StackId stack = 0;
  ModuleId module = 0;
  std::string_view file, function;
  uint32_t line = 0, function_line = 0;
  trace::StringId file_id = 0;
  Origin origin = Origin::Torch;
  FrameRoles roles{};

  bool is(FrameRole role) const { return roles.has(role); }
};

class NativeStacks;
class Quotes;

class Code {
 public:
  // The lines of a C++ program lie beside the trace's `file`.
  explicit Code(const trace::Trace& trace, const std::string& file = {});

  const NativeStacks* native() const { return native_.get(); }  // Null for a Python program.

  Call call(StackId stack) const;
  StackId caller(StackId stack) const { return node(stack).caller; }
  std::vector<Call> calls(StackId stack) const;      // Innermost first.
  std::vector<Call> own_calls(StackId stack) const;  // Outermost first, without torch's frames.
  StackId location(StackId stack) const;             // Less its innermost frames in torch; 0 if nothing is left.

  Call own_call(StackId stack) const { return call(location(stack)); }  // The innermost outside torch.
  syntax::Language language() const { return native_ ? syntax::Language::Cpp : syntax::Language::Python; }

  bool is_users(StackId stack) const { return own_call(stack).origin == Origin::User; }
  bool has_module(StackId stack, ModuleId module) const;
  bool has_frame(StackId stack, FrameRole role) const;
  bool has_any_frame(FrameRole role) const;  // In any stack of a Python program.

  // Whether the frames inside the innermost one outside torch pass through this part of torch.
  bool is_inside(StackId stack, FrameRole role) const;
  StackId skip(StackId stack, FrameRole role) const;  // Less its innermost frames that have this role.

  // Equal for the same lines in any process.
  std::string line_key(StackId stack) const;

  // Of as much of the source as was embedded.
  const syntax::Outline& outline(trace::StringId file) const;
  const std::vector<const syntax::Outline*>& users_outlines() const;

  // On the line of the innermost frame outside torch.
  std::span<const syntax::Statement> statements_at(StackId stack) const;
  syntax::Expression code_at(StackId stack) const;

  std::string display_path(std::string_view file) const;
  Frame frame(StackId stack) const;
  void move_to_line(Frame& frame, trace::StringId file, uint32_t line) const;

  // Unmasks the frame's lines where they are known, and returns those with their endings. They are then kept beside the
  // trace, so this is only for what a finding shows or changes.
  std::map<uint32_t, std::string> quote(Frame& frame) const;
  bool quote(Site& site) const;  // Its location. False if nothing of that is known.
  Quotes& quotes() const { return *quotes_; }
  std::string_view checksum_of(trace::StringId file) const;  // Empty if it is not known.

 private:
  const trace::StackNode& node(StackId stack) const;
  const trace::Frame& stored_frame(StackId stack) const;
  std::string_view text(trace::StringId id) const;
  Origin origin_of(StackId stack) const;
  Origin origin_of_file(trace::StringId file) const;
  FrameRoles roles_of(StackId stack) const;
  const std::map<uint32_t, std::string_view>& lines_of(trace::StringId file) const;
  void add_source(Frame& frame, trace::StringId file) const;

  const trace::Trace* trace_;
  std::shared_ptr<const NativeStacks> native_;
  std::shared_ptr<Quotes> quotes_;
  mutable std::map<trace::StringId, Origin> origins_;
  mutable std::vector<std::optional<FrameRoles>> roles_;  // By frame.
  mutable std::map<trace::StringId, std::map<uint32_t, std::string_view>> lines_;
  mutable std::map<trace::StringId, std::shared_ptr<const syntax::Outline>> outlines_;
  mutable std::optional<std::vector<const syntax::Outline*>> users_outlines_;
};

// Inside a call of a module, whatever the program calls its functions.
inline bool is_in_forward(const Code& code, StackId stack) { return code.has_frame(stack, FrameRole::Forward); }
inline bool is_in_constructor(const Code& code, StackId stack) { return code.has_frame(stack, FrameRole::Constructor); }
inline bool is_constructor(const Call& call) {
  return call.is(FrameRole::Constructor) || call.is(FrameRole::ModuleReset);
}

}  // namespace gradblame
