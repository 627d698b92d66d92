#include "analyzer/views/flow_picture.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "analyzer/text/wording.h"
#include "analyzer/views/labels.h"

namespace gradblame {
namespace {

using Bundle = Folding::Bundle;

constexpr size_t kLongestOpList = 34, kMostUnreadBoxes = 4, kMostBlameArrows = 3;

// "layers.{0-47}" if the paths differ in one number, and otherwise the two ends.
std::string span_of(const std::vector<std::string>& paths) {
  const std::vector<std::string> folded = fold_names(paths, {paths[0] + ".not_chosen"});  // Or it gives "layers.*".
  return folded.size() == 1 ? folded[0] : paths.front() + " … " + paths.back();
}

// Two calls of one module show their source, as in `self.critic(real)`, where that differs.
void tell_calls_apart(std::vector<Box>& boxes) {
  std::map<std::pair<std::string, std::string>, std::set<std::string>> calls;
  const auto is_call = [](const Box& box) { return box.shape == Box::Shape::Module && !box.quotes_source; };
  for (const Box& box : boxes) {
    if (is_call(box)) calls[{box.module, box.title}].insert(expression_at(*box.site));
  }
  for (Box& box : boxes) {
    if (is_call(box) && calls[{box.module, box.title}].size() > 1) box.expression = expression_at(*box.site);
  }
}

std::string role_of_cause(const Finding& finding, bool is_loss) {
  if (finding.focus.victim == 0) return is_about_lost_gradient(finding) ? "CUT" : "CAUSE";
  if (finding.kind != FindingKind::GraphFreed) return "2 OVERWRITTEN";
  return is_loss ? "2 FREED" : "2 CARRIED OVER";
}

}  // namespace

// What the parts of one bundle come to.
struct FlowPainter::Sum {
  Sum(const Flow& flow, const Bundle& bundle) : first(flow.parts[bundle.parts[0]]) {
    for (const PartId id : bundle.parts) {
      const Part& part = flow.parts[id];
      parameters.insert(part.parameters.begin(), part.parameters.end());
      harmed.insert(part.harmed.begin(), part.harmed.end());
      trainable = trainable || part.trainable;
    }
    marked = &first;
    for (const PartId id : first.children) {
      if (flow.parts[id].marks > 0) marked = &flow.parts[id];
    }
  }

