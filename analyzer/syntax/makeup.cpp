#include "analyzer/syntax/makeup.h"

#include <algorithm>
#include <cctype>

#include "analyzer/syntax/tree.h"

namespace gradblame::syntax {
namespace {

Makeup read_makeup(const Node& node, int depth);

bool takes_few_values(const Node& index) {
  const std::vector<Node> parts = index.named_children();
  // What a formatted string reads is masked with the rest of it.
  if (index.is({"string"})) return !parts.empty() && parts[0].text().find_first_of("fF") == std::string::npos;
  const bool is_negative = index.is({"unary_operator"}) && parts.size() == 1 && parts[0].is({"integer"});
  const bool is_remainder = index.field("operator").is({"%"}) && !index.field("left").is({"string"});
  return is_negative || is_remainder || index.is({"string_literal", "integer", "number_literal", "slice"});
}

// Empty for a string that was masked, as two of those need not be the same.
std::string key_in(const Node& node) {
  std::string key =
      node.is({"string", "string_literal", "integer", "number_literal"}) && takes_few_values(node) ? node.text() : "";
  std::erase_if(key, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '_'; });
  return key;
}

Makeup with_parts(Makeup::Form form, const std::vector<Node>& parts, int depth) {
  Makeup makeup{form};
  for (const Node& part : parts) makeup.parts.push_back(read_makeup(part, depth));
  return makeup;
}

Makeup read_subscript(const Node& node, int depth) {
  Node index = node.first_field({"subscript", "indices"});
  if (const std::vector<Node> inner = index.named_children(); index.is({"subscript_argument_list"}) && !inner.empty())
    index = inner[0];
  const bool is_member = takes_few_values(index);
  Makeup makeup = with_parts(is_member ? Makeup::Form::Member : Makeup::Form::Element,
                             {node.first_field({"value", "argument"})}, depth);
  if (is_member) makeup.name = key_in(index);
  return makeup;
}

Makeup read_collection(const Node& node, int depth) {
  const std::vector<Node> parts = node.named_children();
  Makeup makeup = with_parts(Makeup::Form::Collection, parts, depth);
  const auto is_spread = [](const Node& part) { return part.is({"list_splat", "list_splat_pattern"}); };
  if (node.is({"dictionary", "set"}) || std::ranges::any_of(parts, is_spread)) return makeup;
  for (size_t index = 0; index < parts.size(); ++index) makeup.parts[index].label = std::to_string(index);
  return makeup;
}

Makeup read_comprehension(const Node& node, int depth) {
  std::vector<Node> parts{node.field("body")};
  for (const Node& clause : node.named_children()) {
    if (clause.is({"for_in_clause"})) parts.insert(parts.end(), {clause.field("left"), clause.field("right")});
  }
  return with_parts(Makeup::Form::Comprehension, parts, depth);
}

Makeup read_call(const Node& node, int depth) {
  Makeup call = with_parts(Makeup::Form::Call, whole_arguments_of(node), depth);
  Makeup function = read_makeup(node.field("function"), depth);
  call.name = function.name;
  call.parts.insert(call.parts.begin(), function.is_part() ? std::move(function.parts[0]) : Makeup{});
  return call;
}

void add_variables(const Node& node, Makeup& closure, int depth) {
  if (node.is({"identifier"})) closure.parts.push_back({Makeup::Form::Variable, node.text()});
  if (depth >= kDeepestNesting) return;
  for (const Node& child : node.named_children()) {
    if (child != node.field("attribute")) add_variables(child, closure, depth + 1);
  }
}

Makeup read_closure(const Node& node, int depth) {
  Makeup closure{Makeup::Form::Closure};
  add_variables(node.field("body"), closure, depth);
  for (const Node& parameter : node.field("parameters").named_children()) {
    const std::string name = (parameter.field("name") ? parameter.field("name") : parameter).text();
    std::erase_if(closure.parts, [&](const Makeup& part) { return part.label.empty() && part.name == name; });
    if (parameter.field("value")) closure.parts.emplace_back(read_makeup(parameter.field("value"), depth)).label = name;
  }
  return closure;
}

Makeup read_labelled(const Node& node, int depth) {
  Makeup value = read_makeup(node.field("value"), depth);
  const Node name = node.field("name");
  value.label = name ? name.text() : key_in(node.field("key"));
  return value;
}

Makeup read_makeup(const Node& node, int depth) {
  using enum Makeup::Form;
  if (!node || ++depth >= kDeepestNesting) return {};
  const std::vector<Node> inner = node.named_children();
  if (node.is({"ellipsis"})) return {LeftOut};
  if (node.is({"identifier", "this"})) return {Variable, node.text()};
  if (is_attribute(node)) {
    Makeup member = with_parts(Member, {object_of(node)}, depth);
    member.name = member_name(node).text();
    return member;
  }
  if (node.is({"qualified_identifier", "template_function"})) return read_makeup(node.field("name"), depth);
  if (is_subscript(node)) return read_subscript(node, depth);
  if (is_call(node)) return read_call(node, depth);
  if (node.is({"pair", "keyword_argument"})) return read_labelled(node, depth);
  if (node.is({"lambda", "function_definition"})) return read_closure(node, depth);
  if (node.is({"tuple", "list", "set", "dictionary", "expression_list", "pattern_list", "tuple_pattern", "list_pattern",
               "initializer_list"}))
    return read_collection(node, depth);
  if (node.is({"list_comprehension", "set_comprehension", "dictionary_comprehension", "generator_expression"}))
    return read_comprehension(node, depth);
  if (node.is({"binary_operator", "unary_operator", "binary_expression"})) return with_parts(Operation, inner, depth);
  if (node.is({"boolean_operator"})) return with_parts(Choice, inner, depth);
  if (node.is({"conditional_expression"}) && inner.size() == 3)
    return with_parts(Choice, {node.field("consequence") ? inner[1] : inner[0], inner[2]}, depth);
  if (node.is({"delete_statement"})) return with_parts(Deletion, inner, depth);
  const bool only_wraps = node.is({"parenthesized_expression", "list_splat", "dictionary_splat", "list_splat_pattern",
                                   "named_expression", "reference_declarator", "pointer_expression"});
  return only_wraps && !inner.empty() ? read_makeup(inner.back(), depth) : Makeup{};
}

}  // namespace

bool Makeup::is_same_place(const Makeup& other) const {
  if (form != other.form || name != other.name) return false;
  return form == Form::Variable || (is_part() && parts[0].is_same_place(other.parts[0]));
}

bool Makeup::mentions(const Makeup& place) const {
  return is_same_place(place) || std::ranges::any_of(parts, [&](const Makeup& part) { return part.mentions(place); });
}

Makeup makeup_of(const Node& node) { return read_makeup(node, 0); }

}  // namespace gradblame::syntax
