#include "runtime/interruption.h"

#include <csetjmp>

#include "runtime/thread_pool.h"

namespace msd {
namespace {

// A checkpoint reads the clock, which tiny items would feel.
constexpr int64_t kMaxCheckpointsPerLoop = 4096;

struct Watch {
  const std::function<void()> &checkpoint;
  const std::atomic<bool> &is_stopped;
  int32_t threads;
  MsdJob job = nullptr;  // set during a loop
  void *context = nullptr;
  int64_t items_per_checkpoint = 1;
  std::jmp_buf exit;
};

// The item that this thread is working on.
struct Item {
  int32_t thread;
  std::jmp_buf exit;
};
thread_local Item *current_item = nullptr;

void run_item(void *context, int64_t index, int32_t thread) {
  const Watch &watch = *static_cast<Watch *>(context);
  if (thread == 0 && index % watch.items_per_checkpoint == 0) watch.checkpoint();
  if (watch.is_stopped.load(std::memory_order_relaxed)) return;
  Item item;
  item.thread = thread;
  // A signal handler that runs in a checkpoint may start a run of its own.
  Item *const outer = current_item;
  current_item = &item;
  if (!setjmp(item.exit)) watch.job(watch.context, index, thread);
  current_item = outer;
}

void share_items(void *pool, int64_t items, MsdJob job, void *context) {
  Watch &watch = *static_cast<Watch *>(pool);
  const bool is_inside_an_item = watch.job != nullptr;
  if (!is_inside_an_item || current_item->thread == 0) watch.checkpoint();
  if (is_inside_an_item) {
    if (watch.is_stopped.load(std::memory_order_relaxed)) std::longjmp(current_item->exit, 1);
    return parallel_for(1, items, job, context);
  }
  watch.job = job;
  watch.context = context;
  watch.items_per_checkpoint = 1 + items / kMaxCheckpointsPerLoop;
  parallel_for(watch.threads, items, run_item, &watch);
  watch.job = nullptr;
  // Items were skipped, so the rest of the kernel would work on scratch that was never written.
  if (watch.is_stopped.load(std::memory_order_relaxed)) std::longjmp(watch.exit, 1);
}

}  // namespace

int run_interruptibly(const MsdKernel &kernel, MsdCall &call,
                      const std::function<void()> &checkpoint,
                      const std::atomic<bool> &is_stopped) {
  Watch watch{checkpoint, is_stopped, call.threads->count};
  const MsdThreads threads{watch.threads, &watch, share_items};
  MsdCall watched = call;
  watched.threads = &threads;
  if (setjmp(watch.exit)) return MSD_OK;
  const int status = kernel.run(nullptr, &watched);
  call.error = watched.error;
  return status;
}

}  // namespace msd
