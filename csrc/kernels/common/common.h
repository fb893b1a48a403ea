/* What every built-in kernel shares: its table entry, argument access and threading. */
#ifndef MSD_KERNELS_COMMON_H
#define MSD_KERNELS_COMMON_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "ms_dispatch/kernel.h"

#define MSD_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
/* Hides where a pointer or an index came from. GCC otherwise derives a pointer from it for each of
 * its uses in an unrolled loop, which overflows the registers. */
#define OPAQUE(variable) __asm__("" : "+r"(variable))

/* A source file ends with MSD_KERNELS(...), which lists its kernels. The build names the table
 * after the file and the ISA level; where it names none, the kernels are called directly. */
#ifdef MSD_TABLE
#define MSD_KERNEL(function, workspace_function) \
  {.abi_version = MSD_ABI_VERSION,               \
   .size = sizeof(MsdKernel),                    \
   .name = #function,                            \
   .run = function,                              \
   .workspace = workspace_function}
#define MSD_KERNELS(...) const MsdKernel MSD_TABLE[] = {__VA_ARGS__, {.name = NULL}};
#else
#define MSD_KERNELS(...)
#endif

MSD_INLINE int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
MSD_INLINE int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
MSD_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MSD_INLINE int64_t round_up(int64_t a, int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

/* ceil_div for counts. A 64-bit division costs as much as a small tile, so easy cases skip it. */
MSD_INLINE int64_t parts_of(int64_t count, int64_t part) {
  if (count <= part) return count > 0;
  if (part == 1) return count;
  if (count + part > UINT32_MAX) return ceil_div(count, part);
  return (uint32_t)(count + part - 1) / (uint32_t)part;
}

/* The size of the fewest, most even parts of at most `most` that `count` splits into. */
MSD_INLINE int64_t even_share(int64_t count, int64_t most) {
  return count <= most ? count : parts_of(count, parts_of(count, max_i64(1, most)));
}

MSD_INLINE int64_t item_size(const MsdTensor *tensor) { return tensor->dtype.bits / 8; }

MSD_INLINE int64_t element_count(const MsdTensor *tensor) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < tensor->ndim; axis++) count *= tensor->shape[axis];
  return count;
}

/* The input at `index`, or NULL where it was left out. */
MSD_INLINE const MsdTensor *optional_input(const MsdCall *call, int32_t index) {
  return index < call->input_count && call->inputs[index].ndim >= 0 ? &call->inputs[index] : NULL;
}

MSD_INLINE const float *optional_floats(const MsdCall *call, int32_t index) {
  const MsdTensor *tensor = optional_input(call, index);
  return tensor ? tensor->data : NULL;
}

/* A Python float travels as the bits of a double. */
MSD_INLINE double real_param(const MsdCall *call, int32_t index) {
  double value;
  memcpy(&value, &call->params[index], sizeof value);
  return value;
}

MSD_INLINE int fail(MsdCall *call, const char *message) {
  call->error = message;
  return MSD_FAILED;
}

/* Below about this many multiply-adds, waking another thread costs more than it saves. */
#define MSD_PARALLEL_WORK 200000
/* Longer work goes to the pool even on one thread, as the pool can stop a run between items. */
#define MSD_LONG_WORK 20000000

/* How many threads a kernel of `work` multiply-adds (or the like in time) should use. */
MSD_INLINE int32_t useful_threads(const MsdCall *call, int64_t work) {
  return (int32_t)max_i64(1, min_i64(call->threads->count, work / MSD_PARALLEL_WORK));
}

/* How many equal items to cut `work` into: `per_thread` for each useful thread, and enough that
 * a run can be stopped in time. 1 means that it is best done in one piece. */
MSD_INLINE int64_t useful_items(const MsdCall *call, int64_t work, int64_t per_thread) {
  if (work < 2 * MSD_PARALLEL_WORK) return 1;
  const int64_t threads = useful_threads(call, work);
  const int64_t stoppable = round_up(ceil_div(work, MSD_LONG_WORK), threads);
  return threads > 1 ? max_i64(threads * per_thread, stoppable) : stoppable;
}

/* Runs `job` on every item: on the pool where `work` is worth it, and else right here. */
MSD_INLINE void for_each_item(const MsdCall *call, int64_t items, int64_t work, MsdJob job,
                              void *context) {
  const int is_long = work > MSD_LONG_WORK && call->threads->parallel_for;
  if (items > 1 && (is_long || useful_threads(call, work) > 1)) {
    call->threads->parallel_for(call->threads->pool, items, job, context);
    return;
  }
  for (int64_t item = 0; item < items; item++) job(context, item, 0);
}

#endif
