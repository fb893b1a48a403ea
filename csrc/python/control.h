// RunControl: how another thread stops a run, and where a run leaves its profile.
#pragma once

#include <atomic>

#include "python/api.h"

namespace msd {

struct ControlObject {
  PyObject ob_base;
  std::atomic<bool> terminate;
  PyObject *spans;  // a list
};

extern PyTypeObject control_type;

// The control that an argument gives, where null or None gives none.
ControlObject *control_from(PyObject *argument);

}  // namespace msd
