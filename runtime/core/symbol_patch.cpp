#include "runtime/core/symbol_patch.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <span>
#include <string>

namespace gradblame::runtime {
namespace {

#if defined(__x86_64__)
constexpr uint32_t kJumpSlot = R_X86_64_JUMP_SLOT, kDataSlot = R_X86_64_GLOB_DAT;
#elif defined(__aarch64__)
constexpr uint32_t kJumpSlot = R_AARCH64_JUMP_SLOT, kDataSlot = R_AARCH64_GLOB_DAT;
#else
#error "gradblame's recorder supports x86-64 and AArch64"
#endif

struct LoadedObject {
  std::string path;
  uintptr_t base = 0;
  const ElfW(Dyn) * dynamic = nullptr;
  uintptr_t read_only_begin = 0, read_only_end = 0;
};

struct PatchedSlot {
  void** address;
  void* previous;
  bool read_only;
};

// Leaked, as a program may stop recording from an exit handler.
std::vector<PatchedSlot>& patched_slots() {
  static auto* slots = new std::vector<PatchedSlot>;
  return *slots;
}

uintptr_t page_size() { return static_cast<uintptr_t>(sysconf(_SC_PAGESIZE)); }

// NOLINTBEGIN(performance-no-int-to-ptr): ELF describes memory with integers.
void store(const PatchedSlot& slot, void* value) {
  void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot.address) & ~(page_size() - 1));
  if (slot.read_only && mprotect(page, page_size(), PROT_READ | PROT_WRITE) != 0) return;
  __atomic_store_n(slot.address, value, __ATOMIC_RELEASE);
  if (slot.read_only) mprotect(page, page_size(), PROT_READ);
}

int list_object(dl_phdr_info* info, size_t, void* objects) {
  LoadedObject object{.path = info->dlpi_name, .base = info->dlpi_addr};
  for (const ElfW(Phdr) & segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
    const uintptr_t begin = object.base + segment.p_vaddr;
    if (segment.p_type == PT_DYNAMIC) object.dynamic = reinterpret_cast<const ElfW(Dyn)*>(begin);
    if (segment.p_type == PT_GNU_RELRO) {
      object.read_only_begin = begin & ~(page_size() - 1);
      object.read_only_end = (begin + segment.p_memsz) & ~(page_size() - 1);
    }
  }
  if (object.dynamic != nullptr) static_cast<std::vector<LoadedObject>*>(objects)->push_back(std::move(object));
  return 0;
}

uintptr_t dynamic_value(const LoadedObject& object, ElfW(Sxword) tag) {
  for (const ElfW(Dyn)* entry = object.dynamic; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

template <class Item>
const Item* dynamic_table(const LoadedObject& object, ElfW(Sxword) tag) {
  const uintptr_t address = dynamic_value(object, tag);
  if (address == 0) return nullptr;
  return reinterpret_cast<const Item*>(address < object.base ? address + object.base : address);
}

// Only what links torch can call it. Skipping the rest keeps start-up short beside the large CUDA libraries.
bool links_torch(const LoadedObject& object, const char* names) {
  for (const ElfW(Dyn)* entry = object.dynamic; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != DT_NEEDED) continue;
    const std::string_view needed = names + entry->d_un.d_val;
    if (needed.starts_with("libc10") || needed.starts_with("libtorch")) return true;
  }
  return object.path.empty();
}

void patch_slot(const LoadedObject& object, uintptr_t address, const char* name, const SymbolPatch& patch) {
  auto** slot = reinterpret_cast<void**>(address);
  if (*slot == patch.replacement) return;
  // Not the slot's own value: a lazily bound one points at the resolver, which would undo the patch.
  void* handle = dlopen(object.path.empty() ? nullptr : object.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* target = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (target == nullptr || (*patch.original != nullptr && *patch.original != target)) return;
  *patch.original = target;
  patched_slots().push_back({slot, *slot, address >= object.read_only_begin && address < object.read_only_end});
  store(patched_slots().back(), patch.replacement);
}
// NOLINTEND(performance-no-int-to-ptr)

void patch_object(const LoadedObject& object, const std::vector<SymbolPatch>& patches) {
  const auto* names = dynamic_table<char>(object, DT_STRTAB);
  const auto* symbols = dynamic_table<ElfW(Sym)>(object, DT_SYMTAB);
  if (names == nullptr || symbols == nullptr || !links_torch(object, names)) return;
  for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, std::pair{DT_RELA, DT_RELASZ}}) {
    const size_t count = dynamic_value(object, size) / sizeof(ElfW(Rela));
    for (const ElfW(Rela) & relocation : std::span(dynamic_table<ElfW(Rela)>(object, table), count)) {
      const auto type = ELF64_R_TYPE(relocation.r_info);
      if (type != kJumpSlot && type != kDataSlot) continue;
      const char* name = names + symbols[ELF64_R_SYM(relocation.r_info)].st_name;
      for (const SymbolPatch& patch : patches) {
        if (std::strncmp(name, patch.mangled_prefix.data(), patch.mangled_prefix.size()) == 0) {
          patch_slot(object, object.base + relocation.r_offset, name, patch);
        }
      }
    }
  }
}

}  // namespace

void apply_patches(const std::vector<SymbolPatch>& patches) {
  std::vector<LoadedObject> objects;
  dl_iterate_phdr(list_object, &objects);
  for (const LoadedObject& object : objects) patch_object(object, patches);
}

void remove_patches() {
  for (const PatchedSlot& slot : patched_slots()) store(slot, slot.previous);
  patched_slots().clear();
}

}  // namespace gradblame::runtime
