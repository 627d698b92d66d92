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

bool Site::is_on_line_of(const Site& other) const {
  const Frame *own = location(), *theirs = other.location();
  if (own == nullptr || theirs == nullptr) return own == theirs;
  const auto base_name = [](const std::string& path) { return path.substr(path.rfind('/') + 1); };
  return own->line == theirs->line && base_name(own->file) == base_name(theirs->file) &&
         (own->line != 0 || own->function == theirs->function);
}

std::string Site::brief() const {
  const Frame* frame = user_frame() != nullptr ? user_frame() : location();
  if (frame == nullptr) return "an unknown line";
  return frame->line == 0 ? frame->function : frame->file + ":" + std::to_string(frame->line);
}

}  // namespace gradblame
