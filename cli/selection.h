// Loads the recording that a command was pointed at.
#pragma once

#include "analyzer/model/run_folders.h"
#include "cli/command.h"

namespace gradblame::cli {

struct Selection {
  std::vector<std::string> folders{};
  std::string job{};  // "3" or "3.2": a run, and a job in it. Empty for the latest.
  bool quotes = false;

  void declare(Arguments& arguments);
};

// For a command that shows source lines.
void declare_quoting(Arguments& arguments, Selection& selection);

// Every job of the selected run, oldest first, or only the one that was named. Throws NoTrace.
std::vector<Job> load_selected_jobs(const Selection& selection);

// The last of them, with a word on standard error if there are others.
Job load_selected_job(const Selection& selection);

}  // namespace gradblame::cli
