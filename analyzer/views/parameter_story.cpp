#include "analyzer/views/parameter_story.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <tuple>

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/text/name_patterns.h"
#include "analyzer/text/wording.h"
#include "analyzer/views/activity.h"
#include "analyzer/views/flow.h"

namespace gradblame {
namespace {

constexpr size_t kMostStories = 8, kMostPlaces = 3, kMostRanges = 6, kMostRankGroups = 4, kMostLossesExplained = 4;
constexpr size_t kMostLayers = 48;

std::vector<size_t> matching(const ParameterTable& table, const std::string& glob) {
  std::vector<std::string> names;
  for (const ParameterTable::Entry& entry : table.entries) names.push_back(entry.parameter().name);
  for (const std::string& tried : {glob, literal_pattern(glob), glob + ".*"}) {
    const NamePattern pattern(tried);
    std::vector<size_t> found;
    for (size_t index = 0; index < names.size(); ++index) {
      const ParameterTable::Entry& entry = table.entries[index];
      const auto matches = [&](const std::string& name) { return pattern.matches(name); };
      if (matches(names[index]) || matches(entry.process->spoken(names[index])) ||
          std::ranges::any_of(entry.parameter().aliases, matches))
        found.push_back(index);
    }
    if (!found.empty()) return found;
  }
  if (names.empty()) throw std::invalid_argument("the trace has no parameters");
  std::set<std::string> paths;
  for (const std::string& name : names) {
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1))
      paths.insert(name.substr(0, dot));
  }
  std::string suggestion = suggest_pattern(glob, names);
  if (suggestion.empty()) suggestion = nearest_word(glob, {paths.begin(), paths.end()});
  throw std::invalid_argument(fmt::format(
      "no parameter matches '{}'. {}", glob,
      suggestion.empty() ? "There are " + listed(fold_names(names, names), 8) : "Did you mean '" + suggestion + "'?"));
}

// "steps 1-3, 7 (4 of 20)"
std::string steps_with_gradient(const Process& process, ParameterId id) {
  std::map<ListId, bool> holds;
  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  uint64_t steps = 0, fed = 0, previous = 0;
  for (const Backward& backward : process.backwards) {
    if (!backward.accumulates()) continue;
    steps += backward.step != previous ? 1 : 0;
    previous = backward.step;
    const auto [known, is_new] = holds.try_emplace(backward.reached);
    if (is_new) known->second = has_parameter(process.list(backward.reached), id);
    if (!known->second || (!ranges.empty() && ranges.back().second == backward.step)) continue;
    ++fed;
    if (ranges.empty() || ranges.back().second + 1 != backward.step) ranges.emplace_back(backward.step, 0);
    ranges.back().second = backward.step;
  }
  const std::string all = counted(steps, "step") + (process.has_gaps ? " that the trace kept" : "");
  if (steps == 0) return "none, as no backward ran";
  if (fed == 0) return "none in " + all;
  if (fed == steps) return steps == 1 ? fmt::format("in step {}, the only one", previous) : "in all " + all;
  std::vector<std::string> parts;
  parts.reserve(ranges.size());
  for (const auto& [first, last] : ranges)
    parts.push_back(first == last ? std::to_string(first) : fmt::format("{}-{}", first, last));
  if (parts.size() > kMostRanges) {
    parts.erase(parts.begin() + kMostRanges - 1, parts.end() - 1);
    parts[kMostRanges - 2] = "...";
  }
  return fmt::format("in {} of {}: {}", fed, all, join(parts, ", "));
}

std::vector<bool> terms_reaching(const ParameterTable& table, const std::vector<std::vector<LossTerm>>& terms,
                                 const std::string& name) {
  std::vector<bool> reaching;
  for (size_t loss = 0; loss < terms.size(); ++loss) {
    const auto id = table.losses[loss].process->parameter_named(name);
    for (const LossTerm& term : terms[loss]) reaching.push_back(id && term.reaches.contains(*id));
  }
  return reaching;
}

class Teller {
 public:
  Teller(const Job& job, const ParameterTable& table, const std::vector<size_t>& group)
      : job_(job), table_(table), entry_(table.entries[group[0]]), process_(*entry_.process) {
    for (const size_t index : group) names_.push_back(table.entries[index].parameter().name);
  }

  ParameterStory tell(const Report& report, const std::vector<std::vector<LossTerm>>& terms) && {
    const std::string_view shape = entry_.parameter().shape;
    story_.subject =
        names_.size() == 1
            ? process_.spoken(names_[0]) + (shape.empty() ? "" : fmt::format(" (shape {})", shape))
            : fmt::format("{} ({})", listed(job_.spoken(names_), 3), counted(names_.size(), "parameter tensor"));
    if (names_.size() == 1 && !entry_.parameter().aliases.empty())
      story_.subject += ", which is also " + listed(entry_.parameter().aliases);
    tell_making();
    tell_reading();
    for (size_t loss = 0; loss < table_.losses.size(); ++loss) tell_loss(loss, terms[loss]);
    tell_steps();
    tell_facts(Role::Frozen, "");
    tell_facts(Role::Reduced,
               job_.world_size() > 1 && !table_.is_frozen(entry_) ? "by nothing that gradblame saw" : "");
    tell_facts(Role::Optimizer,
               entry_.parameter().updated ? fmt::format("none, but other code writes {}", it()) : "none");
    tell_learning();
    for (const Finding& finding : report.findings) {
      if (std::find(finding.parameters.begin(), finding.parameters.end(), names_[0]) == finding.parameters.end())
        continue;
      add(Role::Finding, finding.title() + ": " + finding.message, finding.cause.site);
    }
    return std::move(story_);
  }

