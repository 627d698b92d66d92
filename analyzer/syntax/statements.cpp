#include "analyzer/syntax/statements.h"

#include <algorithm>
#include <utility>

#include "analyzer/syntax/expressions.h"

namespace gradblame::syntax {
namespace {

using Type = Statement::Type;

constexpr size_t kLongestOperand = 40;

Type type_of(const Node& node) {
  static const std::map<std::string_view, Type> types = {{"function_definition", Type::Function},
                                                         {"decorator", Type::Decorator},
                                                         {"if_statement", Type::If},
                                                         {"elif_clause", Type::ElseIf},
                                                         {"case_clause", Type::ElseIf},
                                                         {"case_statement", Type::ElseIf},
                                                         {"else_clause", Type::Else},
                                                         {"except_clause", Type::Handler},
                                                         {"except_group_clause", Type::Handler},
                                                         {"catch_clause", Type::Handler},
                                                         {"with_statement", Type::With},
                                                         {"for_statement", Type::For},
                                                         {"for_range_loop", Type::For},
                                                         {"while_statement", Type::While},
                                                         {"do_statement", Type::While},
                                                         {"return_statement", Type::Return},
                                                         {"break_statement", Type::Break},
                                                         {"continue_statement", Type::Continue},
                                                         {"raise_statement", Type::Raise},
                                                         {"throw_statement", Type::Raise}};
  const auto found = types.find(node.type());
  return found == types.end() ? Type::Other : found->second;
}

bool only_groups(const Node& node) {
  return node.is({"module", "block", "decorated_definition", "translation_unit", "compound_statement", "ERROR",
                  "namespace_definition", "declaration_list", "template_declaration", "class_specifier",
                  "struct_specifier", "field_declaration_list", "linkage_specification", "preproc_if", "preproc_ifdef",
                  "preproc_else", "preproc_elif"});
}

bool is_clause(const Node& node) {
  return node.is(
      {"elif_clause", "else_clause", "except_clause", "except_group_clause", "finally_clause", "catch_clause"});
}

bool is_body(const Node& child, const Node& statement) {
  if (child == statement.field("initializer") || is_clause(child)) return false;
  return child.is(
             {"block", "compound_statement", "declaration", "for_range_loop", "struct_specifier", "class_specifier"}) ||
         child.type().ends_with("_statement");
}

// The assignment or the value that a statement consists of.
Node core_of(const Node& statement) {
  if (statement.field("declarator").is({"init_declarator"})) return statement.field("declarator");
  const std::vector<Node> inner = statement.named_children();
  return statement.is({"expression_statement", "return_statement", "yield"}) && inner.size() == 1 ? inner[0]
                                                                                                  : statement;
}

void note_update(const Node& assignment, Statement& statement) {
  const std::string sign = assignment.field("operator").text(), operand = assignment.field("right").text();
  if (sign.size() < 2) return;
  const bool is_plain = operand.size() <= kLongestOperand && operand.find_first_of(" \n") == std::string::npos &&
                        !assignment.field("right").is({"binary_operator", "binary_expression"});
  statement.update = {assignment.field("left").text(), sign.substr(0, sign.size() - 1), is_plain ? operand : ""};
}

class StatementReader {
 public:
  StatementReader(uint32_t first_line, uint32_t last_line, std::vector<Statement>& statements)
      : first_line_(first_line), last_line_(last_line), statements_(statements) {}

  void visit(const Node& node, size_t parent, int depth, bool follows_else = false) {
    const std::vector<Node> children = node.named_children();
    if (!node || depth >= kDeepestNesting) return;
    if (only_groups(node)) {
      for (const Node& child : children) visit(child, parent, depth + 1);
    } else if (node.is({"else_clause"}) && !children.empty() && children[0].is({"if_statement"})) {
      visit(children[0], parent, depth + 1, true);
    } else {
      add(node, parent, depth, follows_else);
    }
  }

 private:
  uint32_t line_of(uint32_t row) const { return std::min(first_line_ + row, last_line_); }

  static void read_simple(const Node& node, ExpressionReader& reader, Statement& statement) {
    for (const Node& child : node.is({"declaration"}) ? node.named_children() : std::vector<Node>()) {
      if (child.is({"identifier", "init_declarator", "function_declarator"}))
        std::ranges::move(reader.targets(child), std::back_inserter(statement.declared));
    }
    Node value = core_of(node);
    statement.returns_value = statement.type == Type::Return && !value.is({"return_statement", "none"});
    if (value.is({"yield"})) {
      statement.type = Type::Yield;
      value = core_of(value);
    } else if (value.is({"assignment", "augmented_assignment", "assignment_expression", "init_declarator"})) {
      statement.type = Type::Assignment;
      note_update(value, statement);
      const bool declares = value.is({"init_declarator"});
      const Node left = value.field(declares ? "declarator" : "left");
      statement.targets = reader.targets(left);
      statement.places = {makeup_of(left)};
      if (!statement.update.sign.empty() || std::ranges::any_of(statement.targets, &Access::is_subscripted))
        statement.value = reader.read(left);
      for (value = value.field(declares ? "value" : "right"); value.is({"assignment"}); value = value.field("right")) {
        std::ranges::move(reader.targets(value.field("left")), std::back_inserter(statement.targets));
        statement.places.push_back(makeup_of(value.field("left")));
      }
    }
    statement.value.add(reader.read(value));
    statement.makeup = makeup_of(value);
    if (!value.is({"expression_list", "tuple", "initializer_list"})) return;
    for (const Node& part : value.named_children()) statement.parts.push_back(reader.read(part));
  }

