#include "analyzer/causes/unread.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "analyzer/causes/copies.h"
#include "analyzer/causes/guarded_uses.h"
#include "analyzer/causes/members.h"
#include "analyzer/causes/other_cuts.h"
#include "analyzer/causes/wrappers.h"
#include "analyzer/control/branch.h"
#include "analyzer/lore/api.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr size_t kMostGraphs = 12;

// Equal for the same parameter of numbered siblings, such as experts.
std::string family_of(std::string name) {
  std::erase_if(name, [](char letter) { return std::isdigit(static_cast<unsigned char>(letter)) != 0; });
  return name;
}

// Equal for the same parameter of a list's entries. `norm1` and `norm2` are no list.
std::string list_family_of(const std::string& name) {
  std::string family;
  for (size_t begin = 0, end = 0; begin < name.size(); begin = end + 1) {
    end = std::min(name.find('.', begin), name.size());
    family.append(name.find_first_not_of("0123456789", begin) >= end ? "" : name.substr(begin, end - begin))
        .append(".");
  }
  return family;
}

// Whether a condition asks only about the object that its method belongs to, and so not about the batch.
bool tests_only_state(const Guard& guard) {
  const std::optional<Guard> method = ControlFlow(*guard.scope.code, guard.scope.call).function_around(guard.line);
  const syntax::Expression& condition = guard.header->condition;
  return method && !method->header->targets.empty() && !condition.reads.empty() && condition.calls.empty() &&
         std::ranges::all_of(condition.reads, [&](const syntax::Access& read) {
           return read.variable == method->header->targets[0].variable;
         });
}

bool swallows_errors(const Guard& guard) { return guard.is_handler() || guard.header->type == Statement::Type::With; }

// These are put around a layer long after the line that built it.
bool is_added_by_a_policy(const Module& module) { return is_one_of(module.type, api::kWrappersOfPolicies); }

class UnreadExplainer {
 public:
  UnreadExplainer(const Job& job, const Forward& forward, size_t backward, const ParameterList& unread)
      : job_(job),
        forward_(forward),
        graph_(forward.graph()),
        process_(graph_.process()),
        backward_(backward),
        coverage_(process_, forward.start_of_model(), process_.backwards[backward].begin) {
    const std::set<ParameterId> idle(unread.begin(), unread.end());
    for (ParameterId id = 0; id < process_.parameters.size(); ++id) {
      const Parameter& parameter = process_.parameters[id];
      if (idle.contains(id) || (parameter.gradients == 0 && forward.reads(id).empty())) continue;
      used_families_.insert(list_family_of(parameter.name));
      for (ModuleId module = parameter.module; module != 0 && used_.insert(module).second;)
        module = process_.module(module).parent;
    }
  }

  std::vector<LostGradient> explain(const ParameterList& unread) {
    ParameterList never_taken;
    for (const ParameterId id : unread) {
      if (!add_to_copy(id) && !add_to_branch(id)) never_taken.push_back(id);
    }
    for (const ParameterId id : never_taken) {
      const auto sibling = family_groups_.find(family_of(process_.parameters[id].name));
      groups_[sibling != family_groups_.end() ? sibling->second : never_called(id)].parameters.push_back(id);
    }
    return std::move(groups_);
  }

 private:
  size_t group_for(LostGradient group) {
    const auto [known, is_new] = groups_by_line_.try_emplace(key_of(group.cut.cause), groups_.size());
    if (is_new) groups_.push_back(std::move(group));
    return known->second;
  }

  bool add_to_branch(ParameterId id) {
    const std::optional<ReachingBackward> reaching = find_reaching_backward(job_, process_, backward_, id);
    if (!reaching) return false;
    const std::string family = family_of(process_.parameters[id].name);
    const std::pair key{reaching->process, reaching->backward};
    if (!reads_.contains(key)) {
      if (reads_.size() >= kMostGraphs && family_groups_.contains(family)) return false;
      reads_[key] = first_reads(ValueGraph::leading_to(*reaching->process, reaching->backward), reaching->backward);
    }
    const StackId read = reads_.at(key)[reaching->parameter];
    if (read == 0 && reaching->process->backwards[reaching->backward].failed()) return false;
    const auto [known, is_new] =
        groups_by_read_.try_emplace({reaching->process, reaching->process->code.location(read)});
    if (is_new) known->second = group_for(skipped(*reaching, read));
    groups_[known->second].parameters.push_back(id);
    family_groups_[family] = known->second;
    return true;
  }

