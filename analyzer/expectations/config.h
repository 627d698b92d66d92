// Finds and reads gradblame.toml, or [tool.gradblame] in pyproject.toml. Every function throws BadConfig.
#pragma once

#include <filesystem>
#include <string_view>

#include "analyzer/expectations/config_text.h"
#include "analyzer/expectations/expectations.h"

namespace gradblame {

class NoSection : public BadConfig {
 public:
  using BadConfig::BadConfig;
};

inline constexpr const char* kConfigName = "gradblame.toml";

// The nearest one in `folder` or above it, relative to `folder`; empty if there is none.
std::filesystem::path find_config(const std::filesystem::path& folder);

bool is_pyproject(const std::filesystem::path& file);

// Lists grow, and single values replace the earlier ones. `file` is empty for text from the command line.
void add_expectations(Expectations& expectations, std::string_view text, const std::string& file);

}  // namespace gradblame
