// The corners of CPython's API that the dispatcher needs, without reference counting.
#ifndef MSD_REGISTRY_CPYTHON_H
#define MSD_REGISTRY_CPYTHON_H

#include <Python.h>

namespace msd {

// As hash(), but with no call for a string that has been hashed before.
inline Py_hash_t quick_hash(PyObject *object) {
  if (PyUnicode_CheckExact(object)) {
    const Py_hash_t cached = reinterpret_cast<PyASCIIObject *>(object)->hash;
    if (cached != -1) return cached;
  }
  return PyObject_Hash(object);
}

// As PyObject_Vectorcall, but straight into a Python function.
inline PyObject *quick_call(PyObject *callable, PyObject *const *arguments, size_t flags,
                            PyObject *names) {
  if (!PyFunction_Check(callable)) return PyObject_Vectorcall(callable, arguments, flags, names);
  const vectorcallfunc enter = reinterpret_cast<PyFunctionObject *>(callable)->vectorcall;
  return enter(callable, arguments, flags, names);
}

// Makes calls of a type's instances go to the function pointer `offset` bytes into each.
inline void set_vectorcall(PyObject *type_object, Py_ssize_t offset) {
  auto *type = reinterpret_cast<PyTypeObject *>(type_object);
  type->tp_vectorcall_offset = offset;
  type->tp_call = PyVectorcall_Call;
  type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  PyType_Modified(type);
}

using FastFunction = PyObject *(*)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

// The interpreter calls a function defined so directly; one that Cython wraps costs twice as much.
inline PyMethodDef fast_definition(const char *name, FastFunction function, const char *doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL | METH_KEYWORDS, doc};
}

inline int add_method(PyObject *type_object, PyMethodDef *definition) {
  auto *type = reinterpret_cast<PyTypeObject *>(type_object);
  PyObject *method = PyDescr_NewMethod(type, definition);
  if (!method) return -1;
  const int status = PyDict_SetItemString(type->tp_dict, definition->ml_name, method);
  Py_DECREF(method);
  PyType_Modified(type);
  return status;
}

}  // namespace msd

#endif
