#include "resolver/binary.h"

#include <dwarf.h>
#include <elfutils/libdwfl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <stdexcept>

#include "analyzer/lore/files.h"
#include "resolver/names.h"
#include "trace/build_id.h"

namespace gradblame::resolver {
namespace {

constexpr int kDeepestNesting = 1000;

const Dwfl_Callbacks kCallbacks = {.find_elf = dwfl_build_id_find_elf,
                                   .find_debuginfo = dwfl_standard_find_debuginfo,
                                   .section_address = dwfl_offline_section_address,
                                   .debuginfo_path = nullptr};

uint32_t number_of(Dwarf_Die& die, unsigned name) {
  Dwarf_Attribute attribute;
  Dwarf_Word value = 0;
  dwarf_formudata(dwarf_attr_integrate(&die, name, &attribute), &value);
  return static_cast<uint32_t>(value);
}

const char* text_of(Dwarf_Die& die, unsigned name) {
  Dwarf_Attribute attribute;
  return dwarf_formstring(dwarf_attr_integrate(&die, name, &attribute));
}

std::string function_name(Dwarf_Die& die) {
  if (const char* mangled = text_of(die, DW_AT_linkage_name)) return plain_function_name(mangled);
  const char* name = text_of(die, DW_AT_name);
  return name == nullptr ? "" : std::strcmp(name, "operator()") == 0 ? "lambda" : plain_function_name(name);
}

// One compilation unit. libdw's own search walks all of it for each address, and LibTorch's headers make it huge.
class Unit {
 public:
  Unit(Dwarf_Die unit, Dwarf_Die contents, Dwarf_Addr bias, PlacesByAddress& places)
      : unit_(unit), contents_(contents), bias_(bias), places_(places) {}

  void resolve() {
    if (addresses_in(unit_).empty()) return;
    walk(contents_, {}, 0);
    for (auto& [address, functions] : functions_) places_[address] = describe(address, functions);
  }

 private:
  std::set<uint64_t> addresses_in(Dwarf_Die& die) const {
    std::set<uint64_t> found;
    Dwarf_Addr base = 0, begin = 0, end = 0;
    for (ptrdiff_t next = 0; (next = dwarf_ranges(&die, next, &base, &begin, &end)) > 0;) {
      if (begin == 0) continue;  // The linker dropped this copy of an inline function.
      for (auto at = places_.lower_bound(begin + bias_); at != places_.end() && at->first < end + bias_; ++at) {
        if (at->second.empty()) found.insert(at->first);
      }
    }
    return found;
  }

  // `inside` has the addresses that lie in the function or inlined call around `parent`'s children.
  void walk(Dwarf_Die& parent, const std::set<uint64_t>& inside, int depth) {
    Dwarf_Die die;
    if (depth > kDeepestNesting || dwarf_child(&parent, &die) != 0) return;
    do {
      const int tag = dwarf_tag(&die);
      if (tag != DW_TAG_subprogram && tag != DW_TAG_inlined_subroutine) {
        walk(die, inside, depth + 1);
      } else if (tag == DW_TAG_subprogram || !inside.empty()) {
        std::set<uint64_t> own = addresses_in(die);
        if (tag == DW_TAG_inlined_subroutine) std::erase_if(own, [&](uint64_t each) { return !inside.contains(each); });
        for (const uint64_t address : own) {
          if (tag == DW_TAG_subprogram) functions_[address].clear();
          if (functions_[address].size() < Lines::kMostInlined) functions_[address].push_back(die);
        }
        walk(die, own, depth + 1);
      }
    } while (dwarf_siblingof(&die, &die) == 0);
  }

  std::string full_path(const char* file) {
    const char* folder = text_of(unit_, DW_AT_comp_dir);
    if (file == nullptr) return {};
    return (std::filesystem::path(folder != nullptr ? folder : "") / file).lexically_normal().string();
  }

