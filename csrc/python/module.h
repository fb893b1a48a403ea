// The parts of the `_native` module that are written against CPython's own API.
#pragma once

#include <Python.h>

namespace msd {

// Adds the executor's types to the module. Returns false with a Python error set on failure.
bool add_executor(PyObject *module);

}  // namespace msd
