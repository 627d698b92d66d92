// A file that is written from inside somebody else's program, which may close any descriptor and reuse its number.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace gradblame::trace {

// Failures throw std::system_error.
class OwnFile {
 public:
  // `flags` say what happens if the file exists: O_EXCL or O_TRUNC.
  OwnFile(std::string path, int flags, mode_t mode);
  ~OwnFile();
  OwnFile(const OwnFile&) = delete;
  OwnFile& operator=(const OwnFile&) = delete;

  const std::string& path() const { return path_; }

  // Opens the file again if the last descriptor is no longer its own. Good for one call.
  int descriptor();

  void write_at(std::string_view bytes, uint64_t offset);
  void move_to(const std::string& path);

 private:
  struct Identity {
    uint64_t device = 0, inode = 0;
    bool is_linked = false;

    bool is_same_file(const Identity& other) const { return device == other.device && inode == other.inode; }
  };

  static Identity identity_of(int descriptor, const char* path = "");
  bool is_ours(const Identity& found) const;

  std::string path_;
  int descriptor_;
  Identity identity_;
};

[[noreturn]] void fail(int error, const std::string& what);

}  // namespace gradblame::trace
