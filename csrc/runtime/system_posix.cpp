// What Linux and macOS have in common.
#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <thread>

#include "runtime/system.h"

namespace msd::system {

int64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

void *map_pages(int64_t bytes) {
  void *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return start == MAP_FAILED ? nullptr : start;
}

void unmap_pages(void *start, int64_t bytes) { munmap(start, bytes); }

void discard_pages(void *start, int64_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

void *allocate_aligned(int64_t alignment, int64_t bytes) {
  return std::aligned_alloc(alignment, bytes);
}

void free_aligned(void *data) { std::free(data); }

bool start_thread(Thread *thread, void *(*enter)(void *), void *argument) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t started;
  const int status = pthread_create(&started, nullptr, enter, argument);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (status != 0) return false;
  pthread_detach(started);
  *thread = (Thread)started;  // an integer on some systems, and a pointer on others
  return true;
}

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

void sleep_forever() {
  for (;;) pause();
}

void after_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

void *open_library(const std::string &path, std::string *error) {
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) *error = dlerror();
  return library;
}

void *find_symbol(void *library, const char *name) { return dlsym(library, name); }

}  // namespace msd::system
#endif
