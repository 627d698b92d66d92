// Finds the lines behind the addresses in a C++ program's trace. It opens the binaries and sources that the trace
// names.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "resolver/binary.h"
#include "resolver/excerpts.h"
#include "trace/reader.h"

namespace gradblame::resolver {

class Resolver {
 public:
  // `moved` are binaries that are no longer where the program ran them. They are matched by build id.
  explicit Resolver(const std::vector<std::string>& moved = {});

  // Adds what `lines` lacks, and keeps what it has. Returns why any of the program's own binaries was of no use.
  std::set<std::string> complete(const trace::Trace& trace, Lines& lines);

 private:
  struct Build {
    std::filesystem::path path{};
    PlacesByAddress places{};
  };

  const Build& look_up(const std::string& path, const std::string& build_id, const std::set<uint64_t>& addresses);

  std::map<std::string, Build> builds_;  // By build id, so that the ranks of a job share the work.
  std::set<std::string> given_builds_;   // Looked up again, as the copy that ran may have been stripped.
  Excerpts excerpts_;
};

}  // namespace gradblame::resolver
