#include "python/run.h"

#include "python/invocation.h"
#include "python/process.h"

namespace msd {
namespace {

constexpr int64_t kSignalInterval = 25 * kMillisecond;
// Longer than Python's switch interval, so that a waiting thread is handed the GIL and not raced.
constexpr int64_t kLongestHold = 8 * kMillisecond;

}  // namespace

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

void Run::hold_gil() {
  if (!released_) return;
  parking_at_shutdown([&] {
    PyEval_RestoreThread(std::exchange(released_, nullptr));
    return true;
  });
}

void Run::keep_error() {
  Ref latest = take_error();
  const Locked locked(error_lock_);
  if (!error) error = std::move(latest);
}

bool Run::check_signals() {
  if (!may_handle_signals()) return true;
  hold_gil();
  if (PyErr_CheckSignals() == 0) return true;
  keep_error();
  return false;
}

bool Run::checkpoint(int64_t work_ahead) {
  const int64_t time = now();
  if (last_signal_check_ == 0) last_signal_check_ = last_release_ = time;
  bool goes_on = !is_terminated();
  if (goes_on && time - last_signal_check_ > kSignalInterval) {
    last_signal_check_ = time;
    goes_on = check_signals();
  }
  // Even a run that is stopping lets go, as its other streams may need the GIL to wind up.
  if (!released_ && (work_ahead > kCheckpointWork || time - last_release_ > kLongestHold)) {
    last_release_ = time;
    released_ = PyEval_SaveThread();
  }
  return goes_on;
}

}  // namespace msd
