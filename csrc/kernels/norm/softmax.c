/* Softmax and LogSoftmax along the middle axis of a dense (outer, length, inner), where the
 * output may be the input, and the logarithm of their denominator. */
#include <math.h>

#include "kernels/common/common.h"
#include "kernels/common/elements.h"
#include "kernels/common/folds.h"
#include "kernels/common/lines.h"
#include "simd/math.h"

enum { SOFTMAX_WANTS_LOG };

/* An exponential and three passes. */
#define SOFTMAX_WORK (6 * PASS_WORK)

/* Sums of the exponentials of x - peak. For a logarithm, those that are exactly 1 are counted
 * apart, so that the others still tell when they are below a rounding error of 1. */
typedef struct Powers {
  vf sum, ones;
} Powers;

/* Takes in the lanes of `shifted` that are `present`. Gives what the output holds meanwhile. */
MSD_INLINE vf take_power(Powers *powers, vf shifted, vi present, int wants_log) {
  const vf power = vf_exp_bounded(shifted);
  const vi is_peak = wants_log ? present & (shifted == 0) : (vi){0};
  powers->sum += vf_select(present & ~is_peak, power, vf_zero());
  if (wants_log) powers->ones += vf_select(is_peak, vf_splat(1), vf_zero());
  return wants_log ? shifted : power;
}

/* The term or the factor that turns what `take_power` gave into the result. */
MSD_INLINE vf correction_of(Powers total, int wants_log) {
  return wants_log ? vf_log1p(total.sum + (total.ones - 1.0f)) : 1.0f / total.sum;
}

MSD_INLINE void correct_lanes(float *y, vf correction, int lanes, int wants_log) {
  const vf value = load_lanes(y, lanes);
  store_lanes(y, wants_log ? value - correction : value * correction, lanes);
}

/* As `take_power` for a logarithm, with fewer steps that wait for the exponential. A -0 is not
 * counted apart, but the peak itself always is. */
MSD_INLINE void add_power(vf *sum, vi *ones, vf shifted) {
  vf rounded;
  const vf fraction = vf_exp_fraction(shifted, 0x1p-64f, &rounded);
  const vi is_between = (vi)shifted <= (vi)vf_splat(VANISHING_EXPONENT);
  *sum = vf_fma(fraction, (vf)((((vu)rounded + 127 + 64) << 23) & (vu)is_between), *sum);
  *ones -= (vi)shifted == 0;
}

/* A logarithm needs no power kept, and leaves `y` as it is. While the arithmetic leaves memory
 * idle, this fetches what lies `ahead` floats further on. */
MSD_INLINE Powers exponentiate_row(const float *x, float *y, int64_t length, float peak,
                                   int64_t ahead, int wants_log) {
  const int tail = length % LANES;
  const int64_t body = length - tail;
  Powers total = {0};
  for (int64_t first = 0; first < body; first += FOLD_DEPTH * LANES) {
    const int64_t end = min_i64(first + FOLD_DEPTH * LANES, body);
    Powers part = {0};
    vi ones = {0};
    for (int64_t i = first; i < end; i += LANES) {
      __builtin_prefetch(x + i + ahead);
      __builtin_prefetch(y + i + ahead);
      if (wants_log) {
        add_power(&part.sum, &ones, vf_load(x + i) - peak);
      } else {
        vf_store(y + i, take_power(&part, vf_load(x + i) - peak, ~(vi){0}, 0));
      }
    }
    total = (Powers){total.sum + part.sum, total.ones + __builtin_convertvector(ones, vf)};
  }
  if (tail) {
    const vi present = vi_first_lanes(tail);
    const vf shifted = vf_select(present, vf_load_partial(x + body, tail) - peak, vf_zero());
    const vf power = take_power(&total, shifted, present, wants_log);
    if (!wants_log) vf_store_partial(y + body, power, tail);
  }
  return total;
}

MSD_INLINE void finish_lanes(const float *x, float *y, vf peak, vf correction, int lanes,
                             int wants_log) {
  if (wants_log) {
    store_lanes(y, (load_lanes(x, lanes) - peak) - correction, lanes);
  } else {
    correct_lanes(y, correction, lanes, 0);
  }
}

