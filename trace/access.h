// A file that quotes source is no more readable than that source.
#pragma once

#include <sys/stat.h>

#include <filesystem>

namespace gradblame::trace {

inline constexpr mode_t kOwnerOnly = 0600, kAnyone = 0666;

// The widest mode for `copy`, whose group is `group`, that lets nobody read it who cannot read `source`.
// A folder that holds both hides both. Packages are public, also where a private home holds them.
inline mode_t mode_for_quoting(const std::filesystem::path& source, const std::filesystem::path& copy, gid_t group) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(source, error);
  if (error) return kOwnerOnly;
  const std::string copy_path = std::filesystem::weakly_canonical(copy, error).string();
  const bool is_package = real.native().find("-packages/") != std::string::npos;
  mode_t mode = kAnyone;
  for (auto part = real; part.has_relative_path() && !copy_path.starts_with(part.string() + "/");
       part = part.parent_path()) {
    struct stat status {};
    if (stat(part.c_str(), &status) != 0) return kOwnerOnly;
    const mode_t others = part == real ? S_IROTH : S_IXOTH, members = others << 3;
    const bool admits_members = (status.st_mode & members) != 0;
    const bool admits_all = admits_members && (status.st_mode & others) != 0;
    if (!admits_all) mode &= admits_members && status.st_gid == group ? ~mode_t{S_IRWXO} : kOwnerOnly;
    if (is_package) break;
  }
  return mode;
}

}  // namespace gradblame::trace
