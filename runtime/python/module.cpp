// The extension module that the Python adapters call. python/gradblame/_native.py gives its signatures.
#include "runtime/python/python_stacks.h"

#include "runtime/core/sources.h"
#include "runtime/core/stacks.h"
#include "runtime/python/branches.h"
#include "runtime/python/engine_hook.h"
#include "runtime/python/python_tensors.h"
#include "runtime/python/regions.h"
#include "runtime/python/steps.h"
#include "runtime/steps.h"
#include "trace/run_folder.h"

namespace gradblame::runtime::python {
namespace {

// Runs `work` under the lock and returns its number, or 0 if nothing is being recorded.
template <class Work>
PyObject* recorded_number(Work&& work) {
  uint64_t number = 0;
  with_session([&](Session& session) { number = work(session); });
  return PyLong_FromUnsignedLongLong(number);
}

std::vector<trace::TensorId> ids_in(PyObject* list) {
  std::vector<trace::TensorId> ids;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(list); ++index) {
    ids.push_back(PyLong_AsUnsignedLongLongMask(PyList_GET_ITEM(list, index)));
  }
  return ids;
}

// Items are tensors, or the ids of parameters.
std::vector<Operand> operands_in(Session& session, PyObject* list) {
  std::vector<Operand> operands;
  for (Py_ssize_t index = 0; list != nullptr && index < PyList_GET_SIZE(list); ++index) {
    PyObject* item = PyList_GET_ITEM(list, index);
    if (c10::TensorImpl* tensor = PythonTensors::unwrap(item)) {
      operands.push_back(identify(session, tensor));
    } else if (PyLong_CheckExact(item)) {
      operands.push_back({PyLong_AsUnsignedLongLongMask(item), Operand::kLasting});
    }
  }
  return operands;
}

PyObject* py_start(PyObject*, PyObject* arguments) {
  PyObject *folder = nullptr, *properties = nullptr, *type = nullptr, *sample = nullptr, *address = nullptr;
  PyObject *engine_method = nullptr, *before_backward = nullptr;
  if (PyArg_ParseTuple(arguments, "UO!O!OOOO", &folder, &PyDict_Type, &properties, &PyType_Type, &type, &sample,
                       &address, &engine_method, &before_backward) == 0) {
    return nullptr;
  }
  if (!PythonTensors::calibrate(reinterpret_cast<PyTypeObject*>(type), sample, PyLong_AsVoidPtr(address)) ||
      !install_engine_hook(engine_method, before_backward)) {
    PyErr_SetString(PyExc_RuntimeError, "this torch's tensors or autograd engine are not laid out as expected");
    return nullptr;
  }
  Settings settings = Settings::from_environment(utf8_of(folder));
  PyObject *key = nullptr, *value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(properties, &position, &key, &value) != 0;) {
    if (PyUnicode_Check(key) && PyUnicode_Check(value)) settings.properties[utf8_of(key)] = utf8_of(value);
  }
  install_python_stacks();
  start(std::move(settings));
  Py_RETURN_NONE;
}

PyObject* py_stop(PyObject*, PyObject* exit_status) {
  stop(PyLong_Check(exit_status) ? std::optional<int>(PyLong_AsUnsignedLongMask(exit_status)) : std::nullopt);
  uninstall_engine_hook();
  uninstall_python_stacks();
  Py_RETURN_NONE;
}

PyObject* py_lost_in_fork(PyObject*, PyObject*) { return PyBool_FromLong(lost_session_in_fork() ? 1 : 0); }

PyObject* py_has_file(PyObject*, PyObject*) {
  return recorded_number([](Session& session) { return session.has_file() ? 1 : 0; });
}

