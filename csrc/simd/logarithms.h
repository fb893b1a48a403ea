/* Logarithms to the bases 2 and 10. Programs round these down to count bits and digits, so libm
 * gives the results that lie next to an integer. */
#ifndef MSD_SIMD_LOGARITHMS_H
#define MSD_SIMD_LOGARITHMS_H

#include "simd/math.h"
#include "simd/math64.h"

#define LOG2_OF_E 1.4426950408889634
#define LOG10_OF_E 0.4342944819032518

VECTOR_INLINE vf vf_scaled_log(vf x, float scale, float (*exact)(float)) {
  vf y = vf_log(x) * scale;
  const vf nearest = (y + 0x1.8p23f) - 0x1.8p23f;
  const vi is_close = vf_abs(y - nearest) < vf_abs(y) * 0x1p-20f;
  if (vi_any(is_close)) {
    for (int lane = 0; lane < LANES; lane++) {
      if (is_close[lane]) y[lane] = exact(x[lane]);
    }
  }
  return y;
}

VECTOR_INLINE vd vd_scaled_log(vd x, double scale, double (*exact)(double)) {
  vd y = vd_log(x) * scale;
  const vd_mask is_close = vd_abs(y - vd_nearest_integer(y)) < vd_abs(y) * 0x1p-49;
  if (vd_any(is_close)) {
    for (int lane = 0; lane < DOUBLE_LANES; lane++) {
      if (is_close[lane]) y[lane] = exact(x[lane]);
    }
  }
  return y;
}

VECTOR_INLINE vf vf_log2(vf x) { return vf_scaled_log(x, (float)LOG2_OF_E, log2f); }
VECTOR_INLINE vf vf_log10(vf x) { return vf_scaled_log(x, (float)LOG10_OF_E, log10f); }
VECTOR_INLINE vd vd_log2(vd x) { return vd_scaled_log(x, LOG2_OF_E, log2); }
VECTOR_INLINE vd vd_log10(vd x) { return vd_scaled_log(x, LOG10_OF_E, log10); }

#endif
