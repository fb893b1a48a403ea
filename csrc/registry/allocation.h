// Makes the result of a small pointwise call, where NumPy's constructor would be most of the cost.
#ifndef MSD_REGISTRY_ALLOCATION_H
#define MSD_REGISTRY_ALLOCATION_H

#include <Python.h>
#include <numpy/arrayobject.h>

#include <cstdint>

namespace msd {

// Whether the running NumPy is one whose constructor `assemble_array` is known to mirror.
inline bool knows_array_internals() {
  constexpr int kNumpy24 = 0x15;
  return PyArray_RUNTIME_VERSION <= kNumpy24 &&
         PyArray_Type.tp_basicsize == sizeof(PyArrayObject_fields);
}

// What PyArray_NewFromDescr makes of a plain dtype and a shape with no zero, less its checks
// and its report to tracemalloc. Takes over the reference to `policy`, a capsule of `handler`.
inline PyObject *assemble_array(PyArrayObject *like, PyArray_Descr *dtype, size_t bytes,
                                PyObject *policy, PyDataMem_Handler *handler) {
  auto *array = static_cast<PyArrayObject_fields *>(PyObject_Malloc(sizeof(PyArrayObject_fields)));
  if (!array) {
    Py_DECREF(policy);
    return PyErr_NoMemory();
  }
  PyObject_Init(reinterpret_cast<PyObject *>(array), &PyArray_Type);
  // Field by field, as clearing the whole struct compiles to a slow string instruction.
  array->data = nullptr;
  array->nd = 0;
  array->strides = nullptr;
  array->base = nullptr;
  array->flags = 0;
  array->weakreflist = nullptr;
  array->_buffer_info = nullptr;
  Py_INCREF(dtype);
  array->descr = dtype;
  array->mem_handler = policy;
  const int rank = PyArray_NDIM(like);
  array->dimensions = PyDimMem_NEW(2 * rank);
  if (array->dimensions) {
    array->nd = rank;
    array->strides = array->dimensions + rank;
    npy_intp step = PyDataType_ELSIZE(dtype);
    for (int axis = rank - 1; axis >= 0; axis--) {
      array->dimensions[axis] = PyArray_DIM(like, axis);
      array->strides[axis] = step;
      step *= PyArray_DIM(like, axis);
    }
    array->data = static_cast<char *>(handler->allocator.malloc(handler->allocator.ctx, bytes));
  }
  if (!array->data) {
    Py_DECREF(array);
    return PyErr_NoMemory();
  }
  array->flags =
      NPY_ARRAY_CARRAY | NPY_ARRAY_OWNDATA | (PyArray_FLAGS(like) & NPY_ARRAY_F_CONTIGUOUS);
  return reinterpret_cast<PyObject *>(array);
}

// An uninitialised array of `dtype`, shaped as the C-contiguous `like`, which has `count` elements.
[[gnu::always_inline]] inline PyObject *empty_like(PyArrayObject *like, PyArray_Descr *dtype,
                                                   int64_t count) {
  constexpr int64_t kSmall = 256;
  if (count > 0 && count <= kSmall && PyArray_NDIM(like) > 0 && knows_array_internals()) {
    PyObject *policy = PyDataMem_GetHandler();
    if (!policy) return nullptr;
    if (policy == PyDataMem_DefaultHandler) {
      static auto *const handler =
          static_cast<PyDataMem_Handler *>(PyCapsule_GetPointer(policy, "mem_handler"));
      return assemble_array(like, dtype, count * PyDataType_ELSIZE(dtype), policy, handler);
    }
    Py_DECREF(policy);
  }
  Py_INCREF(dtype);
  return PyArray_NewFromDescr(&PyArray_Type, dtype, PyArray_NDIM(like), PyArray_DIMS(like), nullptr,
                              nullptr, 0, nullptr);
}

}  // namespace msd

#endif
