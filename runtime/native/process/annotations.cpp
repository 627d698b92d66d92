// The other side of gradblame/annotations.h.
#include "runtime/core/stacks.h"
#include "runtime/recorder.h"
#include "trace/labels.h"

namespace gradblame::runtime::native {
namespace {

using trace::LabelKind;

void emit_label(LabelKind kind, void* address, std::string_view text) {
  with_session([&](Session& session) {
    Event event{.kind = Kind::Label,
                .stack = current_stack(session),
                .name = session.intern(text),
                .value = static_cast<uint64_t>(kind)};
    if (auto* tensor = static_cast<c10::TensorImpl*>(address))
      event.inputs = {kind == LabelKind::Loss ? identify(session, tensor) : identify_lasting(session, tensor)};
    session.emit(event);
  });
}

}  // namespace

extern "C" {
[[gnu::visibility("default")]] void gradblame_name_loss(void* tensor, const char* text, size_t size) {
  emit_label(LabelKind::Loss, tensor, {text, size});
}

[[gnu::visibility("default")]] void gradblame_name_step(const char* text, size_t size) {
  emit_label(LabelKind::Step, nullptr, {text, size});
}

[[gnu::visibility("default")]] void gradblame_expect_unused(void* tensor, const char* text, size_t size) {
  emit_label(LabelKind::ExpectedUnused, tensor, {text, size});
}
}

}  // namespace gradblame::runtime::native