  static void read_header(const Node& node, const std::vector<Node>& header, ExpressionReader& reader,
                          Statement& statement) {
    if (statement.type == Type::Function) {
      const Node declarator = node.field("declarator");
      const std::vector<Access> name = reader.targets(declarator ? declarator : node.field("name"));
      statement.name = name.empty() ? "" : name[0].last_name();
      statement.targets = reader.targets((declarator ? declarator : node).field("parameters"));
      if (!declarator) statement.makeup = makeup_of(node);
    } else if (statement.type == Type::For && node.field("right")) {
      const Node target = node.first_field({"left", "declarator"});
      statement.targets = reader.targets(target);
      statement.value = reader.read(node.field("right"));
      statement.places = {makeup_of(target)};
      statement.makeup = makeup_of(node.field("right"));
    } else {
      statement.counts = statement.type == Type::For;
      if (statement.counts) statement.targets = reader.targets(node.field("initializer"));
      for (const Node& part : header) statement.value.add(reader.read(part));
      if (node.field("condition")) statement.value.literal = reader.read(node.field("condition")).literal;
    }
  }

  size_t append(Statement statement, size_t parent) {
    const size_t index = statements_.size();
    statement.parent = parent;
    size_t& sibling = parent == Statement::kNone ? last_at_top_ : statements_[parent].last_child;
    statement.previous = std::exchange(sibling, index);
    if (parent != Statement::kNone)
      statement.function = statements_[parent].type == Type::Function ? parent : statements_[parent].function;
    statement.block_end = statement.last;
    for (size_t block = parent; block != Statement::kNone; block = statements_[block].parent)
      statements_[block].block_end = std::max(statements_[block].block_end, statement.last);
    statements_.push_back(std::move(statement));
    return index;
  }

  void add(const Node& node, size_t parent, int depth, bool follows_else) {
    std::vector<Node> header, bodies, clauses;
    for (const Node& child : node.children())
      (is_clause(child) ? clauses : is_body(child, node) ? bodies : header).push_back(child);
    Statement statement{.type = follows_else ? Type::ElseIf : type_of(node), .first = line_of(node.first_row())};
    statement.last = statement.first;
    for (const Node& part : header) {
      if (bodies.empty() || part.first_row() <= bodies[0].first_row()) statement.last = line_of(part.last_row());
    }
    ExpressionReader reader;
    const bool is_simple = bodies.empty() && statement.is({Type::Other, Type::Return});
    is_simple ? read_simple(node, reader, statement) : read_header(node, header, reader, statement);
    statement.condition = statement.is_condition() || statement.is_loop() || statement.type == Type::Decorator
                              ? statement.value
                              : reader.conditions;
    statement.choice = reader.first_choice_row == UINT32_MAX ? 0 : line_of(reader.first_choice_row);
    statement.short_circuits = reader.short_circuits && !statement.is_loop();
    if (!reader.lambdas.empty()) statement.last = line_of(reader.lambdas[0].field("body").first_row());
    const size_t index = append(std::move(statement), parent);
    for (const Node& lambda : reader.lambdas) add_lambda(lambda, index, depth);
    for (const Node& body : bodies) visit(body, index, depth + 1);
    for (const Node& clause : clauses) visit(clause, parent, depth + 1);
  }

  void add_lambda(const Node& lambda, size_t parent, int depth) {
    const uint32_t line = line_of(lambda.field("body").first_row());
    Statement function{.type = Type::Function, .first = line, .last = line};
    function.targets = ExpressionReader().targets(lambda.field("declarator").field("parameters"));
    visit(lambda.field("body"), append(std::move(function), parent), depth + 1);
  }

  uint32_t first_line_, last_line_;
  std::vector<Statement>& statements_;
  size_t last_at_top_ = Statement::kNone;
};

}  // namespace

void add_statements(Language language, std::string text, uint32_t first_line, std::vector<Statement>& statements) {
  const auto last_line = static_cast<uint32_t>(first_line + std::ranges::count(text, '\n') - 1);
  const Tree tree(language, std::move(text));
  StatementReader(first_line, last_line, statements).visit(tree.root(), Statement::kNone, 0);
}

}  // namespace gradblame::syntax