  bool add_to_copy(ParameterId id) {
    const Cut* cut = forward_.all_reads(id).empty() ? nullptr : copies_.cut_of(id);
    if (cut != nullptr) groups_[group_for({.cut = *cut, .reaches_loss = true})].parameters.push_back(id);
    return cut != nullptr;
  }

  LostGradient skipped(const ReachingBackward& reaching, StackId read) const {
    const Branch branch = find_branch(*reaching.process, read, coverage_);
    LostGradient group{.condition = branch.guard ? &branch.guard->header->condition : nullptr};
    const bool is_caught = branch.guard && branch.guard->type == Guard::Type::Jump && swallows_errors(*branch.guard);
    group.cut.cause = blame_branch(branch, CauseKind::Branch,
                                   is_caught      ? "An exception that is caught here left them out"
                                   : branch.guard ? "This condition left them out"
                                                  : "This call did not run for them");
    group.cut.remedy = Remedy::KeepOnBothSides;
    const std::string where = reaching.process == &process_ ? "" : fmt::format("rank {}, ", reaching.process->rank);
    const Site call = reaching.process->site(read);
    if (read != 0 && call.brief() != branch.site.brief()) {
      group.cut.story.push_back({Role::Taken,
                                 fmt::format("At another time ({}step {}) they were read here", where,
                                             reaching.process->backwards[reaching.backward].step),
                                 call});
    }
    for (const Site& other : branch.other_guards)
      group.cut.story.push_back({Role::Guard, "This condition also guards the call", other});
    if (branch.guard && reaching.process == &process_ && reaching.backward < backward_)
      tell_change(reaching, *branch.guard, group);
    return group;
  }

  // A condition on a module's own state is only where a change shows. Another of its methods made that change.
  void tell_change(const ReachingBackward& reaching, const Guard& guard, LostGradient& group) const {
    const Call& tester = guard.scope.call;
    if (tester.module == 0 || !tests_only_state(guard) || guard.header->condition.reads_attribute({api::kTraining}))
      return;
    const Code& code = process_.code;
    for (NodeId id = graph_.first_node_from(process_.backwards[reaching.backward].end); id < forward_.end(); ++id) {
      const StackId stack = graph_.node(id).stack;
      const Call method = code.own_call(stack);
      if (method.module != tester.module || is_in_forward(code, stack) || method.function == tester.function) continue;
      Cause change{
          CauseKind::Branch,
          fmt::format("This changes `{}`, which from then on leaves them out", process_.module_label(tester.module)),
          process_.site(stack)};
      if (tester.origin == Origin::User) return group.cut.story.push_back({Role::Guard, change.label, change.site});
      group.cut.story.insert(group.cut.story.begin(),
                             {Role::Guard, "It asks for that state here", group.cut.cause.site});
      group.cut.cause = std::move(change);
      group.cut.remedy = Remedy::UndoChange;
      return;
    }
  }

  bool is_idle(ModuleId module) const { return module != 0 && !used_.contains(module) && !coverage_.entered(module); }

  // Where the idle module, `height` levels above the parameter, was built. A part of a deep copy was built where its
  // original was.
  StackId creation_of(ParameterId id, size_t height) {
    const Parameter& parameter = process_.parameters[id];
    ModuleId idle = 0, owner = parameter.module;
    for (size_t level = 0; level < height; ++level) idle = std::exchange(owner, process_.module(owner).parent);
    const ParameterId original = original_of(graph_, id);
    if (original < id && process_.code.has_frame(process_.module(owner).built_at, FrameRole::Copying))
      return creation_of(original, height);
    if (process_.module(idle).built_at != 0) return process_.module(idle).built_at;
    const NodeId maker = graph_.maker_of(parameter.tensor);
    const bool is_converted =
        maker != kNone && process_.code.is_inside(graph_.node(maker).stack, FrameRole::ModuleBase);
    if (maker != kNone && !is_converted) return graph_.node(maker).stack;
    if (made_trainable_at_.empty()) {
      process_.trace.visit_landmarks_of({Kind::RequiresGrad}, [&](Ordinal, const Event& event) {
        if (!event.inputs.empty() && process_.meaning(event.inputs[0].id) != nullptr)
          made_trainable_at_.try_emplace(event.inputs[0].id, event.stack);
      });
    }
    const StackId made = made_trainable_at_[parameter.tensor];
    return process_.code.call(made).is(FrameRole::NewParameter) && !is_converted ? made : parameter.declared_at;
  }

