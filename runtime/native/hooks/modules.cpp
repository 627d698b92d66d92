// Finds the moments at which a module can be read. Registering a child and destroying a module are inline, so unseen.
#include <c10/util/ScopeExit.h>

#include "runtime/native/hooks/module_tree.h"
#include "runtime/native/native.h"

namespace gradblame::runtime::native {
namespace {

using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

// Each constructor has two symbols: for a complete object, and for a base.
template <int symbol>
void (*torch_construct)(Module*) = nullptr;
template <int symbol>
void (*torch_construct_named)(Module*, std::string) = nullptr;
at::Tensor& (*torch_register_parameter)(Module*, std::string, at::Tensor, bool) = nullptr;
at::Tensor& (*torch_register_buffer)(Module*, std::string, at::Tensor) = nullptr;
NamedTensors (*torch_named_parameters)(const Module*, bool) = nullptr;

thread_local bool is_listing = false;

// A Module has a weak_ptr to itself, which is empty until a shared_ptr adopts it. An expired one behaves the same,
// and this lives in its control block. So it ends when the module is adopted, whole, or else when it is destroyed.
class Sentinel {
 public:
  explicit Sentinel(const Module* module) : module_(module) {}
  Sentinel(const Sentinel&) = delete;
  Sentinel& operator=(const Sentinel&) = delete;

  ~Sentinel() {
    with_session([&](Session&) {
      if (module_->_M_weak_this._M_ptr == nullptr) return ModuleTree::instance().destroyed(module_);
      ModuleTree::instance().adopted(*module_, CallPaths::instance().capture());
    });
  }

 private:
  const Module* module_;
};

void watch(Module* module) {
  if (!recording()) return;
  patch_new_objects();
  module->_M_weak_this = std::shared_ptr<Module>(nullptr, [sentinel = std::make_unique<Sentinel>(module)](Module*) {});
  with_session([&](Session&) { ModuleTree::instance().constructed(*module, CallPaths::instance().capture()); });
}

template <int symbol>
void construct(Module* module) {
  torch_construct<symbol>(module);
  watch(module);
}

template <int symbol>
void construct_named(Module* module, std::string name) {
  torch_construct_named<symbol>(module, std::move(name));
  watch(module);
}

at::Tensor& note_site(const Module& module, at::Tensor& tensor) {
  with_session([&](Session&) { ModuleTree::instance().registered(module, tensor, CallPaths::instance().capture()); });
  return tensor;
}

at::Tensor& register_parameter(Module* module, std::string name, at::Tensor tensor, bool requires_grad) {
  return note_site(*module, torch_register_parameter(module, std::move(name), std::move(tensor), requires_grad));
}

at::Tensor& register_buffer(Module* module, std::string name, at::Tensor tensor) {
  return note_site(*module, torch_register_buffer(module, std::move(name), std::move(tensor)));
}

// parameters(), to(), zero_grad() and clone() all come here, so this also finds copied and moved modules.
NamedTensors named_parameters(const Module* module, bool recurse) {
  if (is_listing) return torch_named_parameters(module, recurse);
  with_session([&](Session&) {
    return recurse ? ModuleTree::instance().look_at(*module) : ModuleTree::instance().glance_at(*module);
  });
  is_listing = true;
  const auto done = c10::make_scope_exit([] { is_listing = false; });
  return torch_named_parameters(module, recurse);
}

}  // namespace

void tell_modules(Session& session) { ModuleTree::instance().tell(session); }
void tell_reducer(Session& session, Tensors parameters) { ModuleTree::instance().tell_reducer(session, parameters); }

std::vector<SymbolPatch> module_patches() {
  return {redirect("_ZN5torch2nn6ModuleC1E", construct<1>, torch_construct<1>),
          redirect("_ZN5torch2nn6ModuleC2E", construct<2>, torch_construct<2>),
          redirect("_ZN5torch2nn6ModuleC1E", construct_named<1>, torch_construct_named<1>),
          redirect("_ZN5torch2nn6ModuleC2E", construct_named<2>, torch_construct_named<2>),
          redirect("_ZN5torch2nn6Module18register_parameterE", register_parameter, torch_register_parameter),
          redirect("_ZN5torch2nn6Module15register_bufferE", register_buffer, torch_register_buffer),
          redirect("_ZNK5torch2nn6Module16named_parameters", named_parameters, torch_named_parameters)};
}

}  // namespace gradblame::runtime::native
