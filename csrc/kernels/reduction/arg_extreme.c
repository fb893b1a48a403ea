/* ArgMax and ArgMin along the middle axis of (outer, length, inner), which is not empty.
 * As in NumPy, a NaN counts as the extreme of its line. */
#include "kernels/common/common.h"
#include "kernels/common/elements.h"
#include "kernels/common/folds.h"
#include "kernels/common/folds64.h"
#include "kernels/common/lines.h"

enum { ARG_WANTS_MINIMUM, ARG_WANTS_LAST };

/* A row is searched for its extreme only in the one block of this many that has it. */
#define ARG_BLOCK 256
/* A shorter row of integers is quicker to go through once. */
#define MIN_SEARCHED_INTEGERS 32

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

/* `dtype` is a constant, so that a block's maximum is found in vectors. With a `flip` of all ones,
 * the order is reversed. */
MSD_INLINE int64_t first_extreme_integer(MsdDType dtype, const void *x, int64_t length,
                                         int64_t flip) {
  int64_t best = INT64_MIN, at = 0;
  for (int64_t first = 0; first < length; first += ARG_BLOCK) {
    const int64_t end = min_i64(first + ARG_BLOCK, length);
    int64_t most = best;
    for (int64_t i = first; i < end; i++) most = max_i64(most, load_integer(dtype, x, i) ^ flip);
    if (most > best) best = most, at = first;
  }
  while (at + 1 < length && (load_integer(dtype, x, at) ^ flip) != best) at++;
  return at;
}

static void arg_extreme_integer_rows(const MsdCall *call, int64_t begin, int64_t end,
                                     int32_t thread) {
  const MsdTensor *x = &call->inputs[0];
  const Lines lines = lines_of(x);
  const int64_t flip = call->params[ARG_WANTS_MINIMUM] ? -1 : 0;
  const MsdDType int32 = {.code = MSD_INT, .bits = 32}, int64 = {.code = MSD_INT, .bits = 64};
  int64_t *y = call->outputs[0].data;
  for (int64_t row = begin; row < end; row++) {
    const char *data = (const char *)x->data + row * lines.outer_stride * item_size(x);
    y[row] = x->dtype.bits == 32 ? first_extreme_integer(int32, data, lines.length, flip)
                                 : first_extreme_integer(int64, data, lines.length, flip);
  }
}

static int arg_extreme(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const MsdDType dtype = call->inputs[0].dtype;
  const int64_t count = lines.outer * lines.inner, work = count * lines.length * PASS_WORK;
  if (dtype.code == MSD_INT && dtype.bits >= 32 && lines_are_rows(lines) &&
      lines.length >= MIN_SEARCHED_INTEGERS && !call->params[ARG_WANTS_LAST]) {
    for_each_range(call, count, work * 2, arg_extreme_integer_rows);
  } else {
    for_each_range(call, count, work * 8, arg_extreme_lines);
  }
  return MSD_OK;
}

MSD_INLINE int is_same_float(float a, float b) { return a == b || (a != a && b != b); }

MSD_INLINE int64_t block_with_extreme(Fold fold, const float *x, int64_t length, int wants_last) {
  float best = fold_identity(fold);
  int64_t best_block = 0;
  for (int64_t first = 0; first < length; first += ARG_BLOCK) {
    const vf partials = fold_run(fold, x + first, min_i64(ARG_BLOCK, length - first));
    const float extreme = fold_lanes(fold, partials)[0];
    const int is_beaten = best != best || (fold == FOLD_MAXIMUM ? extreme < best : extreme > best);
    if (is_same_float(extreme, best) ? wants_last : !is_beaten) best = extreme, best_block = first;
  }
  return best_block;
}

/* In each lane, the least `sign * index` among its elements that are `extreme` or NaN. */
MSD_INLINE vf match_extreme(const float *x, int64_t length, float extreme, float sign) {
  vf found = vf_splat(ARG_BLOCK), indices = __builtin_convertvector(vi_lane_numbers(), vf);
  for (int64_t i = 0; i < length; i += LANES, indices += LANES) {
    const vf value = load_lanes(x + i, lanes_left(i, length));
    const vi matches = ((value == extreme) | (value != value)) & (indices < (float)length);
    found = vf_at_most(found, vf_select(matches, indices * sign, vf_splat(ARG_BLOCK)));
  }
  return found;
}

MSD_INLINE void arg_extreme_group(Fold fold, const float *x, Lines lines, int rows, int wants_last,
                                  int64_t *y) {
  const float sign = wants_last ? -1.0f : 1.0f;
  vf partials[LANES];
  for (int r = 0; r < rows; r++) {
    const float *row = x + r * lines.outer_stride;
    y[r] = lines.length > ARG_BLOCK ? block_with_extreme(fold, row, lines.length, wants_last) : 0;
    partials[r] = fold_run(fold, row + y[r], min_i64(ARG_BLOCK, lines.length - y[r]));
  }
  const vf extremes = fold_each(fold, partials, rows);
  for (int r = 0; r < rows; r++) {
    const int64_t length = min_i64(ARG_BLOCK, lines.length - y[r]);
    partials[r] = match_extreme(x + r * lines.outer_stride + y[r], length, extremes[r], sign);
  }
  const vf indices = fold_each(FOLD_MINIMUM, partials, rows) * sign;
  for (int r = 0; r < rows; r++) y[r] += (int64_t)indices[r];
}

