#define MSD_IMPORTS_NUMPY
#include "python/control.h"
#include "python/executable.h"
#include "python/function.h"
#include "python/module.h"
#include "python/run.h"

namespace msd {
namespace {

PyObject *record_main_thread(PyObject *, PyObject *ident) {
  set_main_thread(PyLong_AsUnsignedLong(ident));
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

PyMethodDef functions[] = {{"set_main_thread", record_main_thread, METH_O, nullptr}, {}};

}  // namespace

bool add_executor(PyObject *module) {
  if (PyArray_ImportNumPyAPI() < 0) return false;
  for (PyTypeObject *type : {&control_type, &executable_type, &function_type, &named_call_type}) {
    if (PyModule_AddType(module, type) < 0) return false;
  }
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace msd
