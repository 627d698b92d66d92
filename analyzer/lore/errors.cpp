#include "analyzer/lore/errors.h"

#include <algorithm>
#include <array>

#include "analyzer/text/wording.h"

namespace gradblame {

bool tells_of(std::string_view message, TorchError error) {
  return !message.empty() &&
         std::ranges::any_of(phrases_of(error), [&](std::string_view phrase) { return contains(message, phrase); });
}

bool is_autograds_refusal(std::string_view message) {
  using enum TorchError;
  return std::ranges::any_of(std::array{InferenceTensor, WrittenLeaf, ProtectedView, CopiedGraph},
                             [&](TorchError error) { return tells_of(message, error); });
}

bool is_about_a_peer(std::string_view message) {
  return tells_of(message, TorchError::FromBackend) && !tells_of(message, TorchError::OutOfMemory) &&
         !tells_of(message, TorchError::BackendsOwn);
}

}  // namespace gradblame
