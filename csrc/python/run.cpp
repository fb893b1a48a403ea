#include "python/run.h"

#include "python/invocation.h"

namespace msd {

Run::Run(FunctionObject &root, ControlObject *run_control)
    : arenas(root.arenas), control(run_control) {
  arenas.age();
}

Ref Run::finish(Match match, Refs arguments, PyObject *out) {
  return list_of(call(std::move(match), std::move(arguments), out));
}

Refs Run::call(Match match, Refs arguments, PyObject *out) {
  const bool is_outermost = depth_++ == 0;
  for (;;) {
    Ref next;
    {
      Invocation invocation(*this, std::move(match));
      const int32_t deferred = invocation.run(std::move(arguments), out);
      if (deferred == kNone) {
        depth_--;
        return invocation.results(is_outermost);
      }
      next = invocation.callee(deferred);
      arguments = invocation.arguments_of(deferred);
    }
    match = find_or_plan(*next.as<FunctionObject>(), arguments);
    out = nullptr;
  }
}

void Run::keep_error() {
  Ref latest = take_error();
  const Locked locked(error_lock_);
  if (!error) error = std::move(latest);
}

bool Run::checkpoint(int64_t work_ahead) {
  const int64_t time = now();
  bool goes_on = !is_terminated();
  if (goes_on && !gil.handle_signals(time)) {
    keep_error();
    goes_on = false;
  }
  // Even a run that is stopping lets go, as its other streams may need the GIL to wind up.
  gil.offer(time, work_ahead > kCheckpointWork);
  return goes_on;
}

}  // namespace msd
