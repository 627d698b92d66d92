#include "runtime/core/source_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

// The C library's. conda keeps another <iconv.h> beside torch's headers, which renames them into a library of its own.
extern "C" {
using iconv_t = void*;
iconv_t iconv_open(const char* to, const char* from);
size_t iconv(iconv_t converter, char** input, size_t* input_left, char** output, size_t* output_left);
int iconv_close(iconv_t converter);
}

namespace gradblame::runtime {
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

// The encoding that a Python file names in a comment on its first two lines (PEP 263).
std::string declared_encoding(std::string_view text) {
  const std::string_view head = text.substr(0, text.find('\n', text.find('\n') + 1));
  const size_t word = std::min(head.find("coding:"), head.find("coding="));
  if (word == std::string_view::npos || head.rfind('#', word) == std::string_view::npos) return {};
  std::string_view name = head.substr(std::min(head.find_first_not_of(" \t", word + 7), head.size()));
  name = name.substr(0, name.find_first_of(" \t\r\n"));
  std::string encoding(name);
  if (encoding.starts_with("latin"))
    std::erase_if(encoding, [](char letter) { return letter == '-' || letter == '_'; });
  if (encoding.starts_with("euc") || encoding.starts_with("iso")) std::ranges::replace(encoding, '_', '-');
  return encoding;
}

std::string as_utf8(std::string text) {
  if (text.starts_with("\xEF\xBB\xBF")) return text.substr(3);
  const std::string encoding = declared_encoding(text);
  if (encoding.empty()) return text;
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1) return text;
  std::string converted(text.size() * 4, '\0');
  char *in = text.data(), *out = converted.data();
  size_t in_left = text.size(), out_left = converted.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  converted.resize(converted.size() - out_left);
  return in_left == 0 ? converted : text;
}

}  // namespace

std::string read_python_file(const std::string& path) { return as_utf8(read_bytes(path)); }

}  // namespace gradblame::runtime
