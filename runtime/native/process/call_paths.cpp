// Unwinding takes longer than a small op does. So each stack is unwound once, which also shows where in memory its
// return addresses lie, and from then on it is recognised by reading them. That needs no frame pointers.
#include "runtime/native/process/call_paths.h"

#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <span>

#include "runtime/core/stacks.h"
#include "trace/build_id.h"

namespace gradblame::runtime::native {
namespace {

constexpr size_t kMostFrames = 512;
constexpr size_t kMostHints = 1U << 19;

struct Unwound {
  uintptr_t return_address, slot;
};

struct StacksOfPaths {
  std::vector<StackId> by_path;
};

_Unwind_Reason_Code add_frame(_Unwind_Context* context, void* list) {
  auto& frames = *static_cast<std::vector<Unwound>*>(list);
  if (_Unwind_GetIP(context) == 0 || frames.size() == kMostFrames) return _URC_END_OF_STACK;
  frames.push_back({_Unwind_GetIP(context), _Unwind_GetCFA(context) - sizeof(uintptr_t)});
  return _URC_NO_REASON;
}

// NOLINTBEGIN(performance-no-int-to-ptr): the unwinder and ELF describe memory with integers.
const uintptr_t* slot_of(const Unwound& frame) { return reinterpret_cast<const uintptr_t*>(frame.slot); }

// Only x86-64 keeps a return address at a known place, and not in a signal's frame.
[[gnu::no_sanitize_address]] bool lies_in_its_slot([[maybe_unused]] const Unwound& frame) {
#if defined(__x86_64__)
  return *slot_of(frame) == frame.return_address;
#else
  return false;
#endif
}

std::span<const unsigned char> build_note(const dl_phdr_info& object) {
  for (const ElfW(Phdr) & segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
    const size_t alignment = std::max<size_t>(segment.p_align, 4);
    const auto aligned = [&](size_t offset) { return (offset + alignment - 1) / alignment * alignment; };
    const auto* notes = reinterpret_cast<const unsigned char*>(object.dlpi_addr + segment.p_vaddr);
    for (size_t at = 0; segment.p_type == PT_NOTE && at + sizeof(ElfW(Nhdr)) <= segment.p_memsz;) {
      const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(notes + at);
      const size_t contents = aligned(at + sizeof *note + note->n_namesz);
      if (note->n_type == NT_GNU_BUILD_ID && note->n_namesz == 4 && std::memcmp(note + 1, "GNU", 4) == 0)
        return {notes + contents, note->n_descsz};
      at = aligned(contents + note->n_descsz);
    }
  }
  return {};
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

CallPaths& CallPaths::instance() {
  static auto* paths = new CallPaths;  // Leaked, as ops may run in any destructor.
  return *paths;
}

const CallPaths::Binary* CallPaths::binary_at(uintptr_t address) {
  for (const Binary& binary : binaries_) {
    if (address >= binary.begin && address < binary.end) return &binary;
  }
  std::pair search{address, Binary{}};
  const auto visit = [](dl_phdr_info* object, size_t, void* data) {
    auto& [wanted, found] = *static_cast<std::pair<uintptr_t, Binary>*>(data);
    for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      const uintptr_t begin = object->dlpi_addr + segment.p_vaddr;
      if (segment.p_type != PT_LOAD || wanted - begin >= segment.p_memsz) continue;
      const char* name = *object->dlpi_name != '\0' ? object->dlpi_name : "/proc/self/exe";
      std::error_code error;
      const std::filesystem::path path = std::filesystem::canonical(name, error);
      found = {object->dlpi_addr, begin, begin + segment.p_memsz, error ? name : path.string(),
               trace::build_id_of(build_note(*object), name)};
      return 1;
    }
    return 0;
  };
  return dl_iterate_phdr(visit, &search) != 0 ? &binaries_.emplace_back(std::move(search.second)) : nullptr;
}

CallPaths::Hint& CallPaths::hint_after(uint32_t id, uintptr_t value) {
  Hint& hint = hints_[{id, value}];
  if (hint.id == 0) hint.id = static_cast<uint32_t>(hints_.size());
  return hint;
}

PathId CallPaths::unwind(uintptr_t frame) {
  std::vector<Unwound> frames;
  frames.reserve(kMostFrames);
  _Unwind_Backtrace(add_frame, &frames);
  std::erase_if(frames, [&](const Unwound& each) { return each.slot <= frame; });

  const auto own_code = reinterpret_cast<uintptr_t>(&add_frame);
  std::vector<Call> calls;
  for (const Unwound& each : frames) {
    const uintptr_t address = each.return_address - 1;  // Within the call, and so within its line.
    const Binary* binary = binary_at(address);
    if (binary != nullptr && (own_code < binary->begin || own_code >= binary->end))
      calls.push_back({static_cast<uint32_t>(binary - binaries_.data()), address - binary->base});
  }
  const auto [known, is_new] = path_ids_.try_emplace(std::move(calls), paths_.size());
  if (is_new) paths_.push_back(&known->first);

  if (!std::ranges::all_of(frames, lies_in_its_slot)) return known->second;
  if (hints_.size() > kMostHints) {
    hints_.clear();
    layouts_.assign(1, {});
    latest_layout_ = 0;
  }
  Layout& layout = layouts_.emplace_back(Layout{.frame = frame, .path = known->second});
  Hint* hint = &hint_after(0, frame);
  for (const Unwound& each : frames) {
    layout.slots.emplace_back(slot_of(each), each.return_address);
    hint->slot = slot_of(each);
    hint = &hint_after(hint->id, each.return_address);
  }
  *hint = {hint->id, static_cast<uint32_t>(layouts_.size() - 1), nullptr};
  return known->second;
}

// A slot is read only after every return address below it matched, so it lies in a frame of this stack.
[[gnu::noinline, gnu::no_sanitize_address]] PathId CallPaths::capture() {
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  uint32_t& next = layouts_[latest_layout_].next;
  bool is_next = layouts_[next].frame == frame;
  for (auto each = layouts_[next].slots.begin(); is_next && each != layouts_[next].slots.end(); ++each)
    is_next = *each->first == each->second;
  if (!is_next) {
    auto hint = hints_.find({0, frame});
    while (hint != hints_.end() && hint->second.slot != nullptr)
      hint = hints_.find({hint->second.id, *hint->second.slot});
    if (hint == hints_.end()) return latest_ = unwind(frame);
    next = hint->second.layout;
  }
  latest_layout_ = next;
  return latest_ = layouts_[next].path;
}

StackId CallPaths::stack_of(Session& session, PathId path) {
  std::vector<StackId>& known = session.table<StacksOfPaths>().by_path;
  if (path >= known.size()) known.resize(paths_.size());
  if (path == 0 || known[path] != 0) return known[path];
  auto& stacks = session.table<Stacks>();
  StackId stack = 0;
  for (auto call = paths_[path]->rbegin(); call != paths_[path]->rend(); ++call) {
    const Binary& binary = binaries_[call->binary];
    const trace::Frame frame{
        .file = session.intern(binary.path), .function = session.intern(binary.build_id), .address = call->offset};
    stack = stacks.extend(session, stack, stacks.intern(session, frame), 0);
  }
  return known[path] = stack;
}

StackId walk_native_stack(Session& session) {
  CallPaths& paths = CallPaths::instance();
  return pinned_stack != 0 ? pinned_stack : paths.stack_of(session, paths.capture());
}

}  // namespace gradblame::runtime::native
