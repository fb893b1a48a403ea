// What a run needs to know of its process, kept true across forks.
#pragma once

#include <cstdint>

namespace msd {

// Called once, with the GIL, when the module loads.
void watch_process();

// False only for a thread that Python's signal handlers are known not to run on.
bool may_handle_signals();

// Not zero, and different in a forked child from what it was in any of its ancestors.
uint64_t process_generation();

}  // namespace msd
