#include "runtime/python/engine_hook.h"

#include "runtime/python/python_stacks.h"
#include "runtime/python/python_tensors.h"

namespace gradblame::runtime::python {
namespace {

PyMethodDescrObject* hooked_descriptor = nullptr;
PyMethodDef* torch_method = nullptr;
PyMethodDef hooked_method;
PyObject* before_backward = nullptr;

PyObject* argument(PyObject* positional, PyObject* keywords, Py_ssize_t index, const char* name) {
  if (index < PyTuple_GET_SIZE(positional)) return PyTuple_GET_ITEM(positional, index);
  return keywords != nullptr ? PyDict_GetItemString(keywords, name) : nullptr;
}

// Leaves the exception as it is. str() would run the handlers of pending signals, and what they raise would be lost.
std::string pending_exception_text() {
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject* text = value;
  if (value != nullptr && PyExceptionInstance_Check(value)) {
    PyObject* given = reinterpret_cast<PyBaseExceptionObject*>(value)->args;
    text = given != nullptr && PyTuple_GET_SIZE(given) > 0 ? PyTuple_GET_ITEM(given, 0) : nullptr;
  }
  std::string message = text != nullptr && PyUnicode_Check(text) ? utf8_of(text) : "";
  if (message.empty() && type != nullptr) message = PyExceptionClass_Name(type);
  PyErr_Restore(type, value, traceback);
  return message;
}

// A pipeline frees a stage's results, and keeps a GradientEdge for each: a tuple that starts with the node.
std::vector<uint64_t> edges_among(PyObject* roots) {
  std::vector<uint64_t> sequence_numbers;
  for (Py_ssize_t index = 0; roots != nullptr && PyTuple_Check(roots) && index < PyTuple_GET_SIZE(roots); ++index) {
    PyObject* root = PyTuple_GET_ITEM(roots, index);
    if (!PyTuple_Check(root) || PyTuple_GET_SIZE(root) == 0) continue;
    PyObject* number = PyObject_CallMethod(PyTuple_GET_ITEM(root, 0), "_sequence_nr", nullptr);
    if (number != nullptr) sequence_numbers.push_back(PyLong_AsUnsignedLongLongMask(number));
    Py_XDECREF(number);
    PyErr_Clear();
  }
  return sequence_numbers;
}

PyObject* run_backward(PyObject* engine, PyObject* positional, PyObject* keywords) {
  if (PyObject* before = before_backward) {
    Py_INCREF(before);  // In a forked child it starts a new recording, which replaces it.
    PyObject* result = PyObject_CallNoArgs(before);
    Py_DECREF(before);
    if (result == nullptr) return nullptr;  // Only the program's own exceptions get out of an adapter.
    Py_DECREF(result);
  }
  const bool accumulates = argument(positional, keywords, 6, "accumulate_grad") == Py_True;
  const bool keeps_graph = argument(positional, keywords, 2, "keep_graph") == Py_True;
  PyObject* roots = argument(positional, keywords, 0, "tensors");
  BackwardCall call(
      PythonTensors::unwrap_all(roots), PythonTensors::unwrap_all(argument(positional, keywords, 4, "inputs")),
      (accumulates ? 0 : flag::kReturnsGrads) | (keeps_graph ? flag::kKeepsGraph : 0), edges_among(roots));
  const auto original = reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void*>(torch_method->ml_meth));
  PyObject* result = original(engine, positional, keywords);
  if (result == nullptr) call.failed(pending_exception_text());
  if (result != nullptr && !accumulates && argument(positional, keywords, 3, "create_graph") != Py_True)
    call.returned_without_graph(PythonTensors::unwrap_all(result));
  return result;
}

}  // namespace

bool install_engine_hook(PyObject* descriptor, PyObject* before) {
  uninstall_engine_hook();
  if (Py_TYPE(descriptor) != &PyMethodDescr_Type) return false;
  auto* method = reinterpret_cast<PyMethodDescrObject*>(descriptor);
  if (method->d_method->ml_flags != (METH_VARARGS | METH_KEYWORDS)) return false;
  torch_method = method->d_method;
  hooked_method = *torch_method;
  hooked_method.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run_backward));
  method->d_method = &hooked_method;
  hooked_descriptor = method;
  Py_INCREF(before);
  before_backward = before;
  return true;
}

void uninstall_engine_hook() {
  if (hooked_descriptor != nullptr) std::exchange(hooked_descriptor, nullptr)->d_method = torch_method;
  Py_CLEAR(before_backward);
}

}  // namespace gradblame::runtime::python
