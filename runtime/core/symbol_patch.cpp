#include "runtime/core/symbol_patch.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <span>
#include <string>
#include <utility>

namespace gradblame::runtime {
namespace {

#if defined(__x86_64__)
constexpr uint32_t kJumpSlot = R_X86_64_JUMP_SLOT, kDataSlot = R_X86_64_GLOB_DAT;
constexpr uint32_t kPointer = R_X86_64_64, kCopy = R_X86_64_COPY;
#elif defined(__aarch64__)
constexpr uint32_t kJumpSlot = R_AARCH64_JUMP_SLOT, kDataSlot = R_AARCH64_GLOB_DAT;
constexpr uint32_t kPointer = R_AARCH64_ABS64, kCopy = R_AARCH64_COPY;
#else
#error "gradblame's recorder supports x86-64 and AArch64"
#endif

struct LoadedObject {
  std::string path;
  uintptr_t base = 0;
  std::span<const ElfW(Phdr)> segments;
  const ElfW(Dyn) * dynamic = nullptr;
  uintptr_t read_only_begin = 0, read_only_end = 0;
};

struct PatchedSlot {
  void** address;
  void* previous;
  bool read_only;
  void* replacement;
};

struct Patched {
  std::mutex mutex;
  std::vector<SymbolPatch> patches;
  std::vector<PatchedSlot> slots;
  uint64_t loads = 0;

  // Finding the slots takes longer than a small test does, so those of the last recording are kept.
  std::vector<SymbolPatch> removed;
  std::vector<PatchedSlot> removed_slots;
};

// Leaked, as a program may stop recording from an exit handler.
Patched& patched() {
  static auto* state = new Patched;
  return *state;
}

uint64_t loads_so_far() {
  uint64_t loads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* count) {
        *static_cast<uint64_t*>(count) = info->dlpi_adds + info->dlpi_subs;
        return 1;
      },
      &loads);
  return loads;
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
  LoadedObject object{
      .path = info->dlpi_name, .base = info->dlpi_addr, .segments = {info->dlpi_phdr, info->dlpi_phnum}};
  for (const ElfW(Phdr) & segment : object.segments) {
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
    if (needed.starts_with("libc10") || needed.starts_with("libtorch") || needed.starts_with("libnccl")) return true;
  }
  return object.path.empty();
}

bool holds(const LoadedObject& object, uintptr_t address, uint32_t permissions) {
  return std::ranges::any_of(object.segments, [&](const ElfW(Phdr) & segment) {
    return segment.p_type == PT_LOAD && (segment.p_flags & permissions) == permissions &&
           address - object.base - segment.p_vaddr < segment.p_memsz;
  });
}

bool is_torch_or_recorder(const LoadedObject& object) {
  const std::string_view name = std::string_view(object.path).substr(object.path.rfind('/') + 1);
  return name.starts_with("libtorch") || name.starts_with("libc10") ||
         holds(object, reinterpret_cast<uintptr_t>(&list_object), 0);
}

