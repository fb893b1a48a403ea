// Flags that parallel streams raise for one another.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

#include "runtime/worker.h"

namespace msd {

class Events {
 public:
  explicit Events(int32_t count) : is_sent_(count) {}

  void send(int32_t event) {
    {
      const std::lock_guard lock(mutex_);
      is_sent_[event].store(true, std::memory_order_release);
    }
    changed_.notify_all();
  }

  // Whether the event came within a few milliseconds. The caller looks around and asks again.
  bool await(int32_t event) {
    auto is_sent = [&] { return is_sent_[event].load(std::memory_order_acquire); };
    if (spin_until(is_sent, 100 * kMicrosecond)) return true;
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, std::chrono::milliseconds(5), is_sent);
  }

 private:
  std::vector<std::atomic<bool>> is_sent_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace msd
