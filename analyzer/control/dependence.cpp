#include "analyzer/control/dependence.h"

#include <algorithm>
#include <set>

#include "analyzer/lore/api.h"
#include "analyzer/lore/python.h"

namespace gradblame {
namespace {

using syntax::Access;
using syntax::Expression;
using syntax::Invocation;
using syntax::Outline;
using syntax::Statement;

constexpr size_t kMostStatementsFollowed = 200;

// A statement, and the frame that runs it if that is known.
struct Position {
  const Outline* outline;
  const Statement* statement;
  StackId frame = 0;

  Position at(size_t index) const {
    const Statement& other = (*outline)[index];
    return {outline, &other, other.function == statement->function ? frame : 0};
  }
  const Statement* parent() const {
    return statement->parent == statement->function ? nullptr : &(*outline)[statement->parent];
  }
  bool is_in_loop() const { return parent() != nullptr && (parent()->is_loop() || at(statement->parent).is_in_loop()); }
};

size_t place_among(const std::vector<Access>& targets, const std::string& name) {
  return static_cast<size_t>(std::ranges::find(targets, name, &Access::last_name) - targets.begin());
}

bool asks_for_rank(const Expression& value) {
  const auto reads = [](const Access& read) {
    return python::is_rank_variable(read.key) || std::ranges::any_of(read.attributes, python::is_rank_accessor);
  };
  const auto calls = [](const Invocation& call) {
    return python::is_rank_accessor(call.function) ||
           (!call.arguments.empty() && python::is_rank_variable(call.arguments[0].literal));
  };
  return std::ranges::any_of(value.reads, reads) || std::ranges::any_of(value.calls, calls);
}

bool calls_only_plain_functions(const Expression& value) {
  return std::ranges::all_of(value.calls, [](const Invocation& call) {
    return python::is_plain_function(call.function) || python::is_rank_accessor(call.function);
  });
}

// A loader that is built for a rank, or a batch that is picked by it, is not the rank.
bool hands_rank_on(const Expression& value) {
  const auto picks = [](const Access& read) { return read.is_subscripted && read.key.empty(); };
  return calls_only_plain_functions(value) && std::ranges::none_of(value.reads, picks);
}

class Tracer {
 public:
  explicit Tracer(const Code& code) : code_(code) {}

  Dependence trace(const Position& where, const Expression& value) && {
    read(where, value, true);
    // `@rank_zero_only` calls nothing.
    if (where.statement->type == Statement::Type::Decorator)
      found_.on_rank |= std::ranges::any_of(where.statement->value.reads, python::is_rank_accessor, &Access::last_name);
    return found_;
  }

 private:
  // What is picked or computed by the rank is its own data.
  void note_rank(bool keeps_rank) { (keeps_rank ? found_.on_rank : found_.on_data) = true; }

  // With `keeps_rank`, a rank that goes into the value is still one, or a test of one, when it comes out.
  void read(const Position& where, const Expression& value, bool keeps_rank) {
    if (asks_for_rank(value)) note_rank(keeps_rank);
    found_.tests_sign |= keeps_rank && value.tests_sign;
    found_.on_gradient |= keeps_rank && value.reads_attribute({api::kGrad});
    found_.on_setting |= value.reads_attribute(api::kSettings);
    for (const Invocation& call : value.calls) {
      found_.on_data |= python::varies_by_process(call.function, call.receiver.last_name().empty());
      follow_call(where, call, keeps_rank, SIZE_MAX);
    }
    for (const Access& access : value.reads) {
      const bool is_called =
          std::ranges::find(value.calls, access.last_name(), &Invocation::function) != value.calls.end();
      if (is_called && (access.attributes.empty() || python::is_module(access.variable))) continue;
      if (!is_called && !access.attributes.empty() && follow_attribute(where, access.last_name(), keeps_rank)) continue;
      if (!python::is_module(access.variable))
        follow_variable(where, access.variable, keeps_rank && access.attributes.empty());
    }
  }