/* Each pass covers all the rows before the next starts, so that none waits for a row's total. */
MSD_INLINE void softmax_group(const float *x, float *y, int64_t length, int rows, int wants_log) {
  vf partials[LANES], ones[LANES];
  for (int r = 0; r < rows; r++) partials[r] = fold_run(FOLD_MAXIMUM, x + r * length, length);
  const vf peaks = fold_each(FOLD_MAXIMUM, partials, rows);
  const int64_t ahead = rows * length;
  for (int r = 0; r < rows; r++) {
    const Powers row =
        exponentiate_row(x + r * length, y + r * length, length, peaks[r], ahead, wants_log);
    partials[r] = row.sum, ones[r] = row.ones;
  }
  const Powers totals = {fold_each(FOLD_SUM, partials, rows),
                         wants_log ? fold_each(FOLD_SUM, ones, rows) : vf_zero()};
  const vf corrections = correction_of(totals, wants_log);
  const int tail = length % LANES;
  for (int r = 0; r < rows; r++, x += length, y += length) {
    const vf peak = vf_splat(peaks[r]), correction = vf_splat(corrections[r]);
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < length - tail; i += LANES) {
      finish_lanes(x + i, y + i, peak, correction, LANES, wants_log);
    }
    if (tail) finish_lanes(x + length - tail, y + length - tail, peak, correction, tail, wants_log);
  }
}

static void softmax_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t length = call->inputs[0].shape[1], group = rows_in_group(length);
  for (int64_t row = begin; row < end; row += group) {
    const float *x = (const float *)call->inputs[0].data + row * length;
    float *y = (float *)call->outputs[0].data + row * length;
    if (call->params[SOFTMAX_WANTS_LOG]) {
      softmax_group(x, y, length, (int)min_i64(group, end - row), 1);
    } else {
      softmax_group(x, y, length, (int)min_i64(group, end - row), 0);
    }
  }
}

/* `lanes` neighbouring lines, whose elements lie `step` apart. */
MSD_INLINE void softmax_strip(const float *x, float *y, int64_t length, int64_t step, int lanes,
                              int wants_log) {
  const vf peak = fold_strip(FOLD_MAXIMUM, x, length, step, lanes);
  Powers total = {0};
  for (int64_t first = 0; first < length; first += FOLD_DEPTH) {
    Powers part = {.ones = total.ones};
    for (int64_t i = first; i < min_i64(first + FOLD_DEPTH, length); i++) {
      const vf shifted = load_lanes(x + i * step, lanes) - peak;
      store_lanes(y + i * step, take_power(&part, shifted, ~(vi){0}, wants_log), lanes);
    }
    total = (Powers){total.sum + part.sum, part.ones};
  }
  const vf correction = correction_of(total, wants_log);
  for (int64_t i = 0; i < length; i++) correct_lanes(y + i * step, correction, lanes, wants_log);
}

/* Rows of up to this many would leave most lanes idle, and are turned into columns. */
#define SHORT_ROW (LANES / 2)

static void softmax_short_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t length = call->inputs[0].shape[1];
  float tile[SHORT_ROW * LANES] = {0};
  for (int64_t row = begin; row < end; row += LANES) {
    const float *x = (const float *)call->inputs[0].data + row * length;
    float *y = (float *)call->outputs[0].data + row * length;
    const int64_t rows = min_i64(LANES, end - row);
    for (int64_t i = 0; i < length; i++) {
      for (int64_t r = 0; r < rows; r++) tile[i * LANES + r] = x[r * length + i];
    }
    softmax_strip(tile, tile, length, LANES, LANES, call->params[SOFTMAX_WANTS_LOG] != 0);
    for (int64_t i = 0; i < length; i++) {
      for (int64_t r = 0; r < rows; r++) y[r * length + i] = tile[i * LANES + r];
    }
  }
}

