#include "resolver/resolver.h"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "analyzer/lore/files.h"

namespace gradblame::resolver {
namespace {

// By the binary's path and build id.
std::map<std::pair<std::string, std::string>, std::set<uint64_t>> unresolved_in(const trace::Trace& trace,
                                                                                const Lines& lines,
                                                                                const std::set<std::string>& again) {
  std::map<std::pair<std::string, std::string>, std::set<uint64_t>> found;
  for (trace::FrameId id = 1; id < trace.frame_count(); ++id) {
    const trace::Frame& frame = trace.frame(id);
    const std::string build_id(trace.text(frame.function));
    if (frame.address != 0 && (again.contains(build_id) || !lines.places.contains({build_id, frame.address})))
      found[{std::string(trace.text(frame.file)), build_id}].insert(frame.address);
  }
  return found;
}

}  // namespace

Resolver::Resolver(const std::vector<std::string>& moved) {
  for (const std::string& path : moved) {
    try {
      builds_[*given_builds_.insert(Binary(path).build_id()).first].path = std::filesystem::absolute(path);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(fmt::format("cannot read the binary {}: {}", path, error.what()));
    }
  }
}

const Resolver::Build& Resolver::look_up(const std::string& path, const std::string& build_id,
                                         const std::set<uint64_t>& addresses) {
  Build& build = builds_[build_id];
  PlacesByAddress found;
  for (const uint64_t address : addresses) {
    if (!build.places.contains(address)) found[address];
  }
  if (found.empty()) return build;
  const Binary binary(build.path.empty() ? std::filesystem::path(path) : build.path);
  if (build_id.empty() || binary.build_id() != build_id) throw std::runtime_error("it was rebuilt since the run");
  if (!is_torch_or_system_binary(path)) binary.add_lines(found);
  binary.add_symbols(found);
  build.path = binary.path();
  build.places.merge(found);
  return build;
}

std::set<std::string> Resolver::complete(const trace::Trace& trace, Lines& lines) {
  const bool wants_source = trace.property("source") != "no";
  std::set<std::string> failures;
  for (const auto& [binary, addresses] : unresolved_in(trace, lines, given_builds_)) {
    const auto& [path, build_id] = binary;
    try {
      const Build& build = look_up(path, build_id, addresses);
      lines.problems.erase(path);
      for (const uint64_t address : addresses) {
        for (Place& place : lines.places[{build_id, address}] = build.places.at(address)) {
          if (wants_source) excerpts_.add(place, build.path, lines);
          if (place.file == build.path && place.origin != Origin::Torch) {
            lines.problems[place.file] = fmt::format(
                "Only functions are named, as {} has no debug information here: compile it with -g, and do not strip "
                "it.",
                build.path.filename().string());
          }
        }
      }
    } catch (const std::runtime_error& error) {
      lines.problems[path] = fmt::format(
          "No lines can be read from {}: {}. Run the program again, or give `gradblame resolve --binary` the build "
          "that ran.",
          path, error.what());
      if (!is_torch_or_system_binary(path)) failures.insert(lines.problems[path]);
    }
  }
  return failures;
}

}  // namespace gradblame::resolver
