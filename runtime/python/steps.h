// What the adapters tell of optimizers and their steps.
#pragma once

#include <Python.h>

namespace gradblame::runtime::python {

PyObject* py_optimizer(PyObject*, PyObject* arguments);
PyObject* py_is_step_sketched(PyObject*, PyObject*);
PyObject* py_before_update(PyObject*, PyObject* arguments);
PyObject* py_after_update(PyObject*, PyObject* arguments);
PyObject* py_step(PyObject*, PyObject* arguments);
PyObject* py_own_count(PyObject*, PyObject* arguments);
PyObject* py_clip(PyObject*, PyObject* arguments);
PyObject* py_loss_scale(PyObject*, PyObject* scale);
PyObject* py_scaler_update(PyObject*, PyObject*);
PyObject* py_checkpoint(PyObject*, PyObject*);
PyObject* py_place(PyObject*, PyObject* arguments);

}  // namespace gradblame::runtime::python
