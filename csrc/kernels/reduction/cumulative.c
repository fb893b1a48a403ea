/* Running sums and products along the middle axis of (outer, length, inner), in the data's own
 * precision. The middle strides may be negative; the inner axis has stride 1. */
#include "kernels/common/common.h"
#include "kernels/common/elements.h"
#include "kernels/common/lines.h"

enum { RUNNING_IS_PRODUCT, RUNNING_IS_EXCLUSIVE };

/* y[to] = y[previous] + x[from], or their product. */
MSD_INLINE void running_step(MsdDType dtype, int is_product, void *y, int64_t to, int64_t previous,
                             const void *x, int64_t from) {
  if (dtype.code != MSD_FLOAT) {
    const uint64_t total = (uint64_t)load_integer(dtype, y, previous);
    const uint64_t term = (uint64_t)load_integer(dtype, x, from);
    store_integer(dtype, y, to, (int64_t)(is_product ? total * term : total + term));
  } else if (dtype.bits == 32) {
    const float total = ((float *)y)[previous], term = ((const float *)x)[from];
    ((float *)y)[to] = is_product ? total * term : total + term;
  } else {
    const double total = ((double *)y)[previous], term = ((const double *)x)[from];
    ((double *)y)[to] = is_product ? total * term : total + term;
  }
}

MSD_INLINE void run_along_lines(const MsdCall *call, int64_t begin, int64_t end, MsdDType dtype,
                                int is_product) {
  const Lines from = lines_of(&call->inputs[0]), to = lines_of(&call->outputs[0]);
  const int64_t size = dtype.bits / 8, lag = call->params[RUNNING_IS_EXCLUSIVE] != 0;
  for (int64_t outer = begin; outer < end; outer++) {
    const char *x = (const char *)call->inputs[0].data + outer * from.outer_stride * size;
    char *y = (char *)call->outputs[0].data + outer * to.outer_stride * size;
    for (int64_t i = 0; i < to.inner; i++) {
      if (!lag) {
        copy_element(y + i * size, x + i * size, size);
      } else if (dtype.code == MSD_FLOAT) {
        store_real(dtype, y, i, is_product);
      } else {
        store_integer(dtype, y, i, is_product);
      }
    }
    if (to.inner == 1) {
      for (int64_t at = 1; at < to.length; at++) {
        running_step(dtype, is_product, y, at * to.step, (at - 1) * to.step, x,
                     (at - lag) * from.step);
      }
      continue;
    }
    for (int64_t at = 1; at < to.length; at++) {
      for (int64_t i = 0; i < to.inner; i++) {
        running_step(dtype, is_product, y, at * to.step + i, (at - 1) * to.step + i, x,
                     (at - lag) * from.step + i);
      }
    }
  }
}

static void running_lines(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdDType dtype = call->inputs[0].dtype;
  const int is_product = call->params[RUNNING_IS_PRODUCT] != 0;
  if (dtype.code == MSD_FLOAT && dtype.bits == 32 && !is_product) {
    run_along_lines(call, begin, end, (MsdDType){.code = MSD_FLOAT, .bits = 32}, 0);
  } else {
    run_along_lines(call, begin, end, dtype, is_product);
  }
}

static int cumulative(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0];
  for_each_range(call, x->shape[0], element_count(x) * PASS_WORK * 8, running_lines);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(cumulative, NULL))
