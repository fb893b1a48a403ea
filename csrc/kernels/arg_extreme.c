/* ArgMax and ArgMin along the middle axis of (outer, length, inner), which is not empty.
 * As in NumPy, a NaN counts as the extreme of its line. */
#include "kernels/common.h"
#include "kernels/elements.h"
#include "kernels/folds.h"
#include "kernels/lines.h"

enum { ARG_WANTS_MINIMUM, ARG_WANTS_LAST };

static void arg_extreme_lines(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor x = call->inputs[0];
  const Lines lines = lines_of(&x);
  const int wants_minimum = call->params[ARG_WANTS_MINIMUM] != 0;
  const int wants_last = call->params[ARG_WANTS_LAST] != 0;
  int64_t *y = call->outputs[0].data;
  for (int64_t line = begin; line < end; line++) {
    const int64_t start = line_start(lines, line);
    int64_t best = INT64_MIN, best_index = 0;
    for (int64_t i = 0; i < lines.length; i++) {
      int64_t key = order_key(x.dtype, x.data, start + i * lines.step);
      const int is_nan = x.dtype.code == MSD_FLOAT && key == NAN_ORDER_KEY;
      if (wants_minimum && !is_nan) key = ~key;
      if (key > best || (wants_last && key == best)) best = key, best_index = i;
    }
    y[line] = best_index;
  }
}

static int arg_extreme(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t count = lines.outer * lines.inner;
  for_each_range(call, count, count * lines.length * PASS_WORK * 8, arg_extreme_lines);
  return MSD_OK;
}

MSD_INLINE int is_same_float(float a, float b) { return a == b || (a != a && b != b); }

/* Finds the extreme of each block at full speed, and searches only the block that won. */
MSD_INLINE int64_t arg_extreme_of_row(Fold fold, const float *x, int64_t length, int wants_last) {
  enum { BLOCK = 256 };
  float best = fold_identity(fold);
  int64_t best_block = 0;
  for (int64_t first = 0; first < length; first += BLOCK) {
    const vf partials = fold_run(fold, x + first, min_i64(BLOCK, length - first));
    const float extreme = fold_lanes(fold, partials)[0];
    const int is_beaten = best != best || (fold == FOLD_MAXIMUM ? extreme < best : extreme > best);
    if (is_same_float(extreme, best) ? wants_last : !is_beaten) best = extreme, best_block = first;
  }
  int64_t index = wants_last ? min_i64(best_block + BLOCK, length) - 1 : best_block;
  /* The bound holds even if another thread of the caller's is writing to the input. */
  for (int64_t left = min_i64(BLOCK, length - best_block) - 1; left > 0; left--) {
    if (is_same_float(x[index], best)) break;
    index += wants_last ? -1 : 1;
  }
  return index;
}

static void arg_extreme_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int wants_last = call->params[ARG_WANTS_LAST] != 0;
  int64_t *y = call->outputs[0].data;
  for (int64_t row = begin; row < end; row++) {
    const float *x = (const float *)call->inputs[0].data + row * lines.outer_stride;
    y[row] = call->params[ARG_WANTS_MINIMUM]
                 ? arg_extreme_of_row(FOLD_MINIMUM, x, lines.length, wants_last)
                 : arg_extreme_of_row(FOLD_MAXIMUM, x, lines.length, wants_last);
  }
}

static void arg_extreme_strips(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t strips = ceil_div(lines.inner, LANES);
  const float sign = call->params[ARG_WANTS_MINIMUM] ? -1.0f : 1.0f;
  const int wants_last = call->params[ARG_WANTS_LAST] != 0;
  for (int64_t item = begin; item < end; item++) {
    const int64_t outer = item / strips, first = item % strips * LANES;
    const int lanes = (int)min_i64(LANES, lines.inner - first);
    const float *x = (const float *)call->inputs[0].data + outer * lines.outer_stride + first;
    vf best = vf_splat(-INFINITY);
    vi best_index = {0};
    for (int32_t i = 0; i < lines.length; i++) {
      const vf value = vf_load_lanes(x + i * lines.step, lanes) * sign;
      const vi wins =
          wants_last ? (value >= best) | (value != value) : ~(value <= best) & (best == best);
      best = vf_select(wins, value, best);
      best_index = (wins & i) | (~wins & best_index);
    }
    int64_t *y = (int64_t *)call->outputs[0].data + outer * lines.inner + first;
    for (int lane = 0; lane < lanes; lane++) y[lane] = best_index[lane];
  }
}

static int arg_extreme_f32(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t work = lines.outer * lines.length * lines.inner * PASS_WORK;
  if (lines_are_rows(lines)) {
    for_each_range(call, lines.outer, work, arg_extreme_rows);
  } else if (lines.length < INT32_MAX) {
    for_each_range(call, lines.outer * ceil_div(lines.inner, LANES), work, arg_extreme_strips);
  } else {
    return arg_extreme(state, call);
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(arg_extreme, NULL), MSD_KERNEL(arg_extreme_f32, NULL))
