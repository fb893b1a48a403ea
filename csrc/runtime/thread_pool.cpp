#include "runtime/thread_pool.h"

#include <algorithm>
#include <atomic>

#include "runtime/worker.h"

namespace msd {
namespace {

// Each thread starts on a run of neighbouring items, so that what it wrote in one kernel is in
// its own cache for the next. Once that is done it helps with the others' runs.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
  int64_t grain;
};

struct Loop {
  MsdJob job;
  void *context;
  int32_t threads;
  Share shares[kMaxThreads];
};

// Many tiny items are taken several at a time, as each taking is an atomic operation.
constexpr int64_t kMaxTakingsPerShare = 64;

void work_on(void *context, int32_t thread) {
  Loop &loop = *static_cast<Loop *>(context);
  for (int32_t turn = 0; turn < loop.threads; turn++) {
    Share &share = loop.shares[(thread + turn) % loop.threads];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int64_t first = share.next.fetch_add(share.grain, std::memory_order_relaxed);
      const int64_t end = std::min(first + share.grain, share.end);
      for (int64_t item = first; item < end; item++) loop.job(loop.context, item, thread);
    }
  }
}

}  // namespace

void parallel_for(int32_t threads, int64_t items, MsdJob job, void *context) {
  threads = std::min(threads, kMaxThreads);
  const auto wanted = static_cast<int32_t>(std::clamp<int64_t>(items, 1, threads)) - 1;
  Worker *helpers[kMaxThreads];
  const int32_t count = Crew::for_kernels().claim(wanted, threads - 1, helpers);
  if (count == 0) {
    for (int64_t item = 0; item < items; item++) job(context, item, 0);
    return;
  }

  Loop loop;
  loop.job = job;
  loop.context = context;
  loop.threads = count + 1;
  int64_t first = 0;
  for (int32_t thread = 0; thread < loop.threads; thread++) {
    const int64_t length = items / loop.threads + (thread < items % loop.threads);
    Share &share = loop.shares[thread];
    share.next.store(first, std::memory_order_relaxed);
    share.end = first += length;
    share.grain = 1 + length / kMaxTakingsPerShare;
  }

  for (int32_t index = 0; index < count; index++) helpers[index]->post(work_on, &loop, index + 1);
  work_on(&loop, 0);
  for (int32_t index = 0; index < count; index++) {
    if (!helpers[index]->cancel()) helpers[index]->finish();
  }
}

void pooled_parallel_for(void *pool, int64_t items, MsdJob job, void *context) {
  parallel_for(static_cast<const MsdThreads *>(pool)->count, items, job, context);
}

}  // namespace msd