PyObject* py_emit(PyObject*, PyObject* arguments, PyObject* keywords) {
  static const char* names[] = {"kind",  "name",  "subject", "value",   "other",  // NOLINT(*-avoid-c-arrays)
                                "flags", "stack", "inputs",  "outputs", "message", nullptr};
  unsigned char kind = 0;
  unsigned long long value = 0, other = 0;
  long long stack = -1;
  Event event;
  PyObject *name = nullptr, *inputs = nullptr, *outputs = nullptr, *message = nullptr;
  if (PyArg_ParseTupleAndKeywords(arguments, keywords, "b|UIKKILO!O!U", const_cast<char**>(names), &kind, &name,
                                  &event.subject, &value, &other, &event.flags, &stack, &PyList_Type, &inputs,
                                  &PyList_Type, &outputs, &message) == 0) {
    return nullptr;
  }
  with_session([&](Session& session) {
    record_this_thread();
    event.kind = static_cast<Kind>(kind);
    const std::string text = name != nullptr ? utf8_of(name) : "";
    event.name = message != nullptr ? session.intern_error(utf8_of(message), text) : session.intern(text);
    event.value = value;
    event.other = other;
    event.stack = stack < 0 ? current_stack(session) : static_cast<StackId>(stack);
    event.inputs = operands_in(session, inputs);
    event.outputs = operands_in(session, outputs);
    session.emit(event);
  });
  Py_RETURN_NONE;
}

PyObject* py_declare(PyObject*, PyObject* object) {
  c10::TensorImpl* tensor = PythonTensors::unwrap(object);
  return recorded_number(
      [&](Session& session) { return tensor != nullptr ? identify_lasting(session, tensor).id : 0; });
}

PyObject* py_shape(PyObject*, PyObject* object) {
  const c10::TensorImpl* tensor = PythonTensors::unwrap(object);
  return recorded_number([&](Session& session) { return tensor != nullptr ? session.intern(shape_of(tensor)) : 0; });
}

// A program has a million objects, and a loop in Python would take a tenth of a second over them.
PyObject* py_instances_among(PyObject*, PyObject* arguments) {
  PyObject *objects = nullptr, *types = nullptr;
  if (PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &objects, &PyTuple_Type, &types) == 0) return nullptr;
  PyObject* found = PyList_New(0);
  const std::span wanted(PySequence_Fast_ITEMS(types), PyTuple_GET_SIZE(types));
  for (PyObject* each : std::span(PySequence_Fast_ITEMS(objects), PyList_GET_SIZE(objects))) {
    const auto is_its = [&](PyObject* type) { return PyObject_TypeCheck(each, reinterpret_cast<PyTypeObject*>(type)); };
    if (found == nullptr || !PyType_HasFeature(Py_TYPE(each), Py_TPFLAGS_HEAPTYPE)) continue;
    if (std::ranges::any_of(wanted, is_its) && PyList_Append(found, each) != 0) Py_CLEAR(found);
  }
  return found;
}

PyObject* py_stack_outside(PyObject*, PyObject* object) {
  return recorded_number([&](Session& session) { return session.table<PythonStacks>().outside_of(session, object); });
}

PyObject* py_traceback_stack(PyObject*, PyObject* list) {
  std::vector<RawFrame> frames;
  for (Py_ssize_t index = 0; PyList_Check(list) && index < PyList_GET_SIZE(list); ++index) {
    RawFrame frame{};
    if (PyArg_ParseTuple(PyList_GET_ITEM(list, index), "O!i", &PyCode_Type, &frame.code, &frame.offset) == 0)
      return nullptr;
    frames.push_back(frame);
  }
  return recorded_number([&](Session& session) { return session.table<PythonStacks>().intern(session, frames); });
}

PyObject* py_add_module(PyObject*, PyObject* module) {
  return recorded_number([&](Session& session) { return session.table<PythonStacks>().add_module(module); });
}

// A weak reference's callback. It runs no Python code, in which a signal handler's exception would be ignored.
PyObject* py_forget_module(PyObject*, PyObject* arguments) {
  PyObject *table = nullptr, *address = nullptr, *reference = nullptr;
  if (PyArg_ParseTuple(arguments, "O!OO", &PyDict_Type, &table, &address, &reference) == 0) return nullptr;
  const auto* module = static_cast<const PyObject*>(PyLong_AsVoidPtr(address));
  with_session([&](Session& session) { session.table<PythonStacks>().forget_module(module); });
  if (PyDict_Contains(table, address) == 1 && PyDict_DelItem(table, address) != 0) return nullptr;
  Py_RETURN_NONE;
}

PyObject* py_read_first_weights(PyObject*, PyObject* arguments) {
  PyObject *held = nullptr, *in_engine = nullptr;
  if (PyArg_ParseTuple(arguments, "OO", &held, &in_engine) == 0) return nullptr;
  read_first_weights(PythonTensors::unwrap_all(held), PythonTensors::unwrap_all(in_engine));
  Py_RETURN_NONE;
}

