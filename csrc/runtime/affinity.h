// The CPUs that a worker may run on, which follow those of the thread that it works for.
#pragma once

#ifdef __linux__
#include <sched.h>
#endif

#include <cstdint>

#include "runtime/system.h"

namespace msd {

// One worker's affinity mask. Does nothing on systems that have none.
class Affinity {
 public:
  // Gives `worker`, the calling thread's helper number `index` (from 1), that thread's CPUs. Where
  // those are too few for so many helpers, it gets the main thread's as well.
  void follow_caller(system::Thread worker, int32_t index);

 private:
#ifdef __linux__
  cpu_set_t cpus_{};
#endif
};

}  // namespace msd
