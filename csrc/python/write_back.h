// Brings what a run has made of a copy of an argument into the argument itself.
#pragma once

#include "python/api.h"

namespace msd {

// A copy of an argument for a run to work on, and what that held at first. The run must not read
// the argument itself, or another thread's write could pass for one of its own.
class WorkingCopy {
 public:
  // Gives the array for the run.
  const Ref &begin(PyArrayObject *content);
  // Overwrites the elements whose bits have changed, and touches no others: another thread or
  // process may have written to those meanwhile.
  void write_changes(PyArrayObject *target, PyArrayObject *result) const;
  size_t held_bytes() const;

 private:
  Ref before_, working_;
};

// Overwrites every element.
void write_all(PyArrayObject *target, PyArrayObject *content);

}  // namespace msd
