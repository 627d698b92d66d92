#include "analyzer/syntax/masking.h"

#include <algorithm>

#include "analyzer/syntax/tree.h"
#include "trace/format.h"
#include "trace/literals.h"

namespace gradblame::syntax {

std::string masked_cpp(const std::string& text) {
  const Tree tree(Language::Cpp, text);
  std::string masked = text;
  const auto cover = [&](const Node& node, char mask) {
    for (size_t at = node.first_byte(); at < std::min<size_t>(node.end_byte(), text.size()); ++at) {
      if (masked[at] != '\n') masked[at] = mask;
    }
  };
  const auto is_index = [&](const Node& content) {
    return content.first_byte() >= 2 && text[content.first_byte() - 2] == '[';
  };
  for (std::vector<Node> open{tree.root()}; !open.empty();) {
    const Node node = open.back();
    open.pop_back();
    std::ranges::copy(node.children_and_comments(), std::back_inserter(open));
    if (node.is({"comment"})) cover(node, ' ');
    if (node.is({"string_content", "raw_string_content", "escape_sequence", "preproc_arg"}) &&
        !trace::names_a_rank(node.text()) && !(is_index(node) && trace::may_be_key(node.text())))
      cover(node, trace::kTextMask);
    if (node.is({"number_literal"}) && node.text().size() > trace::kLongestSize &&
        node.text().find('.') == std::string::npos)
      cover(node, trace::kDigitMask);
  }
  return masked;
}

std::string without_python_comment(const std::string& line) {
  const Tree tree(Language::Python, line + "\n");
  for (std::vector<Node> open{tree.root()}; !open.empty();) {
    const Node node = open.back();
    open.pop_back();
    if (node.is({"comment"}) && node.first_byte() > 0)
      return line.substr(0, line.find_last_not_of(" \t", node.first_byte() - 1) + 1);
    std::ranges::copy(node.children_and_comments(), std::back_inserter(open));
  }
  return line;
}

}  // namespace gradblame::syntax
