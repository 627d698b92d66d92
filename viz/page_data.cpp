#include "viz/page_data.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>

#include "analyzer/text/wording.h"
#include "analyzer/views/activity.h"
#include "analyzer/views/magnitudes.h"
#include "analyzer/views/pictures.h"
#include "analyzer/views/step_ledger.h"
#include "analyzer/views/timeline.h"
#include "viz/charts.h"
#include "viz/manual.h"
#include "viz/patch.h"
#include "viz/plain_text.h"
#include "viz/svg.h"
#include "viz/terminal.h"
#include "viz/text.h"
#include "viz/within_time.h"

namespace gradblame {
namespace {

using PageJson = nlohmann::json;

constexpr size_t kMostAlbums = 10, kMostPictures = 48, kMostPictureBytes = 2'000'000, kMostLossesSplit = 4;
constexpr size_t kMostCurves = 4;
constexpr std::chrono::seconds kFoldingTime{5}, kTimeForLayouts{10};

PageJson texts(const std::vector<std::string>& raw) {
  PageJson list = PageJson::array();
  for (const std::string& text : raw) list.push_back(printable(text));
  return list;
}

// Stacks are lists of numbers into `frames`, and those refer to `excerpts`, since most of them recur.
class Places {
 public:
  PageJson site(const Site& site) {
    PageJson stack = PageJson::array();
    for (const Frame& frame : site.stack) stack.push_back(number_of(frame));
    return stack;
  }

  PageJson evidence(const std::string& role, const std::string& label, const Site& place) {
    return {{"role", role}, {"label", printable(label)}, {"site", site(place)}};
  }
  PageJson evidence(const Evidence& each) { return evidence(name_of(each.role), each.label, each.site); }

  // Without torch's frames, and as a number into `sites`.
  size_t shared_site(const Site& whole) {
    std::vector<size_t> stack;
    for (const Frame& frame : whole.stack) {
      if (frame.origin != Origin::Torch) stack.push_back(number_of(frame));
    }
    const auto [known, is_new] = site_numbers_.try_emplace(stack, sites.size());
    if (is_new) sites.push_back(stack);
    return known->second;
  }

  PageJson frames = PageJson::array(), excerpts = PageJson::array(), sites = PageJson::array();

 private:
  using Key = std::tuple<uint32_t, uint32_t, uint32_t, uint32_t, std::string, std::string>;

  size_t number_of(const Frame& frame) {
    const Key key{frame.line, frame.column, frame.end_line, frame.end_column, frame.file, frame.function};
    const auto [known, is_new] = frame_numbers_.try_emplace({key, frame.module}, frames.size());
    if (!is_new) return known->second;
    frames.push_back({{"file", printable(frame.file)},
                      {"line", frame.line},
                      {"function", printable(frame.function)},
                      {"module", printable(frame.module)},
                      {"origin", name_of(frame.origin)},
                      {"package", printable(frame.package)},
                      {"changed", frame.source_changed},
                      {"excerpt", excerpt_of(key, frame)}});
    return known->second;
  }

  size_t excerpt_of(const Key& key, const Frame& frame) {
    const auto [known, is_new] = excerpt_numbers_.try_emplace(key, excerpts.size());
    if (!is_new) return known->second;
    PageJson lines = PageJson::array();
    for (const auto& [number, text] : frame.source) {
      const MarkedLine line = marked_line(frame, number);
      lines.push_back({number, line.before, line.marked, line.after});
    }
    excerpts.push_back(std::move(lines));
    return known->second;
  }

