#include "analyzer/lore/downloads.h"

#include "analyzer/text/wording.h"

namespace gradblame {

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

}  // namespace gradblame
