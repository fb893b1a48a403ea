/* What the machine code of a captured function, and the process that runs it, know of each other.
 * The code is a plugin with one kernel, whose `state` is a JitRun. */
#ifndef MSD_JIT_RUN_H
#define MSD_JIT_RUN_H

#include <stdbool.h>
#include <stdint.h>

#include "ms_dispatch/kernel.h"

/* Strides count bytes, as NumPy's do. */
typedef struct JitArray {
  void *data;
  const int64_t *shape;
  const int64_t *strides;
} JitArray;

/* Memory whose size only a run can tell. The process owns it, and keeps it for the next run. */
typedef struct JitSlot {
  void *data;
  int64_t capacity;
} JitSlot;

/* Each function gives MSD_OK, or else the code must return MSD_FAILED at once. */
typedef struct JitRun JitRun;
struct JitRun {
  /* The arguments, and then the constants. */
  const JitArray *inputs;
  JitSlot *slots;
  /* For each argument: whether `save` need be told nothing more of it. */
  const uint8_t *is_saved;
  /* For each argument: NULL, or a flag for each element, which may be set in place of a `save`. */
  bool *const *marks;

  /* Gives the slot room for `bytes`, of which the first `kept` stay as they are. */
  int (*grow)(JitRun *run, JitSlot *slot, int64_t bytes, int64_t kept);
  /* Notes what some elements of an argument hold, to put them back if the run fails. */
  int (*save)(JitRun *run, int32_t input, int64_t first, int64_t count);
  /* Lets signal handlers and other threads run. */
  int (*poll)(JitRun *run);
  /* Makes the C-contiguous array for one of the results. */
  int (*output)(JitRun *run, int32_t position, const int64_t *shape, void **data);
  /* Runs a node that has no C. Its results are C-contiguous, and last until it runs again. */
  int (*call_out)(JitRun *run, int32_t site, const JitArray *arguments, JitArray *results);
};

#endif