  // `part` picks from a tuple that the function returns.
  void follow_call(const Position& where, const Invocation& call, bool keeps_rank, size_t part) {
    if (python::is_plain_function(call.function) || python::is_rank_accessor(call.function)) return;
    if (python::reads_settings(call.function)) {
      found_.on_setting = true;
      return;
    }
    bool is_seen = false;
    for (const Outline* outline : files_for(where)) {
      for (const size_t function : outline->functions_named(call.function)) {
        for (const size_t index : outline->body_of(function)) {
          const Position exit{outline, &(*outline)[index]};
          if (exit.statement->type != Statement::Type::Return || !enter(exit, keeps_rank, part)) continue;
          is_seen = true;
          assign(exit, part < exit.statement->parts.size() ? exit.statement->parts[part] : exit.statement->value,
                 keeps_rank);
        }
      }
    }
    found_.on_unknown |= !is_seen;
    found_.on_unknown_call |= !is_seen && call.arguments.empty();
  }

  bool follow_attribute(const Position& where, const std::string& name, bool keeps_rank) {
    bool is_bound = false;
    for (const Outline* outline : files_for(where)) {
      for (const size_t index : outline->assignments_to(name)) {
        const Statement& statement = (*outline)[index];
        if (statement.targets[place_among(statement.targets, name)].attributes.empty()) continue;
        is_bound = true;
        bind(outline == where.outline ? where.at(index) : Position{outline, &statement}, name, keeps_rank);
      }
    }
    return is_bound;
  }

  void follow_variable(const Position& where, const std::string& name, bool keeps_rank) {
    if (name.empty()) return;
    for (size_t function = where.statement->function;; function = (*where.outline)[function].function) {
      if (follow_in(where, function, name, keeps_rank)) return;
      if (function == Statement::kNone) break;
    }
    // It was imported, or a function sets it as a global.
    bool is_bound = false;
    for (const Outline* outline : files_for(where)) {
      for (const size_t index : outline->assignments_to(name)) {
        const Statement& statement = (*outline)[index];
        if (statement.type != Statement::Type::Assignment) continue;
        if (outline != where.outline && statement.function != Statement::kNone) continue;
        is_bound = true;
        bind({outline, &statement}, name, keeps_rank);
      }
    }
    found_.on_unknown |= !is_bound;
  }

  bool follow_in(const Position& where, size_t function, const std::string& name, bool keeps_rank) {
    bool is_bound = false;
    for (const size_t index : where.outline->assignments_to(name)) {
      const Statement& statement = (*where.outline)[index];
      const bool is_header = statement.type == Statement::Type::Function;
      if ((is_header ? index : statement.function) != function) continue;
      if (!statement.targets[place_among(statement.targets, name)].attributes.empty()) continue;
      is_bound = true;
      const StackId frame = function == where.statement->function ? where.frame : 0;
      bind({where.outline, &statement, frame}, name, keeps_rank);
    }
    if (is_bound && is_given_as_rank(*where.outline, function, name)) note_rank(keeps_rank);
    return is_bound;
  }

  // Whatever a process group is told is the rank, is the rank.
  static bool is_given_as_rank(const Outline& outline, size_t function, const std::string& name) {
    const auto is_it = [&](const Expression& value) {
      return hands_rank_on(value) && std::ranges::find(value.reads, name, &Access::last_name) != value.reads.end();
    };
    const auto joins = [&](size_t index) {
      const Expression* rank = outline[index].value.argument(api::kRank);
      return outline[index].function == function && rank != nullptr && is_it(*rank);
    };
    const auto exports = [&](size_t index) {
      return outline[index].function == function && python::is_rank_variable(outline[index].targets[0].key) &&
             is_it(outline[index].value);
    };
    return std::ranges::any_of(outline.calls_of(api::kInitProcessGroup), joins) ||
           std::ranges::any_of(outline.assignments_to(api::kEnviron), exports);
  }

