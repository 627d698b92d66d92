#include "runtime/core/symbol_patch.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>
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
bool protect(const PatchedSlot& slot, int access) {
  void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot.address) & ~(page_size() - 1));
  return !slot.read_only || mprotect(page, page_size(), access) == 0;
}

// A sandbox or a sealed mapping may forbid it.
bool is_writable(const PatchedSlot& slot) { return protect(slot, PROT_READ | PROT_WRITE) && protect(slot, PROT_READ); }

void store(const PatchedSlot& slot, void* value) {
  if (!protect(slot, PROT_READ | PROT_WRITE)) return;
  __atomic_store_n(slot.address, value, __ATOMIC_RELEASE);
  protect(slot, PROT_READ);
}

void install(PatchedSlot slot) {
  slot.previous = *slot.address;
  if (slot.previous == slot.replacement) return;
  patched().slots.push_back(slot);
  store(slot, slot.replacement);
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

// What stands between the parentheses that end a function's name or type.
std::string parameters_of(const char* mangled) {
  const std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                     std::free);
  const std::string_view text = plain ? plain.get() : "()";
  const size_t close = text.rfind(')');
  for (size_t at = close, depth = 0; at != std::string_view::npos; --at) {
    if (text[at] == ')') ++depth;
    if (text[at] == '(' && --depth == 0) return std::string(text.substr(at + 1, close - at - 1));
  }
  return "?";
}

bool matches(const SymbolPatch& patch, const char* name) {
  if (std::strncmp(name, patch.name.data(), patch.name.size()) != 0) return false;
  if (!patch.name.starts_with("_Z")) return name[patch.name.size()] == 0;
  const std::string given = parameters_of(name), taken = parameters_of(patch.signature->name());
  const size_t first_end = std::min(taken.find(", "), taken.size());
  const bool may_be_method = std::string_view(taken).substr(0, first_end).ends_with('*');
  return given == taken || (may_be_method && given == taken.substr(std::min(first_end + 2, taken.size())));
}

PatchedSlot slot_at(const LoadedObject& object, uintptr_t address, const SymbolPatch& patch) {
  return {reinterpret_cast<void**>(address), nullptr,
          address >= object.read_only_begin && address < object.read_only_end, patch.replacement};
}

class Patcher {
 public:
  explicit Patcher(const std::vector<SymbolPatch>& patches) : patches_(patches) {
    dl_iterate_phdr(list_object, &objects_);
  }

  // A function is redirected in all its slots or in none, since half of its calls would pass for all.
  void run() {
    for (const LoadedObject& object : objects_) find_calls(object);
    std::set<const SymbolPatch*> refused;
    for (const Call& call : calls_) {
      if (!is_writable(call.slot)) refused.insert(call.patch);
    }
    for (const auto& [patch, target, slot] : calls_) {
      if (refused.contains(patch) || (*patch->original != nullptr && *patch->original != target)) continue;
      *patch->original = target;
      install(slot);
    }
    for (const CopiedVtable& vtable : copied_vtables_) patch_copy(vtable);
  }

 private:
  struct Call {
    const SymbolPatch* patch;
    void* target;
    PatchedSlot slot;
  };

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

  void find_calls(const LoadedObject& object) {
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
          if (target != nullptr && holds(object, address, PF_W))
            calls_.push_back({&patch, target, slot_at(object, address, patch)});
        }
      }
    }
  }

  void patch_copy(const CopiedVtable& vtable) const {
    for (void*& slot : vtable.slots) {
      for (const SymbolPatch& patch : patches_) {
        if (patch.is_virtual && slot != nullptr && slot == *patch.original)
          install(slot_at(*vtable.object, reinterpret_cast<uintptr_t>(&slot), patch));
      }
    }
  }

  const std::vector<SymbolPatch>& patches_;
  std::vector<LoadedObject> objects_;
  std::vector<Call> calls_;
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
      if (slot.replacement == patch.replacement) install(slot);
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
