// Where the commands' text goes.
#pragma once

#include <cstdio>
#include <filesystem>
#include <string_view>

namespace gradblame::cli {

bool wants_colour(std::FILE* stream);
void print(std::FILE* stream, std::string_view text);

// One line on standard error, after "gradblame: ".
void say(std::string_view message);

// Replaces the file only once the new text is whole. Throws with the path and the reason.
void write_file(const std::filesystem::path& path, std::string_view text);

}  // namespace gradblame::cli
