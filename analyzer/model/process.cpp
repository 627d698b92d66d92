#include "analyzer/model/process.h"

#include "analyzer/model/names.h"
#include "analyzer/model/process_builder.h"
#include "analyzer/model/training_calls.h"
#include "analyzer/model/variables.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr size_t kInnerFramesShown = 192, kOuterFramesShown = 64;

EndedBy ended_by_in(const trace::Trace& trace) {
  const std::string_view word = trace.property("ended_by");
  return word.empty() ? EndedBy::Itself : word == "waiting" ? EndedBy::Waiting : EndedBy::Steps;
}

}  // namespace

Process::Process(trace::Trace recorded, std::string path)
    : trace(std::move(recorded)),
      code(trace, path),
      file(std::move(path)),
      life(trace.life()),
      ended_by(ended_by_in(trace)) {
  ProcessBuilder::build(*this);
  assign_names(*this);
}

const Meaning* Process::meaning(TensorId tensor) const {
  const auto found = meanings.find(tensor);
  return found == meanings.end() ? nullptr : &found->second;
}

const Meaning* Process::meaning_of_first_input(const Event& event) const {
  return event.inputs.empty() ? nullptr : meaning(event.inputs[0].id);
}

std::optional<ParameterId> Process::gradient_owner(const Event& event) const {
  const Meaning* leaf = meaning_of_first_input(event);
  if (leaf == nullptr || leaf->parameters.size() != 1) return std::nullopt;
  const ParameterId id = leaf->parameters[0];
  // A flat parameter's gradient is zeros where a view got none, so only the views count.
  if (leaf->role == Meaning::Role::Shard && parameters[id].tensor != event.inputs[0].id) return std::nullopt;
  return id;
}

