#include "analyzer/views/pictures.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <deque>

#include "analyzer/text/name_patterns.h"
#include "analyzer/text/wording.h"
#include "analyzer/views/flow_picture.h"
#include "analyzer/views/labels.h"

namespace gradblame {
namespace {

constexpr size_t kMostBoxes = 36, kMostBoxesUnfolded = 90, kMostWitnesses = 6;
constexpr size_t kAnyNumberOfBoxes = SIZE_MAX / 8;  // fold() multiplies it.

// What a choice comes to.
struct Subject {
  const Process* process = nullptr;
  std::optional<size_t> backward{};
  const Finding* finding = nullptr;
};

const Process& process_of(const Job& job, int rank) {
  std::vector<int> ranks;
  for (const auto& process : job.processes) {
    if (process->rank == rank) return *process;
    ranks.push_back(process->rank);
  }
  throw std::invalid_argument(fmt::format("there is no rank {} here, only {}", rank, rank_phrase(ranks)));
}

size_t backward_of(const Process& process, uint64_t step) {
  const auto& backwards = process.backwards;
  const auto found =
      std::find_if(backwards.begin(), backwards.end(), [&](const Backward& each) { return each.step == step; });
  if (found != backwards.end()) return static_cast<size_t>(found - backwards.begin());
  throw std::invalid_argument(
      backwards.empty() ? fmt::format("rank {} ran no backward, so it has no step to draw", process.rank)
                        : fmt::format("the trace of rank {} has no backward in step {}; it has steps {} to {}{}",
                                      process.rank, step, backwards.front().step, backwards.back().step,
                                      process.has_gaps ? ", less the repeats that --max-size dropped" : ""));
}

Subject subject_of(const Job& job, const Report& report, const PictureChoice& choice) {
  const size_t number = choice.finding.value_or(1);
  if (choice.finding && (number == 0 || number > report.findings.size()))
    throw std::invalid_argument(fmt::format("there is no finding {}; this run has {}", number, report.findings.size()));
  Subject subject{job.processes[0].get()};
  if (number <= report.findings.size()) {
    const Finding& finding = report.findings[number - 1];
    subject = {job.processes[finding.focus.process].get(), finding.focus.backward, &finding};
    if (subject.backward >= subject.process->backwards.size()) subject.backward.reset();
  }
  const Process& process = choice.rank ? process_of(job, *choice.rank) : *subject.process;
  const std::optional<uint64_t> own_step =
      subject.backward ? std::optional(subject.process->backwards[*subject.backward].step) : std::nullopt;
  const bool wants_flow = choice.rank || choice.step || choice.every_op;
  const bool is_elsewhere = !own_step || &process != subject.process || choice.step.value_or(*own_step) != *own_step;
  if (subject.finding != nullptr && !(wants_flow && is_elsewhere)) return subject;
  if (choice.step) return {&process, backward_of(process, *choice.step)};
  if (process.backwards.empty()) return {&process};
  const auto is_own = [&](const Backward& each) { return each.step == own_step; };
  return {&process, std::any_of(process.backwards.begin(), process.backwards.end(), is_own)
                        ? backward_of(process, *own_step)
                        : 0};
}

Flow::Request request_for(const Subject& subject, bool every_op) {
  Flow::Request request{.backward = *subject.backward, .every_op = every_op};
  if (subject.finding == nullptr) return request;
  const Process& process = *subject.process;
  request.cause = subject.finding->focus.cause;
  request.victim = subject.finding->focus.victim;
  // These two list all that lies near the fault, and no parameter is hurt more than another.
  if (subject.finding->kind == FindingKind::FsdpState || subject.finding->kind == FindingKind::GraphFreed)
    return request;
  for (const std::string& name : subject.finding->parameters) {
    if (const auto id = process.parameter_named(name)) request.harmed.insert(*id);
  }
  // A finding lists what any rank lost.
  if (is_about_lost_gradient(*subject.finding) && subject.finding->cause.kind == CauseKind::Branch) {
    for (const ParameterId id : process.list(process.backwards[request.backward].reached)) request.harmed.erase(id);
  }
  return request;
}

// The last collective before the first that did not pair up.
std::optional<Box> agreement_box(const Job& job, const Finding& finding) {
  if (finding.focus.divergence.empty()) return std::nullopt;
  const auto [rank, ordinal] = *finding.focus.divergence.begin();
  const auto& calls = process_of(job, rank).collectives;
  const auto call = std::find_if(calls.begin(), calls.end(),
                                 [wanted = ordinal](const Collective& each) { return each.ordinal == wanted; });
  if (call == calls.end()) return std::nullopt;
  return Box{.shape = Box::Shape::Module,
             .title = rank_phrase(finding.ranks),
             .detail = counted(call->number, "collective") + " paired up"};
}

// For a finding that is not about one backward: the cause, and the places that follow from it.
Picture story_picture(const Job& job, const Finding& finding) {
  Picture picture{.boxes = {cause_box(finding)}};
  const auto add = [&](Box box, Arrow::Type type) {
    picture.arrows.push_back({0, picture.boxes.size(), type});
    picture.boxes.push_back(std::move(box));
  };
  if (const std::optional<Box> agreement = agreement_box(job, finding)) {
    add(*agreement, Arrow::Type::Plain);
    std::swap(picture.arrows[0].from, picture.arrows[0].to);
  }
  for (size_t index = 0; index < std::min(finding.story.size(), kMostWitnesses); ++index) {
    const Evidence& evidence = finding.story[index];
    std::string tag = name_of(evidence.role);
    for (char& letter : tag) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
    add({.tone = Box::Tone::Witness,
         .tag = tag_with_place(tag, evidence.site),
         .detail = evidence.label,
         .quotes_source = true,
         .site = std::make_shared<Site>(evidence.site)},
        Arrow::Type::Story);
  }
  if (!finding.parameters.empty() && finding.focus.divergence.empty()) {
    add({.shape = Box::Shape::Parameter,
         .tone = Box::Tone::Harmed,
         .title = listed(job.spoken(finding.parameters), 2),
         .detail = counted(finding.parameters.size(), "tensor")},
        Arrow::Type::Story);
  }
  return picture;
}

// Such as the states that an FSDP unit should have gone through, and those that it did.
void add_titled_trails(const Finding& finding, Picture& picture) {
  for (const Trail& trail : finding.trails) {
    if (trail.title.empty() || trail.stations.empty()) continue;
    for (size_t index = 0; index < trail.stations.size(); ++index) {
      const size_t box = picture.boxes.size();
      const bool is_cut = index > 0 && trail.cut_after == index - 1;
      if (index > 0) picture.arrows.push_back({box - 1, box, is_cut ? Arrow::Type::Cut : Arrow::Type::Plain});
      picture.boxes.push_back({.tone = is_cut ? Box::Tone::Harmed : Box::Tone::Plain,
                               .title = trail.stations[index],
                               .cluster = picture.clusters.size()});
    }
    picture.clusters.push_back({(finding.kind == FindingKind::FsdpState ? "state " : "") + trail.title});
  }
}

Picture titled(Picture picture, const Subject& subject) {
  const Process& process = *subject.process;
  const std::string where =
      subject.backward ? fmt::format("Rank {}, step {}", process.rank, process.backwards[*subject.backward].step)
                       : fmt::format("Rank {}", process.rank);
  if (subject.finding == nullptr) {
    picture.title = where + (subject.backward ? ": from the parameters to the loss" : " ran no backward");
    return picture;
  }
  const Finding& finding = *subject.finding;
  add_titled_trails(finding, picture);
  picture.title = finding.title() + ": " + finding.message;
  picture.subtitle = subject.backward ? where : finding.context;
  return picture;
}

void open_matching(const Flow& flow, const std::string& glob, Opened& opened) {
  const NamePattern pattern(glob);
  std::vector<std::string> paths;
  bool matched = false;
  for (PartId id = 1; id < flow.parts.size(); ++id) {
    if (flow.parts[id].module == 0) continue;
    paths.push_back(flow.process.module_label(flow.parts[id].module));
    if (!pattern.matches(paths.back())) continue;
    matched = true;
    for (PartId each = id; each != 0; each = flow.parts[each].parent) opened.insert(each);
  }
  if (matched) return;
  const std::string nearest = nearest_word(glob, paths);
  throw std::invalid_argument(fmt::format("no module called {} ran in this step{}", glob,
                                          nearest.empty() ? "" : "; did you mean " + nearest + "?"));
}

}  // namespace

std::vector<Picture> unfolding_pictures(const Job& job, const Report& report, const PictureChoice& choice,
                                        size_t most) {
  const Subject subject = subject_of(job, report, choice);
  if (!subject.backward)
    return {titled(subject.finding != nullptr ? story_picture(job, *subject.finding) : Picture(), subject)};
  const Flow::Request request = request_for(subject, choice.every_op);
  const Flow flow(*subject.process, request);
  FlowPainter painter(flow, request, subject.finding);
  if (choice.every_op) return {titled(painter.paint(fold_nothing(flow)), subject)};

  std::deque<Opened> openings{opened_at_first(flow)};
  if (!choice.unfolded.empty()) open_matching(flow, choice.unfolded, openings[0]);
  std::vector<Picture> pictures;
  std::map<std::vector<PartId>, size_t> numbers;
  for (size_t index = 0; index < openings.size(); ++index) {
    const size_t room = !choice.unfolded.empty() ? kAnyNumberOfBoxes : index == 0 ? kMostBoxes : kMostBoxesUnfolded;
    pictures.push_back(titled(painter.paint(fold(flow, openings[index], room)), subject));
    for (Box& box : pictures.back().boxes) {
      if (box.unfolds.empty()) continue;
      // The next block of a run that has been unfolded looks the same.
      const Part& part = flow.parts[box.unfolds[0]];
      const bool repeats = index > 0 && box.shape == Box::Shape::Repeat && part.has_inside &&
                           std::any_of(openings[index].begin(), openings[index].end(), [&](PartId id) {
                             return flow.parts[id].parent == part.parent && flow.parts[id].stack == part.stack;
                           });
      if (!repeats && openings.size() < most && numbers.try_emplace(box.unfolds, openings.size()).second) {
        openings.push_back(openings[index]);
        openings.back().insert(box.unfolds.begin(), box.unfolds.end());
      }
      if (numbers.contains(box.unfolds)) box.unfolded = numbers[box.unfolds];
    }
  }
  return pictures;
}

Picture picture_of(const Job& job, const Report& report, const PictureChoice& choice) {
  return std::move(unfolding_pictures(job, report, choice, 1)[0]);
}

}  // namespace gradblame
