#include "analyzer/views/parameter_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "analyzer/collectives/alignment.h"
#include "analyzer/graph/value_graph.h"
#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"
#include "analyzer/views/labels.h"
#include "analyzer/views/turns.h"

namespace gradblame {
namespace {

constexpr size_t kMostLosses = 16, kMostTerms = 8, kRecentBackwards = 4;
constexpr Ordinal kLongestSplit = 500'000;

void add_entries(ParameterTable& table, const Job& job) {
  std::unordered_map<std::string_view, uint32_t> by_name;
  for (const auto& process : job.processes) {
    auto& entry_of = table.entry_of.emplace_back(process->parameters.size(), kNone);
    std::set<std::string_view> tied;  // What had such a name before was given up for the shared weight.
    for (const Parameter& parameter : process->parameters)
      tied.insert(parameter.aliases.begin(), parameter.aliases.end());
    for (ParameterId id = 0; id < process->parameters.size(); ++id) {
      const Parameter& parameter = process->parameters[id];
      if (parameter.is_buffer || parameter.is_dropped() ||
          (parameter.replaced && parameter.gradients == 0 && tied.contains(parameter.name)))
        continue;
      const auto [known, is_new] = by_name.try_emplace(parameter.name, static_cast<uint32_t>(table.entries.size()));
      if (is_new) table.entries.push_back({process.get(), id});
      entry_of[id] = known->second;
      if (ParameterTable::Entry& entry = table.entries[known->second];
          entry.parameter().replaced && !parameter.replaced)
        entry = {process.get(), id};
    }
  }
}

// A helper that calls backward for several losses is told apart by its callers.
void label_losses(ParameterTable& table, const std::vector<std::string>& phrases) {
  std::vector<std::vector<std::string>> lines;
  for (const ParameterTable::Loss& loss : table.losses) {
    const Site site = loss.process->site(loss.process->backwards[loss.backward].stack);
    std::vector<std::string>& own = lines.emplace_back();
    for (const Frame& frame : site.stack) {
      if (frame.origin == Origin::User) own.push_back(short_place(&frame));
    }
    if (own.empty()) own.push_back(site.location() != nullptr ? short_place(site.location()) : site.brief());
  }
  for (size_t index = 0; index < lines.size(); ++index) {
    ParameterTable::Loss& loss = table.losses[index];
    const std::vector<std::string>& own = lines[index];
    size_t differs = 0;
    for (const std::vector<std::string>& other : lines) {
      const auto depth =
          static_cast<size_t>(std::mismatch(own.begin(), own.end(), other.begin(), other.end()).first - own.begin());
      if (depth < own.size()) differs = std::max(differs, depth);
    }
    loss.label = fmt::format("{} at {}{}", function_of_backward(loss.process->backwards[loss.backward]), own[0],
                             differs > 0 ? " from " + own[differs] : "");
    if (!phrases[index].empty()) loss.label += fmt::format(" ({})", phrases[index]);
  }
}

void add_losses(ParameterTable& table, const Job& job) {
  std::map<std::pair<std::string, uint32_t>, size_t> numbers;
  std::vector<std::string> phrases;
  for (const auto& process : job.processes) {
    const Turns turns(*process);
    std::vector<uint32_t> loss_of_turn;
    for (const Turns::Turn& turn : turns.turns) {
      const std::string line = process->code.line_key(process->backwards[turn.first_backward].stack);
      const size_t loss =
          numbers.try_emplace({line, turn.optimizer}, std::min(numbers.size(), kMostLosses)).first->second;
      loss_of_turn.push_back(static_cast<uint32_t>(loss));
      if (loss < table.losses.size()) continue;
      table.losses.push_back({"", process.get(), turn.first_backward});
      phrases.push_back(turn_phrase(*process, turn));
    }
    std::vector<uint32_t>& loss_of = table.loss_of.emplace_back();
    for (const uint32_t turn : turns.turn) ++table.losses[loss_of.emplace_back(loss_of_turn[turn])].count;
  }
  label_losses(table, phrases);
  if (table.losses.size() > kMostLosses) table.losses.back().label = "all other backward passes";
}

void count_gradients(ParameterTable& table, const Job& job) {
  for (ParameterTable::Entry& entry : table.entries) entry.reached.resize(table.losses.size());
  for (size_t index = 0; index < job.processes.size(); ++index) {
    const Process& process = *job.processes[index];
    std::map<std::pair<size_t, ListId>, uint64_t> times;
    for (size_t backward = 0; backward < process.backwards.size(); ++backward)
      ++times[{table.loss_of[index][backward], process.backwards[backward].reached}];
    for (const auto& [key, count] : times) {
      for (const ParameterId id : process.list(key.second)) {
        const uint32_t entry = table.entry_of[index][id];
        if (entry == kNone) continue;
        uint64_t& reached = table.entries[entry].reached[key.first];
        reached = std::min(reached + count, table.losses[key.first].count);
      }
    }
  }
}

void add_facts(ParameterTable& table, const Process& process, const std::vector<uint32_t>& entry_of) {
  std::map<std::pair<std::string, std::string>, size_t> known;
  const auto tell = [&](const ParameterList& about, Role role, std::string_view agent, const std::string& label,
                        StackId stack) {
    const auto [fact, is_new] = known.try_emplace({label, process.code.line_key(stack)}, table.facts.size());
    if (is_new) table.facts.push_back({{role, label, process.site(stack)}, std::string(agent)});
    for (const ParameterId id : about) {
      if (entry_of[id] == kNone) continue;
      ParameterTable::Entry& entry = table.entries[entry_of[id]];
      if (entry.process == &process && entry.id == id &&
          std::find(entry.facts.begin(), entry.facts.end(), fact->second) == entry.facts.end())
        entry.facts.push_back(fact->second);
    }
  };
  for (const auto& [number, reducer] : process.reducers) {
    const auto group = process.groups.find(reducer.group);
    const int size = group != process.groups.end() ? group->second.size : process.world_size;
    tell(reducer.parameters, Role::Reduced, kDdp, "by DDP over " + counted(size, "rank"), reducer.built_at);
  }
  for (const auto& [number, unit] : process.units)
    tell(unit.parameters, Role::Reduced, unit.kind, fmt::format("by {}, which also shards it", unit.kind),
         unit.built_at);
  std::set<std::pair<StackId, ListId>> seen;
  for (const Collective& call : process.collectives.representatives()) {
    if (call.payload == 0 || call.purpose != 0 || !seen.insert({call.stack, call.payload}).second) continue;
    Collective bare = call;
    bare.payload = bare.layout = 0;
    bare.bytes = 0;
    const std::string agent = "the program's own " + describe_call(process, bare);
    tell(process.list(call.payload), Role::Reduced, agent, "by " + agent, call.stack);
  }
  for (const auto& [number, optimizer] : process.optimizers) {
    tell(process.list(optimizer.held), Role::Optimizer, optimizer.type,
         fmt::format("{}, which took {}", optimizer.type, counted(optimizer.steps, "step")), optimizer.built_at);
  }
  std::map<StackId, ParameterList> frozen_at;
  // A GAN's loop freezes and thaws each player in turn. Looking for the switches takes a pass over the whole run.
  const auto rests = [&](const Parameter& each) {
    return !each.is_buffer &&
           (each.last_gradient == kNone || each.last_gradient + kRecentBackwards < process.backwards.size());
  };
  if (std::none_of(process.parameters.begin(), process.parameters.end(), rests)) return;
  for (const auto& [id, change] : process.switches_before(process.trace.end())) {
    if (!change.trainable && rests(process.parameters[id])) frozen_at[change.stack].push_back(id);
  }
  for (const auto& [stack, frozen] : frozen_at) tell(frozen, Role::Frozen, "", "requires_grad is switched off", stack);
}

std::vector<NodeId> sources_of(const ValueGraph& graph, NodeId id) {
  std::vector<NodeId> sources;
  for (const ValueEdge& edge : graph.inputs(id)) {
    if (edge.from != kNone && graph.carries(id, edge)) sources.push_back(edge.from);
  }
  return sources;
}

// What a scalar is the sum of, past any weights; empty if it is no sum.
std::vector<NodeId> summands_of(const ValueGraph& graph, NodeId id) {
  for (std::vector<NodeId> sources = sources_of(graph, id); !sources.empty(); sources = sources_of(graph, id)) {
    const std::string_view op = graph.node(id).name;
    if (ops::has(op, ops::Adds)) return sources;
    if (ops::has(op, ops::SumsUp) && graph.node(sources[0]).has(ops::Stacks)) return sources_of(graph, sources[0]);
    if (sources.size() > 1 || !(ops::has(op, ops::Scales) || ops::has(op, ops::Converts) || ops::has(op, ops::Clones)))
      break;
    id = sources[0];
  }
  return {};
}

}  // namespace

ParameterTable::ParameterTable(const Job& job) {
  add_entries(*this, job);
  add_losses(*this, job);
  count_gradients(*this, job);
  std::set<const Process*> holders;
  for (const Entry& entry : entries) holders.insert(entry.process);
  for (size_t index = 0; index < job.processes.size(); ++index) {
    if (holders.contains(job.processes[index].get())) add_facts(*this, *job.processes[index], entry_of[index]);
  }
}

bool ParameterTable::is_frozen(const Entry& entry) const {
  return std::any_of(entry.facts.begin(), entry.facts.end(),
                     [&](size_t fact) { return facts[fact].role == Role::Frozen; });
}

std::vector<LossTerm> terms_of(const ParameterTable::Loss& loss) {
  const Process& process = *loss.process;
  const EventSpan stretch = span_of(process, {loss.backward, loss.backward});
  if (stretch.length() > kLongestSplit) return {};
  const ValueGraph graph(process, stretch.first, stretch.last);
  std::vector<NodeId> open;
  for (const NodeId root : graph.losses(process.backwards[loss.backward])) open = sources_of(graph, root);
  std::set<NodeId> seen;
  std::map<StackId, std::vector<NodeId>> by_place;
  while (!open.empty()) {
    const NodeId id = open.back();
    open.pop_back();
    if (!seen.insert(id).second) continue;
    const std::vector<NodeId> summands = summands_of(graph, id);
    open.insert(open.end(), summands.begin(), summands.end());
    if (summands.empty()) by_place[process.code.location(graph.node(id).stack)].push_back(id);
  }
  if (by_place.size() < 2 || by_place.size() > kMostTerms) return {};
  std::vector<LossTerm> terms;
  for (const auto& [stack, nodes] : by_place) {
    LossTerm term{{}, process.site(stack), {}};
    term.label = expression_at(term.site);
    if (term.label.empty())
      term.label = fmt::format("{} at {}", short_op_name(graph.node(nodes[0]).name), short_place(term.site.location()));
    const std::vector<bool> live = graph.ancestors(nodes, true);
    for (NodeId id = 0; id < live.size(); ++id) {
      for (const ValueEdge& edge : graph.inputs(id)) {
        if (live[id] && edge.parameter != kNone && graph.carries(id, edge)) term.reaches.insert(edge.parameter);
      }
    }
    // What really arrived has the last word: a custom backward may return None.
    const ParameterList& arrived = process.list(process.backwards[loss.backward].reached);
    const std::set<ParameterId> reached(arrived.begin(), arrived.end());
    std::erase_if(term.reaches, [&](ParameterId id) { return !reached.contains(id); });
    terms.push_back(std::move(term));
  }
  return terms;
}

}  // namespace gradblame