  void bind(const Position& where, const std::string& name, bool keeps_rank) {
    const Statement& statement = *where.statement;
    const size_t place = place_among(statement.targets, name);
    if (!enter(where, keeps_rank, place)) return;
    if (statement.type == Statement::Type::Function) return follow_argument(where, place, keeps_rank);
    if (statement.type == Statement::Type::For) {
      const bool counts = statement.counts || statement.value.call(api::kCounting) != nullptr ||
                          (place == 0 && statement.value.call({api::kEnumerate}) != nullptr);
      (counts ? found_.on_counter : found_.on_data) = true;
      return;
    }
    found_.on_counter |= !statement.update.sign.empty();
    const bool unpacks = statement.targets.size() > 1;
    if (unpacks && statement.parts.empty() && !statement.value.calls.empty() && !hands_rank_on(statement.value)) {
      found_.on_data |= where.is_in_loop();
      return follow_call(where, statement.value.calls.back(), keeps_rank, place);
    }
    assign(where, unpacks && place < statement.parts.size() ? statement.parts[place] : statement.value, keeps_rank);
  }

  void assign(const Position& where, const Expression& value, bool keeps_rank) {
    const bool is_plain = calls_only_plain_functions(value);
    if (!is_plain) {
      found_.on_data |= where.is_in_loop();
      follow_call(where, value.calls.back(), keeps_rank, SIZE_MAX);
    }
    // What a constructor is given says little about what it returns, as a loader's length shows.
    if (is_plain || where.is_in_loop() || where.statement->type == Statement::Type::Return)
      read(where, value, keeps_rank && hands_rank_on(value));
    // A flag or a count is as changeable as the conditions under which it is set.
    const bool is_flag = value.calls.empty();
    for (Position block = where; is_flag && block.parent() != nullptr;) {
      block = block.at(block.statement->parent);
      const bool is_else =
          block.statement->type == Statement::Type::Else && block.statement->previous != Statement::kNone;
      const Position test = is_else ? block.at(block.statement->previous) : block;
      if (test.statement->is_condition() && enter(test, false, 0)) read(test, test.statement->condition, false);
    }
  }

  void follow_argument(const Position& function, size_t place, bool keeps_rank) {
    const StackId caller = function.frame != 0 ? code_.caller(function.frame) : 0;
    if (caller != 0 && code_.call(caller).is(FrameRole::Spawn)) {
      if (place == 0) note_rank(keeps_rank);
      found_.on_setting |= place != 0;
      return;
    }
    bool is_passed = false;
    const Call outer = code_.own_call(caller);
    for (const Outline* outline : files_for(function)) {
      for (const size_t index : outline->calls_of(function.statement->name)) {
        const Statement& statement = (*outline)[index];
        const bool is_caller =
            outline == &code_.outline(outer.file_id) && statement.first <= outer.line && outer.line <= statement.last;
        if (function.frame != 0 && !is_caller) continue;
        const Expression* argument =
            argument_for(*function.statement, place, *statement.value.call({function.statement->name}));
        if (argument == nullptr) continue;
        is_passed = true;
        read({outline, &statement, is_caller ? outer.stack : 0}, *argument, keeps_rank && hands_rank_on(*argument));
      }
    }
    found_.on_unknown |= !is_passed;
  }

  const Expression* argument_for(const Statement& function, size_t place, const Invocation& call) const {
    const auto named = std::ranges::find(call.arguments, function.targets[place].variable, &Expression::label);
    if (named != call.arguments.end()) return &*named;
    // Python passes a method its object.
    const bool is_method =
        code_.native() == nullptr && function.parent != function.function && !call.receiver.last_name().empty();
    const size_t index = is_method ? place - 1 : place;
    return index < call.arguments.size() && call.arguments[index].label.empty() ? &call.arguments[index] : nullptr;
  }

  bool enter(const Position& where, bool keeps_rank, size_t part) {
    found_.on_unknown |= seen_.size() >= kMostStatementsFollowed;
    return seen_.size() < kMostStatementsFollowed && seen_.emplace(where.statement, keeps_rank, part).second;
  }

  std::vector<const Outline*> files_for(const Position& where) const {
    std::vector<const Outline*> files = code_.users_outlines();
    if (std::ranges::find(files, where.outline) == files.end()) return {where.outline};
    return files;
  }

  const Code& code_;
  Dependence found_;
  std::set<std::tuple<const Statement*, bool, size_t>> seen_;
};

}  // namespace

Dependence dependence_of(const Scope& scope, const Statement& statement, const Expression& value) {
  return Tracer(*scope.code).trace({&scope.code->outline(scope.call.file_id), &statement, scope.call.stack}, value);
}

}  // namespace gradblame
