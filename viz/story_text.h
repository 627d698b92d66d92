// The output of `gradblame why`.
#pragma once

#include "analyzer/views/parameter_story.h"

namespace gradblame {

std::string render_stories(const ParameterStories& stories, bool colour);

}  // namespace gradblame