 private:
  void add(Role role, std::string text, Site site = {}) {
    story_.lines.push_back({role, std::move(text), std::move(site)});
  }

  const char* it() const { return names_.size() == 1 ? "it" : "them"; }

  ParameterList ids_in(const Process& process) const {
    ParameterList ids;
    for (const std::string& name : names_) {
      if (const auto id = process.parameter_named(name)) ids.push_back(*id);
    }
    return ids;
  }

  // Each line once, and not too many.
  void add_places(Role role, const std::vector<std::pair<std::string, StackId>>& places) {
    std::set<std::pair<std::string_view, uint32_t>> lines;
    for (const auto& [text, stack] : places) {
      const Call call = process_.code.own_call(stack);
      if (lines.insert({call.file, call.line}).second && lines.size() <= kMostPlaces)
        add(role, text, process_.site(stack));
    }
    if (lines.size() > kMostPlaces) add(role, "and at " + counted(lines.size() - kMostPlaces, "more line"));
  }

  void tell_making() {
    std::vector<std::pair<std::string, StackId>> places;
    for (const ParameterId id : ids_in(process_)) {
      const Parameter& parameter = process_.parameters[id];
      const Module& owner = process_.module(parameter.module);
      const StackId stack = parameter.declared_at != 0 ? parameter.declared_at : owner.built_at;
      if (stack != 0)
        places.emplace_back(owner.type.empty() ? "outside any module" : fmt::format("in {}", owner.type), stack);
    }
    add_places(Role::Made, places);
  }

  void tell_reading() {
    if (process_.backwards.empty()) return;
    const uint32_t fed = entry_.parameter().first_gradient;
    const ParameterList ids = ids_in(process_);
    const Flow::Request request{.backward = fed != kNone ? fed : 0, .harmed = {ids.begin(), ids.end()}};
    std::vector<std::pair<std::string, StackId>> places;
    for (const Part& part : Flow(process_, request).parts) {
      const auto is_ours = [&](ParameterId id) { return request.harmed.contains(id); };
      if (!part.ops.empty() && std::any_of(part.parameters.begin(), part.parameters.end(), is_ours))
        places.emplace_back(fmt::format("by `{}`", part.ops[0]), part.stack);
    }
    add_places(Role::Read, places);
    if (places.empty())
      add(Role::Read,
          fmt::format("by nothing on the way to a loss, in step {}", process_.backwards[request.backward].step));
  }

  void tell_loss(size_t index, const std::vector<LossTerm>& terms) {
    const ParameterTable::Loss& loss = table_.losses[index];
    const uint64_t reached = entry_.reached[index];
    const bool accumulates = loss.process->backwards[loss.backward].accumulates();
    const std::string ranks = job_.processes.size() > 1 ? ", over all ranks" : "";
    const std::string verb = fmt::format("{} {}", accumulates ? "reached" : "asked for", it());
    add(Role::Loss, fmt::format("{} {} in {} of {}{}", loss.label, verb, reached, counted(loss.count, "call"), ranks));
    const auto id = loss.process->parameter_named(names_[0]);
    for (const LossTerm& term : terms) {
      if (id && has_parameter(loss.process->list(loss.process->backwards[loss.backward].reached), *id))
        add(Role::Loss,
            fmt::format("{} its term `{}`", term.reaches.contains(*id) ? "- through" : "- not through", term.label));
    }
    if (reached < loss.count && index < kMostLossesExplained && !table_.is_frozen(entry_)) tell_cut(index);
  }

  // From the first backward of this loss that passed it by.
  void tell_cut(size_t loss) {
    const bool feeds_another = entry_.reached[loss] == 0 && std::any_of(entry_.reached.begin(), entry_.reached.end(),
                                                                        [](uint64_t count) { return count > 0; });
    for (size_t number = 0; number < job_.processes.size(); ++number) {
      const Process& process = *job_.processes[number];
      const ParameterList ids = ids_in(process);
      std::set<ListId> checked;
      for (size_t index = 0; index < process.backwards.size() && !ids.empty(); ++index) {
        const Backward& backward = process.backwards[index];
        if (!backward.completed() || !backward.accumulates() || table_.loss_of[number][index] != loss ||
            !checked.insert(backward.reached).second || has_parameter(process.list(backward.reached), ids[0]))
          continue;
        for (const LostGradient& lost : explain_lost_gradients(job_, process, index, ids)) {
          // That one loss has nothing to do with another's parameters needs no reason.
          if ((feeds_another && !lost.reaches_loss) || lost.cut.cause.site.location() == nullptr) continue;
          const std::string rank = job_.world_size() > 1 ? fmt::format("rank {}, ", process.rank) : "";
          add(Role::Cut, fmt::format("{}step {}. {}", rank, backward.step, lost.cut.cause.label), lost.cut.cause.site);
        }
        return;
      }
    }
  }

