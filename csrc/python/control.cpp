#include "python/control.h"

#include "python/types.h"

namespace msd {
namespace {

ControlObject &control_of(PyObject *self) { return *reinterpret_cast<ControlObject *>(self); }

PyObject *create(PyTypeObject *type, PyObject *, PyObject *) {
  return entry_point([&] {
    Ref self = Ref::steal(type->tp_alloc(type, 0));
    control_of(self.get()).spans = Ref::steal(PyList_New(0)).release();
    return self;
  });
}

void destroy(PyObject *self) {
  PyObject_GC_UnTrack(self);
  Py_XDECREF(control_of(self).spans);
  Py_TYPE(self)->tp_free(self);
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(control_of(self).spans);
  return 0;
}

PyObject *get_terminate(PyObject *self, void *) {
  return PyBool_FromLong(control_of(self).terminate);
}

int set_terminate(PyObject *self, PyObject *value, void *) {
  const int truth = value ? PyObject_IsTrue(value) : 0;
  if (truth < 0) return -1;
  control_of(self).terminate = truth;
  return 0;
}

PyObject *get_spans(PyObject *self, void *) { return Py_NewRef(control_of(self).spans); }

PyGetSetDef attributes[] = {
    {"terminate", get_terminate, set_terminate, "While true, runs with this control stop."},
    {"_spans", get_spans, nullptr, "What the profiling marks of runs have recorded."},
    {},
};

}  // namespace

PyTypeObject control_type = [] {
  PyTypeObject type = plain_type("ms_dispatch.runtime.RunControl", sizeof(ControlObject),
                                 "Stops runs from another thread, and receives their profile.");
  type.tp_flags |= Py_TPFLAGS_BASETYPE;
  type.tp_new = create;
  type.tp_dealloc = destroy;
  type.tp_traverse = traverse;
  type.tp_getset = attributes;
  return type;
}();

ControlObject *control_from(PyObject *argument) {
  if (!argument || argument == Py_None) return nullptr;
  if (PyObject_TypeCheck(argument, &control_type)) return &control_of(argument);
  PyErr_Format(PyExc_TypeError, "expected a RunControl, not %s", Py_TYPE(argument)->tp_name);
  throw PythonError();
}

}  // namespace msd
