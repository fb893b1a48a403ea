// What the module's static Python types have in common.
#pragma once

#include <cstddef>

#include "python/api.h"

namespace msd {

inline PyTypeObject plain_type(const char *name, size_t size, const char *doc) {
  PyTypeObject type{PyVarObject_HEAD_INIT(nullptr, 0)};
  type.tp_name = name;
  type.tp_basicsize = size;
  type.tp_doc = doc;
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC;
  return type;
}

// One whose instances are called through their member `vectorcall`.
template <typename Object>
PyTypeObject callable_type(const char *name, const char *doc) {
  PyTypeObject type = plain_type(name, sizeof(Object), doc);
  type.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_vectorcall_offset = offsetof(Object, vectorcall);
  type.tp_call = PyVectorcall_Call;
  return type;
}

// A callable Python object that holds a C++ one.
template <typename Content>
struct Callable {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  Content content;

  static Content &of(PyObject *self) { return reinterpret_cast<Callable *>(self)->content; }

  // An instance whose content is still empty.
  static Ref allocate(PyTypeObject *type, vectorcallfunc call) {
    Ref self = Ref::steal(type->tp_alloc(type, 0));
    self.as<Callable>()->vectorcall = call;
    new (&of(self.get())) Content();
    return self;
  }

  static PyTypeObject define(const char *name, const char *doc, newfunc create,
                             traverseproc traverse) {
    PyTypeObject type = callable_type<Callable>(name, doc);
    type.tp_new = create;
    type.tp_traverse = traverse;
    type.tp_dealloc = [](PyObject *self) {
      PyObject_GC_UnTrack(self);
      of(self).~Content();
      Py_TYPE(self)->tp_free(self);
    };
    return type;
  }
};

}  // namespace msd
