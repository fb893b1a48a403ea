/* Softmax of one contiguous row. `y` may be `x`. */
#ifndef MSD_KERNELS_SOFTMAX_ROWS_H
#define MSD_KERNELS_SOFTMAX_ROWS_H

#include <math.h>

#include "kernels/common.h"
#include "kernels/folds.h"
#include "simd/math.h"

/* Stores x - peak, or else its exponential, and gives the exponentials' sum in every lane. */
MSD_INLINE vf exponentiate_row(const float *x, float *y, int64_t length, int stores_exponent) {
  const vf peak = fold_lanes(FOLD_MAXIMUM, fold_run(FOLD_MAXIMUM, x, length));
  const int tail = length % LANES;
  const int64_t body = length - tail;
  vf total = vf_zero();
  for (int64_t first = 0; first < body; first += FOLD_DEPTH * LANES) {
    const int64_t end = min_i64(first + FOLD_DEPTH * LANES, body);
    vf partial = vf_zero();
    for (int64_t i = first; i < end; i += LANES) {
      const vf shifted = vf_load(x + i) - peak, power = vf_exp(shifted);
      partial += power;
      vf_store(y + i, stores_exponent ? shifted : power);
    }
    total += partial;
  }
  if (tail) {
    const vi present = vi_first_lanes(tail);
    const vf shifted = vf_select(present, vf_load_partial(x + body, tail) - peak, vf_zero());
    const vf power = vf_exp(shifted);
    total += vf_select(present, power, vf_zero());
    vf_store_partial(y + body, stores_exponent ? shifted : power, tail);
  }
  return fold_lanes(FOLD_SUM, total);
}

MSD_INLINE void softmax_row(const float *x, float *y, int64_t length) {
  const float factor = 1.0f / exponentiate_row(x, y, length, 0)[0];
  const int tail = length % LANES;
  const int64_t body = length - tail;
  for (int64_t i = 0; i < body; i += LANES) vf_store(y + i, vf_load(y + i) * factor);
  if (tail) vf_store_partial(y + body, vf_load_partial(y + body, tail) * factor, tail);
}

MSD_INLINE void log_softmax_row(const float *x, float *y, int64_t length) {
  const vf log_total = vf_log(exponentiate_row(x, y, length, 1));
  const int tail = length % LANES;
  const int64_t body = length - tail;
  for (int64_t i = 0; i < body; i += LANES) vf_store(y + i, vf_load(y + i) - log_total);
  if (tail) vf_store_partial(y + body, vf_load_partial(y + body, tail) - log_total, tail);
}

#endif
