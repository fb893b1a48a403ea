#include "runtime/affinity.h"

#ifdef __linux__
#include <pthread.h>
#include <unistd.h>
#endif

#include "runtime/clock.h"

namespace msd {

#ifdef __linux__
namespace {

// Reading a mask is a system call, which is too slow to make for every job.
constexpr int64_t kMaskLifetime = kMillisecond;

struct CallerCpus {
  int64_t expiry;
  int32_t count;  // of `own`; 0 where the system does not say
  cpu_set_t own;
  bool knows_widened;
  cpu_set_t widened;
};

// The CPUs for this thread's helper number `index`, or null where they are unknown.
const cpu_set_t *cpus_for_helper(int32_t index) {
  thread_local CallerCpus caller{};
  const int64_t time = now();
  if (time >= caller.expiry) {
    caller.expiry = time + kMaskLifetime;
    const bool is_known = sched_getaffinity(0, sizeof caller.own, &caller.own) == 0;
    caller.count = is_known ? CPU_COUNT(&caller.own) : 0;
    caller.knows_widened = false;
  }
  if (caller.count == 0) return nullptr;
  if (index < caller.count) return &caller.own;
  if (!caller.knows_widened) {
    cpu_set_t main_thread{};
    sched_getaffinity(getpid(), sizeof main_thread, &main_thread);
    CPU_OR(&caller.widened, &caller.own, &main_thread);
    caller.knows_widened = true;
  }
  return &caller.widened;
}

}  // namespace

void Affinity::follow_caller(system::Thread worker, int32_t index) {
  const cpu_set_t *wanted = cpus_for_helper(index);
  if (!wanted || CPU_EQUAL(wanted, &cpus_)) return;
  // A refusal, by a sandbox say, costs only speed, and asking again would cost more.
  cpus_ = *wanted;
  pthread_setaffinity_np((pthread_t)worker, sizeof cpus_, &cpus_);
}
#else
void Affinity::follow_caller(system::Thread, int32_t) {}
#endif

}  // namespace msd
