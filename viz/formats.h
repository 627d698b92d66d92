// The formats of a report. Each is one file, which adds itself here; none judges anything.
#pragma once

#include <string>
#include <vector>

#include "analyzer/model/job.h"
#include "analyzer/report/finding.h"
#include "analyzer/views/pictures.h"
#include "viz/screen.h"

namespace gradblame {

struct RenderOptions {
  Screen screen{};
  PictureChoice picture{};  // For DOT and SVG.
};

using Renderer = std::string (*)(const Job&, const Report&, const RenderOptions&);

bool add_format(const std::string& name, Renderer renderer);
std::vector<std::string> format_names();
std::string render(const std::string& format, const Job& job, const Report& report, const RenderOptions& options = {});

}  // namespace gradblame
