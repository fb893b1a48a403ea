// Threads that run one assignment at a time, for whoever claims them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

#include "runtime/affinity.h"
#include "runtime/clock.h"
#include "runtime/float_mode.h"
#include "runtime/system.h"

namespace msd {

constexpr int32_t kMaxThreads = 256;

// Spins until `ready()` or for about `duration` nanoseconds, and returns which it was.
template <typename Predicate>
bool spin_until(Predicate ready, int64_t duration) {
  constexpr int kTriesPerRound = 64;
  constexpr int64_t kSelfishTime = 20 * kMicrosecond;
  for (int64_t start = 0;;) {
    for (int tries = 0; tries < kTriesPerRound; tries++) {
      if (ready()) return true;
      relax();
    }
    const int64_t time = now();
    if (start == 0) start = time;
    if (time - start >= duration) return false;
    // The thread that is awaited may be waiting for this very core.
    if (time - start >= kSelfishTime) std::this_thread::yield();
  }
}

class alignas(64) Worker {
 public:
  using Work = void (*)(void *context, int32_t index);

  // False where the system has no thread to give.
  bool start();

  bool claim() { return advance(State::Idle, State::Claimed); }
  void unclaim() { state_.store(State::Idle, std::memory_order_release); }

  // The rest is for the thread that holds the claim, which `cancel` or `finish` gives up.
  // The work is done in that thread's floating-point mode, and on its CPUs.
  void post(Work work, void *context, int32_t index);
  // Takes the assignment back, unless it has been started.
  bool cancel() { return advance(State::Posted, State::Idle); }
  // Waits for the assignment to end.
  void finish();

 private:
  enum class State { Idle, Claimed, Posted, Running, Done };

  bool advance(State from, State to) {
    return state_.load(std::memory_order_relaxed) == from &&
           state_.compare_exchange_strong(from, to);
  }
  void sleep();
  [[noreturn]] void serve();

  std::atomic<State> state_{State::Claimed};
  std::atomic<bool> is_asleep_{false};
  Work work_ = nullptr;
  void *context_ = nullptr;
  int32_t index_ = 0;
  FloatMode float_mode_;
  std::mutex mutex_;
  std::condition_variable woken_;
  // Only the holder of the claim uses these, so they keep off the line that the worker spins on.
  alignas(64) system::Thread thread_{};
  Affinity affinity_;
};

// Workers that are started on demand, and live as long as the process.
class Crew {
 public:
  // The crews that share kernels' items, and that run parallel streams. A forked child gets
  // empty ones, as it has none of its parent's threads.
  static Crew &for_kernels();
  static Crew &for_streams();

  // Claims up to `wanted` of the first `limit` workers, and returns how many it got.
  int32_t claim(int32_t wanted, int32_t limit, Worker **claimed);

 private:
  Worker *hire(int32_t limit);

  std::atomic<int32_t> size_{0};
  Worker *workers_[kMaxThreads] = {};
  std::mutex hiring_;
};

}  // namespace msd