static void arg_extreme_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int wants_last = call->params[ARG_WANTS_LAST] != 0;
  for (int64_t row = begin; row < end; row += LANES) {
    const float *x = (const float *)call->inputs[0].data + row * lines.outer_stride;
    int64_t *y = (int64_t *)call->outputs[0].data + row;
    const int rows = lanes_left(row, end);
    if (call->params[ARG_WANTS_MINIMUM]) {
      arg_extreme_group(FOLD_MINIMUM, x, lines, rows, wants_last, y);
    } else {
      arg_extreme_group(FOLD_MAXIMUM, x, lines, rows, wants_last, y);
    }
  }
}

static void arg_extreme_strips(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t strips = ceil_div(lines.inner, LANES);
  const float sign = call->params[ARG_WANTS_MINIMUM] ? -1.0f : 1.0f;
  const int wants_last = call->params[ARG_WANTS_LAST] != 0;
  for (int64_t item = begin; item < end; item++) {
    const int64_t outer = item / strips, first = item % strips * LANES;
    const int lanes = lanes_left(first, lines.inner);
    const float *x = (const float *)call->inputs[0].data + outer * lines.outer_stride + first;
    vf best = vf_splat(-INFINITY);
    vi best_index = {0};
    for (int32_t i = 0; i < lines.length; i++) {
      const vf value = load_lanes(x + i * lines.step, lanes) * sign;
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

MSD_INLINE int64_t first_extreme_double(Fold fold, const double *x, int64_t length) {
  double best = fold_identity(fold);
  int64_t at = 0;
  for (int64_t first = 0; first < length && best == best; first += ARG_BLOCK) {
    const double extreme = fold_doubles(fold, x + first, min_i64(ARG_BLOCK, length - first));
    if (!(fold == FOLD_MAXIMUM ? extreme <= best : extreme >= best)) best = extreme, at = first;
  }
  for (; at + DOUBLE_LANES < length; at += DOUBLE_LANES) {
    const vd values = vd_load(x + at);
    if (vi_any((vi)((values == best) | (values != values)))) break;
  }
  /* The bound matters only if another thread changes the row meanwhile. */
  while (at + 1 < length && x[at] != best && x[at] == x[at]) at++;
  return at;
}

static void arg_extreme_double_rows(const MsdCall *call, int64_t begin, int64_t end,
                                    int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  int64_t *y = call->outputs[0].data;
  for (int64_t row = begin; row < end; row++) {
    const double *x = (const double *)call->inputs[0].data + row * lines.outer_stride;
    y[row] = call->params[ARG_WANTS_MINIMUM] ? first_extreme_double(FOLD_MINIMUM, x, lines.length)
                                             : first_extreme_double(FOLD_MAXIMUM, x, lines.length);
  }
}

MSD_INLINE void first_extremes_of_strip(const double *x, Lines lines, double sign, int lanes,
                                        int64_t *y) {
  vd best = vd_splat(-INFINITY);
  vd_mask best_index = {0};
  for (int64_t i = 0; i < lines.length; i++, x += lines.step) {
    const vd value = (lanes == DOUBLE_LANES ? vd_load(x) : vd_load_partial(x, lanes)) * sign;
    const vd_mask wins = ~(value <= best) & (best == best);
    best = vd_select(wins, value, best);
    best_index = (wins & i) | (~wins & best_index);
  }
  for (int lane = 0; lane < lanes; lane++) y[lane] = best_index[lane];
}

static void arg_extreme_double_strips(const MsdCall *call, int64_t begin, int64_t end,
                                      int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t strips = ceil_div(lines.inner, DOUBLE_LANES);
  const double sign = call->params[ARG_WANTS_MINIMUM] ? -1 : 1;
  for (int64_t item = begin; item < end; item++) {
    const int64_t outer = item / strips, first = item % strips * DOUBLE_LANES;
    const double *x = (const double *)call->inputs[0].data + outer * lines.outer_stride + first;
    int64_t *y = (int64_t *)call->outputs[0].data + outer * lines.inner + first;
    first_extremes_of_strip(x, lines, sign, (int)min_i64(DOUBLE_LANES, lines.inner - first), y);
  }
}

static int arg_extreme_f64(void *state, MsdCall *call) {
  if (call->params[ARG_WANTS_LAST]) return arg_extreme(state, call);
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t work = lines.outer * lines.length * lines.inner * PASS_WORK * 2;
  if (lines_are_rows(lines)) {
    for_each_range(call, lines.outer, work, arg_extreme_double_rows);
  } else {
    const int64_t strips = lines.outer * ceil_div(lines.inner, DOUBLE_LANES);
    for_each_range(call, strips, work, arg_extreme_double_strips);
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(arg_extreme, NULL), MSD_KERNEL(arg_extreme_f32, NULL),
            MSD_KERNEL(arg_extreme_f64, NULL))
