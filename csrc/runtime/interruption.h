// Stops a long kernel between the items of its parallel work, or where it calls `allow_stop`.
#pragma once

#include <atomic>
#include <functional>

#include "ms_dispatch/kernel.h"

namespace msd {

// Runs a built-in kernel, calling `checkpoint` on this thread every so often. Once `is_stopped`
// is set, the kernel is abandoned where it stands; that is safe as built-in ones own nothing.
int run_interruptibly(const MsdKernel &kernel, MsdCall &call,
                      const std::function<void()> &checkpoint, const std::atomic<bool> &is_stopped);

}  // namespace msd
