#define MSD_IMPORTS_NUMPY
#include "python/control.h"
#include "python/executable.h"
#include "python/function.h"
#include "python/machine_code.h"
#include "python/module.h"
#include "python/process.h"
#include "python/transaction.h"

namespace msd {

bool add_executor(PyObject *module) {
  if (PyArray_ImportNumPyAPI() < 0) return false;
  for (PyTypeObject *type : {&control_type, &executable_type, &function_type, &machine_code_type,
                             &named_call_type, &transaction_type}) {
    if (PyModule_AddType(module, type) < 0) return false;
  }
  watch_process();
  return true;
}

}  // namespace msd