std::optional<ParameterId> Process::parameter_named(const std::string& name) const {
  if (by_name_.empty()) {
    for (ParameterId each = 0; each < parameters.size(); ++each) {
      if (!parameters[each].replaced || !by_name_.contains(parameters[each].name))
        by_name_[parameters[each].name] = each;
    }
  }
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string> Process::names(const ParameterList& chosen) const {
  std::vector<std::string> found;
  found.reserve(chosen.size());
  for (const ParameterId id : chosen) found.push_back(parameters[id].name);
  return found;
}

std::string Process::spoken(std::string_view name) const {
  if (!variables_) variables_ = variables_of(*this);
  if (!contains(name, "@")) {
    const size_t first = std::min(name.find_first_not_of('{'), name.size());
    const auto root = variables_->find(std::string(name.substr(first, name.find_first_of(".,-}", first) - first)));
    return root == variables_->end() ? std::string(name) : root->second + "." + std::string(name);
  }
  const size_t slash = std::min(name.find('/'), name.size());
  const auto variable = variables_->find(std::string(name.substr(0, slash)));
  if (variable == variables_->end()) return std::string(name);
  return slash == name.size()
             ? variable->second
             : variable->second + (contains(variable->second, "@") ? "/" : ".") + std::string(name.substr(slash + 1));
}

const Module& Process::module(ModuleId id) const {
  static const Module unknown;
  const auto found = modules.find(id);
  return found == modules.end() ? unknown : found->second;
}

std::string Process::module_label(ModuleId id) const {
  const Module& labelled = module(unwrapped(*this, id));
  if (!labelled.path.empty()) return short_path(labelled.path);
  const std::string variable = labelled.stem.empty() ? "" : spoken(labelled.stem);
  return variable == labelled.stem ? std::string(labelled.type) : variable;
}

uint64_t Process::own_count(uint64_t step) const {
  const auto later = resumes.upper_bound(step);
  return later == resumes.begin() ? step : std::prev(later)->second + (step - std::prev(later)->first);
}

ModuleId Process::root_of(ModuleId id) const {
  while (module(id).parent != 0) id = module(id).parent;
  return id;
}

bool Process::owns(ModuleId owner, ParameterId parameter) const {
  owner = unwrapped(*this, owner);
  ModuleId ancestor = parameters[parameter].module;
  while (ancestor != 0 && ancestor != owner) ancestor = module(ancestor).parent;
  return ancestor != 0;
}

const Step* Process::step_before(const Step& step) const {
  if (step.number == 1) return nullptr;
  for (auto each = std::ranges::lower_bound(steps, step.ordinal, {}, &Step::ordinal); each != steps.begin();) {
    if ((--each)->optimizer == step.optimizer) return each.pin();
  }
  return nullptr;
}

bool Process::has_ops_in(uint64_t step) const {
  const auto first = std::ranges::lower_bound(backwards, step, {}, &Backward::step);
  const auto last = std::ranges::upper_bound(backwards, step, {}, &Backward::step);
  return std::ranges::all_of(first, last, &Backward::has_ops) && !(ends_light && first == backwards.end());
}

size_t Process::with_ops_like(size_t index) const {
  constexpr size_t kMostSearched = 4096;
  const Backward& own = backwards[index];
  for (size_t later = index; later < std::min(backwards.size(), index + kMostSearched); ++later) {
    const Backward& other = backwards[later];
    if (other.has_ops() && other.reached == own.reached && other.stack == own.stack &&
        other.is_non_finite() == own.is_non_finite())
      return later;
  }
  return index;
}

Ordinal Process::values_end() const {
  if (values_lag == 0) return trace.end();
  const auto last = std::ranges::find_if(backwards.rbegin(), backwards.rend(), &Backward::values_told_by);
  return last != backwards.rend() ? last->end : 0;
}

uint32_t Process::backward_before(Ordinal ordinal) const {
  if (!backwards.empty() && backwards.back().begin <= ordinal) return backwards.back().index;
  const auto next = std::ranges::upper_bound(backwards, ordinal, {}, &Backward::begin);
  return next == backwards.begin() ? kNone : static_cast<uint32_t>(next - backwards.begin() - 1);
}

Ordinal Process::after_backwards(size_t count) const {
  return count == 0 ? 1 : std::max(backwards[count - 1].begin, backwards[count - 1].end);
}

Folded<Collective>::Range Process::collectives_in(Ordinal first, Ordinal last) const {
  const auto begin = std::ranges::lower_bound(collectives, first, {}, &Collective::ordinal);
  return {begin, std::ranges::upper_bound(begin, collectives.end(), last, {}, &Collective::ordinal)};
}

Site Process::site(StackId stack) const {
  Site built;
  std::vector<Call> calls = code.calls(stack);
  if (calls.size() > kInnerFramesShown + kOuterFramesShown)
    calls.erase(calls.begin() + kInnerFramesShown, calls.end() - kOuterFramesShown);
  if (!training_calls_) training_calls_ = training_calls_of(*this);
  for (const Call& call : calls) {
    built.stack.push_back(code.frame(call.stack));
    built.stack.back().runs_training = training_calls_->contains(call.stack);
    built.stack.back().module = short_path(module(call.module).path);
  }
  return built;
}

Site Process::site_at_line(StackId stack, uint32_t line) const {
  Site built = site(stack);
  if (!built.stack.empty() && built.stack[0].line != line)
    code.move_to_line(built.stack[0], code.call(stack).file_id, line);
  return built;
}

Site Process::site_of(Ordinal event) const {
  const std::optional<Event> found = event != 0 ? trace.event_at(event) : std::nullopt;
  return found ? site(found->stack) : Site{};
}

Ordinal Process::last_event_with_stack() const {
  constexpr Ordinal kLookBack = 20000;
  Ordinal last = 0;
  trace.visit(trace.end() > kLookBack ? trace.end() - kLookBack : 1, trace.end(),
              [&](Ordinal ordinal, const Event& event) {
                if (event.stack != 0) last = ordinal;
              });
  return last;
}

const Failure* Process::fatal_failure() const {
  return !failures.empty() && failures.back().uncaught ? &failures.back() : nullptr;
}

void Process::visit_switches(Ordinal end, const std::function<void(ParameterId, const Switch&)>& visit) const {
  const auto note = [&](Ordinal ordinal, const Event& event) {
    if (ordinal >= end) return;
    const Meaning* switched = meaning_of_first_input(event);
    if (switched == nullptr || code.is_inside(event.stack, FrameRole::Fsdp)) return;
    for (const ParameterId id : switched->parameters)
      visit(id, {ordinal, event.stack, event.inputs[0].has(Operand::kRequiresGrad)});
  };
  trace.visit_landmarks_of({Kind::RequiresGrad}, note);
}

std::map<ParameterId, Switch> Process::switches_before(Ordinal end) const {
  std::map<ParameterId, Switch> switches;
  visit_switches(end, [&](ParameterId id, const Switch& each) { switches[id] = each; });
  return switches;
}

}  // namespace gradblame
