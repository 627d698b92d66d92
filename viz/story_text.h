// The output of `gradblame why`.
#pragma once

#include "analyzer/views/parameter_story.h"
#include "viz/screen.h"

namespace gradblame {

std::string render_stories(const ParameterStories& stories, const Screen& screen);
std::string render_stories_json(const ParameterStories& stories);

}  // namespace gradblame
