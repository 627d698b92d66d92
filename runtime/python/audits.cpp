#include "runtime/python/audits.h"

#include "runtime/python/python_tensors.h"

namespace gradblame::runtime::python {
namespace {

std::vector<int64_t> integers_in(PyObject* tuple) {
  std::vector<int64_t> integers;
  for (PyObject* item : std::span(PySequence_Fast_ITEMS(tuple), PyTuple_GET_SIZE(tuple)))
    integers.push_back(PyLong_AsLongLong(item));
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

}  // namespace

PyObject* py_is_step_audited(PyObject*, PyObject*) { return PyBool_FromLong(is_step_audited() ? 1 : 0); }

PyObject* py_before_update(PyObject*, PyObject* arguments) {
  uint32_t optimizer = 0;
  int is_read_late = 0;
  PyObject *held = nullptr, *partial = nullptr;
  if (PyArg_ParseTuple(arguments, "IOOp", &optimizer, &held, &partial, &is_read_late) == 0) return nullptr;
  audit_before_update(optimizer, PythonTensors::unwrap_all(held), PythonTensors::unwrap_all(partial),
                      is_read_late != 0);
  Py_RETURN_NONE;
}

PyObject* py_after_update(PyObject*, PyObject* arguments) {
  uint32_t optimizer = 0;
  PyObject *held = nullptr, *partial = nullptr;
  if (PyArg_ParseTuple(arguments, "IOO", &optimizer, &held, &partial) == 0) return nullptr;
  audit_after_update(optimizer, PythonTensors::unwrap_all(held), PythonTensors::unwrap_all(partial));
  Py_RETURN_NONE;
}

PyObject* py_place(PyObject*, PyObject* arguments) {
  PyObject *object = nullptr, *list = nullptr;
  long long count = 0;
  int is_shard = 0;
  if (PyArg_ParseTuple(arguments, "OLO!p", &object, &count, &PyList_Type, &list, &is_shard) == 0) return nullptr;
  std::vector<Piece> pieces;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(list); ++index) {
    pieces.push_back(piece_from(PyList_GET_ITEM(list, index)));
    if (PyErr_Occurred() != nullptr) return nullptr;
  }
  if (c10::TensorImpl* tensor = PythonTensors::unwrap(object))
    with_session([&](Session& session) { place_pieces(session, tensor, count, std::move(pieces), is_shard != 0); });
  Py_RETURN_NONE;
}

}  // namespace gradblame::runtime::python
