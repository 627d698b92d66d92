#include "analyzer/lore/files.h"

#include <algorithm>
#include <array>

#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

bool lies_in_system(std::string_view path) {
  return path.starts_with("/usr/include/") || path.starts_with("/usr/local/include/") || path.starts_with("/usr/lib") ||
         path.starts_with("/lib/") || path.starts_with("/lib64/");
}

}  // namespace

std::string_view package_path(std::string_view path) {
  constexpr std::string_view kMarker = "-packages/";
  const size_t marker = path.rfind(kMarker);
  const bool is_marker = marker != std::string_view::npos &&
                         (path.substr(0, marker).ends_with("/site") || path.substr(0, marker).ends_with("/dist"));
  return is_marker ? path.substr(marker + kMarker.size()) : std::string_view();
}

std::string_view package_of(std::string_view path) {
  const std::string_view in_package = package_path(path);
  return in_package.substr(0, in_package.find_first_of("/."));
}

bool is_generated(std::string_view path) {
  return path.starts_with("<frozen") || path.starts_with("<eval_with_key") || contains(path, "/torchinductor_");
}

bool is_downloaded(const std::filesystem::path& file) {
  std::string parent;
  for (const std::filesystem::path& part : file.parent_path()) {
    const std::string name = part.string();
    if (is_one_of(name, {".cache", "transformers_modules", "diffusers_modules", "datasets_modules"}) ||
        name.starts_with("models--") || (name == "hub" && parent.ends_with("torch")))
      return true;
    parent = name;
  }
  return false;
}

bool is_torch_or_system_binary(std::string_view path) {
  constexpr std::array kNames = {"libtorch.",  "libtorch_cpu.", "libtorch_cuda", "libtorch_hip.", "libtorch_xpu.",
                                 "libc10",     "libc.so",       "libc-",         "libstdc++",     "libgcc_s",
                                 "libpthread", "libgomp",       "libomp",        "libiomp",       "ld-linux",
                                 "libasan.",   "libtsan."};
  const std::string_view name = file_name_of(path);
  return std::any_of(kNames.begin(), kNames.end(), [&](const char* start) { return name.starts_with(start); });
}

Origin origin_of_source(std::string_view file) {
  constexpr std::array kTorchFolders = {"/torch/csrc/",
                                        "/torch/headeronly/",
                                        "/torch/include/",
                                        "/include/ATen/",
                                        "/include/c10/",
                                        "/include/c++/",
                                        "/include/gradblame/annotations.h"};
  if (std::any_of(kTorchFolders.begin(), kTorchFolders.end(), [&](const char* part) { return contains(file, part); }))
    return Origin::Torch;
  return lies_in_system(file) ? Origin::Library : Origin::User;
}

Origin origin_of_symbol(std::string_view binary, std::string_view function) {
  constexpr std::array kNamespaces = {"at::", "c10::", "c10d::", "torch::", "std::", "__gnu_cxx::", "gradblame::"};
  const bool is_torch = std::any_of(kNamespaces.begin(), kNamespaces.end(),
                                    [&](const char* start) { return function.starts_with(start); });
  if (is_torch || function == "_start" || is_torch_or_system_binary(binary)) return Origin::Torch;
  return lies_in_system(binary) ? Origin::Library : Origin::User;
}

}  // namespace gradblame
