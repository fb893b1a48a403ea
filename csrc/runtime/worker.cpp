#include "runtime/worker.h"

#include <algorithm>
#include <memory>
#include <new>

namespace msd {
namespace {

// Long enough to bridge the serial kernels of a run, and short enough to idle between runs.
constexpr int64_t kSpinTime = 400 * kMicrosecond;

struct Crews {
  Crew kernels, streams;
};

// Never destroyed, as the workers outlive static destructors.
Crews &crews() {
  static Crews *const all = [] {
    system::after_fork([] { new (all) Crews; });
    return new Crews;
  }();
  return *all;
}

// Made at load, so that no fork can catch it half made.
[[maybe_unused]] const Crews &loaded_crews = crews();

}  // namespace

bool Worker::start() {
  auto enter = [](void *self) -> void * { static_cast<Worker *>(self)->serve(); };
  return system::start_thread(&thread_, enter, this);
}

void Worker::post(Work work, void *context, int32_t index) {
  // Not left to the worker, which may be confined to a CPU where it never gets a turn.
  affinity_.follow_caller(thread_, index);
  float_mode_ = FloatMode::of_this_thread();
  work_ = work;
  context_ = context;
  index_ = index;
  state_.store(State::Posted);
  if (!is_asleep_.load()) return;
  {
    const std::lock_guard lock(mutex_);
    is_asleep_.store(false);
  }
  woken_.notify_one();
}

void Worker::finish() {
  auto is_done = [this] { return state_.load(std::memory_order_acquire) == State::Done; };
  if (!spin_until(is_done, 10 * kSpinTime)) {
    while (!is_done()) system::nap();
  }
  unclaim();
}

void Worker::sleep() {
  std::unique_lock lock(mutex_);
  is_asleep_.store(true);
  if (state_.load() == State::Posted) is_asleep_.store(false);
  woken_.wait(lock, [this] { return !is_asleep_.load(); });
}

void Worker::serve() {
  for (;;) {
    if (!spin_until([this] { return advance(State::Posted, State::Running); }, kSpinTime)) {
      sleep();
      continue;
    }
    float_mode_.adopt();
    work_(context_, index_);
    state_.store(State::Done, std::memory_order_release);
  }
}

Crew &Crew::for_kernels() { return crews().kernels; }

Crew &Crew::for_streams() { return crews().streams; }

int32_t Crew::claim(int32_t wanted, int32_t limit, Worker **claimed) {
  const int32_t size = std::min(size_.load(std::memory_order_acquire), limit);
  int32_t count = 0;
  for (int32_t index = 0; index < size && count < wanted; index++) {
    if (workers_[index]->claim()) claimed[count++] = workers_[index];
  }
  while (count < wanted && size < limit) {
    Worker *worker = hire(limit);
    if (!worker) break;
    claimed[count++] = worker;
  }
  return count;
}

// Returns a claimed worker, or null where the crew is full or the system has no thread to give.
Worker *Crew::hire(int32_t limit) {
  const std::lock_guard lock(hiring_);
  const int32_t size = size_.load();
  if (size >= std::min(limit, kMaxThreads)) return nullptr;
  std::unique_ptr<Worker> worker(new (std::nothrow) Worker);
  if (!worker || !worker->start()) return nullptr;
  workers_[size] = worker.release();
  size_.store(size + 1, std::memory_order_release);
  return workers_[size];
}

}  // namespace msd
