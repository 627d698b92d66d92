#include "trace/source_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "trace/codec.h"
#include "trace/encoding.h"

namespace gradblame::trace {
namespace {

constexpr off_t kMaxSourceBytes = 4 << 20;

std::string read_bytes(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > kMaxSourceBytes) return {};
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return {};
  std::string text(static_cast<size_t>(status.st_size), '\0');
  text.resize(static_cast<size_t>(std::max<ssize_t>(read(descriptor, text.data(), text.size()), 0)));
  close(descriptor);
  return text;
}

std::string as_utf8(const std::string& text) {
  if (text.starts_with("\xEF\xBB\xBF")) return text.substr(3);
  return recode(text, encoding_of_python(text), "UTF-8").value_or(text);
}

}  // namespace

SourceFile read_source_file(const std::string& path) {
  const std::string bytes = read_bytes(path);
  return {as_utf8(bytes), checksum(bytes)};
}

}  // namespace gradblame::trace
