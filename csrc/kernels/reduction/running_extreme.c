/* Running maxima and minima along the middle axis of dense (outer, length, inner).
 * A NaN is the extreme from there on. */
#include "kernels/common/elements.h"
#include "kernels/common/lines.h"

enum { RUNNING_WANTS_LARGEST };

static void running_extreme_lines(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor x = call->inputs[0];
  const Lines lines = lines_of(&x);
  const int64_t size = item_size(&x);
  const int wants_largest = call->params[RUNNING_WANTS_LARGEST] != 0;
  char *y = call->outputs[0].data;
  for (int64_t line = begin; line < end; line++) {
    int64_t at = line_start(lines, line), best_at = at, best = INT64_MIN;
    for (int64_t i = 0; i < lines.length; i++, at += lines.step) {
      int64_t key = order_key(x.dtype, x.data, at);
      if (!wants_largest && !(x.dtype.code == MSD_FLOAT && key == NAN_ORDER_KEY)) key = ~key;
      if (key > best) best = key, best_at = at;
      copy_element(y + at * size, (const char *)x.data + best_at * size, size);
    }
  }
}

static int running_extreme(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0];
  const int64_t work = element_count(x) * PASS_WORK * 8;
  for_each_range(call, x->shape[0] * x->shape[2], work, running_extreme_lines);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(running_extreme, NULL))
