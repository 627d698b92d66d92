// Small changes to the code at one frame, made on the parser's spans. Each gives nothing where the code is not as it
// needs.
#pragma once

#include <memory>

#include "analyzer/report/finding.h"
#include "analyzer/syntax/outline.h"

namespace gradblame::syntax {

class Node;
class Tree;

using Changes = std::vector<LineChange>;

class Rewriter {
 public:
  Rewriter(Language language, const Frame& frame);
  ~Rewriter();
  Rewriter(const Rewriter&) = delete;
  Rewriter& operator=(const Rewriter&) = delete;

  Changes assign_anew() const;                         // `x += y` to `x = x + y`, and `x.mul_(y)` to `x = x.mul(y)`
  Changes drop_method(std::string_view name) const;    // `x.detach()` or `x.data` to `x`
  Changes drop_receiver(std::string_view name) const;  // `model.module(x)` to `model(x)`
  Changes rename_method(std::string_view from, std::string_view to) const;
  Changes fuse_log_softmax() const;  // `x.softmax(1).log()` to `x.log_softmax(1)`
  Changes set_keyword(std::string_view keyword, std::string_view value) const;  // Of the call that the frame is at.

  // `{}` in the pattern stands for the part as it is written.
  Changes wrap_own(std::string_view pattern) const;  // The call or the operation that the frame is at.
  Changes wrap_own_operand(std::string_view text, std::string_view pattern) const;  // The one that is written so.
  Changes wrap_divisor(std::string_view pattern) const;                             // If it is no plain number.
  Changes wrap_operand(std::string_view pattern) const;  // What a function or method of one tensor is applied to.
  Changes wrap_right_side(std::string_view pattern) const;
  Changes wrap_call(std::string_view pattern) const;  // `{x}` is its operand, which must be a variable.
  Changes wrap_appended(std::string_view pattern) const;
  Changes wrap_assigned(std::string_view pattern, bool only_lists = false) const;
  Changes detach_variable(std::string_view name) const;  // Where it is not detached yet.
  Changes detach_only_use(std::string_view name) const;

  // Of the call of that method, as written.
  std::string receiver_of(std::string_view method) const;
  std::string argument_of(std::string_view method) const;
  std::string indentation() const;
  bool writes_through(std::string_view attribute) const;  // It is assigned to, or an in-place method is called on it.
  bool reads_on_right_side(std::string_view variable) const;  // Of an assignment.
  bool is_argument(std::string_view method) const;            // Its call is, of another.
  bool is_whole_value(std::string_view op) const;  // What the frame is at is what the statement assigns or returns.
  bool begins_value() const;  // Its call is what is assigned or returned, but for methods that are chained to it.
  bool assigns_arithmetic() const;
  size_t calls_listed() const;  // In the list that is assigned; 0 unless all of its elements are calls.
  bool assigns_itself(const Changes& changes) const;  // The changed line is `x = x`.

 private:
  std::vector<Node> nodes() const;
  template <class Test>
  std::optional<Node> find(Test test) const;
  template <class Test>
  bool has(Test test) const;
  std::optional<Node> call_of(std::string_view method) const;
  std::optional<Node> own_node() const;
  Changes replace(uint32_t first, uint32_t end, const std::string& with) const;
  Changes wrap(const Node& node, std::string_view pattern, bool needs_brackets) const;

  Language language_;
  const Frame& frame_;
  std::string text_;
  std::optional<uint32_t> end_of_frame_;
  std::unique_ptr<Tree> tree_;
};

}  // namespace gradblame::syntax
