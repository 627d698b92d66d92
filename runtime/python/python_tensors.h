// Finds the tensor in a Python object without calling Python, which would run a subclass's __torch_function__.
#pragma once

#include <Python.h>

#include <cstring>
#include <vector>

#include "runtime/recorder.h"

namespace gradblame::runtime::python {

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
    if (sequence == nullptr || !(PyList_Check(sequence) || PyTuple_Check(sequence))) return tensors;
    for (PyObject* item : std::span(PySequence_Fast_ITEMS(sequence), PySequence_Fast_GET_SIZE(sequence))) {
      if (c10::TensorImpl* tensor = unwrap(item)) tensors.push_back(tensor);
    }
    return tensors;
  }

 private:
  static inline PyTypeObject* type_ = nullptr;
  static inline size_t offset_ = 0;
};

}  // namespace gradblame::runtime::python
