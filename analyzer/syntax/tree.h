// tree-sitter's syntax trees, for Python and C++ alike.
#pragma once

#include <tree_sitter/api.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/syntax/outline.h"

namespace gradblame::syntax {

inline constexpr int kDeepestNesting = 100;  // What lies deeper is not read.

class Node {
 public:
  Node(TSNode node, const std::string& text) : node_(node), text_(&text) {}

  explicit operator bool() const { return !ts_node_is_null(node_); }
  bool operator==(const Node& other) const { return ts_node_eq(node_, other.node_); }

  std::string_view type() const { return *this ? ts_node_type(node_) : ""; }
  bool is(Words types) const;
  bool is_named() const { return ts_node_is_named(node_); }
  std::string text() const;
  uint32_t first_row() const { return ts_node_start_point(node_).row; }
  uint32_t last_row() const;
  uint32_t first_byte() const { return ts_node_start_byte(node_); }
  uint32_t end_byte() const { return ts_node_end_byte(node_); }

  Node field(std::string_view name) const;
  Node first_field(Words names) const;  // Python and C++ often name the same part differently.
  std::vector<Node> children_and_comments() const;
  std::vector<Node> children() const;  // Without comments.
  std::vector<Node> named_children() const;

 private:
  TSNode node_;
  const std::string* text_;
};

inline bool is_call(const Node& node) { return node.is({"call", "call_expression"}); }
inline bool is_attribute(const Node& node) { return node.is({"attribute", "field_expression"}); }
inline bool is_subscript(const Node& node) { return node.is({"subscript", "subscript_expression"}); }
inline Node object_of(const Node& attribute) { return attribute.first_field({"object", "argument"}); }
inline Node member_name(const Node& attribute) { return attribute.first_field({"attribute", "field"}); }

// A generator in the call's own brackets is one argument.
std::vector<Node> whole_arguments_of(const Node& call);

class Tree {
 public:
  // If the text breaks off inside brackets or a string, they are closed.
  Tree(Language language, std::string text);

  Node root() const { return {ts_tree_root_node(tree_.get()), text_}; }

 private:
  void parse(Language language);
  std::string missing_closers() const;

  std::string text_;
  std::unique_ptr<TSTree, void (*)(TSTree*)> tree_{nullptr, ts_tree_delete};
};

}  // namespace gradblame::syntax