  bool ran_op(const Guard& guard) const {
    const auto is_on_its_line = [&](const ValueNode& node) {
      const Call call = process_.code.own_call(node.stack);
      return call.file_id == guard.scope.call.file_id && call.line >= guard.header->first &&
             call.line <= guard.header->last;
    };
    return std::any_of(graph_.nodes().begin() + forward_.start(), graph_.nodes().begin() + forward_.end(),
                       is_on_its_line);
  }

  void tell_guard(const GuardedUse& use, LostGradient& group) const {
    const Branch& branch = use.branch;
    const Guard& guard = *branch.guard;
    // Where a library built the module tells its user nothing.
    if (use.other_side_ran && guard.scope.call.origin == Origin::Library) {
      group.cut = {{CauseKind::Branch,
                    "Every step takes the side of this condition that leaves them out",
                    branch.site,
                    {},
                    true},
                   Remedy::CallOnBothSides,
                   {{Role::Taken, "Only the other side uses them", use.use}}};
      return;
    }
    if (swallows_errors(guard)) {
      group.cut.story = {{Role::Made, group.cut.cause.label, group.cut.cause.site}};
      group.cut.cause = {CauseKind::Branch, "This handler swallows an exception, and so leaves them out", branch.site};
      group.cut.remedy = Remedy::LetErrorThrough;
      return;
    }
    group.cut.story.push_back({Role::Guard, "This condition keeps the forward from using it", branch.site});
    if (guard.header->condition.reads_attribute({api::kTraining})) {
      group.cut.remedy = Remedy::SwitchToTraining;
    } else if (tests_only_state(guard) && !guard.dependence().on_counter && !guard.dependence().on_data) {
      group.cut.remedy = Remedy::BuildOnlyIfUsed;
    } else {
      group.may_be_used_later = true;
      group.is_chosen_by_values = ran_op(guard) || guard.dependence().on_counter;
      if (!group.is_chosen_by_values) group.cut.remedy = Remedy::MeetCondition;
    }
  }

  // A sibling of the same class that is called from two places is the mark of a slip of the pen.
  bool tell_twin_called_twice(ModuleId idle, LostGradient& group) const {
    const Module& unused = process_.module(idle);
    for (ParameterId id = 0; idle != 0 && id < process_.parameters.size(); ++id) {
      ModuleId twin = process_.parameters[id].module;
      while (twin != 0 && process_.module(twin).parent != unused.parent) twin = process_.module(twin).parent;
      if (twin == 0 || twin == idle || process_.module(twin).type != unused.type) continue;
      std::vector<StackId> calls;
      for (const Hop& hop : forward_.reads(id)) {
        const StackId call = process_.code.location(call_into(process_, graph_.node(hop.node).stack, twin));
        const bool is_owners = call != 0 && process_.code.call(call).module == unused.parent;
        if (is_owners &&
            (calls.empty() || (call != calls[0] && process_.code.caller(call) == process_.code.caller(calls[0]))))
          calls.push_back(call);
      }
      if (calls.size() < 2) continue;
      group.cut.story.push_back({Role::Taken,
                                 fmt::format("`{}` is called a second time here", process_.module_label(twin)),
                                 process_.site(calls[1])});
      group.cut.remedy = Remedy::CallInPlaceOfTwin;
      group.cut.function = process_.module_label(idle);
      return true;
    }
    return false;
  }

  // An adapter takes a layer's place, and is passed by where the layer's owner reads the weight without a call.
  std::string reader_of_base(ModuleId idle) const {
    ModuleId adapter = process_.module(idle).parent;
    if (adapter == 0 || coverage_.entered(adapter) || !used_.contains(adapter)) return {};
    while (adapter != 0 && !coverage_.entered(adapter)) adapter = process_.module(adapter).parent;
    const std::string& path = process_.module(adapter).path;
    return path.substr(path.rfind('.') + 1);
  }

