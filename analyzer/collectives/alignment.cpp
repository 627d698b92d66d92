#include "analyzer/collectives/alignment.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <numeric>

#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

std::string_view op_of(const Process& process, const Collective& call) {
  return short_op_name(process.trace.text(call.op));
}

bool can_pair(const Process& one, const Collective& left, const Process& other, const Collective& right) {
  const std::string_view op = op_of(one, left);
  if (is_send_or_receive(one, left)) {
    // Gloo lets a receive be larger than its send. NCCL needs equal counts and types.
    if ((left.flags & flag::kInOrder) == 0)
      return ops::has(op, ops::Sends) ? left.bytes <= right.bytes : right.bytes <= left.bytes;
    return left.bytes == right.bytes &&
           (left.layout == 0 || right.layout == 0 || element_type(one, left) == element_type(other, right));
  }
  return op == op_of(other, right) && left.peer == right.peer &&
         (left.bytes == right.bytes || ops::has(op, ops::SizesMayDiffer));
}

// One rank may hold its model in a further module, such as a moving average, which gives the names a prefix there.
bool same_parameter(const Process& one, ParameterId our, const Process& other, ParameterId their) {
  const auto is_prefixed = [](const Process& owner, const std::string& longer, const std::string& shorter) {
    return (longer.ends_with("." + shorter) || longer.ends_with("/" + shorter)) && !owner.parameter_named(shorter);
  };
  const std::string &left = one.parameters[our].name, &right = other.parameters[their].name;
  return left == right || is_prefixed(one, left, right) || is_prefixed(other, right, left);
}

// Compares what two calls carry by name, once for each pair of lists.
class PayloadComparer {
 public:
  bool differ(const Process& one, const Collective& left, const Process& other, const Collective& right) {
    if (left.payload == 0 || right.payload == 0) return false;
    const auto [known, is_new] = known_.try_emplace({&one, left.payload, &other, right.payload});
    if (is_new) {
      const ParameterList &ours = one.list(left.payload), &theirs = other.list(right.payload);
      known->second =
          !std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(),
                      [&](ParameterId our, ParameterId their) { return same_parameter(one, our, other, their); });
    }
    return known->second;
  }

 private:
  std::map<std::tuple<const Process*, ListId, const Process*, ListId>, bool> known_;
};

// Different groups can have one name, which shows in two processes that have the same rank in it.
std::set<std::string> keys_of_sibling_groups(const Job& job) {
  std::map<std::pair<std::string_view, int>, const Process*> holders;
  std::set<std::string> shared;
  for (const auto& process : job.processes) {
    for (const auto& [id, group] : process->groups) {
      const Process* holder = holders.try_emplace({group.key, group.rank}, process.get()).first->second;
      if (holder->rank != process->rank) shared.insert(group.key);
    }
  }
  return shared;
}

// Sorts one process's calls into the lanes of their channels.
class LaneBuilder {
 public:
  LaneBuilder(const Process& process, const std::map<uint32_t, Group>& groups, std::map<std::string, Channel>& channels,
              std::set<std::string>& unordered_groups)
      : process_(process), groups_(groups), channels_(channels), unordered_groups_(unordered_groups) {}

  void add(size_t index, const Collective& call) {
    const auto [known, is_new] = routes_.try_emplace({call.group, call.op, call.peer});
    if (is_new) known->second = route_of(call);
    const Route& route = *taken_.emplace_back(&known->second);
    Folded<LaneCall>& calls = route.channel->lanes.back().calls;
    direct_calls_[call.group] += route.channel->is_point_to_point ? 1 : 0;
    calls.push_back({index, route.channel->is_point_to_point ? calls.size() : call.number - direct_calls_[call.group]});
  }

  void repeat(size_t period, size_t turns) {
    std::map<Channel*, size_t> shares;
    for (const Route* route : std::span(taken_).last(period)) {
      ++shares[route->channel];
      direct_calls_[route->group] += route->channel->is_point_to_point ? turns : 0;
    }
    for (const auto& [channel, share] : shares) channel->lanes.back().calls.repeat(share, turns, 0);
  }

 private:
  struct Route {
    Channel* channel = nullptr;
    uint32_t group = 0;
  };

