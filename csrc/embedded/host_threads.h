/* The threads of one run of an exported model. They live on that run's stack and end with it, so
 * the model keeps no state of its own. MSD_THREAD_COUNT must be defined. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "ms_dispatch/kernel.h"

typedef struct Crew Crew;

typedef struct Worker {
  Crew *crew;
  int32_t index;
  pthread_t thread;
} Worker;

struct Crew {
  Worker workers[MSD_THREAD_COUNT - 1];
  int32_t started;
  MsdJob job; /* NULL tells the workers to end */
  void *context;
  int64_t items;
  atomic_llong next_item;
  atomic_uint round;
  atomic_int busy;
};

static void take_items(Crew *crew, int32_t thread) {
  for (int64_t item; (item = atomic_fetch_add(&crew->next_item, 1)) < crew->items;) {
    crew->job(crew->context, item, thread);
  }
}

static void *work(void *argument) {
  const Worker *worker = argument;
  Crew *crew = worker->crew;
  for (unsigned round = 0;; round++) {
    while (atomic_load(&crew->round) == round) sched_yield();
    if (!crew->job) return NULL;
    take_items(crew, worker->index);
    atomic_fetch_sub(&crew->busy, 1);
  }
}

/* Workers start with the first job that is worth sharing. Any that cannot start are done without.
 */
static void share_items(void *pool, int64_t items, MsdJob job, void *context) {
  Crew *crew = pool;
  while (!crew->job && crew->started < MSD_THREAD_COUNT - 1) {
    Worker *worker = &crew->workers[crew->started];
    worker->crew = crew;
    worker->index = crew->started + 1;
    if (pthread_create(&worker->thread, NULL, work, worker)) break;
    crew->started++;
  }
  crew->job = job;
  crew->context = context;
  crew->items = items;
  atomic_store(&crew->next_item, 0);
  atomic_store(&crew->busy, crew->started);
  atomic_fetch_add(&crew->round, 1);
  take_items(crew, 0);
  while (atomic_load(&crew->busy)) sched_yield();
}

static void dismiss(Crew *crew) {
  crew->job = NULL;
  atomic_fetch_add(&crew->round, 1);
  for (int32_t i = 0; i < crew->started; i++) pthread_join(crew->workers[i].thread, NULL);
}
