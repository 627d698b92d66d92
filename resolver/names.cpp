#include "resolver/names.h"

#include <cxxabi.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <memory>

#include "analyzer/text/wording.h"

namespace gradblame::resolver {
namespace {

std::string demangled(const char* symbol) {
  // A plain name such as "f" would be read as a type's.
  const std::unique_ptr<char, void (*)(void*)> name(
      std::string_view(symbol).starts_with("_Z") ? abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr) : nullptr,
      std::free);
  return name ? name.get() : symbol;
}

// The length of the operator's sign that starts `text`, whose brackets do not nest.
size_t operator_sign(std::string_view text) {
  if (text.starts_with("()") || text.starts_with("[]")) return 2;
  return std::min(text.find_first_not_of("<>=+-*/!&|^%~,"), text.size());
}

bool starts_with_word(std::string_view text, std::string_view word) {
  return text.starts_with(word) && (text.size() == word.size() || !is_name_part(text[word.size()]));
}

bool ends_with_word(std::string_view text, std::string_view word) {
  return text.ends_with(word) && (text.size() == word.size() || !is_name_part(text[text.size() - word.size() - 1]));
}

}  // namespace

bool is_name_part(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

std::string plain_function_name(const char* symbol) {
  constexpr std::string_view kConst = " const";
  const std::string full = demangled(symbol);
  std::string name;
  int depth = 0;
  for (size_t at = 0; at < full.size(); ++at) {
    const std::string_view rest = std::string_view(full).substr(at);
    if (const size_t sign = depth == 0 && ends_with_word(name, "operator") ? operator_sign(rest) : 0; sign > 0) {
      name += rest.substr(0, sign);
      at += sign - 1;
    } else if (contains("<([{", rest.substr(0, 1))) {
      if (depth++ == 0 && rest.starts_with("{lambda")) name += "lambda";
    } else if (contains(">)]}", rest.substr(0, 1))) {
      depth = std::max(depth - 1, 0);
    } else if (depth == 0 && starts_with_word(rest, kConst)) {
      at += kConst.size() - 1;
    } else if (depth == 0 && !(rest[0] == ':' && (name.empty() || name.ends_with(' ') || name.ends_with("::")))) {
      name += rest[0];
    }
  }
  name.erase(name.find_last_not_of(" &") + 1);
  if (name.ends_with("lambda::operator()")) name.erase(name.rfind("::"));
  return name.substr(name.rfind(' ', name.rfind("operator ")) + 1);
}

}  // namespace gradblame::resolver
