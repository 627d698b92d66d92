#include "viz/html.h"

#include <map>

#include "viz/embedded.h"
#include "viz/formats.h"
#include "viz/plain_text.h"
#include "viz/text.h"

namespace gradblame {
namespace {

// Replaces each {{name}} with a value, or else with that file of viz/page/. What is put in is not searched again.
std::string filled(std::string_view form, const std::map<std::string, std::string>& values) {
  std::string page;
  for (size_t open = form.find("{{"); open != std::string_view::npos; open = form.find("{{")) {
    const size_t close = form.find("}}", open);
    const std::string name(form.substr(open + 2, close - open - 2));
    page += form.substr(0, open);
    page += values.contains(name) ? std::string_view(values.at(name)) : embedded_files().at("viz/page/" + name);
    form.remove_prefix(close + 2);
  }
  return page.append(form);
}

const bool kAdded = add_format(
    "html", [](const Job& job, const Report& report, const RenderOptions&) { return render_html(job, report); });

}  // namespace

std::string render_html(const Job& job, const Report& report) {
  return filled(embedded_files().at("viz/page/page.html"), {{"signature", std::string(kPageSignature)},
                                                            {"title", markup_escaped(printable(job.name))},
                                                            {"text", markup_escaped(render_text(report, false))}});
}

}  // namespace gradblame
