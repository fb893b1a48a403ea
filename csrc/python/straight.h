// Runs Programs that are only a row of kernels, without the executor.
#pragma once

#include "python/api.h"

namespace msd {

// The dispatcher's way into a Function, for calls too small to be worth letting go of the GIL.
// Gives the one result or a tuple of them, or null with an exception set. Where the Function has
// to be called instead, it gives null with none set. `out` may be null.
PyObject *call_straight(PyObject *function, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *out);

// A capsule of an MsdResolved for arguments like these, or None if their Program is not straight.
// Each run gives new data for those whose positions are in `moving`.
Ref resolve(PyObject *function, Refs arguments, const std::vector<int32_t> &moving);

}  // namespace msd
