// Redirects calls to an exported function by rewriting the linkage-table slots that they go through. Unlike
// interposition this does not depend on link order, and it works after the libraries were loaded.
#pragma once

#include <string_view>
#include <vector>

namespace gradblame::runtime {

struct SymbolPatch {
  // The rest, which spells the parameter types, differs between versions of torch. A C name must match whole.
  std::string_view mangled_prefix;
  void* replacement;
  void** original;  // Set before any slot changes; stays null if no loaded object calls the function.
  bool spares_torch = false;
  bool is_virtual = false;

  // Leaves the calls alone that torch's own libraries and the recorder make.
  SymbolPatch only_from_program() const { return {mangled_prefix, replacement, original, true, is_virtual}; }
  SymbolPatch also_in_vtables() const { return {mangled_prefix, replacement, original, spares_torch, true}; }
};

template <class Function>
SymbolPatch redirect(std::string_view mangled_prefix, Function* replacement, Function*& original) {
  return {mangled_prefix, reinterpret_cast<void*>(replacement), reinterpret_cast<void**>(&original)};
}

// Patches every loaded object. It may be called again after more were loaded.
void apply_patches(const std::vector<SymbolPatch>& patches);
void remove_patches();

// Applies the patches so far to what was loaded since. Cheap if nothing was.
void patch_new_objects();

}  // namespace gradblame::runtime
