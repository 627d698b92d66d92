#include "analyzer/causes/inplace_layer.h"

#include "analyzer/lore/api.h"
#include "analyzer/model/terms.h"

namespace gradblame {

Call stock_layer_call(const Code& code, StackId stack) {
  for (const Call& call : code.calls(stack)) {
    if (call.origin != Origin::Torch) break;
    if (call.module != 0) return call;
  }
  return {};
}

bool is_blamed_where_built(const Process& process, ModuleId layer) {
  const Module& module = process.module(layer);
  return process.module(module.parent).type == api::kSequential && module.built_at != 0;
}

ModuleId inplace_layer(const Code& code, StackId stack) {
  const Call layer = stock_layer_call(code, stack);
  return layer.is(FrameRole::InplaceLayer) ? layer.module : 0;
}

Cause blame_inplace_layer(const Process& process, CauseKind kind, ModuleId layer, StackId write) {
  const Module& module = process.module(layer);
  const std::string label = say(process, "`{0}`, a {1} with inplace{on}, overwrites it",
                                {process.module_label(layer), std::string(module.type)});
  return is_blamed_where_built(process, layer)
             ? Cause{kind, label + ". It is built here", process.site(module.built_at)}
             : Cause{kind, label + " here", process.site(write)};
}

std::string build_out_of_place(const Process& process, ModuleId layer) {
  return say(process, "build `{0}` with inplace{off}, at {1}",
             {process.module_label(layer), process.site(process.module(layer).built_at).brief()});
}

}  // namespace gradblame
