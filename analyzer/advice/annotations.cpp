#include "analyzer/advice/annotations.h"

#include <fmt/core.h>

#include <algorithm>

#include "trace/labels.h"

namespace gradblame {
namespace {

using trace::LabelKind;

bool is_label(const Event& event, LabelKind kind) {
  return event.kind == Kind::Label && event.value == static_cast<uint64_t>(kind);
}

// Only a warning: a mark cannot excuse a reducer's failure.
void excuse_if_expected(const Process& process, Finding& finding) {
  if (finding.kind != FindingKind::UnusedParameter || finding.severity != Severity::Warning) return;
  std::map<std::string, std::string_view> reasons;
  process.trace.visit_landmarks_of({Kind::Label}, [&](Ordinal, const Event& event) {
    if (!is_label(event, LabelKind::ExpectedUnused) || event.inputs.empty()) return;
    const Meaning* meaning = process.meaning(event.inputs[0].id);
    if (meaning == nullptr) return;
    for (const std::string& name : process.names(meaning->parameters)) reasons[name] = process.trace.text(event.name);
  });
  const auto is_marked = [&](const std::string& name) { return reasons.contains(name); };
  if (finding.parameters.empty() || !std::all_of(finding.parameters.begin(), finding.parameters.end(), is_marked))
    return;
  finding.severity = Severity::Note;
  finding.remarks = {fmt::format("The program expects this: {}", reasons[finding.parameters[0]])};
  finding.fixes.clear();
}

void name_step_and_loss(const Process& process, Finding& finding) {
  if (!finding.focus.backward) return;
  const Backward& backward = process.backwards.at(*finding.focus.backward);
  const std::optional<Event> begin = process.trace.event_at(backward.begin);
  std::string_view step, loss;
  process.trace.visit_landmarks_of({Kind::Label}, [&](Ordinal ordinal, const Event& event) {
    if (ordinal > backward.begin) return;
    if (is_label(event, LabelKind::Step)) step = process.trace.text(event.name);
    if (is_label(event, LabelKind::Loss) && begin && !event.inputs.empty() && !begin->inputs.empty() &&
        event.inputs[0].id == begin->inputs[0].id)
      loss = process.trace.text(event.name);
  });
  if (!loss.empty()) finding.remarks.insert(finding.remarks.begin(), fmt::format("The loss is \"{}\".", loss));
  if (!step.empty()) finding.remarks.insert(finding.remarks.begin(), fmt::format("The step is \"{}\".", step));
}

}  // namespace

void apply_annotations(const Process& process, Finding& finding) {
  if (process.labels.empty()) return;
  excuse_if_expected(process, finding);
  name_step_and_loss(process, finding);
}

}  // namespace gradblame
