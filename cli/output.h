// Where the commands' text goes.
#pragma once

#include <sys/types.h>

#include <cstdio>
#include <filesystem>
#include <string_view>
#include <vector>

#include "viz/screen.h"

namespace gradblame::cli {

Screen screen_of(std::FILE* stream);

// Throws if standard output does not take it. Nothing depends on standard error.
void print(std::FILE* stream, std::string_view text);

// One line on standard error, after "gradblame: ".
void say(std::string_view message);

std::string format_by_ending(std::string_view file, const std::vector<std::string>& formats);  // Or "text".

// Replaces the file only once the new text is whole. Throws with the path and the reason.
void write_file(const std::filesystem::path& path, std::string_view text, mode_t mode = 0666);

}  // namespace gradblame::cli
