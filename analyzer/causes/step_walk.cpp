#include "analyzer/causes/step_walk.h"

#include <algorithm>

#include "analyzer/lore/api.h"
#include "analyzer/text/wording.h"

namespace gradblame {

StepWalk::StepWalk(WalkedStep& step, size_t activation)
    : step_(step),
      activation_(step.activations[activation]),
      outline_(step.code.outline(activation_.call.file_id)),
      index_(activation),
      is_lasting_(step.lasting.contains(activation)) {}

Holding StepWalk::run(WalkedStep& step, size_t activation, const Makeup* call, const std::vector<Holding>& given) {
  if (const auto known = step.results.find(activation); known != step.results.end()) return known->second;
  StepWalk walk(step, activation);
  if (walk.is_lasting_) {
    walk.variables_ = step.lasting_variables[activation];
  } else {
    walk.bind_parameters(call, given);
  }
  walk.walk_body();
  if (walk.is_lasting_) step.lasting_variables[activation] = walk.variables_;
  return step.results[activation] = walk.result_.value_or(Holding{});
}

void StepWalk::bind_parameters(const Makeup* call, const std::vector<Holding>& given) {
  if (activation_.function == syntax::Statement::kNone) return;
  const std::vector<syntax::Access>& parameters = outline_[activation_.function].targets;
  const size_t first = !parameters.empty() && parameters[0].variable == api::kSelf ? 1 : 0;
  if (call == nullptr) {
    for (size_t index = first; index < parameters.size(); ++index)
      variables_[parameters[index].variable] = Holding::tensor(activation_.is_given_graph).in_doubt();
    return;
  }
  if (first == 1) variables_[parameters[0].variable] = given[0];
  for (size_t index = 1; index < given.size(); ++index) {
    const std::string& keyword = call->parts[index].label;
    const size_t position = first + index - 1;
    if (std::ranges::count(parameters, keyword, &syntax::Access::variable) > 0) {
      variables_[keyword] = given[index];
    } else if (keyword.empty() && position < parameters.size()) {
      variables_[parameters[position].variable] = given[index];
    } else if (parameters.size() > first) {  // `*rest` or `**named`
      variables_[parameters.back().variable].put(given[index], keyword);
    }
  }
}

void StepWalk::walk_body() {
  static const StatementRun no_ops;
  const auto [first, last] = is_lasting_ ? step_.lasting[index_] : std::pair{0U, UINT32_MAX};
  for (const size_t index : outline_.body_of(activation_.function)) {
    statement_ = &outline_[index];
    if (statement_->first < first || statement_->first > last) continue;
    const size_t parent = statement_->parent;
    while (!unseen_.empty() && (parent == syntax::Statement::kNone || parent < unseen_.back().header))
      leave_unseen_block();
    const auto run = activation_.runs.find(statement_->first);
    run_ = run != activation_.runs.end() ? &run->second : &no_ops;
    walk_statement();
    if (is_unseen(*statement_)) unseen_.push_back({index, variables_, step_.attributes});
  }
  while (!unseen_.empty()) leave_unseen_block();
}

bool StepWalk::is_unseen(const syntax::Statement& header) const {
  if (!header.is_condition()) return false;
  const auto next = header.block_end == header.last ? activation_.runs.lower_bound(header.first)
                                                    : activation_.runs.upper_bound(header.last);
  return next == activation_.runs.end() || next->first > header.block_end;
}

void StepWalk::leave_unseen_block() {
  merge_into(variables_, unseen_.back().variables, is_lasting_);
  merge_into(step_.attributes, unseen_.back().attributes, true);
  unseen_.pop_back();
}

void StepWalk::merge_into(Holdings& now, const Holdings& before, bool outlive_step) {
  for (auto& [name, value] : now) {
    const auto old = before.find(name);
    if (old == before.end() && !outlive_step) continue;
    const Holding either = value.or_else(old != before.end() ? old->second : Holding{});
    if (value.is_fresh && !either.is_fresh) step_.stores.note_emptied(name, false);
    value = either;
  }
}

void StepWalk::walk_statement() {
  using enum syntax::Statement::Type;
  const Makeup& value = statement_->makeup;
  for (const size_t callee : run_->callees) {
    if (!is_called_by_name(callee)) run(step_, callee);
  }
  if (statement_->type == Assignment) {
    walk_assignment();
  } else if (statement_->type == For && !statement_->places.empty()) {
    assign_each(statement_->places[0], value);
  } else if (statement_->type == Function) {
    variables_[statement_->name] = defined(*statement_);
  } else if (statement_->is({Return, Yield})) {
    Holding returned = value_of(value);
    if (statement_->type == Yield) {
      Holding generator = Holding::container();
      generator.put(returned);
      returned = generator;
    }
    result_ = result_ ? result_->or_else(returned) : returned;
  } else {
    value_of(value);
  }
  // Those in a condition or in the head of a `with`.
  for (const size_t callee : run_->callees) run(step_, callee);
}

void StepWalk::walk_assignment() {
  const Makeup& source = statement_->makeup;
  const Holding value = value_of(source);
  const bool is_update = !statement_->update.sign.empty();
  for (const Makeup& place : statement_->places) {
    // `list += [loss]`, `list = list + [loss]` and `chain = (chain, loss)`
    if (value.is_container && value.holds() && (is_update || source.mentions(place))) {
      const bool is_local = !is_update && !is_lasting_ && variables_.contains(place.name) && !place.is_part();
      is_local ? assign(place, value) : put_into(place, value_of(place).is_fresh, value, StoreGrounds::Stored);
    } else if (is_update) {
      if (run_->gives_graph() && !place.is_part()) assign(place, Holding::tensor(true));
    } else if (source.is_part() && source.parts[0].is_same_place(place) && !value.holds()) {  // `list = list[-5:]`
      step_.stores.note_trimmed(last_name_in(place));
    } else {
      assign(place, value);
    }
  }
}

void StepWalk::assign(const Makeup& place, const Holding& value) {
  if (place.form == Makeup::Form::Variable) {
    variables_[place.name] = value;
  } else if (place.form == Makeup::Form::Collection) {
    for (const Makeup& each : place.parts) assign(each, value.part(each.label));
  } else if (place.is_part()) {
    const Holding container = value_of(place.parts[0]);
    // One attribute, or one key, holds only the latest.
    const bool can_grow = place.form == Makeup::Form::Element || container.is_one_of_many;
    if (container.is_fresh || can_grow)
      return put_into(place.parts[0], container.is_fresh, value, StoreGrounds::Stored, place.name);
    if (!place.name.empty()) step_.attributes[place.name] = value;
  }
}

void StepWalk::assign_each(const Makeup& target, const Makeup& source) {
  const Holding all = value_of(source);
  Holding each = all.part({});
  each.is_one_of_many = true;
  const bool gives_pairs = source.form == Makeup::Form::Call && is_one_of(source.name, api::kNumberingValues);
  if (!gives_pairs || target.parts.size() != 2) return assign(target, each);
  assign(target.parts[0], {});
  assign(target.parts[1], each);
}

void StepWalk::put_into(const Makeup& container, bool is_fresh, const Holding& value, StoreGrounds grounds,
                        const std::string& key) {
  if (!is_fresh) return add_store(container, value, grounds);
  const bool is_attribute = container.form == Makeup::Form::Member && step_.attributes.contains(container.name);
  Holdings& known = is_attribute ? step_.attributes : variables_;
  const auto holder = known.find(is_attribute ? container.name : container.whole().name);
  if (holder != known.end()) holder->second.put(value, is_attribute || !container.is_part() ? key : "");
}

// A trace leaves out `parts = []` at top level. If the step has such a gap, a list that its ops read may be its own.
bool StepWalk::may_be_made_unseen(const Makeup& container) const {
  if (!is_lasting_ || container.form != Makeup::Form::Variable) return false;
  const auto [first, last] = step_.lasting[index_];
  bool has_gap = false, is_read = false;
  for (const size_t index : outline_.body_of(activation_.function)) {
    const syntax::Statement& each = outline_[index];
    if (each.first < first || each.first > last) continue;
    has_gap = has_gap || each.makeup.form == Makeup::Form::LeftOut;
    is_read =
        is_read || (&each != statement_ && activation_.runs.contains(each.first) && each.makeup.mentions(container));
  }
  return has_gap && is_read;
}

void StepWalk::add_store(const Makeup& container, const Holding& value, StoreGrounds grounds) {
  if (!value.holds()) return;
  const bool is_handed_on = grounds != StoreGrounds::Stored;
  if (!unseen_.empty()) grounds = is_handed_on ? StoreGrounds::Guessed : StoreGrounds::Sometimes;
  if (value.graph == HoldsGraph::Perhaps || may_be_made_unseen(container)) grounds = StoreGrounds::Guessed;
  std::vector<std::string> stored;
  find_stored_variables(statement_->makeup, stored);
  const bool is_plain = stored.size() == 1 && variables_[stored[0]].is_tensor() && !run_->gives_graph();
  step_.stores.add(
      {activation_.call, statement_->first, last_name_in(container), grounds, is_handed_on, is_plain ? stored[0] : ""});
}

void StepWalk::find_stored_variables(const Makeup& value, std::vector<std::string>& found) {
  if (value.form == Makeup::Form::Variable && value_of(value).holds()) found.push_back(value.name);
  // Of a member, it is not known that its owner is a tensor.
  if (value.is_part() && (value.whole().form != Makeup::Form::Variable || value_of(value).holds()))
    found.emplace_back();
  if (value.is_part()) return;
  for (const Makeup& part : value.parts) find_stored_variables(part, found);
}

const std::string& StepWalk::last_name_in(const Makeup& place) {
  return place.is_part() && place.name.empty() ? last_name_in(place.parts[0]) : place.name;
}

}  // namespace gradblame
