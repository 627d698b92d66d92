// Sees every backward() and grad() call, also one that fails before any node runs.
#pragma once

#include <Python.h>

namespace gradblame::runtime::python {

// `descriptor` is the engine's run_backward method. Its C function is swapped, which adds no frame to tracebacks.
// `before` is called ahead of each. False if torch's differs.
bool install_engine_hook(PyObject* descriptor, PyObject* before);
void uninstall_engine_hook();

}  // namespace gradblame::runtime::python