  std::map<std::pair<Key, std::string>, size_t> frame_numbers_;
  std::map<Key, size_t> excerpt_numbers_;
  std::map<std::vector<size_t>, size_t> site_numbers_;
};

PageJson finding_data(const Finding& finding, Places& places) {
  PageJson json = {{"kind", name_of(finding.kind)},
                   {"severity", name_of(finding.severity)},
                   {"about", manual_summary(name_of(finding.kind))},
                   {"message", printable(finding.message)},
                   {"context", printable(finding.context)},
                   {"cause", places.evidence(name_of(finding.cause.kind), finding.cause.label, finding.cause.site)},
                   {"remarks", texts(finding.remarks)},
                   {"fixes", texts(finding.fixes)},
                   {"parameters", PageJson::array()},
                   {"story", PageJson::array()},
                   {"trails", PageJson::array()}};
  if (finding.edit)
    json["edit"] = {{"heading", printable(heading_of(*finding.edit))}, {"lines", texts(lines_of(*finding.edit))}};
  for (const Evidence& each : finding.story) json["story"].push_back(places.evidence(each));
  for (const Trail& trail : finding.trails) {
    json["trails"].push_back({{"title", printable(trail.title)},
                              {"stations", texts(trail.stations)},
                              {"cutAfter", trail.cut_after ? PageJson(*trail.cut_after) : PageJson()}});
  }
  return json;
}

PageJson rank_data(const Report& report, Places& places) {
  std::map<std::tuple<std::string, uint64_t, uint64_t, uint64_t, size_t>, std::vector<const RankSummary*>> groups;
  for (const RankSummary& rank : report.ranks)
    groups[{name_of(rank.state), rank.steps, rank.backwards, rank.collectives, places.shared_site(rank.last_seen)}]
        .push_back(&rank);
  std::map<int, PageJson> rows;
  for (const auto& [key, members] : groups) {
    std::vector<int> numbers;
    std::set<std::string> hosts;
    for (const RankSummary* member : members) {
      numbers.push_back(member->rank);
      hosts.insert(member->host);
    }
    const auto& [state, steps, backwards, collectives, site] = key;
    rows[numbers[0]] = {{"ranks", rank_phrase(numbers)},
                        {"hosts", printable(listed({hosts.begin(), hosts.end()}, 3))},
                        {"state", state},
                        {"steps", steps},
                        {"backwards", backwards},
                        {"collectives", collectives},
                        {"site", site}};
  }
  PageJson list = PageJson::array();
  for (auto& [rank, row] : rows) list.push_back(std::move(row));
  return list;
}

PageJson report_data(const Report& report, Places& places) {
  PageJson data = {{"job", printable(report.job)},    {"torch", printable(report.torch_version)},
                   {"summary", summary_line(report)}, {"scope", scope_of(report)},
                   {"healthy", report.is_healthy()},  {"ranks", rank_data(report, places)}};
  data["about"] =
      texts({report.program, report.started_at, report.commit.empty() ? "" : "commit " + report.commit.substr(0, 12)});
  for (const char* list : {"findings", "notJudged", "albums", "parameters", "losses", "facts"})
    data[list] = PageJson::array();
  for (const Finding& each : report.findings) data["findings"].push_back(finding_data(each, places));
  for (const NotJudged& gap : report.not_judged) data["notJudged"].push_back(texts({gap.message, gap.remedy}));
  return data;
}

PageJson ledger_data(const StepLedger& ledger, Places& places) {
  PageJson rows = PageJson::array(), chain = PageJson::array();
  for (const StepLedger::Row& row : ledger.rows) {
    PageJson cells = PageJson::array();
    for (const StepLedger::Cell& cell : row.cells) cells.push_back({{"weight", cell.weight}, {"usual", cell.is_usual}});
    rows.push_back({{"ranks", row.ranks}, {"cells", std::move(cells)}});
  }
  for (const StepLedger::Link& link : ledger.chain)
    chain.push_back({{"factor", link.factor}, {"label", link.label}, {"site", places.shared_site(link.site)}});
  return {{"title", printable(ledger.title)},
          {"summary", ledger.summary},
          {"columns", ledger.columns},
          {"rows", std::move(rows)},
          {"chain", std::move(chain)}};
}

PageJson curve_data(const Job& job, const Report& report) {
  const auto spike = std::ranges::find(report.findings, FindingKind::GradientSpike, &Finding::kind);
  const std::optional<uint64_t> marked = spike != report.findings.end() ? std::optional(spike->step) : std::nullopt;
  PageJson shown = PageJson::array();
  for (const Curve& curve : std::span(job.curves()).first(std::min(job.curves().size(), kMostCurves)))
    shown.push_back({{"optimizer", printable(curve.optimizer)}, {"charts", charts_markup({{&curve}}, marked)}});
  return {{"shown", std::move(shown)}, {"count", job.curves().size()}};
}

class Views {
 public:
  Views(const Job& job, const Report& report, Places& places)
      : job_(job), report_(report), table_(job), places_(places) {}

