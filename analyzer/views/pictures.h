// The pictures that a report can show: of a finding, or of one step on one rank.
#pragma once

#include <optional>

#include "analyzer/model/job.h"
#include "analyzer/views/picture.h"

namespace gradblame {

struct PictureChoice {
  std::optional<size_t> finding{};  // From 1. Without any choice, the first; if there is none, the first step.
  std::optional<uint64_t> step{};
  std::optional<int> rank{};
  bool every_op = false;
  std::string unfolded{};  // A glob over module paths.
};

// Throws std::invalid_argument, with what there is to choose from, if the choice is not in the job.
Picture picture_of(const Job& job, const Report& report, const PictureChoice& choice);

// That picture, and up to `most` in all in which one more module is unfolded. Box::unfolded leads to them.
std::vector<Picture> unfolding_pictures(const Job& job, const Report& report, const PictureChoice& choice, size_t most);

}  // namespace gradblame