  const Part& first;
  const Part* marked;  // The op that has a role, if any has.
  std::set<ParameterId> parameters, harmed;
  bool trainable = false;
};

bool is_about_lost_gradient(const Finding& finding) {
  return finding.kind == FindingKind::UnusedParameter || finding.kind == FindingKind::IdleParameter ||
         finding.kind == FindingKind::LossWithoutGrad;
}

Box cause_box(const Finding& finding) {
  return {.tone = Box::Tone::Cause,
          .tag = tag_with_place("CAUSE", finding.cause.site),
          .detail = finding.cause.label,
          .quotes_source = true,
          .site = std::make_shared<Site>(finding.cause.site)};
}

std::shared_ptr<const Site> FlowPainter::site(StackId stack) {
  std::shared_ptr<const Site>& known = sites_[flow_.process.code.location(stack)];
  if (!known) known = std::make_shared<Site>(flow_.process.site(flow_.process.code.location(stack)));
  return known;
}

size_t FlowPainter::cluster_of(PartId scope) {
  if (scope == 0) return kNoCluster;
  if (const auto known = clusters_.find(scope); known != clusters_.end()) return known->second;
  const Part& part = flow_.parts[scope];
  const size_t parent = cluster_of(part.parent);
  const Module& module = flow_.process.module(part.module);
  const std::string type(module.type);
  picture_.clusters.push_back({module.path.empty() ? type : relative(module.path, part.parent) + ": " + type, parent});
  return clusters_[scope] = picture_.clusters.size() - 1;
}

// A cluster already says the start of the paths in it. A bare index would say too little.
std::string FlowPainter::relative(const std::string& path, PartId scope) const {
  std::string prefix = flow_.process.module(flow_.parts[scope].module).path + ".";
  if (!path.starts_with(prefix)) return short_path(path);
  if (path.find_first_of("0123456789{*", prefix.size()) == prefix.size()) {
    prefix.pop_back();
    prefix.resize(prefix.rfind('.') + 1);
  }
  return short_path(path.substr(prefix.size()));
}

std::vector<std::string> FlowPainter::folded_names(const std::set<ParameterId>& parameters, PartId scope) {
  const Process& process = flow_.process;
  std::vector<std::string> names = process.names({parameters.begin(), parameters.end()});
  // A full graph asks thousands of times about a weight and its bias, for which folding is too slow.
  if (names.size() > (request_.every_op ? 2 : 1)) names = fold_names(names, parameter_names(process));
  for (std::string& name : names) name = relative(process.spoken(name), scope);
  return names;
}

void FlowPainter::describe_modules(const Bundle& bundle, Box& box) const {
  const Process& process = flow_.process;
  const PartId scope = flow_.parts[bundle.parts[0]].parent;
  std::vector<std::string> names, types;
  for (const PartId id : bundle.parts) {
    const Part& part = flow_.parts[id];
    const Module& module = process.module(part.module);
    const std::string type(part.module != 0 ? module.type : part.ops[0]);
    names.push_back(module.path.empty() ? type : relative(module.path, scope));
    if (std::find(types.begin(), types.end(), type) == types.end()) types.push_back(type);
  }
  box.shape = names.size() > 1 ? Box::Shape::Repeat : Box::Shape::Module;
  box.module = process.module(flow_.parts[bundle.parts[0]].module).path;
  box.title = names.size() == 1 ? names[0] : span_of(names);
  if (box.title.find_first_not_of("0123456789") == std::string::npos) {
    box.title += ": " + types[0];
    return;
  }
  if (names.size() > 1) box.detail = fmt::format("{} × ", names.size());
  if (box.title != types[0]) box.detail += listed(types, 3);
}

void FlowPainter::describe_ops(const Bundle& bundle, Box& box) {
  std::vector<std::string> ops;
  for (const PartId id : bundle.parts) {
    for (const std::string_view op : flow_.parts[id].ops) {
      if (std::find(ops.begin(), ops.end(), op) == ops.end()) ops.emplace_back(op);
    }
  }
  if (ops.size() > 2 && join(ops, ", ").size() > kLongestOpList) ops = {ops.front(), "…", ops.back()};
  box.title = join(ops, ", ");
  box.detail = short_place(box.site->location());
  const Part& first = flow_.parts[bundle.parts[0]];
  if (!first.is_loss) return;
  const Backward& backward = flow_.process.backwards[first.backward];
  box.shape = Box::Shape::Loss;
  box.title = "loss";
  const Frame* own = box.site->user_frame();
  box.detail =
      fmt::format("{} at {}", function_of_backward(backward), short_place(own != nullptr ? own : box.site->location()));
  const std::string turn = turn_phrase(flow_.process, flow_.turns.turns[flow_.turns.turn[first.backward]]);
  if (!turn.empty()) box.detail += "\n" + turn;
  box.status = backward.failed() ? "× failed" : backward.end == 0 ? "did not return" : "";
}

void FlowPainter::describe_state(const Sum& sum, Box& box) const {
  if (sum.parameters.empty()) return;
  if (box.shape != Box::Shape::Parameter)
    box.detail += (box.detail.empty() ? "" : " · ") + counted(sum.parameters.size(), "tensor");
  if (box.tone == Box::Tone::Quiet) box.status = sum.trainable ? "no gradient" : "frozen";
  if (sum.harmed.empty()) return;
  box.tone = Box::Tone::Harmed;
  box.status = "× " + std::string(harm_of(finding_->kind));
  if (is_about_lost_gradient(*finding_) && flow_.round.first != flow_.round.last) {
    const Site backward = flow_.process.site(flow_.process.backwards[request_.backward].stack);
    const bool shares_line = flow_.turns.turns[flow_.turns.turn[request_.backward]].optimizer != 0;
    if (!shares_line && backward.user_frame() != nullptr) box.status += " from " + short_place(backward.user_frame());
  }
  if (sum.harmed.size() < sum.parameters.size())
    box.status += fmt::format(" ({} of {})", sum.harmed.size(), sum.parameters.size());
}

void FlowPainter::describe_role(const Sum& sum, Box& box) {
  const size_t index = picture_.boxes.size();
  const bool has_order = request_.victim != 0;
  if (sum.first.is_loss && sum.first.backward == request_.backward) {
    loss_ = index;
    if (has_order) box.tag = "3 NEEDED";
  }
  if (sum.marked->is_victim) {
    victim_ = index;
    box.tone = Box::Tone::Witness;
    box.tag = tag_with_place("1 SAVED", *box.site);
    box.detail = box.shape == Box::Shape::Ops ? "saves a tensor for backward" : box.detail;
    box.quotes_source = true;
  }
  if (!sum.marked->is_cause) return;
  cause_ = index;
  const Box cause = cause_box(*finding_);
  const std::string role = role_of_cause(*finding_, sum.first.is_loss);
  box.tone = cause.tone;
  box.tag = tag_with_place(sum.marked->is_victim ? fmt::format("1 SAVED, {}", role) : role, *cause.site);
  box.detail = cause.detail;
  box.quotes_source = true;
  box.site = cause.site;
}

size_t FlowPainter::add_bundle(const Bundle& bundle) {
  const Sum sum(flow_, bundle);
  Box box{.tone = sum.first.live ? Box::Tone::Live : Box::Tone::Quiet,
          .site = site(flow_.parts[bundle.parts.back()].stack),
          .cluster = cluster_of(sum.first.parent),
          .unfolds = parts_that_unfold(flow_, bundle)};
  if (bundle.type == Bundle::Type::Ops) {
    describe_ops(bundle, box);
  } else {
    describe_modules(bundle, box);
    describe_state(sum, box);
  }
  if (sum.first.backward < flow_.round.first && box.status.empty()) box.status = "in an earlier step";
  describe_role(sum, box);
  const size_t index = picture_.boxes.size();
  picture_.boxes.push_back(box);
  if (bundle.type != Bundle::Type::Ops || sum.parameters.empty()) return index;

  const Parameter& first = flow_.process.parameters[*sum.parameters.begin()];
  Box read{.shape = Box::Shape::Parameter,
           .tone = sum.first.live_parameters ? Box::Tone::Live : Box::Tone::Quiet,
           .title = listed(folded_names(sum.parameters, sum.first.parent), 2),
           .site = site(first.declared_at),
           .cluster = box.cluster,
           .module = sum.parameters.size() == 1 ? first.name : flow_.process.module(first.module).path};
  describe_state(sum, read);
  // A Function that returns None cuts on the way in, and stays live itself.
  const bool is_lost = sum.harmed.size() == sum.parameters.size() && is_about_lost_gradient(*finding_);
  const bool is_cut = !sum.harmed.empty() && cause_ == index && sum.first.live && is_about_lost_gradient(*finding_);
  picture_.boxes.push_back(read);
  picture_.arrows.push_back({index + 1, index,
                             is_cut                                  ? Arrow::Type::Cut
                             : sum.first.live_parameters && !is_lost ? Arrow::Type::Live
                                                                     : Arrow::Type::Dead});
  return index;
}

void FlowPainter::add_unread(const Part& part) {
  std::vector<std::string> names = folded_names(part.harmed, part.parent);
  if (names.size() > kMostUnreadBoxes) names = {listed(names, 2)};
  const bool is_skipped = finding_->cause.kind == CauseKind::Branch;
  if (is_skipped) skipped_in_ = cluster_of(part.parent);
  for (const std::string& name : names) {
    picture_.boxes.push_back(
        {.shape = Box::Shape::Parameter,
         .tone = Box::Tone::Harmed,
         .title = name,
         .detail = is_skipped || finding_->cause.kind == CauseKind::NeverCalled ? "not read in this step" : "",
         .status = "× " + std::string(harm_of(finding_->kind)),
         .cluster = cluster_of(part.parent),
         .module = name.substr(0, std::min(name.find(".*"), name.find(".{")))});
  }
}

void FlowPainter::add_story_arrow(size_t from, size_t to) {
  const auto joins = [&](const Arrow& arrow) { return arrow.from == from && arrow.to == to; };
  if (from != to && std::none_of(picture_.arrows.begin(), picture_.arrows.end(), joins))
    picture_.arrows.push_back({from, to, Arrow::Type::Story});
}

void FlowPainter::add_blame() {
  const bool is_in_flow = cause_.has_value();
  if (!is_in_flow) {
    cause_ = picture_.boxes.size();
    Box& box = picture_.boxes.emplace_back(cause_box(*finding_));
    box.cluster = skipped_in_;
    if (victim_) box.tag = tag_with_place(role_of_cause(*finding_, true), *box.site);
  }
  if (victim_ && loss_) {
    add_story_arrow(*victim_, *cause_);
    add_story_arrow(*cause_, *loss_);
  } else if (!is_in_flow) {
    const size_t before = picture_.arrows.size();
    for (size_t index = 0; index < *cause_ && picture_.arrows.size() < before + kMostBlameArrows; ++index) {
      if (picture_.boxes[index].tone == Box::Tone::Harmed) add_story_arrow(*cause_, index);
    }
    if (picture_.arrows.size() == before && loss_) add_story_arrow(*cause_, *loss_);
  } else if (is_about_lost_gradient(*finding_)) {
    bool shows_cut = false;
    for (Arrow& arrow : picture_.arrows) {
      if (arrow.from == *cause_ && arrow.type == Arrow::Type::Dead) arrow.type = Arrow::Type::Cut;
      shows_cut = shows_cut || arrow.type == Arrow::Type::Cut;
    }
    if (!shows_cut && loss_) picture_.arrows.push_back({*cause_, *loss_, Arrow::Type::Cut, "no path"});
  }
}

Picture FlowPainter::paint(const Folding& folding) {
  clusters_.clear();
  cause_ = victim_ = loss_ = std::nullopt;
  std::map<PartId, size_t> boxes;
  for (const auto& [id, bundle] : folding.bundles) {
    if (flow_.parts[id].is_unread) {
      add_unread(flow_.parts[id]);
    } else {
      boxes[id] = add_bundle(bundle);
    }
  }
  for (const auto& [ends, live] : folding.links)
    picture_.arrows.push_back({boxes[ends.first], boxes[ends.second], live ? Arrow::Type::Live : Arrow::Type::Dead});
  tell_calls_apart(picture_.boxes);
  if (finding_ != nullptr) add_blame();
  return std::exchange(picture_, {});
}

}  // namespace gradblame
