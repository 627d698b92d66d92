#include "analyzer/syntax/expressions.h"

#include <algorithm>

namespace gradblame::syntax {
namespace {

bool is_member(const Node& node) { return is_attribute(node) || node.is({"qualified_identifier"}); }
bool is_variable(const Node& node) { return node.is({"identifier", "this", "namespace_identifier"}); }
bool is_access(const Node& node) { return is_variable(node) || is_member(node) || is_subscript(node); }

// Without template arguments.
std::string name_in(const Node& node) { return node.field("name") ? name_in(node.field("name")) : node.text(); }

std::string literal_in(const Node& node) {
  const std::vector<Node> inner = node.named_children();
  if (node.is({"string", "string_literal"})) {
    const auto content = std::ranges::find(inner, "string_content", &Node::type);
    return content != inner.end() ? content->text() : "";
  }
  if (node.is({"condition_clause", "subscript_argument_list"}) && inner.size() == 1) return literal_in(inner[0]);
  if (node.is({"true", "false"})) return node.is({"true"}) ? "True" : "False";
  return node.is({"integer", "float", "number_literal"}) ? node.text() : "";
}

bool tests_sign(const std::vector<Node>& operands) {
  return operands.size() == 3 && (operands[2].text() == "-1" || (operands[1].is({">="}) && operands[2].text() == "0"));
}

bool multiplies_by_zero(const Node& node) {
  const auto is_zero = [&](std::string_view side) {
    return Expression{.literal = literal_in(node.field(side))}.is_zero();
  };
  return node.field("operator").is({"*"}) && node.field("left") && (is_zero("left") || is_zero("right"));
}

}  // namespace

Expression ExpressionReader::read(const Node& node, int depth) {
  Expression expression{.literal = literal_in(node)};
  add(node, expression, depth);
  return expression;
}

Access ExpressionReader::access(const Node& node, Expression& to, int depth) {
  if (is_variable(node) || node.is({"template_function"})) return {.variable = name_in(node)};
  if (depth >= kDeepestNesting || (!is_member(node) && !is_subscript(node))) {
    add(node, to, depth + 1);
    return {};
  }
  Access chain = access(node.first_field({"object", "value", "argument", "scope"}), to, depth + 1);
  if (is_member(node)) {
    chain.attributes.push_back(name_in(node.first_field({"attribute", "field", "name"})));
    chain.is_subscripted = false;
    return chain;
  }
  const Node index = node.first_field({"subscript", "indices"});
  ++brackets_;
  const std::vector<Node> parts = node.named_children();
  for (size_t part = 1; part < parts.size(); ++part) add(parts[part], to, depth + 1);
  --brackets_;
  if (!chain.is_subscripted && index.text().find_first_of("\"'") <= 1) chain.key = literal_in(index);
  chain.is_subscripted = true;
  return chain;
}

void ExpressionReader::add_call(const Node& node, Expression& to, int depth) {
  Invocation call;
  call.receiver = access(node.field("function"), to, depth + 1);
  to.reads.push_back(call.receiver);
  call.function = call.receiver.last_name();
  call.receiver.attributes.empty() ? call.receiver.variable.clear() : call.receiver.attributes.pop_back();
  ++brackets_;
  for (const Node& each : whole_arguments_of(node)) {
    const bool has_keyword = each.is({"keyword_argument"});
    Expression& argument = call.arguments.emplace_back(read(has_keyword ? each.field("value") : each, depth + 1));
    if (has_keyword) argument.label = each.field("name").text();
    to.add(argument);
    // The whole expression has these, and keeping them at every level would double with each.
    for (Invocation& inner : argument.calls) {
      inner.arguments.resize(std::min<size_t>(inner.arguments.size(), 1));
      for (Expression& innermost : inner.arguments) innermost = {.literal = innermost.literal};
    }
    argument.entries.clear();
  }
  --brackets_;
  to.calls.push_back(std::move(call));
}

// Only the first counts, so that nested ones do not multiply the work.
void ExpressionReader::note_choice(const Node& node, int depth) {
  const std::vector<Node> children = node.children();
  const auto mark = std::ranges::find_if(children, [](const Node& child) { return child.is({"if", "?"}); });
  if (mark == children.end() || first_choice_row != UINT32_MAX) return;
  first_choice_row = mark->first_row();
  if (const auto test = mark->is({"?"}) ? children.begin() : mark + 1; test != children.end())
    conditions.add(read(*test, depth + 1));
}

void ExpressionReader::add(const Node& node, Expression& to, int depth) {
  if (!node || depth >= kDeepestNesting || node.is({"string", "string_literal", "raw_string_literal"})) return;
  if (is_access(node)) return to.reads.push_back(access(node, to, depth));
  if (is_call(node)) return add_call(node, to, depth);
  if (node.is({"lambda_expression"})) {
    if (std::ranges::find(lambdas, node) == lambdas.end()) lambdas.push_back(node);
    return;
  }
  if (node.is({"pair"})) {
    Expression entry = read(node.field("value"), depth + 1);
    add(node.field("key"), to, depth + 1);
    to.add(entry);
    return to.entries.push_back(
        {.reads = std::move(entry.reads), .label = literal_in(node.field("key")), .literal = entry.literal});
  }
  if (node.is({"conditional_expression", "if_clause"})) note_choice(node, depth);
  if (node.is({"comparison_operator", "binary_expression"}) && tests_sign(node.children())) to.tests_sign = true;
  if (multiplies_by_zero(node)) to.multiplies_by_zero = true;
  if (node.field("operator").is({"and", "or", "&&", "||"}) && brackets_ == 0) {
    const Expression left = read(node.field("left"), depth + 1), right = read(node.field("right"), depth + 1);
    if (!right.calls.empty()) conditions.add(left);
    short_circuits = short_circuits || !right.calls.empty();
    to.add(left);
    return to.add(right);
  }
  const std::vector<Node> children = node.children();
  const int opens = !children.empty() && children[0].is({"(", "["}) ? 1 : 0;
  brackets_ += opens;
  for (const Node& child : children) add(child, to, depth + 1);
  brackets_ -= opens;
}

std::vector<Access> ExpressionReader::targets(const Node& node, int depth) {
  Expression ignored;
  if (is_access(node)) return {access(node, ignored, depth)};
  std::vector<Access> found;
  if (depth >= kDeepestNesting) return found;
  // A parameter or a declaration also has a type and a default.
  if (const Node name = node.first_field({"declarator", "name"})) return targets(name, depth + 1);
  for (const Node& child : node.named_children()) {
    if (!child.is({"type"})) std::ranges::move(targets(child, depth + 1), std::back_inserter(found));
  }
  return found;
}

}  // namespace gradblame::syntax
