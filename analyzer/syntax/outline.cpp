#include "analyzer/syntax/outline.h"

#include <algorithm>

#include "analyzer/syntax/statements.h"
#include "analyzer/text/wording.h"
#include "trace/format.h"

namespace gradblame::syntax {
namespace {

template <class Key>
const std::vector<size_t>& listed_under(const std::map<Key, std::vector<size_t>>& index, const Key& key) {
  static const std::vector<size_t> none;
  const auto found = index.find(key);
  return found == index.end() ? none : found->second;
}

// What a trace leaves out becomes Python's own ellipsis, which is as long.
void append_line(std::string& text, std::string_view line) {
  const size_t start = text.size();
  text.append(line).push_back('\n');
  for (size_t at = text.find(trace::kLeftOut, start); at != std::string::npos; at = text.find(trace::kLeftOut, at))
    text.replace(at, trace::kLeftOut.size(), "...");
}

}  // namespace

bool Access::starts_with(const Access& other) const {
  return variable == other.variable &&
         std::ranges::mismatch(other.attributes, attributes).in1 == other.attributes.end();
}

const Invocation* Expression::call(Words functions) const {
  const auto found = std::ranges::find_if(calls, [&](const auto& each) { return is_one_of(each.function, functions); });
  return found == calls.end() ? nullptr : &*found;
}

const Expression* Expression::argument(std::string_view keyword) const {
  for (const Invocation& each : calls) {
    const auto found = std::ranges::find(each.arguments, keyword, &Expression::label);
    if (found != each.arguments.end()) return &*found;
  }
  return nullptr;
}

bool Expression::reads_attribute(Words attributes) const {
  return std::ranges::any_of(reads, [&](const Access& read) {
    return std::ranges::find_first_of(read.attributes, attributes) != read.attributes.end();
  });
}

bool Expression::reads_variable(Words variables) const {
  return std::ranges::any_of(reads, [&](const Access& read) { return is_one_of(read.variable, variables); });
}

void Expression::add(const Expression& other) {
  reads.insert(reads.end(), other.reads.begin(), other.reads.end());
  calls.insert(calls.end(), other.calls.begin(), other.calls.end());
  entries.insert(entries.end(), other.entries.begin(), other.entries.end());
  tests_sign = tests_sign || other.tests_sign;
  multiplies_by_zero = multiplies_by_zero || other.multiplies_by_zero;
}

bool Statement::is(std::initializer_list<Type> types) const { return std::ranges::find(types, type) != types.end(); }

bool Statement::binds(const std::string& variable) const {
  return std::ranges::any_of(targets, [&](const Access& each) { return each.is_plain() && each.variable == variable; });
}

Outline::Outline(Language language, const std::map<uint32_t, std::string_view>& lines) {
  for (auto line = lines.begin(); line != lines.end();) {
    const uint32_t first = line->first;
    std::string text;
    for (uint64_t next = first; line != lines.end() && line->first == next; ++line, ++next)
      append_line(text, line->second);
    add_statements(language, std::move(text), first, statements_);
  }
  for (size_t index = 0; index < statements_.size(); ++index) {
    const Statement& statement = statements_[index];
    bodies_[statement.function].push_back(index);
    if (!statement.name.empty()) functions_[statement.name].push_back(index);
    for (const Access& target : statement.targets) assignments_[target.last_name()].push_back(index);
    for (const Invocation& call : statement.value.calls) calls_[call.function].push_back(index);
  }
}

std::span<const Statement> Outline::on_line(uint32_t line) const {
  const auto end = std::ranges::partition_point(statements_, [&](const Statement& each) { return each.first <= line; });
  auto begin = end;
  while (begin != statements_.begin() && begin[-1].last >= line) --begin;
  return {begin, end};
}

Expression Outline::code_at(uint32_t line) const {
  Expression code;
  for (const Statement& statement : on_line(line)) {
    code.add(statement.value);
    if (statement.type == Statement::Type::Assignment)
      code.reads.insert(code.reads.end(), statement.targets.begin(), statement.targets.end());
  }
  return code;
}

const std::vector<size_t>& Outline::body_of(size_t function) const { return listed_under(bodies_, function); }

const std::vector<size_t>& Outline::assignments_to(std::string_view name) const {
  return listed_under(assignments_, std::string(name));
}

const std::vector<size_t>& Outline::calls_of(std::string_view function) const {
  return listed_under(calls_, std::string(function));
}

const std::vector<size_t>& Outline::functions_named(const std::string& name) const {
  return listed_under(functions_, name);
}

}  // namespace gradblame::syntax
