#include "analyzer/advice/frameworks.h"

#include <algorithm>

#include "analyzer/lore/api.h"
#include "analyzer/lore/frames.h"
#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

std::string thawing_in_peft(const Process& process, const ParameterList& frozen, const Site& freeze) {
  if (has_frame(freeze, FrameRole::PeftLoading))
    return "pass is_trainable=True to this call: peft loads an adapter frozen, for inference";
  if (has_frame(freeze, FrameRole::TransformersLoading))
    return "load the base model, and then the adapter with PeftModel.from_pretrained(..., is_trainable=True)";
  if (has_frame(freeze, FrameRole::PeftDisabling)) return "call enable_adapter_layers() before training";
  if (process.code.has_any_frame(FrameRole::PeftUnloading))
    return "peft freezes the base weights, and merge_and_unload() leaves them so: call requires_grad_(True) on the "
           "model that it returns";
  if (has_frame(freeze, FrameRole::PeftChoice) && !has_frame(freeze, FrameRole::PeftInjection))
    return "set_adapter() freezes every other adapter: call it with the one that must learn";
  const auto is_adapter = [&](ParameterId id) {
    return process.code.has_frame(process.parameters[id].declared_at, FrameRole::Peft);
  };
  const bool has_adapters = std::ranges::any_of(frozen, is_adapter);
  if (has_frame(freeze, FrameRole::PeftInjection)) {
    return has_adapters ? "give the adapter's config inference_mode=False"
                        : "list the layers that must learn in full under the config's modules_to_save";
  }
  return has_adapters ? "this call freezes adapters too: make it only before they are added, or leave it out"
                      : "thaw those that must learn with requires_grad_(True), after this call";
}

}  // namespace

std::string thawing(const Process& process, const ParameterList& frozen, const Site& freeze) {
  if (has_frame(freeze, FrameRole::Peft)) return thawing_in_peft(process, frozen, freeze);
  if (has_frame(freeze, FrameRole::LightningToggle))
    return "call self.untoggle_optimizer() with the same optimizer after its step";
  if (has_frame(freeze, FrameRole::LightningFreeze)) return "call unfreeze() on it before it is trained";
  const Frame* frame = freeze.location();
  if (frame != nullptr && frame->origin == Origin::Library)
    return say(process, "thaw those that must learn with {thaw}, after this call");
  return say(process, "leave out of this freeze those that must learn, or thaw them with {thaw} before the forward");
}

std::string non_reentrant_setting(const Site& checkpoint) {
  return has_frame(checkpoint, FrameRole::Transformers)
             ? "pass gradient_checkpointing_kwargs={\"use_reentrant\": False}"
             : "pass use_reentrant=False to checkpoint";
}

std::vector<std::string> library_settings(const Process& process, const LostGradient& lost) {
  const Cause& cause = lost.cut.cause;
  if (lost.cut.remedy == Remedy::UndoChange && has_frame(cause.site, FrameRole::PeftMerging))
    return {"call unmerge_adapter() before training goes on"};
  if (cause.kind == CauseKind::NeverCalled && has_frame(cause.site, FrameRole::Peft) && !lost.reader_of_base.empty())
    return {"put the adapter on `" + lost.reader_of_base +
            "` itself, in target_modules: that reads this layer's weight and never calls the layer"};
  if (lost.reaches_loss && has_role(*cause.site.location(), FrameRole::Torchmetrics))
    return {"this metric has no gradient: train on a loss, such as cross entropy, and keep the metric for reports"};
  if (!has_role(*cause.site.location(), FrameRole::Transformers)) return {};
  const auto is_pooler = [&](ParameterId id) { return mentions(process.parameters[id].name, api::kPooler); };
  if (cause.kind == CauseKind::OutputDropped && std::ranges::all_of(lost.parameters, is_pooler))
    return {"build the model without its pooler: pass add_pooling_layer=False"};
  if (lost.condition != nullptr &&
      (lost.condition->reads_attribute({api::kLayerDrop}) || lost.condition->reads_variable({api::kLayerIsDropped})))
    return {"switch LayerDrop off: set the config's layerdrop (or encoder_ and decoder_layerdrop) to 0.0"};
  return {};
}

}  // namespace gradblame
