#include "viz/ci/repository.h"

#include <cstdlib>

namespace gradblame {
namespace {

namespace fs = std::filesystem;

fs::path repository_here() {
  std::error_code ignored;
  const fs::path here = fs::current_path(ignored);
  if (fs::path found = repository_around(here); !found.empty()) return found;
  const char* workspace = std::getenv("GITHUB_WORKSPACE");
  return workspace != nullptr && *workspace != '\0' ? fs::weakly_canonical(workspace, ignored) : here;
}

fs::path below(const fs::path& root, const fs::path& path) {
  fs::path relative = root.empty() ? root : path.lexically_relative(root);
  return relative.empty() || *relative.begin() == ".." ? fs::path() : relative;
}

// For a run that was recorded in another checkout, or in a container.
fs::path longest_end_found_in(const fs::path& root, const fs::path& path) {
  std::error_code ignored;
  fs::path end, found;
  for (fs::path rest = path; rest.has_filename(); rest = rest.parent_path()) {
    end = end.empty() ? rest.filename() : rest.filename() / end;
    if (fs::is_regular_file(root / end, ignored)) found = end;
  }
  return found;
}

}  // namespace

fs::path repository_around(fs::path folder) {
  std::error_code ignored;
  for (; !fs::exists(folder / ".git", ignored); folder = folder.parent_path()) {
    if (folder == folder.parent_path()) return {};
  }
  return folder;
}

fs::path repository_path(const std::string& working_folder, const std::string& file) {
  std::error_code ignored;
  const fs::path root = repository_here(), path = (fs::path(working_folder) / file).lexically_normal();
  const bool is_here = fs::exists(path, ignored);
  fs::path relative = below(root, path);
  if (relative.empty() && is_here) relative = below(root, fs::canonical(path, ignored));
  if (relative.empty() && is_here) relative = below(repository_around(path.parent_path()), path);
  if (relative.empty()) relative = longest_end_found_in(root, path);
  return relative.empty() ? fs::path(file) : relative;
}

const Frame* anchor_of(const Finding& finding) {
  const Frame* anchor = finding.cause.site.user_frame();
  for (const Evidence& evidence : finding.story) {
    if (anchor == nullptr) anchor = evidence.site.user_frame();
  }
  return anchor != nullptr ? anchor : finding.cause.site.location();
}

}  // namespace gradblame