PyObject* py_read_resting_weights(PyObject*, PyObject* parameters) {
  read_resting_weights(PythonTensors::unwrap_all(parameters));
  Py_RETURN_NONE;
}

PyObject* py_set_shard_slot(PyObject*, PyObject* descriptor) {
  PythonTensors::set_shard_slot(descriptor);
  Py_RETURN_NONE;
}

PyObject* py_stand_in(PyObject*, PyObject* arguments) {
  unsigned char role = 0;
  PyObject *object = nullptr, *parameters = nullptr;
  if (PyArg_ParseTuple(arguments, "ObO!", &object, &role, &PyList_Type, &parameters) == 0) return nullptr;
  if (c10::TensorImpl* tensor = PythonTensors::unwrap(object)) {
    with_session([&](Session& session) {
      record_stand_in(session, tensor, static_cast<trace::StandInRole>(role), ids_in(parameters));
    });
  }
  Py_RETURN_NONE;
}

PyObject* py_set_property(PyObject*, PyObject* arguments) {
  PyObject *key = nullptr, *value = nullptr;
  if (PyArg_ParseTuple(arguments, "UU", &key, &value) == 0) return nullptr;
  with_session([&](Session& session) { session.writer().set_property(utf8_of(key), utf8_of(value)); });
  Py_RETURN_NONE;
}

PyObject* py_set_engine_folder(PyObject*, PyObject* folder) {
  record_engine();
  with_session([&](Session& session) {
    session.table<PythonStacks>().set_engine_folder(utf8_of(folder));
    session.writer().set_property("engine_folder", utf8_of(folder));
  });
  Py_RETURN_NONE;
}

PyObject* py_is_thread_recorded(PyObject*, PyObject*) { return PyBool_FromLong(is_this_thread_recorded() ? 1 : 0); }

PyObject* py_take_progress(PyObject*, PyObject*) {
  Progress progress{};
  with_session([&](Session& session) { progress = take_progress(session); });
  return Py_BuildValue("(OO)", progress.gradients_were_cleared ? Py_True : Py_False,
                       progress.leaves_were_updated ? Py_True : Py_False);
}

PyObject* str_of(const std::string& text) {
  return PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape");
}

// Called as (code, from, to). No Python frame is added, which a profiler, a debugger or torch.compile would meet.
PyObject* py_on_branch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  const auto offset = [&](size_t index) { return static_cast<int>(PyLong_AsLong(arguments[index])); };
  if (count == 3 && PyCode_Check(arguments[0]) &&
      record_branch(reinterpret_cast<PyCodeObject*>(arguments[0]), offset(1), offset(2)))
    Py_RETURN_NONE;
  static PyObject* const disable = PyObject_GetAttrString(PySys_GetObject("monitoring"), "DISABLE");
  Py_XINCREF(disable);
  return disable;
}

PyObject* py_wants_more_branches(PyObject*, PyObject*) {
  return recorded_number(
      [](Session& session) { return session.table<PythonStacks>().take_new_ways_to_collectives() ? 1 : 0; });
}

PyObject* py_create_run_folder(PyObject*, PyObject* output) {
  try {
    return str_of(trace::create_run_folder(utf8_of(output)).path.string());
  } catch (const std::system_error& error) {
    errno = error.code().value();
    return PyErr_SetFromErrno(PyExc_OSError);
  }
}

PyObject* py_source_requests(PyObject*, PyObject*) {
  std::vector<Sources::Request> requests;
  with_session([&](Session& session) { requests = session.table<Sources>().requests(); });
  PyObject* list = PyList_New(std::ssize(requests));
  for (Py_ssize_t index = 0; list != nullptr && index < std::ssize(requests); ++index) {
    const auto& [path, is_on_disk, earlier_text] = requests[index];
    PyList_SET_ITEM(list, index,
                    Py_BuildValue("(NON)", str_of(path), is_on_disk ? Py_True : Py_False, str_of(earlier_text)));
  }
  return list;
}