  Route route_of(const Collective& call) {
    const Group& group = groups_.at(call.group);
    const std::string_view op = op_of(process_, call);
    const bool is_direct = is_send_or_receive(process_, call);
    if (ops::has(op, ops::FromAnySource) || (is_direct && process_.has_gaps)) unordered_groups_.insert(group.key);
    const std::string key = !is_direct                 ? group.key
                            : ops::has(op, ops::Sends) ? fmt::format("{}|{}>{}", group.key, group.rank, call.peer)
                                                       : fmt::format("{}|{}>{}", group.key, call.peer, group.rank);
    Channel& channel = channels_.try_emplace(key, Channel{key, is_direct ? 2 : group.size, is_direct}).first->second;
    if (channel.lanes.empty() || channel.lanes.back().process != &process_) channel.lanes.push_back({&process_});
    return {&channel, call.group};
  }

  const Process& process_;
  const std::map<uint32_t, Group>& groups_;
  std::map<std::string, Channel>& channels_;
  std::set<std::string>& unordered_groups_;
  std::map<std::tuple<uint32_t, trace::StringId, int>, Route> routes_;
  std::vector<const Route*> taken_;
  std::map<uint32_t, uint64_t> direct_calls_;
};

std::optional<Mismatch> find_mismatch(const Channel& channel, bool compares_payloads) {
  const Lane& longest = channel.longest();
  PayloadComparer payloads;
  for (size_t index = 0; index < longest.calls.size(); ++index) {
    index += channel.next_new(longest.calls[index].number) - longest.calls[index].number;
    const uint64_t number = longest.calls[index].number;
    const Collective reference = longest.call_at(index);
    std::optional<Mismatch::Type> type;
    for (const Lane& lane : channel.lanes) {
      const std::optional<size_t> place = lane.place_of(number);
      if (!place) {
        if (number >= lane.count() && !type && lane.process->trace.cut_short().empty())
          type = Mismatch::Type::Unanswered;
      } else if (const Collective call = lane.call_at(*place);
                 !can_pair(*longest.process, reference, *lane.process, call)) {
        return Mismatch{Mismatch::Type::Different, &channel, number};
      } else if (compares_payloads && payloads.differ(*longest.process, reference, *lane.process, call)) {
        type = Mismatch::Type::Crossed;
      }
    }
    if (type) return Mismatch{*type, &channel, number};
  }
  return std::nullopt;
}

}  // namespace

size_t Lane::calls_before(Ordinal ordinal) const {
  const auto ordinal_of = [&](const LaneCall& each) { return process->collectives[each.index].ordinal; };
  return std::ranges::lower_bound(calls, ordinal, {}, ordinal_of).index();
}

std::optional<size_t> Lane::place_of(uint64_t number) const {
  if (number < calls.size() && calls[number].number == number) return number;
  const auto found = std::ranges::lower_bound(calls, number, {}, &LaneCall::number);
  return found != calls.end() && found->number == number ? std::optional(found.index()) : std::nullopt;
}

const Collective* Lane::call_number(uint64_t number) const {
  const std::optional<size_t> place = place_of(number);
  return place ? process->collectives.pin(calls[*place].index) : nullptr;
}

const Lane& Channel::longest() const { return *std::ranges::max_element(lanes, {}, &Lane::count); }

uint64_t Channel::next_new(uint64_t number) const {
  uint64_t period = 1, repeated = UINT64_MAX, left = UINT64_MAX;
  for (const Lane& lane : lanes) {
    const std::optional<size_t> place = lane.place_of(number);
    const auto* repeat = place ? lane.calls.repeat_at(*place) : nullptr;
    if (repeat == nullptr) return number;
    period = std::lcm(period, repeat->period);
    repeated = std::min(repeated, *place - repeat->first + 2 * repeat->period);
    left = std::min(left, repeat->end() - *place);
    if (repeated < 2 * period) return number;
  }
  return number + left;
}

