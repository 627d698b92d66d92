// A trace's stacks and source text, in the terms that diagnoses ask about.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/finding.h"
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
};

class ControlFlow;
class NativeStacks;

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

  bool has_module(StackId stack, ModuleId module) const;
  bool has_file(StackId stack, std::string_view path_part) const;

  // Whether the frames inside the innermost one outside torch pass through this part of torch.
  bool is_inside(StackId stack, std::string_view path_part) const;

  // Equal for the same lines in any process.
  std::string line_key(StackId stack) const;

  // Empty if the line was not embedded.
  std::string_view source_line(trace::StringId file, uint32_t line) const;
  std::string source_of(StackId stack) const;  // The whole lines of the innermost frame outside torch.

  std::string display_path(std::string_view file) const;
  Frame frame(StackId stack) const;
  void move_to_line(Frame& frame, trace::StringId file, uint32_t line) const;

  // ControlFlow's, by file and first line of the function.
  mutable std::map<std::pair<trace::StringId, uint32_t>, std::vector<std::shared_ptr<const ControlFlow>>> flows;

 private:
  const trace::StackNode& node(StackId stack) const;
  const trace::Frame& stored_frame(StackId stack) const;
  std::string_view text(trace::StringId id) const;
  Origin origin_of(StackId stack) const;
  void add_source(Frame& frame, trace::StringId file) const;

  const trace::Trace* trace_;
  std::shared_ptr<const NativeStacks> native_;
  mutable std::map<trace::StringId, Origin> origins_;
  mutable std::map<trace::StringId, std::map<uint32_t, std::string_view>> lines_;
};

}  // namespace gradblame
