// Function: a bounded cache of Executables, and the arenas that their runs share.
#pragma once

#include <memory>

#include "python/api.h"
#include "python/arenas.h"
#include "python/executable.h"

namespace msd {

struct FunctionObject {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  Lock lock;   // of the cache
  Refs cache;  // the most recently used first
  ArenaPool arenas;
};

extern PyTypeObject function_type;
extern PyTypeObject named_call_type;

// An Executable that serves a call, and the instance that is reserved for it.
struct Match {
  Ref executable;
  std::unique_ptr<Instance> instance;
};

// Copies those arguments that a kernel cannot read where they are.
void normalize(Refs &arguments);

// These take normalized arguments. The first gives no instance on a miss; the second plans.
Match find_cached(FunctionObject &function, const Refs &arguments);
Match find_or_plan(FunctionObject &function, const Refs &arguments);

}  // namespace msd
