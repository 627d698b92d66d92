// How a trace names one build of a binary. The recorder and the resolver must spell it alike.
#pragma once

#include <sys/stat.h>

#include <span>
#include <string>

namespace gradblame::trace {

// `note` is the linker's build id. A binary without one is known by its size and time.
inline std::string build_id_of(std::span<const unsigned char> note, const char* path) {
  std::string id;
  for (const unsigned char byte : note) id.append({"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]});
  struct stat status {};
  if (!id.empty() || stat(path, &status) != 0) return id;
  return std::to_string(status.st_size) + "@" + std::to_string(status.st_mtim.tv_sec) + "." +
         std::to_string(status.st_mtim.tv_nsec);
}

}  // namespace gradblame::trace
