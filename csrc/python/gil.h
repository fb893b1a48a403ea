// The GIL as one run uses it: let go of during long native work, and taken back for signals.
#pragma once

#include "python/api.h"
#include "python/process.h"
#include "runtime/clock.h"

namespace msd {

// It starts out held. Only the thread that started the run may use it. A `time` is from `now`.
class Gil {
 public:
  void hold() {
    if (!released_) return;
    parking_at_shutdown([&] {
      PyEval_RestoreThread(std::exchange(released_, nullptr));
      return true;
    });
  }

  // Runs the signal handlers every so often. False, with the GIL held, where one of them raised.
  bool handle_signals(int64_t time) {
    if (last_signal_check_ == 0) last_signal_check_ = last_release_ = time;
    if (time - last_signal_check_ <= kSignalInterval || !may_handle_signals()) return true;
    hold();
    last_signal_check_ = now();
    return parking_at_shutdown(PyErr_CheckSignals) == 0;
  }

  // Lets go if it will not be needed for a while, or if other threads are due a turn.
  void offer(int64_t time, bool is_long_work_ahead) {
    if (released_ || !(is_long_work_ahead || time - last_release_ > kLongestHold)) return;
    last_release_ = time;
    released_ = PyEval_SaveThread();
  }

 private:
  static constexpr int64_t kSignalInterval = 25 * kMillisecond;
  // Longer than Python's switch interval, so that a waiting thread is handed the GIL and not raced.
  static constexpr int64_t kLongestHold = 8 * kMillisecond;

  PyThreadState *released_ = nullptr;
  int64_t last_signal_check_ = 0, last_release_ = 0;
};

}  // namespace msd
