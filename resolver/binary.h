// Reads a binary's symbols and debug information with libdw.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "analyzer/stacks/lines.h"

struct Dwfl;
struct Dwfl_Module;

namespace gradblame::resolver {

using PlacesByAddress = std::map<uint64_t, std::vector<Place>>;

class Binary {
 public:
  // Throws std::runtime_error, with the reason, for what is no binary.
  explicit Binary(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::string build_id() const;  // As the recorder spells it.

  // Fills in the addresses that have no places yet. Each makes one pass, however many addresses there are.
  void add_lines(PlacesByAddress& places) const;
  void add_symbols(PlacesByAddress& places) const;

 private:
  std::filesystem::path path_;
  std::unique_ptr<Dwfl, void (*)(Dwfl*)> session_;
  Dwfl_Module* module_ = nullptr;
};

}  // namespace gradblame::resolver
