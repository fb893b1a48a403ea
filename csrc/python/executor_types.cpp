#include "python/module.h"

bool msd::add_executor(PyObject *) { return true; }