  void add_to(PageJson& data) {
    data["albums"] = albums();
    data["curves"] = curve_data(job_, report_);
    data["timeline"] = timeline();
    add_parameters(data);
    for (const StepLedger& each : step_ledgers(job_, [](const std::string&) { return true; }))
      data["ledgers"].push_back(ledger_data(each, places_));
    for (size_t index = 0; index < report_.findings.size(); ++index)
      data["findings"][index]["parameters"] = entries_named(report_.findings[index].parameters);
  }

 private:
  std::vector<size_t> entries_named(const std::vector<std::string>& list) const {
    const std::set<std::string_view> names(list.begin(), list.end());
    std::vector<size_t> entries;
    for (size_t index = 0; index < table_.entries.size(); ++index) {
      if (names.contains(table_.entries[index].parameter().name)) entries.push_back(index);
    }
    return entries;
  }

  // One album for each finding, or for the first step if there is none. The first pictures are laid out first.
  PageJson albums() {
    if (graphviz_version().empty()) return PageJson::array();
    std::vector<std::vector<Picture>> albums;
    const size_t wanted = std::clamp<size_t>(report_.findings.size(), 1, kMostAlbums);
    const auto deadline = std::chrono::steady_clock::now() + kFoldingTime;
    for (size_t index = 0; index < wanted && (index == 0 || std::chrono::steady_clock::now() < deadline); ++index) {
      const PictureChoice choice{.finding = report_.findings.empty() ? std::nullopt : std::optional(index + 1)};
      albums.push_back(unfolding_pictures(job_, report_, choice, kMostPictures / wanted));
    }
    const size_t count = albums.size();
    std::vector<std::pair<size_t, const Picture*>> queue;
    for (size_t page = 0; page < kMostPictures; ++page) {
      for (size_t album = 0; album < count; ++album) {
        if (page < albums[album].size()) queue.emplace_back(album, &albums[album][page]);
      }
    }
    const std::vector<std::string> drawn = within_time(queue.size(), kTimeForLayouts, [&](size_t index) {
      return svg_element(*queue[index].second, lay_out(*queue[index].second).value());
    });
    PageJson json(count, PageJson::array());
    for (size_t index = 0, bytes = 0; index < queue.size(); ++index) {
      bytes += drawn[index].size();
      const bool is_kept = !drawn[index].empty() && bytes <= kMostPictureBytes;
      json[queue[index].first].push_back(is_kept ? picture(*queue[index].second, drawn[index]) : PageJson());
    }
    return json;
  }

  PageJson picture(const Picture& picture, const std::string& svg) {
    PageJson boxes = PageJson::array();
    for (const Box& box : picture.boxes) {
      const auto [site, is_new] = box_sites_.try_emplace(box.site.get());
      if (is_new) site->second = places_.shared_site(box.site ? *box.site : Site());
      boxes.push_back({site->second, printable(box.module), box.unfolded, !box.unfolds.empty()});
    }
    return {{"svg", svg},
            {"legend", legend_markup(picture)},
            {"boxes", std::move(boxes)},
            {"title", printable(picture.title)},
            {"where", printable(picture.subtitle)}};
  }

