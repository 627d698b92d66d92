// Phrases that findings and reports share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gradblame {

std::string counted(uint64_t count, std::string_view noun);  // "1 step", "20 steps"
std::string figure(double number);                           // Three digits: "0.903", "203", "4.0", "1.25e-07", "NaN"
std::string join(const std::vector<std::string>& parts, std::string_view separator);
std::string listed(std::vector<std::string> parts, size_t most = 4);  // "a, b and 3 more"
std::string rank_phrase(std::vector<int> ranks);                      // "rank 1", "ranks 0-6, 9"

// Folds names by module: "decoder.*" if they are all that there are below it, "layers.{0-11}.gate.*".
class NameFolder {
 public:
  explicit NameFolder(std::vector<std::string> all_names);
  std::vector<std::string> fold(const std::vector<std::string>& names) const;

 private:
  std::vector<std::string> sorted_;
};

inline std::vector<std::string> fold_names(const std::vector<std::string>& names, std::vector<std::string> all_names) {
  return NameFolder(std::move(all_names)).fold(names);
}

// The names, joined by module until at most so many are left, or only their first parts: "layers.3.*".
struct Layer {
  std::string name;
  std::vector<size_t> members;
};
std::vector<Layer> layers_of(const std::vector<std::string>& names, size_t most);

// Less the modules that all of them begin with, which are returned: "base_model.model.". A number keeps its list.
std::string drop_shared_modules(std::vector<std::string>& names);

inline std::string_view file_name_of(std::string_view path) { return path.substr(path.rfind('/') + 1); }
std::string short_path(std::string_view path);          // A module's; less its middle if it is very deep.
std::string_view short_op_name(std::string_view name);  // "aten::add_" gives "add_"
// Each keeps its ending, which is one of the letters `ends`, or CR LF.
std::vector<std::string> split_lines(std::string_view text, std::string_view ends);
std::vector<std::string_view> words_of(std::string_view text);  // Separated by single spaces.
std::string_view without_ending(std::string_view line);
std::string first_sentence(std::string_view message);
bool contains(std::string_view text, std::string_view part);
bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words);
bool mentions(std::string_view text, std::string_view word);  // As a whole identifier.

}  // namespace gradblame
