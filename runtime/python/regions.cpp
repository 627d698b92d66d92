#include "runtime/python/regions.h"

#include "runtime/observers/regions.h"
#include "runtime/python/python_stacks.h"
#include "runtime/python/python_tensors.h"

namespace gradblame::runtime::python {
namespace {

std::vector<c10::TensorImpl*> tensors_by_place(PyObject* sequence) {
  std::vector<c10::TensorImpl*> tensors(items_of(sequence).size());
  std::ranges::transform(items_of(sequence), tensors.begin(), PythonTensors::unwrap);
  return tensors;
}

bool read_operands(PyObject* list, Region& region, std::vector<Operand>& operands) {
  for (PyObject* item : items_of(list)) {
    uint32_t slot = 0;
    uint16_t flags = 0;
    if (PyArg_ParseTuple(item, "IH", &slot, &flags) == 0) return false;
    operands.push_back({slot, flags});
    region.slot_count = std::max(region.slot_count, slot + 1);
  }
  return true;
}

}  // namespace

PyObject* py_know_all_regions(PyObject*, PyObject* knows) {
  knows_all_regions = knows == Py_True;
  Py_RETURN_NONE;
}

PyObject* py_region_stack(PyObject*, PyObject* arguments) {
  Py_ssize_t replaced = 0;
  PyObject* list = nullptr;
  if (PyArg_ParseTuple(arguments, "nO", &replaced, &list) == 0) return nullptr;
  std::vector<RawFrame> frames(items_of(list).size());
  for (size_t index = 0; index < frames.size(); ++index) {
    RawFrame& frame = frames[index];
    if (PyArg_ParseTuple(items_of(list)[index], "O!iO", &PyCode_Type, &frame.code, &frame.offset, &frame.first) == 0)
      return nullptr;
  }
  StackId stack = 0;
  with_session([&](Session& session) { stack = session.table<PythonStacks>().in_region(session, replaced, frames); });
  return PyLong_FromUnsignedLong(stack);
}

PyObject* py_define_region(PyObject*, PyObject* arguments) {
  unsigned long long graph = 0;
  PyObject *ops = nullptr, *results = nullptr;
  int may_communicate = 0;
  if (PyArg_ParseTuple(arguments, "KOOp", &graph, &ops, &results, &may_communicate) == 0) return nullptr;
  Region region{.may_communicate = may_communicate != 0};
  for (PyObject* op : items_of(ops)) {
    Event event;
    PyObject *name = nullptr, *inputs = nullptr, *outputs = nullptr;
    if (PyArg_ParseTuple(op, "bUIIKOO", &event.kind, &name, &event.flags, &event.stack, &event.value, &inputs,
                         &outputs) == 0 ||
        !read_operands(inputs, region, event.inputs) || !read_operands(outputs, region, event.outputs))
      return nullptr;
    with_session([&](Session& session) { event.name = session.intern(utf8_of(name)); });
    region.ops.push_back(std::move(event));
  }
  for (PyObject* slot : items_of(results)) region.result_slots.push_back(PyLong_AsUnsignedLongMask(slot));
  define_region(graph, std::move(region));
  Py_RETURN_NONE;
}

PyObject* py_begin_region(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  const RegionCall call =
      count == 2 ? begin_region(PyLong_AsUnsignedLongLongMask(arguments[0]), tensors_by_place(arguments[1]))
                 : RegionCall::NotRecorded;
  return PyLong_FromLong(static_cast<long>(call));
}

PyObject* py_end_region(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count == 2) end_region(tensors_by_place(arguments[0]), tensors_by_place(arguments[1]), arguments[1] != Py_None);
  Py_RETURN_NONE;
}

}  // namespace gradblame::runtime::python