  void tell_other_uses(ParameterId id, ModuleId idle, LostGradient& group) {
    const Parameter& parameter = process_.parameters[id];
    const std::optional<GuardedUse> guard =
        idle != 0 ? guarded_uses_.of(process_.module(idle).parent, process_.module(idle).path)
                  : guarded_uses_.of(parameter.module, parameter.name);
    if (guard) {
      tell_guard(*guard, group);
    } else if (!tell_twin_called_twice(idle, group)) {
      group.may_be_used_later = group.is_chosen_by_values = used_families_.contains(list_family_of(parameter.name));
    }
    group.reader_of_base = reader_of_base(idle);
    for (const Hop& hop : forward_.all_reads(id)) {
      const ValueNode& node = graph_.node(hop.node);
      if (node.barrier != Barrier::GradOff || !is_in_forward(process_.code, node)) continue;
      group.cut.story.push_back(
          {Role::Taken, "Only a pass without gradients reads it, here", process_.site(node.stack)});
      break;
    }
  }

  size_t never_called(ParameterId id) {
    ModuleId idle = 0;
    size_t height = 0, level = 0;
    for (ModuleId module = process_.parameters[id].module; is_idle(module); module = process_.module(module).parent) {
      ++level;
      if (is_added_by_a_policy(process_.module(module))) continue;
      idle = module;
      height = level;
    }
    const auto [known, is_new] = groups_by_creation_.try_emplace(creation_of(id, height));
    if (!is_new) return known->second;
    LostGradient group;
    group.cut.cause = {CauseKind::NeverCalled,
                       idle != 0
                           ? fmt::format("`{}` is built here, and training never calls it", process_.module_label(idle))
                           : "It is created here, and training never reads it",
                       process_.site(known->first)};
    group.cut.remedy = Remedy::UseInForward;
    tell_other_uses(id, idle, group);
    if (std::optional<Cut> assignment = reassigned_member(graph_, id, idle)) group = {.cut = std::move(*assignment)};
    if (process_.unobserved.contains("compiled")) {
      group.cut.cause = {.label = "No op that was seen reads them, but a compiled region hides its ops"};
      group.cut.remedy = Remedy::RunEager;
    }
    return known->second = group_for(std::move(group));
  }

  const Job& job_;
  const Forward& forward_;
  const ValueGraph& graph_;
  const Process& process_;
  size_t backward_;
  Coverage coverage_;
  RepeatedCopies copies_{process_};
  std::map<TensorId, StackId> made_trainable_at_;
  std::set<ModuleId> used_;
  std::set<std::string> used_families_;
  GuardedUses guarded_uses_{forward_, coverage_};
  std::map<StackId, size_t> groups_by_creation_;
  std::map<std::pair<const Process*, size_t>, std::vector<StackId>> reads_;
  std::vector<LostGradient> groups_;
  std::map<std::string, size_t> groups_by_line_, family_groups_;
  std::map<std::pair<const Process*, StackId>, size_t> groups_by_read_;
};

}  // namespace

std::optional<ReachingBackward> find_reaching_backward(const Job& job, const Process& own, size_t backward,
                                                       ParameterId id) {
  const Parameter& parameter = own.parameters[id];
  // Another rank in the same step has more in common with this backward than an earlier step has.
  for (const auto& process : job.processes) {
    const bool is_peer = process.get() != &own && parameter.gradients > 0 && backward < process->backwards.size();
    const std::optional<ParameterId> same = is_peer ? process->parameter_named(parameter.name) : std::nullopt;
    if (same && has_parameter(process->list(process->backwards[backward].reached), *same))
      return ReachingBackward{process.get(), backward, *same};
  }
  if (parameter.gradients > 0)
    return ReachingBackward{
        &own, parameter.last_gradient < backward ? parameter.last_gradient : parameter.first_gradient, id};
  for (const auto& process : job.processes) {
    const std::optional<ParameterId> same = process->parameter_named(parameter.name);
    if (same && process->parameters[*same].gradients > 0)
      return ReachingBackward{process.get(), process->parameters[*same].first_gradient, *same};
  }
  // A later backward that failed may have stopped before it came to the parameter.
  if (backward + 1 < own.backwards.size() && own.backwards.back().failed())
    return ReachingBackward{&own, own.backwards.size() - 1, id};
  return std::nullopt;
}

std::vector<LostGradient> explain_unread(const Job& job, const Forward& forward, size_t backward,
                                         const ParameterList& unread) {
  if (unread.empty() || forward.end() == 0) return {};
  return UnreadExplainer(job, forward, backward, unread).explain(unread);
}

}  // namespace gradblame
