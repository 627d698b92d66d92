#include <fmt/core.h>

#include "analyzer/expectations/config_text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/quoting.h"
#include "cli/selection.h"
#include "cli/users_file.h"
#include "trace/encoding.h"
#include "viz/ci/repository.h"
#include "viz/patch.h"

namespace gradblame::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kNoEdit = 1;

bool lies_here(const fs::path& file) {
  std::error_code error;
  const fs::path real = fs::canonical(file, error);
  return !error && *real.lexically_relative(fs::canonical(".")).begin() != "..";
}

// From the current folder. The project may have been moved since the run.
fs::path find_file(const Process& process, const Edit& edit) {
  for (const fs::path& file : {fs::path(process.trace.property("working_folder")) / edit.file, fs::path(edit.file)}) {
    if (lies_here(file)) return fs::relative(file);
  }
  return {};
}

std::vector<LineChange> in_encoding(std::vector<LineChange> changes, const std::string& encoding) {
  for (LineChange& change : changes) {
    for (std::optional<std::string>* text : {&change.before, &change.after}) {
      if (*text) **text = trace::recode(std::string(without_ending(**text)), "UTF-8", encoding).value_or(**text);
    }
  }
  return changes;
}

std::string with_edit(const Process& process, const Edit& edit, const fs::path& file, const std::string& bytes) {
  const bool has_changed = edit.checksum.empty() ? fs::last_write_time(file) > fs::last_write_time(process.file)
                                                 : edit.checksum != std::to_string(trace::checksum(bytes));
  const std::optional<std::string> text = edited(bytes, in_encoding(edit.changes, trace::encoding_of_python(bytes)));
  if (has_changed || !text)
    throw std::runtime_error(fmt::format("{} has changed since the run. Record it again", file.string()));
  return *text;
}

// `git apply` takes a patch's paths from the top of the repository, wherever it is run.
fs::path path_for_git(const fs::path& file) {
  const fs::path top = repository_around(fs::current_path());
  return top.empty() ? file : fs::relative(file, top);
}

class FixCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    selection_.declare(arguments);
    arguments.flag("--apply", applies_, "Make the edit, if it is proved safe");
    arguments.flag("--unsafe", takes_risk_, "With --apply, also make an edit that rests on what you meant");
  }

  int execute() override {
    if (takes_risk_ && !applies_) throw std::invalid_argument("--unsafe says what to apply, so add --apply");
    const Job job = load_selected_job(selection_);
    const Report report = analyze_with_source(job);
    if (!report.has_problem()) {
      say("there is no error or warning to mend");
      return kNoEdit;
    }
    const Finding& root = report.findings[0];
    if (root.edit) return show_or_apply(*job.processes[root.focus.process], *root.edit);
    say(fmt::format("no edit is known for this {}. `gradblame report` says what to change", name_of(root.kind)));
    return kNoEdit;
  }

 private:
  int show_or_apply(const Process& process, const Edit& edit) const {
    const fs::path file = find_file(process, edit);
    if (file.empty() && !edit.obstacle.empty()) {
      say(heading_of(edit) + ". `gradblame report` shows the change");
      return kNoEdit;
    }
    if (file.empty())
      throw std::runtime_error(
          fmt::format("{} is not under the current folder. Run `gradblame fix` in its project", edit.file));
    const std::string before = read_bytes(file), after = with_edit(process, edit, file, before);
    print(stdout, unified_diff(path_for_git(file).string(), before, after));
    if (!edit.doubt.empty()) say(fmt::format("this edit is not proved safe: {}", edit.doubt));
    if (const std::string reason = why_left_alone(file); !reason.empty()) {
      say(fmt::format("{} is left to you, since {}", file.string(), reason));
      return applies_ ? kNoEdit : 0;
    }
    if (!applies_ || (!edit.doubt.empty() && !takes_risk_)) {
      say(edit.doubt.empty() ? "this edit is safe; `gradblame fix --apply` makes it"
                             : "it is left to you; `gradblame fix --apply --unsafe` makes it");
      return applies_ ? kNoEdit : 0;
    }
    rewrite_file(file, after);
    say(fmt::format("changed {}. Run the program again to see that it is mended", file.string()));
    return 0;
  }

  Selection selection_;
  bool applies_ = false, takes_risk_ = false;
};

const bool kFixAdded =
    add_command<FixCommand>({34, "fix", "Print the edit that mends the root cause as a diff, or apply it",
                             "  gradblame fix\n  gradblame fix --apply\n  gradblame fix --apply --unsafe"});

}  // namespace
}  // namespace gradblame::cli
