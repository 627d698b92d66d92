// Reads the calling thread's Python frames without the GIL. All that depends on CPython's version is here.
// A thread's frames cannot change while it is inside a native call, and they keep their code and arguments alive.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX >= 0x030B0000
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
#else
#include <frameobject.h>
#endif

#include <string_view>

#include "trace/event.h"

namespace gradblame::runtime::python {

struct RawFrame {
  PyCodeObject* code;
  int offset;             // Of the instruction, in bytes.
  const PyObject* first;  // The first argument, which is `self` in a method.

  bool operator==(const RawFrame&) const = default;
};

inline const PyObject* through_cell(const PyObject* local) {
  if (local == nullptr || local->ob_type != &PyCell_Type) return local;
  return reinterpret_cast<const PyCellObject*>(local)->ob_ref;
}

#if PY_VERSION_HEX >= 0x030E0000
inline PyObject* object_of(_PyStackRef reference) {
  return reinterpret_cast<PyObject*>(reference.bits & ~uintptr_t{3});
}
#else
inline PyObject* object_of(PyObject* reference) { return reference; }
#endif

// Innermost first.
template <class Visit>
void for_each_frame(Visit&& visit) {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return;
#if PY_VERSION_HEX >= 0x030B0000
#if PY_VERSION_HEX >= 0x030D0000
  const _PyInterpreterFrame* frame = thread->current_frame;
#else
  const _PyInterpreterFrame* frame = thread->cframe->current_frame;
#endif
  for (; frame != nullptr; frame = frame->previous) {
    if (frame->owner > FRAME_OWNED_BY_FRAME_OBJECT) continue;  // The interpreter's own shims.
#if PY_VERSION_HEX >= 0x030D0000
    auto* code = reinterpret_cast<PyCodeObject*>(object_of(frame->f_executable));
    const auto* instruction = reinterpret_cast<const char*>(frame->instr_ptr);
    // A hot constructor call has a shim frame under its __init__, which never reaches a traceable instruction.
    const auto* first_traceable = code->co_code_adaptive + code->_co_firsttraceable * sizeof(*frame->instr_ptr);
    if (frame->owner != FRAME_OWNED_BY_GENERATOR && instruction < first_traceable) continue;
#else
    PyCodeObject* code = frame->f_code;
    const auto* instruction = reinterpret_cast<const char*>(frame->prev_instr);
#endif
    const PyObject* first = code->co_argcount > 0 ? through_cell(object_of(frame->localsplus[0])) : nullptr;
    visit(RawFrame{code, static_cast<int>(instruction - code->co_code_adaptive), first});
  }
#else
  for (const PyFrameObject* frame = thread->frame; frame != nullptr; frame = frame->f_back) {
    PyCodeObject* code = frame->f_code;
    const PyObject* first = code->co_argcount > 0 ? frame->f_localsplus[0] : nullptr;
    for (Py_ssize_t cell = 0; code->co_cell2arg != nullptr && cell < PyTuple_GET_SIZE(code->co_cellvars); ++cell) {
      if (code->co_cell2arg[cell] == 0) first = through_cell(frame->f_localsplus[code->co_nlocals + cell]);
    }
    visit(RawFrame{code, PY_VERSION_HEX >= 0x030A0000 ? frame->f_lasti * 2 : frame->f_lasti, first});
  }
#endif
}

inline PyObject* function_name_of(const PyCodeObject* code) {
#if PY_VERSION_HEX >= 0x030B0000
  return code->co_qualname;
#else
  return code->co_name;
#endif
}

// Null if it takes no argument.
inline PyObject* first_parameter_of(const PyCodeObject* code) {
#if PY_VERSION_HEX >= 0x030B0000
  return code->co_argcount > 0 ? PyTuple_GET_ITEM(code->co_localsplusnames, 0) : nullptr;
#else
  return code->co_argcount > 0 ? PyTuple_GET_ITEM(code->co_varnames, 0) : nullptr;
#endif
}

inline std::string_view line_table_of(const PyCodeObject* code) {
#if PY_VERSION_HEX >= 0x030A0000
  PyObject* table = code->co_linetable;
#else
  PyObject* table = code->co_lnotab;
#endif
  return {PyBytes_AS_STRING(table), static_cast<size_t>(PyBytes_GET_SIZE(table))};
}

}  // namespace gradblame::runtime::python
