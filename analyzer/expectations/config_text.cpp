#include "analyzer/expectations/config_text.h"

#include <fmt/core.h>
#include <iconv.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <sstream>

namespace gradblame {
namespace {

// Windows PowerShell writes UTF-16 when output is sent to a file.
std::string from_utf16(std::string text, const std::filesystem::path& file) {
  std::string converted(text.size() * 2, '\0');
  char *in = text.data(), *out = converted.data();
  size_t in_left = text.size(), out_left = converted.size();
  if (iconv_t converter = iconv_open("UTF-8", "UTF-16"); reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left != 0) throw BadConfig(fmt::format("cannot read {} as UTF-16. Save it as UTF-8", file.string()));
  converted.resize(converted.size() - out_left);
  return converted;
}

}  // namespace

std::string read_config_text(const std::filesystem::path& file) {
  std::error_code ignored;
  if (std::filesystem::is_directory(file, ignored))
    throw BadConfig(fmt::format("{} is a folder. Name the configuration file in it", file.string()));
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw BadConfig(fmt::format("cannot read {}: {}", file.string(), std::strerror(errno)));
  std::ostringstream content;
  content << stream.rdbuf();
  std::string text = content.str();
  return text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") ? from_utf16(std::move(text), file) : text;
}

}  // namespace gradblame
