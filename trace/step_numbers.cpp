#include "trace/step_numbers.h"

#include <array>

namespace gradblame::trace {
namespace {

// Each has a bit in the byte that says which of them follow.
constexpr std::array kStepFields = {&StepNumbers::loss, &StepNumbers::norm, &StepNumbers::clipped_norm,
                                    &StepNumbers::rate};
constexpr uint8_t kFromClip = 1U << kStepFields.size();

}  // namespace

void append_step_numbers(std::string& out, const StepNumbers& numbers) {
  append_varint(out, numbers.optimizer);
  append_varint(out, numbers.step);
  const size_t fields = out.size();
  out += static_cast<char>(numbers.is_from_clip ? kFromClip : 0);
  for (size_t index = 0; index < kStepFields.size(); ++index) {
    const std::optional<float>& number = numbers.*kStepFields[index];
    if (!number) continue;
    out[fields] = static_cast<char>(out[fields] | (1 << index));
    append_float(out, *number);
  }
}

StepNumbers read_step_numbers(Cursor& cursor) {
  StepNumbers numbers{cursor.varint32(), cursor.varint32()};
  const auto fields = static_cast<uint8_t>(cursor.bytes(1)[0]);
  numbers.is_from_clip = (fields & kFromClip) != 0;
  for (size_t index = 0; index < kStepFields.size(); ++index) {
    if ((fields & (1U << index)) != 0) numbers.*kStepFields[index] = cursor.float32();
  }
  return numbers;
}

}  // namespace gradblame::trace
