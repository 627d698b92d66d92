// A line of the user's own, with what is needed to change it.
#pragma once

#include "analyzer/model/process.h"
#include "analyzer/syntax/rewrites.h"

namespace gradblame {

inline constexpr const char* kProvedSafe = "";

class EditSite {
 public:
  // Null for a line in a library, or one whose text is not known.
  static std::unique_ptr<EditSite> at(const Process& process, const Site& site);
  EditSite(const Process& process, Frame frame);

  const syntax::Rewriter& code() const { return code_; }
  const syntax::Outline& outline() const { return outline_; }
  const syntax::Statement& statement() const { return *outline_.at(frame_.line); }
  bool shares_block_with(const EditSite& other) const;
  bool has_its_lines_to_itself() const;  // And they are all known, so that it can be moved.
  bool is_only_one_in_block() const;
  const Frame& frame() const { return frame_; }
  std::string name_of_torch(syntax::Words names) const;  // The first that the file uses; empty if none.

  // With the conditions and loops that hold nothing else, up to the other's block. Null if it cannot be had so.
  std::unique_ptr<EditSite> in_block_of(const EditSite& other) const;

  syntax::Changes removal() const;
  LineChange line_above(const std::string& text) const;
  LineChange line_below(const std::string& text) const;

  // The last line of the statement in this one's block that the stack runs in; 0 if it runs in none, or if that
  // statement's end is not known.
  uint32_t end_of_sibling_running(StackId stack) const;

  // Nothing without changes. `doubt` is what the edit risks, and kProvedSafe only where the trace shows that the
  // program computes what it did before, apart from the fault.
  std::optional<Edit> edit(syntax::Changes changes, std::string doubt) const;
  // Nothing if it would pass an assignment to what it reads, or a read of what it assigns.
  std::optional<Edit> move_above(uint32_t line, std::string doubt) const;

 private:
  const Process& process_;
  Frame frame_;
  std::map<uint32_t, std::string> quoted_;
  const syntax::Outline& outline_;
  syntax::Rewriter code_;
};

// Whether the innermost frames outside torch are on one line.
bool is_same_line(const Code& code, StackId one, StackId other);

// The events that a proof looks at: all of a short run; of a long one its start, its end and those around this one.
void visit_sample(const Process& process, Ordinal around, const trace::Trace::Visitor& visit);

}  // namespace gradblame
