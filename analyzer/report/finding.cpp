#include "analyzer/report/finding.h"

#include <algorithm>

namespace gradblame {

const Frame* Site::location() const {
  const auto found =
      std::find_if(stack.begin(), stack.end(), [](const Frame& frame) { return frame.origin != Origin::Torch; });
  return found == stack.end() ? nullptr : &*found;
}

const Frame* Site::user_frame() const {
  const auto found =
      std::find_if(stack.begin(), stack.end(), [](const Frame& frame) { return frame.origin == Origin::User; });
  return found == stack.end() ? nullptr : &*found;
}

std::string Site::brief() const {
  const Frame* frame = user_frame() != nullptr ? user_frame() : location();
  if (frame == nullptr) return "an unknown line";
  return frame->line == 0 ? frame->function : frame->file + ":" + std::to_string(frame->line);
}

}  // namespace gradblame
