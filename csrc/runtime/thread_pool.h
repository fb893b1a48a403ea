// The one pool of threads that kernels share their items with.
#pragma once

#include <cstdint>

#include "ms_dispatch/kernel.h"

namespace msd {

// Runs `job` on every item, on the calling thread (index 0) and up to `threads - 1` workers.
// Workers that another caller is using are done without, so concurrent callers never queue.
void parallel_for(int32_t threads, int64_t items, MsdJob job, void *context);

// The same as an MsdThreads' `parallel_for`, whose `pool` must point to that MsdThreads.
void pooled_parallel_for(void *pool, int64_t items, MsdJob job, void *context);

}  // namespace msd
