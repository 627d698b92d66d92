#include "analyzer/syntax/tree.h"

#include <algorithm>

extern "C" const TSLanguage* tree_sitter_python();
extern "C" const TSLanguage* tree_sitter_cpp();

namespace gradblame::syntax {

bool Node::is(Words types) const { return std::ranges::find(types, type()) != types.end(); }

std::string Node::text() const {
  return *this ? text_->substr(ts_node_start_byte(node_), ts_node_end_byte(node_) - ts_node_start_byte(node_)) : "";
}

uint32_t Node::last_row() const {
  const TSPoint end = ts_node_end_point(node_);
  return end.column == 0 && end.row > first_row() ? end.row - 1 : end.row;
}

Node Node::field(std::string_view name) const {
  return {*this ? ts_node_child_by_field_name(node_, name.data(), static_cast<uint32_t>(name.size())) : node_, *text_};
}

Node Node::first_field(Words names) const {
  for (const std::string_view name : names) {
    if (const Node found = field(name)) return found;
  }
  return {TSNode{}, *text_};
}

std::vector<Node> Node::children_and_comments() const {
  std::vector<Node> found;
  if (!*this) return found;
  TSTreeCursor cursor = ts_tree_cursor_new(node_);
  for (bool more = ts_tree_cursor_goto_first_child(&cursor); more; more = ts_tree_cursor_goto_next_sibling(&cursor))
    found.emplace_back(ts_tree_cursor_current_node(&cursor), *text_);
  ts_tree_cursor_delete(&cursor);
  return found;
}

std::vector<Node> Node::children() const {
  std::vector<Node> found = children_and_comments();
  std::erase_if(found, [](const Node& child) { return child.is({"comment", "line_continuation"}); });
  return found;
}

std::vector<Node> Node::named_children() const {
  std::vector<Node> found = children();
  std::erase_if(found, [](const Node& child) { return !child.is_named(); });
  return found;
}

std::vector<Node> whole_arguments_of(const Node& call) {
  const Node arguments = call.field("arguments");
  return arguments.is({"argument_list"}) ? arguments.named_children() : std::vector{arguments};
}

Tree::Tree(Language language, std::string text) : text_(std::move(text)) {
  parse(language);
  if (!ts_node_has_error(ts_tree_root_node(tree_.get()))) return;
  text_ += missing_closers();
  parse(language);
}

void Tree::parse(Language language) {
  const std::unique_ptr<TSParser, void (*)(TSParser*)> parser(ts_parser_new(), ts_parser_delete);
  ts_parser_set_language(parser.get(), language == Language::Python ? tree_sitter_python() : tree_sitter_cpp());
  tree_.reset(ts_parser_parse_string(parser.get(), nullptr, text_.data(), static_cast<uint32_t>(text_.size())));
}

// The tokens are right even where the tree is not.
std::string Tree::missing_closers() const {
  std::vector<std::string> closers;
  for (std::vector<Node> open{root()}; !open.empty();) {
    const Node node = open.back();
    open.pop_back();
    const std::vector<Node> children = node.children();
    open.insert(open.end(), children.rbegin(), children.rend());
    if (!children.empty() || node.text().empty()) continue;
    if (node.is({"(", "[", "{"})) closers.emplace_back(node.is({"("}) ? ")" : node.is({"["}) ? "]" : "}");
    if (node.is({"string_start"})) closers.push_back(node.text().substr(node.text().find_first_of("\"'`")));
    if (node.is({")", "]", "}", "string_end"}) && !closers.empty()) closers.pop_back();
  }
  std::string missing;
  for (auto closer = closers.rbegin(); closer != closers.rend(); ++closer) missing += *closer;
  return missing;
}

}  // namespace gradblame::syntax
