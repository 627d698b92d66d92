// Writes today's run into the configuration: its failing findings as allowances, and what trains as must-train.
#pragma once

#include <string>

#include "analyzer/expectations/verdict.h"
#include "analyzer/model/job.h"

namespace gradblame {

// `text`, the present content of `file`, with an allowance for each failing finding added at its end. They hold no
// line number. Throws BadConfig if the file is written in a way that cannot be added to.
std::string with_baseline(std::string text, const std::string& file, const Verdict& verdict);

// The fewest patterns that name the parameters which learn in each job that has them, and no others.
std::vector<std::string> patterns_of_trained(const std::vector<Job>& jobs);

// `text`, which has no must-train, with one for these patterns. Throws as with_baseline() does.
std::string with_must_train(std::string text, const std::string& file, const std::vector<std::string>& patterns);

}  // namespace gradblame
