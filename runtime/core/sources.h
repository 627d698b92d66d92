// Embeds the source around each frame, so that a trace reads the same on any machine.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/core/session.h"

namespace gradblame::runtime {

class Sources {
 public:
  void embed(Session& session, const std::string& path, const trace::Frame& frame);

  // Files that were asked for and are not on disk, such as notebook cells, and a way to hand in their text.
  std::vector<std::string> missing() const;
  void provide(Session& session, const std::string& path, std::string_view text);

 private:
  struct File {
    std::vector<std::string> lines;
    std::vector<bool> embedded;
  };

  static File split(std::string_view text);
  static void embed_lines(Session& session, const std::string& path, File& file, size_t first, size_t last);

  std::unordered_map<std::string, File> files_;
};

}  // namespace gradblame::runtime
