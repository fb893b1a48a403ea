# cython: language_level=3, boundscheck=False, wraparound=False
"""A kernel written in Cython, and a loop that calls a kernel without the GIL."""

from ms_dispatch cimport (
    MSD_OK, MsdCall, MsdResolved, element_count, native_kernel, resolve, resolved,
)

import numpy as np

import ms_dispatch as msd


cdef int run_relu(void *state, MsdCall *call) noexcept nogil:
    cdef const float *x = <const float *>call.inputs[0].data
    cdef float *y = <float *>call.outputs[0].data
    cdef Py_ssize_t index
    for index in range(element_count(&call.outputs[0])):
        y[index] = 0 if x[index] < 0 else x[index]
    return MSD_OK


relu = native_kernel(run_relu)


def apply_to_rows(op, x, **attributes):
    """`op` of each row of a float32 matrix. The kernel is chosen once, for the first row."""
    cdef const float[:, ::1] rows = x
    owner = resolve(op, (x[0],), attributes)
    cdef MsdResolved *kernel = resolved(owner)
    result = np.empty((len(x), element_count(&kernel.outputs[0])), np.float32)
    cdef float[:, ::1] results = result
    cdef const void *row
    cdef void *out
    cdef Py_ssize_t index
    with nogil:
        for index in range(rows.shape[0]):
            row, out = &rows[index, 0], &results[index, 0]
            if kernel.run(kernel, &row, &out) != MSD_OK:
                with gil:
                    raise msd.errors.KernelError(kernel.error.decode())
    return result
