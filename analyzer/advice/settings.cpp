#include "analyzer/advice/settings.h"

#include <fmt/core.h>

#include "analyzer/lore/api.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

enum class Framework : uint8_t { None, Lightning, Fabric, Trainer, Accelerate };

Framework framework_of(const Code& code, StackId stack) {
  if (code.has_frame(stack, FrameRole::TransformersTrainer)) return Framework::Trainer;
  if (code.has_frame(stack, FrameRole::Accelerator)) return Framework::Accelerate;
  if (code.has_frame(stack, FrameRole::LightningTrainer)) return Framework::Lightning;
  if (code.has_frame(stack, FrameRole::FabricStrategy)) return Framework::Fabric;
  return Framework::None;
}

std::string setting(const Process& process, StackId wrapped_at, std::string_view option, bool value) {
  const std::string argument = std::string(option) + say(process, value ? "{on}" : "{off}");
  switch (framework_of(process.code, wrapped_at)) {
    case Framework::Trainer:
      return fmt::format("TrainingArguments(ddp_{})", argument);
    case Framework::Accelerate:
      return fmt::format("Accelerator(kwargs_handlers=[DistributedDataParallelKwargs({})])", argument);
    case Framework::Lightning:
      if (option == api::kFindUnused)
        return value ? "Trainer(strategy=\"ddp_find_unused_parameters_true\")" : "Trainer(strategy=\"ddp\")";
      return fmt::format("Trainer(strategy=DDPStrategy({}))", argument);
    case Framework::Fabric:
      return fmt::format("Fabric(strategy=DDPStrategy({}))", argument);
    case Framework::None:
      break;
  }
  if (wrapped_at == 0) return say(process, "{0} where the {wrapper} is built", {argument});
  return say(process, "{0} where the {wrapper} is built, {1}", {argument, process.site(wrapped_at).brief()});
}

}  // namespace

bool searches_for_unused(const Process& process) {
  return std::ranges::any_of(process.reductions.representatives(),
                             [](const Reduction& each) { return (each.flags & flag::kFindUnused) != 0; });
}

std::string find_unused_setting(const Process& process, StackId wrapped_at, bool value) {
  return setting(process, wrapped_at, api::kFindUnused, value);
}

std::string broadcast_buffers_setting(const Process& process, StackId wrapped_at) {
  return setting(process, wrapped_at, "broadcast_buffers", false);
}

}  // namespace gradblame
