/* Softmax of one contiguous row. `y` may be `x`. */
#ifndef MSD_KERNELS_SOFTMAX_ROWS_H
#define MSD_KERNELS_SOFTMAX_ROWS_H

#include <math.h>

#include "kernels/common.h"
#include "kernels/folds.h"
#include "simd/math.h"

/* Sums of the exponentials of x - peak. For a logarithm, those that are exactly 1 are counted
 * apart, so that the others still tell when they are below a rounding error of 1. */
typedef struct Powers {
  vf sum, ones;
} Powers;

/* Takes in the lanes of `shifted` that are `present`. Gives what the output holds meanwhile. */
MSD_INLINE vf take_power(Powers *powers, vf shifted, vi present, int wants_log) {
  const vf power = vf_exp(shifted);
  const vi is_peak = wants_log ? present & (shifted == 0) : (vi){0};
  powers->sum += vf_select(present & ~is_peak, power, vf_zero());
  if (wants_log) powers->ones += vf_select(is_peak, vf_splat(1), vf_zero());
  return wants_log ? shifted : power;
}

MSD_INLINE float log_of_powers(float sum, float ones) { return log1pf(sum + (ones - 1)); }

MSD_INLINE Powers exponentiate_row(const float *x, float *y, int64_t length, int wants_log) {
  const vf peak = fold_lanes(FOLD_MAXIMUM, fold_run(FOLD_MAXIMUM, x, length));
  const int tail = length % LANES;
  const int64_t body = length - tail;
  Powers total = {0};
  for (int64_t first = 0; first < body; first += FOLD_DEPTH * LANES) {
    const int64_t end = min_i64(first + FOLD_DEPTH * LANES, body);
    Powers part = {.ones = total.ones};
    for (int64_t i = first; i < end; i += LANES) {
      vf_store(y + i, take_power(&part, vf_load(x + i) - peak, ~(vi){0}, wants_log));
    }
    total = (Powers){total.sum + part.sum, part.ones};
  }
  if (tail) {
    const vi present = vi_first_lanes(tail);
    const vf shifted = vf_select(present, vf_load_partial(x + body, tail) - peak, vf_zero());
    vf_store_partial(y + body, take_power(&total, shifted, present, wants_log), tail);
  }
  return total;
}

MSD_INLINE void softmax_row(const float *x, float *y, int64_t length) {
  const float factor = 1.0f / vf_sum_lanes(exponentiate_row(x, y, length, 0).sum);
  const int tail = length % LANES;
  const int64_t body = length - tail;
  for (int64_t i = 0; i < body; i += LANES) vf_store(y + i, vf_load(y + i) * factor);
  if (tail) vf_store_partial(y + body, vf_load_partial(y + body, tail) * factor, tail);
}

MSD_INLINE void log_softmax_row(const float *x, float *y, int64_t length) {
  const Powers powers = exponentiate_row(x, y, length, 1);
  const float log_total = log_of_powers(vf_sum_lanes(powers.sum), vf_sum_lanes(powers.ones));
  const int tail = length % LANES;
  const int64_t body = length - tail;
  for (int64_t i = 0; i < body; i += LANES) vf_store(y + i, vf_load(y + i) - log_total);
  if (tail) vf_store_partial(y + body, vf_load_partial(y + body, tail) - log_total, tail);
}

#endif