  PageJson timeline() {
    const Timeline timeline = timeline_of(job_, report_);
    PageJson columns = PageJson::array();
    for (const Timeline::Column& column : timeline.columns) {
      const Process& process = *job_.processes[column.process];
      std::map<StackId, size_t> sites;
      PageJson moments = PageJson::array();
      for (const Moment& moment : column.moments) {
        const auto [site, is_new] = sites.try_emplace(process.code.location(moment.stack));
        if (is_new) site->second = places_.shared_site(process.site(site->first));
        std::vector<uint32_t> entries;
        for (const ParameterId id : moment.parameters) entries.push_back(table_.entry_of[column.process][id]);
        std::erase(entries, kNone);
        moments.push_back({moment.kind, printable(moment.text), site->second, entries, moment.slot, moment.diverges});
      }
      columns.push_back(
          {{"ranks", rank_phrase(column.ranks)}, {"moments", std::move(moments)}, {"dropped", column.dropped}});
    }
    return {{"step", timeline.step},
            {"columns", std::move(columns)},
            {"others", timeline.other_ranks.empty() ? "" : rank_phrase(timeline.other_ranks)}};
  }

  PageJson loss(size_t index) {
    const ParameterTable::Loss& loss = table_.losses[index];
    const std::vector<uint32_t>& entry_of = table_.entry_of[job_.index_of(*loss.process)];
    PageJson terms = PageJson::array();
    for (const LossTerm& term : index < kMostLossesSplit ? terms_of(loss) : std::vector<LossTerm>()) {
      std::vector<uint32_t> entries;
      for (const ParameterId id : term.reaches) entries.push_back(entry_of[id]);
      terms.push_back(
          {{"label", printable(term.label)}, {"site", places_.shared_site(term.site)}, {"reaches", entries}});
    }
    return {{"label", printable(loss.label)},
            {"count", loss.count},
            {"terms", std::move(terms)},
            {"site", places_.shared_site(loss.process->site(loss.process->backwards[loss.backward].stack))}};
  }

  void add_parameters(PageJson& data) {
    const Activity activity = activity_of(job_, table_);
    data["activity"] = {{"lastStep", activity.last_step},
                        {"stepsPerColumn", activity.steps_per_column},
                        {"rows", activity.rows},
                        {"strips", activity.strips},
                        {"maps", activity.maps}};
    const Magnitudes magnitudes = magnitudes_of(job_, table_);
    data["magnitudes"] = {
        {"which", Magnitudes::kWhichGradient}, {"steps", magnitudes.steps}, {"rows", PageJson::array()}};
    for (const Magnitudes::Row& row : magnitudes.rows) data["magnitudes"]["rows"].push_back(row.cells);
    for (size_t index = 0; index < table_.entries.size(); ++index) {
      const ParameterTable::Entry& entry = table_.entries[index];
      data["parameters"].push_back({printable(entry.parameter().name), printable(entry.parameter().shape),
                                    entry.reached, entry.facts, activity.map_of[index]});
    }
    for (size_t index = 0; index < table_.losses.size(); ++index) data["losses"].push_back(loss(index));
    for (const Evidence& fact : table_.facts) data["facts"].push_back(places_.evidence(fact));
  }

  const Job& job_;
  const Report& report_;
  ParameterTable table_;
  Places& places_;
  std::map<const Site*, size_t> box_sites_;  // Valid while albums() runs.
};

std::string script_text(PageJson data, Places places) {
  data["frames"] = std::move(places.frames);
  data["excerpts"] = std::move(places.excerpts);
  data["sites"] = std::move(places.sites);
  const std::string json = data.dump(-1, ' ', false, PageJson::error_handler_t::replace);
  // Only "</" and "<!" mean anything to HTML in there, and the pictures are full of other "<".
  std::string safe;
  for (size_t at = 0; at < json.size(); ++at) {
    if (at > 0 && json[at - 1] == '<' && (json[at] == '/' || json[at] == '!')) {
      safe += json[at] == '/' ? "\\/" : "\\u0021";
    } else {
      safe += json[at];
    }
  }
  return safe;
}

}  // namespace

std::string page_data(const Job& job, const Report& report) {
  Places places;
  PageJson data = report_data(report, places);
  Views(job, report, places).add_to(data);
  return script_text(std::move(data), std::move(places));
}

std::string page_data_without_views(const Report& report) {
  Places places;
  PageJson data = report_data(report, places);
  return script_text(std::move(data), std::move(places));
}

}  // namespace gradblame