  // A function's line is where it calls the next inlined one; the innermost's comes from the line table.
  std::vector<Place> describe(uint64_t address, std::vector<Dwarf_Die>& functions) {
    Dwarf_Files* files = nullptr;
    dwarf_getsrcfiles(&unit_, &files, nullptr);
    std::vector<Place> places;
    for (size_t depth = 0; depth < functions.size(); ++depth) {
      Place& place = places.emplace_back(Place{.function = function_name(functions[depth]),
                                               .function_line = number_of(functions[depth], DW_AT_decl_line)});
      if (depth + 1 < functions.size()) {
        Dwarf_Die& call = functions[depth + 1];
        place.file = full_path(dwarf_filesrc(files, number_of(call, DW_AT_call_file), nullptr, nullptr));
        place.line = number_of(call, DW_AT_call_line);
        place.column = number_of(call, DW_AT_call_column);
      } else if (Dwarf_Line* row = dwarf_getsrc_die(&unit_, address - bias_)) {
        int line = 0, column = 0;
        dwarf_lineno(row, &line);
        dwarf_linecol(row, &column);
        place.file = full_path(dwarf_linesrc(row, nullptr, nullptr));
        place.line = line;
        place.column = column;
      }
      place.origin = origin_of_source(place.file);
    }
    return places;
  }

  Dwarf_Die unit_, contents_;
  Dwarf_Addr bias_;
  PlacesByAddress& places_;
  std::map<uint64_t, std::vector<Dwarf_Die>> functions_;  // Outermost first.
};

}  // namespace

Binary::Binary(std::filesystem::path path) : path_(std::move(path)), session_(dwfl_begin(&kCallbacks), dwfl_end) {
  unsetenv("DEBUGINFOD_URLS");  // Or libdw would send build ids to a server, and wait for it.
  std::error_code error;
  if (!std::filesystem::is_regular_file(path_, error)) throw std::runtime_error("there is no such file");
  module_ = dwfl_report_elf(session_.get(), path_.c_str(), path_.c_str(), -1, 0, true);
  if (module_ == nullptr) throw std::runtime_error(dwfl_errmsg(-1));
  dwfl_report_end(session_.get(), nullptr, nullptr);
}

std::string Binary::build_id() const {
  const unsigned char* bytes = nullptr;
  GElf_Addr address = 0;
  dwfl_module_getelf(module_, &address);
  const int size = dwfl_module_build_id(module_, &bytes, &address);
  return trace::build_id_of({bytes, static_cast<size_t>(std::max(size, 0))}, path_.c_str());
}

void Binary::add_lines(PlacesByAddress& places) const {
  Dwarf_Addr bias = 0;
  Dwarf* debug = dwfl_module_getdwarf(module_, &bias);
  Dwarf_Die unit, split;
  uint8_t type = 0;
  for (Dwarf_CU* next = nullptr; dwarf_get_units(debug, next, &next, nullptr, &type, &unit, &split) == 0;) {
    if (type == DW_UT_compile || (type == DW_UT_skeleton && split.addr != nullptr))
      Unit(unit, type == DW_UT_compile ? unit : split, bias, places).resolve();
  }
}

void Binary::add_symbols(PlacesByAddress& places) const {
  const auto describe = [&](std::string function) {
    const Origin origin = origin_of_symbol(path_.string(), function);
    return std::vector<Place>{{.file = path_.string(), .function = std::move(function), .origin = origin}};
  };
  for (int index = 0, count = dwfl_module_getsymtab(module_); index < count; ++index) {
    GElf_Sym symbol;
    GElf_Addr begin = 0;
    const char* name = dwfl_module_getsym_info(module_, index, &symbol, &begin, nullptr, nullptr, nullptr);
    if (name == nullptr || GELF_ST_TYPE(symbol.st_info) != STT_FUNC) continue;
    for (auto at = places.lower_bound(begin); at != places.end() && at->first < begin + symbol.st_size; ++at) {
      if (at->second.empty()) at->second = describe(plain_function_name(name));
    }
  }
  for (auto& [address, found] : places) {
    if (found.empty()) found = describe(address_name(path_.string(), address));
  }
}

}  // namespace gradblame::resolver
