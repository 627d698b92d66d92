#include "analyzer/syntax/rewrites.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"
#include "analyzer/syntax/tree.h"
#include "analyzer/text/wording.h"

namespace gradblame::syntax {
namespace {

std::vector<Node> arguments_of(const Node& call) { return call.field("arguments").named_children(); }

bool calls_method(const Node& node, std::string_view name) {
  return is_call(node) && is_attribute(node.field("function")) && member_name(node.field("function")).text() == name;
}

bool is_operation(const Node& node) {
  return is_call(node) || node.is({"binary_operator", "unary_operator", "binary_expression"});
}

// The expression that a statement consists of. C++'s `;` has none.
std::optional<Node> lone_expression(const Node& statement) {
  const std::vector<Node> inner = statement.named_children();
  return statement.is({"expression_statement"}) && !inner.empty() ? std::optional(inner[0]) : std::nullopt;
}

Node without_brackets(Node node) {
  while (node.is({"parenthesized_expression"}) && node.named_children().size() == 1) node = node.named_children()[0];
  return node;
}

bool binds_tightly(const Node& node) {
  return is_call(node) || is_attribute(node) || is_subscript(node) ||
         node.is({"identifier", "parenthesized_expression", "integer", "float", "number_literal"});
}

std::string bracketed(const Node& node) { return binds_tightly(node) ? node.text() : "(" + node.text() + ")"; }

// The tensor in `x.f()` or `torch.f(x)`.
std::optional<Node> operand_of(const Node& call) {
  const std::vector<Node> arguments = arguments_of(call);
  if (arguments.size() == 1) return arguments[0];
  const Node function = call.field("function");
  return arguments.empty() && is_attribute(function) ? std::optional(object_of(function)) : std::nullopt;
}

}  // namespace

Rewriter::Rewriter(Language language, const Frame& frame) : language_(language), frame_(frame) {
  for (const auto& [number, line] : frame.source) {
    if (number == frame.end_line && frame.end_column != 0 && language == Language::Python)
      end_of_frame_ = static_cast<uint32_t>(text_.size()) + frame.end_column - 1;
    text_.append(line).append("\n");
  }
  tree_ = std::make_unique<Tree>(language, text_);
}

Rewriter::~Rewriter() = default;

// Those that end within the frame's lines, each before its children.
std::vector<Node> Rewriter::nodes() const {
  std::vector<Node> found;
  for (std::vector<Node> open{tree_->root()}; !open.empty();) {
    const Node node = open.back();
    open.pop_back();
    std::ranges::copy(node.named_children(), std::back_inserter(open));
    if (node.end_byte() < text_.size()) found.push_back(node);
  }
  return found;
}

// The one that ends where the frame does, or else the only one.
template <class Test>
std::optional<Node> Rewriter::find(Test test) const {
  std::vector<Node> found;
  for (const Node& node : nodes()) {
    if (!test(node)) continue;
    if (node.end_byte() == end_of_frame_) return node;
    found.push_back(node);
  }
  return found.size() == 1 ? std::optional(found[0]) : std::nullopt;
}

template <class Test>
bool Rewriter::has(Test test) const {
  return std::ranges::any_of(nodes(), test);
}

std::optional<Node> Rewriter::call_of(std::string_view method) const {
  return find([&](const Node& node) { return calls_method(node, method); });
}

// Before Python 3.11 a frame has no columns, and only a lone call or operation is known to be the frame's.
std::optional<Node> Rewriter::own_node() const {
  return find([&](const Node& node) {
    return is_operation(node) &&
           (!end_of_frame_ || (node.first_byte() + 1 == frame_.column && node.end_byte() == end_of_frame_));
  });
}

Changes Rewriter::replace(uint32_t first, uint32_t end, const std::string& with) const {
  const size_t start = first == 0 ? 0 : text_.rfind('\n', first - 1) + 1, stop = text_.find('\n', first);
  if (end > stop || contains(with, "\n")) return {};
  const auto row = static_cast<uint32_t>(std::count(text_.begin(), text_.begin() + first, '\n'));
  const std::string before = text_.substr(start, stop - start);
  return {{frame_.line + row, before, std::string(before).replace(first - start, end - first, with)}};
}

Changes Rewriter::wrap(const Node& node, std::string_view pattern, bool needs_brackets) const {
  return replace(node.first_byte(), node.end_byte(),
                 fmt::format(fmt::runtime(pattern), needs_brackets ? bracketed(node) : node.text()));
}

Changes Rewriter::assign_anew() const {
  const auto is_update = [](const Node& node) {
    return node.is({"augmented_assignment", "assignment_expression"}) && node.field("left").is({"identifier"}) &&
           node.field("operator").is({"+=", "-=", "*=", "/="});
  };
  if (const std::optional<Node> update = find(is_update)) {
    const Node sign = update->field("operator"), right = update->field("right");
    return replace(sign.first_byte(), right.end_byte(),
                   fmt::format("= {} {} {}", update->field("left").text(), sign.text()[0], bracketed(right)));
  }
  const std::optional<Node> call = find([](const Node& node) {
    return is_call(node) && is_attribute(node.field("function")) &&
           ops::has(member_name(node.field("function")).text(), ops::HasOutOfPlaceForm);
  });
  if (!call) return {};
  const Node function = call->field("function"), tensor = object_of(function);
  const bool stands_alone = has([&](const Node& node) { return lone_expression(node) == call; });
  if (stands_alone && !tensor.is({"identifier"})) return {};
  std::string anew = function.text();
  anew.pop_back();
  return replace(function.first_byte(), function.end_byte(), stands_alone ? tensor.text() + " = " + anew : anew);
}

Changes Rewriter::drop_method(std::string_view name) const {
  const bool is_property = name == api::kData && language_ == Language::Python;
  const std::optional<Node> found = find([&](const Node& node) {
    return is_property ? is_attribute(node) && member_name(node).text() == name
                       : calls_method(node, name) && arguments_of(node).empty();
  });
  if (!found) return {};
  return replace(object_of(is_property ? *found : found->field("function")).end_byte(), found->end_byte(), "");
}

Changes Rewriter::drop_receiver(std::string_view name) const {
  const std::optional<Node> call = call_of(name);
  return call ? replace(object_of(call->field("function")).end_byte(), call->field("function").end_byte(), "")
              : Changes();
}

Changes Rewriter::rename_method(std::string_view from, std::string_view to) const {
  const std::optional<Node> call = call_of(from);
  if (!call) return {};
  const Node name = member_name(call->field("function"));
  return replace(name.first_byte(), name.end_byte(), std::string(to));
}

Changes Rewriter::fuse_log_softmax() const {
  const std::optional<Node> call = find(is_call), operand = call ? operand_of(*call) : std::nullopt;
  if (!operand || !calls_method(*operand, api::kSoftmax)) return {};
  const Node function = operand->field("function");
  if (object_of(function).text() == api::kSelf) return {};  // A layer.
  const size_t name = member_name(function).first_byte() - operand->first_byte();
  return replace(call->first_byte(), call->end_byte(), operand->text().insert(name, "log_"));
}

Changes Rewriter::set_keyword(std::string_view keyword, std::string_view value) const {
  const std::optional<Node> call = language_ == Language::Python ? find(is_call) : std::nullopt;
  const std::vector<Node> arguments = call ? arguments_of(*call) : std::vector<Node>();
  for (const Node& argument : arguments) {
    if (argument.is({"dictionary_splat"})) return {};
    if (argument.is({"keyword_argument"}) && argument.field("name").text() == keyword)
      return replace(argument.field("value").first_byte(), argument.end_byte(), std::string(value));
  }
  if (keyword == api::kInplace) {
    const bool is_only_flag = arguments.size() == 1 && arguments[0].is({"true"});
    return is_only_flag ? replace(arguments[0].first_byte(), arguments[0].end_byte(), std::string(value)) : Changes();
  }
  if (arguments.empty()) return {};
  return replace(arguments.back().end_byte(), arguments.back().end_byte(), fmt::format(", {}={}", keyword, value));
}

Changes Rewriter::wrap_own(std::string_view pattern) const {
  const std::optional<Node> own = own_node();
  return own ? wrap(*own, pattern, true) : Changes();
}

Changes Rewriter::wrap_own_operand(std::string_view text, std::string_view pattern) const {
  const std::optional<Node> own = own_node();
  if (!own) return {};
  std::vector<Node> operands = is_call(*own) ? arguments_of(*own) : own->named_children();
  if (is_attribute(own->field("function"))) operands.push_back(object_of(own->field("function")));
  std::erase_if(operands, [&](const Node& each) { return each.text() != text; });
  return operands.size() == 1 ? wrap(operands[0], pattern, true) : Changes();
}

Changes Rewriter::wrap_divisor(std::string_view pattern) const {
  const std::optional<Node> found = find([](const Node& node) { return node.field("operator").is({"/", "/="}); });
  if (!found || found->field("right").is({"integer", "float", "number_literal"})) return {};
  return wrap(found->field("right"), pattern, true);
}

Changes Rewriter::wrap_operand(std::string_view pattern) const {
  const std::optional<Node> call = find(is_call), operand = call ? operand_of(*call) : std::nullopt;
  return operand ? wrap(*operand, pattern, true) : Changes();
}

Changes Rewriter::wrap_right_side(std::string_view pattern) const {
  const std::optional<Node> found = find([](const Node& node) {
    return node.is({"binary_operator", "augmented_assignment"});
  });
  return found ? wrap(found->field("right"), pattern, true) : Changes();
}

Changes Rewriter::wrap_call(std::string_view pattern) const {
  const std::optional<Node> call = find(is_call), operand = call ? operand_of(*call) : std::nullopt;
  if (!operand || !operand->is({"identifier"})) return {};
  const bool is_assigned =
      has([&](const Node& node) { return node.is({"assignment"}) && node.field("right") == *call; });
  const std::string wrapped = fmt::format(fmt::runtime(pattern), call->text(), fmt::arg("x", operand->text()));
  return replace(call->first_byte(), call->end_byte(), is_assigned ? wrapped : "(" + wrapped + ")");
}

Changes Rewriter::wrap_appended(std::string_view pattern) const {
  const std::optional<Node> call = call_of(api::kAppend);
  const std::vector<Node> arguments = call ? arguments_of(*call) : std::vector<Node>();
  return arguments.size() == 1 && arguments[0].is({"identifier"}) ? wrap(arguments[0], pattern, true) : Changes();
}

Changes Rewriter::wrap_assigned(std::string_view pattern, bool only_lists) const {
  const std::optional<Node> found =
      find([](const Node& node) { return node.is({"assignment"}) && node.field("right"); });
  if (!found || (only_lists && !found->field("right").is({"list", "list_comprehension"}))) return {};
  return wrap(found->field("right"), pattern, !only_lists);
}

Changes Rewriter::detach_variable(std::string_view name) const {
  const std::optional<Node> found = find([&](const Node& node) {
    return node.is({"identifier"}) && node.text() == name && text_[node.end_byte()] != '.' &&
           node.first_byte() > text_.find('(');
  });
  return found ? wrap(*found, "{}.detach()", false) : Changes();
}

Changes Rewriter::detach_only_use(std::string_view name) const {
  std::vector<Node> uses, keywords;
  for (const Node& node : nodes()) {
    if (node.is({"keyword_argument", "default_parameter"})) keywords.push_back(node.field("name"));
    if (node.is({"attribute"})) keywords.push_back(node.field("attribute"));
    if (node.is({"identifier"}) && node.text() == name && std::ranges::count(keywords, node) == 0) uses.push_back(node);
  }
  return uses.size() == 1 ? wrap(uses[0], "{}.detach()", false) : Changes();
}

std::string Rewriter::receiver_of(std::string_view method) const {
  const std::optional<Node> call = call_of(method);
  if (!call) return {};
  const Node function = call->field("function");
  return text_.substr(function.first_byte(), member_name(function).first_byte() - function.first_byte());
}

std::string Rewriter::argument_of(std::string_view method) const {
  const std::optional<Node> call = call_of(method);
  return call && arguments_of(*call).size() == 1 ? arguments_of(*call)[0].text() : "";
}

bool Rewriter::writes_through(std::string_view attribute) const {
  const auto is_written = [&](Node target) {
    while (target.is({"subscript"})) target = target.field("value");
    if (is_call(target)) target = target.field("function");
    return is_attribute(target) && member_name(target).text() == attribute;
  };
  return has([&](const Node& node) {
    if (is_attribute(node)) return member_name(node).text().ends_with('_') && is_written(object_of(node));
    return node.is({"assignment", "augmented_assignment", "assignment_expression"}) && is_written(node.field("left"));
  });
}

bool Rewriter::reads_on_right_side(std::string_view variable) const {
  const std::optional<Node> found = find([](const Node& node) {
    return node.is({"assignment", "augmented_assignment"});
  });
  return !found || has([&](const Node& node) {
    return node.is({"identifier"}) && node.text() == variable && node.first_byte() >= found->field("left").end_byte();
  });
}

bool Rewriter::is_argument(std::string_view method) const {
  return has([&](const Node& node) {
    return node.is({"argument_list", "keyword_argument", "list"}) &&
           std::ranges::any_of(node.named_children(), [&](const Node& each) { return calls_method(each, method); });
  });
}

bool Rewriter::is_whole_value(std::string_view op) const {
  const std::optional<Node> own = own_node();
  return has([&](const Node& node) {
    if (!node.is({"assignment", "assignment_expression", "init_declarator", "return_statement"}) ||
        node.named_children().empty())
      return false;
    const Node value = without_brackets(node.named_children().back());
    if (own || end_of_frame_) return own == value;
    return is_call(value) && value.field("function").text().ends_with(op);
  });
}

bool Rewriter::begins_value() const {
  const std::optional<Node> own = own_node();
  return own && has([&](const Node& node) {
           if (!node.is({"assignment", "return_statement"}) || node.named_children().empty()) return false;
           Node value = without_brackets(node.named_children().back());
           while (value != *own && is_call(value) && value.field("function").is({"attribute"}))
             value = value.field("function").field("object");
           return value == *own;
         });
}

bool Rewriter::assigns_arithmetic() const {
  return has([](const Node& node) {
    return node.is({"assignment"}) && without_brackets(node.field("right")).is({"binary_operator"});
  });
}

size_t Rewriter::calls_listed() const {
  const std::optional<Node> found = find([](const Node& node) { return node.is({"assignment"}); });
  if (!found) return 0;
  const Node list = found->field("right");
  const std::vector<Node> elements = list.is({"list"}) ? list.named_children() : std::vector{list.field("body")};
  return std::ranges::all_of(elements, is_call) ? elements.size() : 0;
}

std::string Rewriter::indentation() const { return text_.substr(0, text_.find_first_not_of(" \t")); }

bool Rewriter::assigns_itself(const Changes& changes) const {
  if (changes.size() != 1 || !changes[0].after) return false;
  const Tree changed(language_, *changes[0].after + "\n");
  const std::vector<Node> statements = changed.root().named_children();
  const std::optional<Node> only = statements.size() == 1 ? lone_expression(statements[0]) : std::nullopt;
  return only && only->is({"assignment"}) && only->field("left").text() == only->field("right").text();
}

}  // namespace gradblame::syntax
