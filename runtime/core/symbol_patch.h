// Redirects calls to an exported function by rewriting the linkage-table slots that they go through. Unlike
// interposition this does not depend on link order, and it works after the libraries were loaded.
#pragma once

#include <string_view>
#include <typeinfo>
#include <vector>

namespace gradblame::runtime {

struct SymbolPatch {
  // A C function's name, or a C++ function's mangled name up to its parameters, whose spelling differs between ABIs.
  std::string_view name;
  // Only a function with these parameters is redirected, so one that a new torch has changed is left alone.
  const std::type_info* signature;
  void* replacement;
  // Set before any slot changes. It stays null if no loaded object calls the function, or a slot cannot be written.
  void** original;
  bool spares_torch = false;
  bool is_virtual = false;

  // Leaves the calls alone that torch's own libraries and the recorder make.
  SymbolPatch only_from_program() const { return {name, signature, replacement, original, true, is_virtual}; }
  SymbolPatch also_in_vtables() const { return {name, signature, replacement, original, spares_torch, true}; }
};

// A method's replacement takes the object's address first.
template <class Function>
SymbolPatch redirect(std::string_view name, Function* replacement, Function*& original) {
  return {name, &typeid(Function), reinterpret_cast<void*>(replacement), reinterpret_cast<void**>(&original)};
}

// Patches every loaded object. It may be called again after more were loaded.
void apply_patches(const std::vector<SymbolPatch>& patches);
void remove_patches();

// Applies the patches so far to what was loaded since. Cheap if nothing was.
void patch_new_objects();

}  // namespace gradblame::runtime
