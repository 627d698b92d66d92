#include "runtime/python/steps.h"

#include "runtime/python/python_stacks.h"
#include "runtime/python/python_tensors.h"
#include "runtime/steps.h"

namespace gradblame::runtime::python {
namespace {

std::vector<int64_t> integers_in(PyObject* tuple) {
  std::vector<int64_t> integers;
  for (PyObject* item : items_of(tuple)) integers.push_back(PyLong_AsLongLong(item));
  return integers;
}

// Leaves an exception set if it is none.
Piece piece_from(PyObject* tuple) {
  unsigned long long parameter = 0;
  long long first = 0;
  PyObject *whole = nullptr, *corner = nullptr, *extent = nullptr;
  if (PyArg_ParseTuple(tuple, "KO!O!O!L", &parameter, &PyTuple_Type, &whole, &PyTuple_Type, &corner, &PyTuple_Type,
                       &extent, &first) == 0)
    return {};
  Piece piece{parameter, integers_in(whole), integers_in(corner), integers_in(extent), first};
  if (piece.whole.empty() || piece.corner.size() != piece.whole.size() || piece.extent.size() != piece.whole.size())
    PyErr_SetString(PyExc_ValueError, "a piece has as many sizes as its parameter");
  return piece;
}

// Runs no Python code.
Number number_from(PyObject* object) {
  if (PyFloat_Check(object)) return {PyFloat_AS_DOUBLE(object)};
  int overflows = 0;
  if (PyLong_Check(object)) return {static_cast<double>(PyLong_AsLongLongAndOverflow(object, &overflows))};
  return {.tensor = PythonTensors::unwrap(object)};
}

PyObject* tell_update(void (*tell)(const Update&), PyObject* arguments) {
  uint32_t optimizer = 0;
  int is_read_late = 0;
  PyObject *held = nullptr, *partial = nullptr, *scale = nullptr;
  if (PyArg_ParseTuple(arguments, "IOOpO", &optimizer, &held, &partial, &is_read_late, &scale) == 0) return nullptr;
  const auto all = PythonTensors::unwrap_all(held), unsummed = PythonTensors::unwrap_all(partial);
  tell({optimizer, all, unsummed, is_read_late != 0, number_from(scale)});
  Py_RETURN_NONE;
}

}  // namespace

PyObject* py_optimizer(PyObject*, PyObject* arguments) {
  uint32_t id = 0;
  PyObject *name = nullptr, *list = nullptr, *at_zero_rate = nullptr;
  if (PyArg_ParseTuple(arguments, "IUOO", &id, &name, &list, &at_zero_rate) == 0) return nullptr;
  const auto held = PythonTensors::unwrap_all(list), idle = PythonTensors::unwrap_all(at_zero_rate);
  with_session([&](Session& session) { record_optimizer(session, Kind::Optimizer, id, utf8_of(name), held, idle); });
  Py_RETURN_NONE;
}

PyObject* py_is_step_sketched(PyObject*, PyObject*) { return PyBool_FromLong(is_step_sketched() ? 1 : 0); }

PyObject* py_before_update(PyObject*, PyObject* arguments) { return tell_update(before_update, arguments); }

PyObject* py_after_update(PyObject*, PyObject* arguments) { return tell_update(after_update, arguments); }

PyObject* py_step(PyObject*, PyObject* arguments) {
  uint32_t id = 0;
  PyObject *name = nullptr, *list = nullptr, *at_zero_rate = nullptr, *engines_list = nullptr, *rate = nullptr;
  PyObject* settings = nullptr;
  if (PyArg_ParseTuple(arguments, "IUOOOOU", &id, &name, &list, &at_zero_rate, &engines_list, &rate, &settings) == 0)
    return nullptr;
  const auto held = PythonTensors::unwrap_all(list), idle = PythonTensors::unwrap_all(at_zero_rate),
             in_engine = PythonTensors::unwrap_all(engines_list);
  record_step({id, utf8_of(name), held, idle, in_engine, number_from(rate), utf8_of(settings)});
  Py_RETURN_NONE;
}

PyObject* py_own_count(PyObject*, PyObject* arguments) {
  uint32_t optimizer = 0;
  PyObject* steps = nullptr;
  if (PyArg_ParseTuple(arguments, "IO", &optimizer, &steps) == 0) return nullptr;
  record_own_count(optimizer, number_from(steps));
  Py_RETURN_NONE;
}

PyObject* py_clip(PyObject*, PyObject* arguments) {
  PyObject *list = nullptr, *norm = nullptr, *limit = nullptr;
  long long shards = 1;
  if (PyArg_ParseTuple(arguments, "OOOL", &list, &norm, &limit, &shards) == 0) return nullptr;
  const auto parameters = PythonTensors::unwrap_all(list);
  record_clip({parameters, number_from(norm), number_from(limit).plain, shards});
  Py_RETURN_NONE;
}

PyObject* py_loss_scale(PyObject*, PyObject* scale) {
  record_loss_scale(number_from(scale));
  Py_RETURN_NONE;
}

PyObject* py_scaler_update(PyObject*, PyObject*) {
  record_scaler_update();
  Py_RETURN_NONE;
}

PyObject* py_checkpoint(PyObject*, PyObject*) {
  record_checkpoint();
  Py_RETURN_NONE;
}

PyObject* py_place(PyObject*, PyObject* arguments) {
  PyObject *object = nullptr, *list = nullptr;
  long long count = 0, shards = 1;
  if (PyArg_ParseTuple(arguments, "OLO!L", &object, &count, &PyList_Type, &list, &shards) == 0) return nullptr;
  std::vector<Piece> pieces;
  for (PyObject* item : items_of(list)) {
    pieces.push_back(piece_from(item));
    if (PyErr_Occurred() != nullptr) return nullptr;
  }
  if (c10::TensorImpl* tensor = PythonTensors::unwrap(object))
    with_session([&](Session& session) { place_pieces(session, tensor, count, std::move(pieces), shards); });
  Py_RETURN_NONE;
}

}  // namespace gradblame::runtime::python