PyObject* py_offer_source(PyObject*, PyObject* arguments) {
  PyObject *path = nullptr, *text = nullptr, *codes = nullptr;
  if (PyArg_ParseTuple(arguments, "UU|O!", &path, &text, &PyList_Type, &codes) == 0) return nullptr;
  std::optional<std::set<std::string>> fingerprints;
  if (codes != nullptr) fingerprints.emplace();
  for (Py_ssize_t index = 0; codes != nullptr && index < PyList_GET_SIZE(codes); ++index) {
    PyObject* code = PyList_GET_ITEM(codes, index);
    if (PyCode_Check(code)) fingerprints->insert(fingerprint_of(reinterpret_cast<PyCodeObject*>(code)));
  }
  with_session(
      [&](Session& session) { session.table<Sources>().offer(session, utf8_of(path), utf8_of(text), fingerprints); });
  Py_RETURN_NONE;
}

PyObject* py_close_source_requests(PyObject*, PyObject*) {
  with_session([](Session& session) { session.table<Sources>().close_requests(session); });
  Py_RETURN_NONE;
}

PyCFunction fast_call(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

PyMethodDef methods[] = {  // NOLINT(*-avoid-c-arrays)
    {"start", py_start, METH_VARARGS, nullptr},
    {"stop", py_stop, METH_O, nullptr},
    {"lost_in_fork", py_lost_in_fork, METH_NOARGS, nullptr},
    {"has_file", py_has_file, METH_NOARGS, nullptr},
    {"emit", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(py_emit)), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"declare", py_declare, METH_O, nullptr},
    {"shape", py_shape, METH_O, nullptr},
    {"instances_among", py_instances_among, METH_VARARGS, nullptr},
    {"stack_outside", py_stack_outside, METH_O, nullptr},
    {"traceback_stack", py_traceback_stack, METH_O, nullptr},
    {"add_module", py_add_module, METH_O, nullptr},
    {"forget_module", py_forget_module, METH_VARARGS, nullptr},
    {"optimizer", py_optimizer, METH_VARARGS, nullptr},
    {"read_first_weights", py_read_first_weights, METH_VARARGS, nullptr},
    {"read_resting_weights", py_read_resting_weights, METH_O, nullptr},
    {"step", py_step, METH_VARARGS, nullptr},
    {"own_count", py_own_count, METH_VARARGS, nullptr},
    {"clip", py_clip, METH_VARARGS, nullptr},
    {"loss_scale", py_loss_scale, METH_O, nullptr},
    {"scaler_update", py_scaler_update, METH_NOARGS, nullptr},
    {"checkpoint", py_checkpoint, METH_NOARGS, nullptr},
    {"is_step_sketched", py_is_step_sketched, METH_NOARGS, nullptr},
    {"before_update", py_before_update, METH_VARARGS, nullptr},
    {"after_update", py_after_update, METH_VARARGS, nullptr},
    {"place", py_place, METH_VARARGS, nullptr},
    {"set_shard_slot", py_set_shard_slot, METH_O, nullptr},
    {"set_engine_folder", py_set_engine_folder, METH_O, nullptr},
    {"know_all_regions", py_know_all_regions, METH_O, nullptr},
    {"region_stack", py_region_stack, METH_VARARGS, nullptr},
    {"define_region", py_define_region, METH_VARARGS, nullptr},
    {"begin_region", fast_call(py_begin_region), METH_FASTCALL, nullptr},
    {"end_region", fast_call(py_end_region), METH_FASTCALL, nullptr},
    {"stand_in", py_stand_in, METH_VARARGS, nullptr},
    {"set_property", py_set_property, METH_VARARGS, nullptr},
    {"is_thread_recorded", py_is_thread_recorded, METH_NOARGS, nullptr},
    {"take_progress", py_take_progress, METH_NOARGS, nullptr},
    {"on_branch", fast_call(py_on_branch), METH_FASTCALL, nullptr},
    {"wants_more_branches", py_wants_more_branches, METH_NOARGS, nullptr},
    {"create_run_folder", py_create_run_folder, METH_O, nullptr},
    {"source_requests", py_source_requests, METH_NOARGS, nullptr},
    {"offer_source", py_offer_source, METH_VARARGS, nullptr},
    {"close_source_requests", py_close_source_requests, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "gradblame_recorder", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace gradblame::runtime::python

PyMODINIT_FUNC PyInit_gradblame_recorder() { return PyModule_Create(&gradblame::runtime::python::definition); }