std::vector<Channel> channels_of(const Job& job) {
  std::map<std::string, Channel> channels;
  std::map<std::pair<std::string, int>, const Process*> members;
  std::set<std::string> unordered_groups;
  const std::set<std::string> shared = keys_of_sibling_groups(job);
  for (const auto& process : job.processes) {
    std::map<uint32_t, Group> groups = process->groups;
    for (auto& [id, group] : groups) {
      if (shared.contains(group.key))
        group.key += group.members != 0 ? fmt::format("={}", group.members) : fmt::format("@{}", process->rank);
      members[{group.key, group.rank}] = process.get();
    }
    LaneBuilder lanes(*process, groups, channels, unordered_groups);
    process->collectives.visit_representatives([&](size_t index, const Collective& call) { lanes.add(index, call); },
                                               [&](const auto& repeat) { lanes.repeat(repeat.period, repeat.turns); });
  }
  std::vector<Channel> found;
  for (auto& [key, channel] : channels) {
    const std::string group = key.substr(0, key.find('|'));
    if (unordered_groups.contains(group) && (channel.is_point_to_point || channel.lanes[0].process->has_gaps)) continue;
    // A member that never called is known only where the group is the whole job, or from its other calls.
    std::vector<const Process*> expected;
    if (channel.is_point_to_point) {
      const size_t arrow = key.rfind('>');
      for (const int rank : {std::stoi(key.substr(key.rfind('|') + 1)), std::stoi(key.substr(arrow + 1))}) {
        if (members.contains({group, rank})) expected.push_back(members.at({group, rank}));
      }
    } else if (channel.size == job.world_size()) {
      for (const auto& process : job.processes) expected.push_back(process.get());
    }
    std::set<const Process*> present;
    for (const Lane& lane : channel.lanes) present.insert(lane.process);
    for (const Process* process : expected) {
      if (present.insert(process).second) channel.lanes.push_back({process});
    }
    found.push_back(std::move(channel));
  }
  return found;
}

std::optional<Mismatch> first_mismatch(const Channel& channel) {
  return find_mismatch(channel, !channel.is_point_to_point);
}

std::vector<Mismatch> first_stops(const std::vector<Channel>& channels) {
  std::vector<Mismatch> stops;
  for (const Channel& channel : channels) {
    if (const std::optional<Mismatch> stop = find_mismatch(channel, false)) stops.push_back(*stop);
  }
  return stops;
}

std::string signature_of(const Process& process, const Collective& call) {
  const std::string_view op = op_of(process, call);
  return fmt::format("{} {} {} {}", op, ops::has(op, ops::SizesMayDiffer) ? 0 : call.bytes, call.peer,
                     join(process.names(process.list(call.payload)), " "));
}

std::string_view element_type(const Process& process, const Collective& call) {
  const std::string_view layout = process.trace.text(call.layout);
  return layout.substr(0, layout.find('['));
}

bool is_buffer_broadcast(const Process& process, const Collective& call) {
  return call.payload == 0 && ops::has(op_of(process, call), ops::Broadcasts) &&
         process.code.call(call.stack).is(FrameRole::BufferBroadcast);
}

bool is_send_or_receive(const Process& process, const Collective& call) {
  const std::string_view op = op_of(process, call);
  return ops::has(op, ops::Sends) || ops::has(op, ops::Receives);
}

bool is_among_ranks(const Process& process, const Collective& call) { return process.groups.at(call.group).size > 1; }

std::string describe_call(const Process& process, const Collective& call) {
  const std::string name(ops::collective_name(op_of(process, call)));
  if (call.payload != 0) {
    std::vector<std::string> all;
    for (const Parameter& parameter : process.parameters) {
      if (!parameter.is_buffer) all.push_back(parameter.name);
    }
    const std::string_view purpose = call.purpose != 0 ? process.trace.text(call.purpose) : "gradients";
    std::vector<std::string> carried = fold_names(process.names(process.list(call.payload)), all);
    for (std::string& each : carried) each = process.spoken(each);
    return fmt::format("{} of the {} of {}", name, purpose, listed(carried, 3));
  }
  if (is_buffer_broadcast(process, call)) return "broadcast of DDP's buffers";
  if (const std::string_view layout = process.trace.text(call.layout); contains(layout, "[")) {
    std::string type(element_type(process, call));
    std::ranges::transform(type, type.begin(),
                           [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
    return layout.ends_with("[]") ? fmt::format("{} of one {}", name, type)
                                  : fmt::format("{} of a {} {} tensor", name, layout.substr(type.size()), type);
  }
  return call.bytes == 0 ? name : fmt::format("{} of {}", name, counted(call.bytes, "byte"));
}

}  // namespace gradblame
