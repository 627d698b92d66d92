// Redirects calls to an exported function by rewriting the linkage-table slots that they go through. Unlike
// interposition this does not depend on link order, and it works after the libraries were loaded.
#pragma once

#include <string_view>
#include <vector>

namespace gradblame::runtime {

struct SymbolPatch {
  std::string_view mangled_prefix;  // The rest, which spells the parameter types, differs between versions of torch.
  void* replacement;
  void** original;  // Set before any slot changes; stays null if no loaded object calls the function.
};

template <class Function>
SymbolPatch redirect(std::string_view mangled_prefix, Function* replacement, Function*& original) {
  return {mangled_prefix, reinterpret_cast<void*>(replacement), reinterpret_cast<void**>(&original)};
}

// Patches every loaded object. It may be called again after more were loaded.
void apply_patches(const std::vector<SymbolPatch>& patches);
void remove_patches();

}  // namespace gradblame::runtime
