#include "analyzer/blame/unread.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "analyzer/blame/branch.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

constexpr size_t kMostGraphs = 12;

// A backward, on any rank, that did reach a parameter.
struct Taker {
  const Process* process;
  size_t backward;
  ParameterId parameter;
};

std::optional<Taker> find_taker(const Job& job, const Process& own, size_t backward, ParameterId id) {
  const Parameter& parameter = own.parameters[id];
  if (parameter.gradients > 0)
    return Taker{&own, parameter.last_gradient < backward ? parameter.last_gradient : parameter.first_gradient, id};
  for (const auto& process : job.processes) {
    const std::optional<ParameterId> same = process->parameter_named(parameter.name);
    if (same && process->parameters[*same].gradients > 0)
      return Taker{process.get(), process->parameters[*same].first_gradient, *same};
  }
  return std::nullopt;
}

// Equal for the same parameter of numbered siblings, such as experts.
std::string family_of(std::string name) {
  std::erase_if(name, [](char letter) { return std::isdigit(static_cast<unsigned char>(letter)) != 0; });
  return name;
}

class UnreadExplainer {
 public:
  UnreadExplainer(const Job& job, const ValueGraph& graph, size_t backward, const ParameterList& unread)
      : job_(job),
        process_(graph.process()),
        backward_(backward),
        coverage_(process_, graph.forward_start(backward), process_.backwards[backward].begin) {
    const std::set<ParameterId> idle(unread.begin(), unread.end());
    for (ParameterId id = 0; id < process_.parameters.size(); ++id) {
      const Parameter& parameter = process_.parameters[id];
      if (idle.contains(id) || parameter.gradients == 0) continue;
      for (ModuleId module = parameter.module; module != 0 && used_.insert(module).second;)
        module = process_.module(module).parent;
    }
  }

  std::vector<LostGradient> explain(const ParameterList& unread) {
    ParameterList never_taken;
    for (const ParameterId id : unread) {
      if (!add_to_branch(id)) never_taken.push_back(id);
    }
    for (const ParameterId id : never_taken) {
      const auto sibling = family_groups_.find(family_of(process_.parameters[id].name));
      groups_[sibling != family_groups_.end() ? sibling->second : never_called(id)].parameters.push_back(id);
    }
    return std::move(groups_);
  }

 private:
  size_t group_for(LostGradient group) {
    const Frame* frame = group.cut.cause.site.location();
    const std::string key = frame == nullptr ? group.cut.cause.label
                                             : fmt::format("{} {}:{}", group.cut.cause.kind, frame->file, frame->line);
    const auto [known, is_new] = groups_by_line_.try_emplace(key, groups_.size());
    if (is_new) groups_.push_back(std::move(group));
    return known->second;
  }

  bool add_to_branch(ParameterId id) {
    const std::optional<Taker> taker = find_taker(job_, process_, backward_, id);
    if (!taker) return false;
    const std::string family = family_of(process_.parameters[id].name);
    const std::pair key{taker->process, taker->backward};
    if (!graphs_.contains(key) && graphs_.size() >= kMostGraphs) {
      if (!family_groups_.contains(family)) graphs_.clear();
      if (family_groups_.contains(family)) return false;
    }
    if (!graphs_.contains(key)) graphs_.emplace(key, ValueGraph::leading_to(*taker->process, taker->backward));
    const StackId read = first_read(graphs_.at(key), taker->backward, taker->parameter);
    const auto [known, is_new] = groups_by_read_.try_emplace({taker->process, taker->process->code.location(read)});
    if (is_new) known->second = group_for(skipped(*taker, read));
    groups_[known->second].parameters.push_back(id);
    family_groups_[family] = known->second;
    return true;
  }

  LostGradient skipped(const Taker& taker, StackId read) const {
    const Branch branch = find_branch(*taker.process, read, coverage_);
    LostGradient group;
    group.cut.cause = {"branch", branch.guard ? "This condition left them out" : "This call did not run for them",
                       branch.site};
    group.cut.fix =
        "keep them in the graph on both sides of the branch, for example by adding 0 * their output to the loss";
    const std::string where = taker.process == &process_ ? "" : fmt::format("rank {}, ", taker.process->rank);
    const Site call = taker.process->site(read);
    if (read != 0 && call.brief() != branch.site.brief()) {
      group.cut.story.push_back({"taken",
                                 fmt::format("At another time ({}step {}) they were read here", where,
                                             taker.process->backwards[taker.backward].step),
                                 call});
    }
    for (const Site& other : branch.other_guards)
      group.cut.story.push_back({"guard", "This condition also guards the call", other});
    return group;
  }

  bool is_idle(ModuleId module) const { return module != 0 && !used_.contains(module) && !coverage_.entered(module); }

  size_t never_called(ParameterId id) {
    const Parameter& parameter = process_.parameters[id];
    ModuleId idle = 0;
    for (ModuleId module = parameter.module; is_idle(module); module = process_.module(module).parent) idle = module;
    const StackId created =
        idle != 0 && process_.module(idle).built_at != 0 ? process_.module(idle).built_at : parameter.declared_at;
    LostGradient group;
    group.cut.cause = {"never-called",
                       idle != 0 ? fmt::format("`{}` is built here, and nothing calls it", process_.module_label(idle))
                                 : "It is created here, and no op reads it",
                       process_.site(created)};
    group.cut.fix = "use them in forward";
    if (process_.unobserved.contains("compiled")) {
      group.cut.cause = {.label = "No op that was seen reads them, but a compiled region hides its ops"};
      group.cut.fix = "run again with `gradblame run --eager` to find the line";
    }
    return group_for(std::move(group));
  }

  const Job& job_;
  const Process& process_;
  size_t backward_;
  Coverage coverage_;
  std::set<ModuleId> used_;
  std::map<std::pair<const Process*, size_t>, ValueGraph> graphs_;
  std::vector<LostGradient> groups_;
  std::map<std::string, size_t> groups_by_line_, family_groups_;
  std::map<std::pair<const Process*, StackId>, size_t> groups_by_read_;
};

}  // namespace

std::vector<LostGradient> explain_unread(const Job& job, const ValueGraph& graph, size_t backward,
                                         const ParameterList& unread) {
  if (unread.empty()) return {};
  return UnreadExplainer(job, graph, backward, unread).explain(unread);
}

}  // namespace gradblame
