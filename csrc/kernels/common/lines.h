/* Work along one axis of a tensor that its lowering has viewed as (outer, length, inner). */
#ifndef MSD_KERNELS_LINES_H
#define MSD_KERNELS_LINES_H

#include "kernels/common/common.h"

/* The inner axis has stride 1. A line is the `length` elements of one outer and inner index. */
typedef struct Lines {
  int64_t outer, length, inner;
  int64_t outer_stride, step;
} Lines;

MSD_INLINE Lines lines_of(const MsdTensor *tensor) {
  return (Lines){.outer = tensor->shape[0],
                 .length = tensor->shape[1],
                 .inner = tensor->shape[2],
                 .outer_stride = tensor->strides[0],
                 .step = tensor->strides[1]};
}

/* Whether each line is contiguous. If not, neighbouring lines are, and share a vector. */
MSD_INLINE int lines_are_rows(Lines lines) { return lines.inner == 1 && lines.step == 1; }

/* Where line number `line` starts, counting lines in C order. */
MSD_INLINE int64_t line_start(Lines lines, int64_t line) {
  if (lines.inner == 1) return line * lines.outer_stride;
  return line / lines.inner * lines.outer_stride + line % lines.inner;
}

/* Does the items in [begin, end) of a call. */
typedef void (*RangeJob)(const MsdCall *call, int64_t begin, int64_t end, int32_t thread);

typedef struct RangeSplit {
  const MsdCall *call;
  RangeJob job;
  int64_t count, parts;
} RangeSplit;

static inline void run_range_part(void *context, int64_t part, int32_t thread) {
  const RangeSplit *split = context;
  split->job(split->call, split->count * part / split->parts,
             split->count * (part + 1) / split->parts, thread);
}

/* Covers [0, count): in one direct call, unless `work` is long or worth sharing. */
MSD_INLINE void for_each_range(const MsdCall *call, int64_t count, int64_t work, RangeJob job) {
  enum { PARTS_PER_THREAD = 4 };
  const int64_t parts = min_i64(count, useful_items(call, work, PARTS_PER_THREAD));
  if (parts < 2) {
    job(call, 0, count, 0);
    return;
  }
  RangeSplit split = {.call = call, .job = job, .count = count, .parts = parts};
  for_each_item(call, parts, work, run_range_part, &split);
}

/* One pass over a float takes about as long as this many multiply-adds of a matrix product. */
#define PASS_WORK 4

#endif
