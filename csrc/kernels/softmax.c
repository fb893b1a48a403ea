/* Softmax and LogSoftmax along the middle axis of a dense (outer, length, inner), where the
 * output may be the input, and the logarithm of their denominator. */
#include <math.h>

#include "kernels/common.h"
#include "kernels/elements.h"
#include "kernels/folds.h"
#include "kernels/lines.h"
#include "kernels/softmax_rows.h"
#include "simd/math.h"

enum { SOFTMAX_WANTS_LOG };

/* An exponential and three passes. */
#define SOFTMAX_WORK (6 * PASS_WORK)

static void softmax_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t length = call->inputs[0].shape[1];
  const float *x = call->inputs[0].data;
  float *y = call->outputs[0].data;
  if (call->params[SOFTMAX_WANTS_LOG]) {
    for (int64_t row = begin; row < end; row++) {
      log_softmax_row(x + row * length, y + row * length, length);
    }
  } else {
    for (int64_t row = begin; row < end; row++) {
      softmax_row(x + row * length, y + row * length, length);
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
      const vf shifted = vf_load_lanes(x + i * step, lanes) - peak;
      vf_store_lanes(y + i * step, take_power(&part, shifted, ~(vi){0}, wants_log), lanes);
    }
    total = (Powers){total.sum + part.sum, part.ones};
  }
  vf correction = 1.0f / total.sum;
  for (int lane = 0; wants_log && lane < lanes; lane++) {
    correction[lane] = log_of_powers(total.sum[lane], total.ones[lane]);
  }
  for (int64_t i = 0; i < length; i++) {
    const vf value = vf_load_lanes(y + i * step, lanes);
    vf_store_lanes(y + i * step, wants_log ? value - correction : value * correction, lanes);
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
    for_each_range(call, lines.outer, work, softmax_rows);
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
      *(shifted == 0 ? &ones : &sum) += power;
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
    const int lanes = (int)min_i64(LANES, length - i);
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
