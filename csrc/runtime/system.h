// What differs between Linux, macOS and Windows. Each has a file of its own, and the first two
// share system_posix.cpp. ms_dispatch/system.py is the twin in Python.
#pragma once

#include <cstdint>
#include <string>

namespace msd::system {

int64_t page_bytes();
// Whole pages of zeros, or null where the system refuses.
void *map_pages(int64_t bytes);
void unmap_pages(void *start, int64_t bytes);
// Hands whole pages back. They stay usable, but their contents are lost.
void discard_pages(void *start, int64_t bytes);
void advise_huge_pages(void *start, int64_t bytes, bool are_wanted);

// `bytes` is a multiple of `alignment`. Only `free_aligned` frees the result, which may be null.
void *allocate_aligned(int64_t alignment, int64_t bytes);
void free_aligned(void *data);

// A thread that is never joined. Its handle serves for `Affinity` alone.
using Thread = uintptr_t;
// The thread takes no signals, which so reach the threads that can act on them. Returns false where
// the system has no thread to give.
bool start_thread(Thread *thread, void *(*enter)(void *), void *argument);
// Sleeps for about 50 microseconds, or as little longer as the system can.
void nap();
[[noreturn]] void sleep_forever();
// `handler` runs in the child of each fork, where there are forks.
void after_fork(void (*handler)());

// Opens a library for the life of the process. `path` is as Python's os.fsencode gives it. Returns
// null on failure, and says why in `error`.
void *open_library(const std::string &path, std::string *error);
void *find_symbol(void *library, const char *name);

#ifdef __aarch64__
bool has_dot_products();
#endif

}  // namespace msd::system
