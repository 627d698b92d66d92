// What the adapters call for the gradient ledger.
#pragma once

#include <Python.h>

namespace gradblame::runtime::python {

PyObject* py_is_step_audited(PyObject*, PyObject*);
PyObject* py_before_update(PyObject*, PyObject* arguments);
PyObject* py_after_update(PyObject*, PyObject* arguments);
PyObject* py_place(PyObject*, PyObject* arguments);

}  // namespace gradblame::runtime::python
