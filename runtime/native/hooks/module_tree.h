// The shape of the program's modules, copied while they are known to be alive. Use it under the session's lock.
// It belongs to the process and not to a session, so that a forked child knows the modules that it inherits.
#pragma once

#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "runtime/native/process/call_paths.h"
#include "runtime/observers/torch_compat.h"
#include "runtime/recorder.h"

namespace gradblame::runtime::native {

using compat::weak_tensor;
using compat::WeakTensor;
using torch::nn::Module;

std::string class_name(const std::type_info& type);  // "Linear" for torch::nn::LinearImpl.

class ModuleTree {
 public:
  static ModuleTree& instance();

  // A module is unshared from its construction until a shared_ptr adopts it or it is destroyed.
  void constructed(const Module& module, PathId site);
  void adopted(const Module& module, PathId site);
  void destroyed(const Module* module);

  void registered(const Module& module, const at::Tensor& tensor, PathId site);
  void look_at(const Module& module) { copy(module); }
  void glance_at(const Module& module);  // Copies it only if its own number of members is new.

  void tell(Session& session);
  void tell_reducer(Session& session, Tensors parameters);

 private:
  struct Record;
  struct Member {
    Kind kind;
    std::string name;
    std::optional<WeakTensor> tensor{};
    std::shared_ptr<Record> child{};

    const void* target() const { return tensor ? static_cast<const void*>(tensor->_unsafe_get_target()) : child.get(); }
    bool operator==(const Member& other) const { return name == other.name && target() == other.target(); }
  };
  struct Record {
    const std::type_info* type = nullptr;
    PathId built_at = 0;
    std::thread::id thread{};  // The one that constructed it.
    std::optional<std::weak_ptr<const Module>> owner{};
    std::vector<Member> members{};
    bool is_listed = false, is_open = false, has_news = false;
    trace::ModuleId number = 0;
    std::map<std::string, uint64_t> told{};
  };
  struct Unshared {
    std::thread::id thread;
    bool was_copied = false;
  };

  std::shared_ptr<Record> copy(const Module& module);
  std::vector<Member> members_of(const Module& module);
  bool describes(const Record& record, const Module& module, const std::vector<Member>& members) const;
  static void collect(const Record& record, Kind kind, std::vector<at::Tensor>& tensors);
  static bool is_alive(const Record& record);
  void tell(Session& session, Record& record);
  void glance_at_shared();
  void sweep();

  std::unordered_map<const Module*, std::shared_ptr<Record>> by_address_;
  std::unordered_map<const Module*, Unshared> unshared_;
  std::unordered_map<const c10::TensorImpl*, std::pair<WeakTensor, PathId>> sites_;
  std::vector<std::shared_ptr<Record>> listed_;  // Those with members. They outlast their modules.
  size_t sweep_at_ = 0;
  bool has_news_ = false;
  uint64_t session_ = 0;
  trace::ModuleId numbers_ = 0;
};

}  // namespace gradblame::runtime::native