static void softmax_strips(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t strips = ceil_div(lines.inner, LANES);
  const int wants_log = call->params[SOFTMAX_WANTS_LOG] != 0;
  for (int64_t item = begin; item < end; item++) {
    const int64_t first = item % strips * LANES;
    const int64_t start = item / strips * lines.length * lines.inner + first;
    const float *x = (const float *)call->inputs[0].data + start;
    float *y = (float *)call->outputs[0].data + start;
    if (first + LANES <= lines.inner) {
      softmax_strip(x, y, lines.length, lines.inner, LANES, wants_log);
    } else {
      softmax_strip(x, y, lines.length, lines.inner, (int)(lines.inner - first), wants_log);
    }
  }
}

static int softmax_f32(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t work = lines.outer * lines.length * lines.inner * SOFTMAX_WORK;
  if (lines.inner == 1) {
    for_each_range(call, lines.outer, work,
                   lines.length <= SHORT_ROW ? softmax_short_rows : softmax_rows);
  } else {
    for_each_range(call, lines.outer * ceil_div(lines.inner, LANES), work, softmax_strips);
  }
  return MSD_OK;
}

static void softmax_double_lines(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t length = call->inputs[0].shape[1], step = call->inputs[0].shape[2];
  const int wants_log = call->params[SOFTMAX_WANTS_LOG] != 0;
  for (int64_t line = begin; line < end; line++) {
    const int64_t start = line / step * length * step + line % step;
    const double *x = (const double *)call->inputs[0].data + start;
    double *y = (double *)call->outputs[0].data + start;
    double peak = -INFINITY, sum = 0, ones = 0;
    for (int64_t i = 0; i < length; i++) peak = x[i * step] > peak ? x[i * step] : peak;
    for (int64_t i = 0; i < length; i++) {
      const double shifted = x[i * step] - peak, power = exp(shifted);
      if (shifted == 0) {
        ones += power;
      } else {
        sum += power;
      }
      y[i * step] = wants_log ? shifted : power;
    }
    const double total = sum + ones, log_total = wants_log ? log1p(sum + (ones - 1)) : 0;
    for (int64_t i = 0; i < length; i++) {
      y[i * step] = wants_log ? y[i * step] - log_total : y[i * step] / total;
    }
  }
}

static int softmax_f64(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t count = lines.outer * lines.inner;
  for_each_range(call, count, count * lines.length * SOFTMAX_WORK * 10, softmax_double_lines);
  return MSD_OK;
}

static double log_sum_exp_of_line(const MsdTensor *x, int64_t start, Lines lines) {
  double peak = -INFINITY, total = 0;
  for (int64_t i = 0; i < lines.length; i++) {
    const double value = load_real(x->dtype, x->data, start + i * lines.step);
    if (value > peak || value != value) peak = value;
  }
  if (!isfinite(peak)) return peak;
  for (int64_t i = 0; i < lines.length; i++) {
    total += exp(load_real(x->dtype, x->data, start + i * lines.step) - peak);
  }
  return peak + log(total);
}

static double log_sum_exp_of_row(const float *x, int64_t length) {
  const float peak = fold_lanes(FOLD_MAXIMUM, fold_run(FOLD_MAXIMUM, x, length))[0];
  if (!isfinite(peak)) return peak;
  double total = 0;
  for (int64_t i = 0; i < length; i += LANES) {
    const int lanes = lanes_left(i, length);
    total += vf_sum_lanes(vf_exp(vf_load_filled(x + i, lanes, -INFINITY) - peak));
  }
  return peak + log(total);
}

static void log_sum_exp_lines(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor *x = &call->inputs[0], *y = &call->outputs[0];
  const Lines lines = lines_of(x);
  for (int64_t line = begin; line < end; line++) {
    const int64_t start = line_start(lines, line);
    const double result = x->dtype.bits == 32 && lines.step == 1
                              ? log_sum_exp_of_row((const float *)x->data + start, lines.length)
                              : log_sum_exp_of_line(x, start, lines);
    store_real(y->dtype, y->data, line, result);
  }
}

/* Reduces float32 or float64 lines of any strides into a dense (outer, inner). */
static int log_sum_exp(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t count = lines.outer * lines.inner;
  for_each_range(call, count, count * lines.length * SOFTMAX_WORK, log_sum_exp_lines);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(softmax_f32, NULL), MSD_KERNEL(softmax_f64, NULL),
            MSD_KERNEL(log_sum_exp, NULL))