  void tell_steps() {
    std::map<std::string, std::vector<int>> ranks_by_text;
    for (const auto& process : job_.processes) {
      const auto id = process->parameter_named(names_[0]);
      ranks_by_text[id ? steps_with_gradient(*process, *id) : "has no such parameter"].push_back(process->rank);
    }
    std::map<std::vector<int>, std::string> by_ranks;
    for (const auto& [text, ranks] : ranks_by_text) by_ranks[ranks] = text;
    std::vector<int> others;
    size_t told = 0;
    for (const auto& [ranks, text] : by_ranks) {
      if (++told <= kMostRankGroups) {
        add(Role::Gradient, (job_.world_size() > 1 ? rank_phrase(ranks) + ": " : "") + text);
      } else {
        others.insert(others.end(), ranks.begin(), ranks.end());
      }
    }
    if (!others.empty())
      add(Role::Gradient, counted(others.size(), "more rank") + " in other steps: the page has a map");
  }

  void tell_learning() {
    std::map<std::string, std::vector<std::string>> names_by_text;
    for (const std::string& name : names_) {
      const TrainedParameter* trained = job_.learning().find(name);
      if (trained == nullptr || trained->history().applied.yes == 0) continue;
      const std::optional<uint64_t> stop = trained->learns_nothing_from();
      const uint64_t last = trained->process->backwards[trained->history().applied.last_yes].step;
      names_by_text[stop ? fmt::format("none from step {} on", *stop)
                         : fmt::format("up to step {}, the last on {} gradient", last,
                                       names_.size() == 1 ? "its" : "their")]
          .push_back(name);
    }
    for (const auto& [text, names] : names_by_text)
      add(Role::Learning, (names.size() < names_.size() ? listed(job_.spoken(names), 3) + ": " : "") + text);
  }

  void tell_facts(Role role, const std::string& otherwise) {
    const size_t before = story_.lines.size();
    for (const size_t fact : entry_.facts) {
      if (table_.facts[fact].role == role) story_.lines.push_back(table_.facts[fact]);
    }
    if (story_.lines.size() == before && !otherwise.empty()) add(role, otherwise);
  }

  const Job& job_;
  const ParameterTable& table_;
  const ParameterTable::Entry& entry_;
  const Process& process_;
  std::vector<std::string> names_;
  ParameterStory story_;
};

}  // namespace

ParameterStories stories_of(const Job& job, const Report& report, const std::string& glob) {
  const ParameterTable table(job);
  const std::vector<size_t> chosen = matching(table, glob);
  const Activity activity = activity_of(job, table);
  std::map<std::string_view, size_t> first_finding;
  for (size_t index = 0; index < report.findings.size(); ++index) {
    for (const std::string& name : report.findings[index].parameters) first_finding.try_emplace(name, index);
  }
  std::vector<std::vector<LossTerm>> terms(table.losses.size());
  for (size_t loss = 0; loss < std::min(terms.size(), kMostLossesExplained); ++loss)
    terms[loss] = terms_of(table.losses[loss]);
  using Fate =
      std::tuple<size_t, bool, uint64_t, uint32_t, std::vector<uint64_t>, std::vector<size_t>, std::vector<bool>, bool>;
  std::map<Fate, std::vector<size_t>> groups;
  for (const size_t index : chosen) {
    const ParameterTable::Entry& entry = table.entries[index];
    const auto finding = first_finding.find(entry.parameter().name);
    groups[{finding != first_finding.end() ? finding->second : SIZE_MAX, table.is_frozen(entry),
            std::accumulate(entry.reached.begin(), entry.reached.end(), uint64_t{0}), activity.map_of[index],
            entry.reached, entry.facts, terms_reaching(table, terms, entry.parameter().name),
            entry.parameter().updated}]
        .push_back(index);
  }
  ParameterStories told;
  for (const auto& [fate, group] : groups) {
    const bool has_room = told.stories.size() < kMostStories;
    if (has_room) told.stories.push_back(Teller(job, table, group).tell(report, terms));
    for (const size_t index : group)
      (has_room ? told.stories.back().parameters : told.untold).push_back(table.entries[index].parameter().name);
  }
  told.untold = job.spoken(told.untold);
  std::set<std::string> names;
  for (const size_t index : chosen) names.insert(table.entries[index].parameter().name);
  told.ledgers = step_ledgers(job, [&](const std::string& name) { return names.contains(name); });
  told.magnitudes = by_layer(magnitudes_of(job, table), chosen, kMostLayers);
  return told;
}

}  // namespace gradblame
