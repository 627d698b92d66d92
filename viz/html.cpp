#include "viz/html.h"

#include <map>

#include "viz/embedded.h"
#include "viz/formats.h"
#include "viz/page_data.h"
#include "viz/plain_text.h"
#include "viz/text.h"
#include "viz/within_time.h"

namespace gradblame {
namespace {

constexpr std::chrono::seconds kTimeForViews{60};

// Replaces each {{name}} with a value, or else with that file of viz/page/. Only an HTML file is searched again.
std::string filled(std::string_view form, const std::map<std::string, std::string>& values) {
  std::string page;
  for (size_t open = form.find("{{"); open != std::string_view::npos; open = form.find("{{")) {
    const size_t close = form.find("}}", open);
    const std::string name(form.substr(open + 2, close - open - 2));
    page += form.substr(0, open);
    const std::string_view part =
        values.contains(name) ? std::string_view(values.at(name)) : embedded_files().at("viz/page/" + name);
    page += name.ends_with(".html") ? filled(part, values) : std::string(part);
    form.remove_prefix(close + 2);
  }
  return page.append(form);
}

const bool kHtmlAdded = add_format(
    "html", [](const Job& job, const Report& report, const RenderOptions&) { return render_html(job, report); });

}  // namespace

std::string render_html(const Job& job, const Report& report) {
  // The views expand steps again. If they run out of time or memory, the findings are still worth a page.
  std::string data = within_time(1, kTimeForViews, [&](size_t) { return page_data(job, report); })[0];
  if (data.empty()) data = page_data_without_views(report);
  return filled_page("page.html", {{"title", markup_escaped(printable(job.name))},
                                   {"data", data},
                                   {"text", markup_escaped(render_text(report, Screen{}))}});
}

std::string filled_page(const std::string& file, std::map<std::string, std::string> values) {
  values["signature"] = kPageSignature;
  return filled("{{" + file + "}}", values);
}

}  // namespace gradblame
