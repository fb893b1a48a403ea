// Tells ThreadSanitizer of the critical sections that our modules enter. It cannot see them by
// itself, as their locks are taken inside Python, which is not instrumented.
#pragma once

#include <Python.h>
#include <sanitizer/tsan_interface.h>

inline void begin_visibly(PyCriticalSection *section, PyObject *object) {
  PyCriticalSection_Begin(section, object);
  __tsan_acquire(&object->ob_mutex);
}

inline void end_visibly(PyCriticalSection *section) {
  // A section inside another on the same object takes no lock of its own.
  if (section->_cs_mutex) __tsan_release(section->_cs_mutex);
  PyCriticalSection_End(section);
}

#define PyCriticalSection_Begin begin_visibly
#define PyCriticalSection_End end_visibly