void* look_up(const LoadedObject& object, const char* name) {
  void* handle = dlopen(object.path.empty() ? nullptr : object.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? dlsym(handle, name) : nullptr;
}

bool matches(const SymbolPatch& patch, const char* name) {
  const std::string_view prefix = patch.mangled_prefix;
  return std::strncmp(name, prefix.data(), prefix.size()) == 0 &&
         (prefix.starts_with("_Z") || name[prefix.size()] == 0);
}

void patch_slot(const LoadedObject& object, uintptr_t address, const SymbolPatch& patch) {
  auto** slot = reinterpret_cast<void**>(address);
  if (*slot == patch.replacement || !holds(object, address, PF_W)) return;
  patched().slots.push_back(
      {slot, *slot, address >= object.read_only_begin && address < object.read_only_end, patch.replacement});
  store(patched().slots.back(), patch.replacement);
}

class Patcher {
 public:
  explicit Patcher(const std::vector<SymbolPatch>& patches) : patches_(patches) {
    dl_iterate_phdr(list_object, &objects_);
  }

  void run() {
    for (const LoadedObject& object : objects_) patch_object(object);
    for (const CopiedVtable& vtable : copied_vtables_) patch_copy(vtable);
  }

 private:
  // A program gets its own copy of a library's vtable that it names, and no relocation tells of the slots in it.
  struct CopiedVtable {
    const LoadedObject* object;
    std::span<void*> slots;
  };

  // Not the slot's own value: a lazily bound one points at the resolver, which would undo the patch.
  void* definition(const LoadedObject& object, const ElfW(Sym) & symbol, const char* name) const {
    if (symbol.st_shndx != SHN_UNDEF || symbol.st_value == 0) return look_up(object, name);
    // A program that is not position-independent gives its own stub as the function's address.
    for (const LoadedObject& other : objects_) {
      if (void* found = &other != &object && !other.path.empty() ? look_up(other, name) : nullptr) return found;
    }
    return nullptr;
  }

  void patch_object(const LoadedObject& object) {
    const auto* names = dynamic_table<char>(object, DT_STRTAB);
    const auto* symbols = dynamic_table<ElfW(Sym)>(object, DT_SYMTAB);
    if (names == nullptr || symbols == nullptr || !links_torch(object, names)) return;
    const bool is_torch = is_torch_or_recorder(object);
    for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, std::pair{DT_RELA, DT_RELASZ}}) {
      const size_t count = dynamic_value(object, size) / sizeof(ElfW(Rela));
      for (const ElfW(Rela) & relocation : std::span(dynamic_table<ElfW(Rela)>(object, table), count)) {
        const auto type = ELF64_R_TYPE(relocation.r_info);
        const bool is_pointer = type == kPointer && relocation.r_addend == 0;
        if (type != kJumpSlot && type != kDataSlot && type != kCopy && !is_pointer) continue;
        const ElfW(Sym)& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
        const char* name = names + symbol.st_name;
        const uintptr_t address = object.base + relocation.r_offset;
        if (type == kCopy && std::string_view(name).starts_with("_ZTV"))
          copied_vtables_.push_back({&object, {reinterpret_cast<void**>(address), symbol.st_size / sizeof(void*)}});
        for (const SymbolPatch& patch : patches_) {
          if ((is_pointer && !patch.is_virtual) || (is_torch && patch.spares_torch) || !matches(patch, name)) continue;
          void* target = definition(object, symbol, name);
          if (target == nullptr || (*patch.original != nullptr && *patch.original != target)) continue;
          *patch.original = target;
          patch_slot(object, address, patch);
        }
      }
    }
  }

  void patch_copy(const CopiedVtable& vtable) const {
    for (void*& slot : vtable.slots) {
      for (const SymbolPatch& patch : patches_) {
        if (patch.is_virtual && slot != nullptr && slot == *patch.original)
          patch_slot(*vtable.object, reinterpret_cast<uintptr_t>(&slot), patch);
      }
    }
  }

  const std::vector<SymbolPatch>& patches_;
  std::vector<LoadedObject> objects_;
  std::vector<CopiedVtable> copied_vtables_;
};
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

void apply_patches(const std::vector<SymbolPatch>& patches) {
  const std::lock_guard lock(patched().mutex);
  Patched& state = patched();
  if (const uint64_t loads = loads_so_far(); std::exchange(state.loads, loads) != loads) state.removed.clear();
  std::vector<SymbolPatch> unknown;
  for (const SymbolPatch& patch : patches) {
    const auto is_same = [&](const SymbolPatch& each) { return each.original == patch.original; };
    if (std::ranges::none_of(state.patches, is_same)) state.patches.push_back(patch);
    if (std::erase_if(state.removed, is_same) == 0) {
      unknown.push_back(patch);
      continue;
    }
    for (const PatchedSlot& slot : state.removed_slots) {
      if (slot.replacement != patch.replacement || *slot.address == slot.replacement) continue;
      state.slots.push_back({slot.address, *slot.address, slot.read_only, slot.replacement});
      store(slot, slot.replacement);
    }
  }
  if (!unknown.empty()) Patcher(unknown).run();
}

void patch_new_objects() {
  // No waiting: the caller may be a library's initializer, which holds the loader's lock that the other thread needs.
  const std::unique_lock lock(patched().mutex, std::try_to_lock);
  const uint64_t loads = loads_so_far();
  if (!lock || std::exchange(patched().loads, loads) == loads) return;
  patched().removed.clear();
  Patcher(patched().patches).run();
}

void remove_patches() {
  const std::lock_guard lock(patched().mutex);
  for (const PatchedSlot& slot : patched().slots) store(slot, slot.previous);
  patched().removed_slots = std::exchange(patched().slots, {});
  patched().removed = std::exchange(patched().patches, {});
}

}  // namespace gradblame::runtime
