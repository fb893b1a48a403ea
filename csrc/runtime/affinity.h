// The CPUs that a worker may run on, which follow those of the thread that it works for.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <cstdint>

namespace msd {

// One worker's affinity mask. Does nothing on systems that have none.
class Affinity {
 public:
  // Gives `worker`, the calling thread's helper number `index` (from 1), that thread's CPUs. Where
  // those are too few for so many helpers, it gets the main thread's as well.
  void follow_caller(pthread_t worker, int32_t index);

 private:
#ifdef __linux__
  cpu_set_t cpus_{};
#endif
};

}  // namespace msd
