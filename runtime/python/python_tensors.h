// Finds the tensor in a Python object without calling Python, which would run a subclass's __torch_function__.
#pragma once

#include <Python.h>
#include <structmember.h>

#include <span>
#include <vector>

#include "runtime/recorder.h"

namespace gradblame::runtime::python {

// Of a list or a tuple. Anything else, and null, has none.
inline std::span<PyObject* const> items_of(PyObject* sequence) {
  if (sequence == nullptr || !(PyList_Check(sequence) || PyTuple_Check(sequence))) return {};
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

class PythonTensors {
 public:
  // The object's layout differs between versions of torch, so it is measured on a tensor whose address is known.
  static bool calibrate(PyTypeObject* type, PyObject* sample, const void* address) {
    type_ = type;
    for (offset_ = sizeof(PyObject); offset_ < static_cast<size_t>(type->tp_basicsize); offset_ += sizeof(void*)) {
      if (unwrap(sample) == address) return true;
    }
    type_ = nullptr;
    return false;
  }

  // Null for anything but a tensor.
  static c10::TensorImpl* unwrap(PyObject* object) {
    if (type_ == nullptr || !PyObject_TypeCheck(object, type_)) return nullptr;
    return *reinterpret_cast<c10::TensorImpl**>(reinterpret_cast<char*>(object) + offset_);
  }

  // The tensors in a list or a tuple.
  static std::vector<c10::TensorImpl*> unwrap_all(PyObject* sequence) {
    std::vector<c10::TensorImpl*> tensors;
    for (PyObject* item : items_of(sequence)) {
      if (c10::TensorImpl* tensor = unwrap(item)) tensors.push_back(tensor);
    }
    return tensors;
  }

  // `descriptor` is the slot in which a DTensor keeps its shard.
  static void set_shard_slot(PyObject* descriptor) {
    if (!Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) return;
    Py_INCREF(descriptor);
    shard_slot_ = reinterpret_cast<PyMemberDescrObject*>(descriptor);
    local_shard_of = shard_of;
  }

 private:
  static const c10::TensorImpl* shard_of(const c10::TensorImpl* subclass) {
    auto* object = static_cast<PyObject*>(python_object_of(subclass));
    if (object == nullptr || Py_TYPE(object) != PyDescr_TYPE(shard_slot_)) return nullptr;
    PyObject* shard = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + shard_slot_->d_member->offset);
    return shard != nullptr ? unwrap(shard) : nullptr;
  }

  static inline PyMemberDescrObject* shard_slot_ = nullptr;
  static inline PyTypeObject* type_ = nullptr;
  static inline size_t offset_ = 0;
};

}  // namespace gradblame::runtime::python
