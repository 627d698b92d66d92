#include "analyzer/native/adapt.h"

#include <algorithm>

#include "analyzer/native/native_stacks.h"

namespace gradblame {
namespace {

void explain_missing_lines(const Code& code, Finding& finding) {
  const Frame* frame = finding.cause.site.location();
  if (frame == nullptr || frame->source.contains(frame->line)) return;
  for (const auto& [file, problem] : code.native()->problems()) {
    if (code.display_path(file) == frame->file) finding.remarks.push_back(problem);
  }
}

// No wrapper arms the reducer here: the program does, with a call that it left out.
void blame_unarmed_backward(const Process& process, Finding& finding) {
  if (finding.kind != "unsynced-gradients" || finding.cause.kind != "no-sync" || !finding.focus.backward) return;
  finding.cause.label = "The reducer was not told of this backward, the last before the optimizer's step";
  finding.cause.site = process.site(process.backwards[*finding.focus.backward].stack);
  finding.fixes = {"call prepare_for_backward on the reducer before the last backward of each step"};
}

}  // namespace

void adapt_to_native(const Job& job, Report& report) {
  for (Finding& finding : report.findings) {
    const Process& process = *job.processes.at(finding.focus.process);
    if (process.code.native() == nullptr) return;
    blame_unarmed_backward(process, finding);
    reword_for_libtorch(finding);
    apply_annotations(process, finding);
    explain_missing_lines(process.code, finding);
  }
  std::stable_partition(report.findings.begin(), report.findings.end(),
                        [](const Finding& finding) { return finding.severity != Severity::Note; });
}

}  // namespace gradblame
