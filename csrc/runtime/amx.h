// Whether a process can use the tiles of Intel's Advanced Matrix Extensions.
#pragma once

namespace msd {

// Whether the processor multiplies tiles of bytes and of bfloat16, and the system can save them.
bool has_amx();

// Asks Linux to let every thread of this process use the tiles, and tells whether it does. That
// enlarges signal frames for good, so it is refused where a thread has too small a signal stack.
bool request_amx();

}  // namespace msd
