// One call from Python, through however many Programs it takes.
#pragma once

#include <utility>
#include <vector>

#include "python/api.h"
#include "python/control.h"
#include "python/function.h"
#include "python/gil.h"
#include "runtime/executor.h"

namespace msd {

using NamedValues = std::vector<std::pair<Ref, Ref>>;

// A run starts and ends with the GIL. It lets go of it only once there is enough native work ahead,
// and takes it back only when a step needs it.
class Run {
 public:
  Run(FunctionObject &root, ControlObject *control);

  // Runs to the end, and returns a list of results that belong to the caller. `out`, if it is an
  // array that the first result can be computed in, becomes that result.
  Ref finish(Match match, Refs arguments, PyObject *out);
  // The same for a Program that another calls: boxed results may be shared.
  Refs call(Match match, Refs arguments, PyObject *out = nullptr);

  // Needs no GIL. Returns false where the run should stop.
  bool checkpoint(int64_t work_ahead);

  // Whether the present Program was called by another, so that its results are not the caller's.
  bool is_in_call() const { return depth_ > 1; }
  bool is_terminated() const { return control && control->terminate.load(); }
  // Keeps the Python error that is set, unless an earlier one has been kept.
  void keep_error();

  Gil gil;
  ArenaPool &arenas;
  ControlObject *const control;
  int64_t budget = kCheckpointWork;
  Ref error;
  NamedValues stored;  // the names and next values of state
  // The state's other copies, the last first, for the next values to be computed in. Or null.
  Refs *spares = nullptr;

 private:
  Lock error_lock_;  // several streams may fail at once
  int32_t depth_ = 0;
};

}  // namespace msd
