// What `check` and `run --check` share.
#pragma once

#include <cstdio>
#include <functional>

#include "analyzer/expectations/verdict.h"
#include "analyzer/model/run_folders.h"
#include "cli/command.h"
#include "viz/screen.h"

namespace gradblame::cli {

struct CheckOptions {
  std::string config{}, fail_on{};
  std::vector<std::string> expect{};
  bool no_config = false, strict = false, shared_config = false, partial_run = false;

  void declare(Arguments& arguments);
  bool any_given() const;

  // The file first, then what the options add. Throws BadConfig.
  Expectations load() const;
};

// The jobs of a run, each with its report.
struct Analysis {
  Analysis(const std::function<std::vector<Job>()>& load, const std::function<Report(const Job&)>& analyze);

  Verdict verdict(const Expectations& expectations) const;

  std::vector<Job> jobs;
  std::vector<Report> reports;
  std::string why_empty;  // With the remedy.
};

// As text. In GitHub Actions it also annotates the lines, and adds to the job's summary.
void announce(const Verdict& verdict, std::FILE* stream, const Screen& screen);

}  // namespace gradblame::cli
