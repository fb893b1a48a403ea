#include "python/process.h"

#include <atomic>

#include "python/api.h"
#include "runtime/system.h"

namespace msd {
namespace {

constexpr unsigned long kUnknownThread = 0;

std::atomic<unsigned long> main_thread{kUnknownThread};
uint64_t generation = 1;

int note_main_thread(void *) {
  main_thread = PyThread_get_thread_ident();
  return 0;
}

void note_fork() {
  note_main_thread(nullptr);
  generation++;
}

}  // namespace

void watch_process() {
  // Pending calls run on the thread that handles signals. The `threading` module cannot say which
  // that is, as gevent and eventlet make its idents those of greenlets.
  Py_AddPendingCall(note_main_thread, nullptr);
  system::after_fork(note_fork);
}

bool may_handle_signals() {
  const unsigned long known = main_thread;
  return known == kUnknownThread || known == PyThread_get_thread_ident();
}

uint64_t process_generation() { return generation; }

}  // namespace msd
