/* Vectors of doubles, and the elementary functions that inference spends its time in. They follow
 * math.h, on Taylor series, and are within 4 ulp. */
#ifndef MSD_SIMD_MATH64_H
#define MSD_SIMD_MATH64_H

#include <math.h>

#include "simd/vector.h"

#define DOUBLE_LANES (VECTOR_BYTES / 8)
#define DOUBLE_ROUNDING_SHIFT 0x1.8p52
/* log(2) in two parts, the first so short that its product with any exponent is exact. */
#define LOG2_HIGH 0x1.62e42feep-1
#define LOG2_LOW 0x1.a39ef35793c76p-33

typedef double vd __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t vd_mask __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vd_bits __attribute__((vector_size(VECTOR_BYTES)));

VECTOR_INLINE vd vd_splat(double x) { return x - (vd){0}; }
VECTOR_INLINE vd vd_abs(vd x) { return (vd)((vd_mask)x & INT64_MAX); }
VECTOR_INLINE vd vd_load(const double *from) { return (vd)vf_load((const float *)from); }
VECTOR_INLINE void vd_store(double *to, vd x) { vf_store((float *)to, (vf)x); }

VECTOR_INLINE vd vd_load_partial(const double *from, int count) {
  return (vd)vf_load_partial((const float *)from, 2 * count);
}

VECTOR_INLINE void vd_store_partial(double *to, vd x, int count) {
  vf_store_partial((float *)to, (vf)x, 2 * count);
}

VECTOR_INLINE vd vd_fma(vd a, vd b, vd c) {
#if defined(MSD_AVX512)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(MSD_AVX2)
  return _mm256_fmadd_pd(a, b, c);
#elif defined(MSD_NEON)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

VECTOR_INLINE vd vd_select(vd_mask mask, vd if_set, vd if_clear) {
  return (vd)((mask & (vd_mask)if_set) | (~mask & (vd_mask)if_clear));
}

/* `x` raised to `bound`, which must not be NaN. A NaN in `x` passes through. */
VECTOR_INLINE vd vd_at_least(vd x, vd bound) {
#if defined(MSD_AVX512)
  return _mm512_max_pd(bound, x);
#elif defined(MSD_AVX2)
  return _mm256_max_pd(bound, x);
#else
  return vd_select(bound > x, bound, x);
#endif
}

/* `x` lowered to `bound`, which must not be NaN. A NaN in `x` passes through. */
VECTOR_INLINE vd vd_at_most(vd x, vd bound) {
#if defined(MSD_AVX512)
  return _mm512_min_pd(bound, x);
#elif defined(MSD_AVX2)
  return _mm256_min_pd(bound, x);
#else
  return vd_select(bound < x, bound, x);
#endif
}

VECTOR_INLINE vd vd_clamp(vd x, double low, double high) {
  return vd_at_most(vd_at_least(x, vd_splat(low)), vd_splat(high));
}

VECTOR_INLINE vd vd_max(vd a, vd b) { return vd_select((a > b) | (a != a), a, b); }

VECTOR_INLINE double vd_sum_lanes(vd x) {
  double sum = x[0];
  for (int lane = 1; lane < DOUBLE_LANES; lane++) sum += x[lane];
  return sum;
}

VECTOR_INLINE double vd_max_lanes(vd x) {
  double best = x[0];
  for (int lane = 1; lane < DOUBLE_LANES; lane++) {
    best = best > x[lane] || best != best ? best : x[lane];
  }
  return best;
}

VECTOR_INLINE vd vd_polynomial(vd x, const double *coefficients, int count) {
  vd sum = vd_splat(coefficients[count - 1]);
#pragma GCC unroll 16
  for (int power = count - 2; power >= 0; power--) {
    sum = vd_fma(sum, x, vd_splat(coefficients[power]));
  }
  return sum;
}

/* 2^n for an integer n in the range of normal numbers. */
VECTOR_INLINE vd vd_power_of_two(vd n) {
  return (vd)(((vd_bits)(n + DOUBLE_ROUNDING_SHIFT) + 1023) << 52);
}

VECTOR_INLINE vd vd_nearest_integer(vd x) {
  return (x + DOUBLE_ROUNDING_SHIFT) - DOUBLE_ROUNDING_SHIFT;
}

/* The small e for which exp(x) is 2^power * (1 + e). */
VECTOR_INLINE vd vd_exp_excess(vd x, vd *power) {
  static const double series[] = {1 / 2.0,       1 / 6.0,        1 / 24.0,        1 / 120.0,
                                  1 / 720.0,     1 / 5040.0,     1 / 40320.0,     1 / 362880.0,
                                  1 / 3628800.0, 1 / 39916800.0, 1 / 479001600.0, 1 / 6227020800.0};
  *power = vd_nearest_integer(x * 1.4426950408889634);
  const vd rest = vd_fma(*power, vd_splat(-LOG2_LOW), vd_fma(*power, vd_splat(-LOG2_HIGH), x));
  return vd_fma(rest * rest, vd_polynomial(rest, series, 12), rest);
}

VECTOR_INLINE vd vd_exp(vd x) {
  vd power;
  const vd fraction = 1.0 + vd_exp_excess(vd_clamp(x, -746.0, 710.0), &power);
  const vd half = vd_nearest_integer(power * 0.5);
  return vd_select(x < -746.0, vd_splat(0), fraction) * vd_power_of_two(half) *
         vd_power_of_two(power - half);
}

VECTOR_INLINE vd vd_expm1(vd x) {
  vd power;
  const vd excess = vd_exp_excess(vd_clamp(x, -40.0, 710.0), &power);
  const vd half = vd_power_of_two(power - 1.0);
  return vd_select(vd_abs(x) < 0x1p-54, x, 2.0 * vd_fma(half, excess, half - 0.5));
}

VECTOR_INLINE vd vd_log(vd x) {
  static const double series[] = {2 / 3.0,  2 / 5.0,  2 / 7.0,  2 / 9.0,  2 / 11.0,
                                  2 / 13.0, 2 / 15.0, 2 / 17.0, 2 / 19.0, 2 / 21.0};
  const vd_mask subnormal = x < 0x1p-1022;
  const vd_bits bits = (vd_bits)vd_select(subnormal, x * 0x1p52, x);
  const vd_mask exponent = (vd_mask)(bits - (vd_bits)vd_splat(0.7071067811865476)) >> 52;
  const vd rest = (vd)(bits - ((vd_bits)exponent << 52)) - 1.0;
  const vd shift = vd_splat(DOUBLE_ROUNDING_SHIFT);
  const vd power = (vd)((vd_mask)shift + exponent - (subnormal & 52)) - shift;
  /* log(1 + rest) is 2 atanh(ratio), whose first term 2 ratio equals rest - rest * ratio. */
  const vd ratio = rest / (2.0 + rest);
  const vd square = ratio * ratio;
  const vd tail = ratio * (square * vd_polynomial(square, series, 10) - rest);
  vd y = vd_fma(power, vd_splat(LOG2_HIGH), vd_fma(power, vd_splat(LOG2_LOW), tail) + rest);
  y = vd_select(x < (double)INFINITY, y, x);
  y = vd_select(x < 0.0, vd_splat(NAN), y);
  return vd_select(x == 0.0, vd_splat(-INFINITY), y);
}

VECTOR_INLINE vd vd_log1p(vd x) {
  const vd sum = 1.0 + x;
  const vd lost = (x - (sum - 1.0)) / sum;
  return vd_select(sum == 1.0, x, vd_log(sum) + vd_select(lost == lost, lost, vd_splat(0)));
}

VECTOR_INLINE vd vd_tanh(vd x) {
  const vd growth = vd_expm1(vd_clamp(2.0 * vd_abs(x), 0.0, 40.0));
  return (vd)((vd_mask)(growth / (growth + 2.0)) | ((vd_mask)x & INT64_MIN));
}

VECTOR_INLINE vd vd_sigmoid(vd x) {
  const vd decay = vd_exp(-vd_abs(x));
  return vd_select(x < 0.0, decay, vd_splat(1)) / (1.0 + decay);
}

VECTOR_INLINE int vd_any(vd_mask mask) {
#if defined(MSD_AVX512)
  return _mm512_movepi64_mask((__m512i)mask) != 0;
#elif defined(MSD_AVX2)
  return _mm256_movemask_pd((vd)mask) != 0;
#else
  return (mask[0] | mask[1]) != 0;
#endif
}

/* sin(x + quarter_turns * pi / 2). Far from zero, libm does the reduction. */
VECTOR_INLINE vd vd_turned_sine(vd x, int quarter_turns) {
  /* The first three parts of pi / 2 are so short that their products with a count are exact. */
  static const double quarter_turn[] = {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69,
                                        0x1.b839a252049c1p-104};
  static const double sine_series[] = {
      -1 / 6.0,        1 / 120.0,        -1 / 5040.0,          1 / 362880.0,
      -1 / 39916800.0, 1 / 6227020800.0, -1 / 1307674368000.0, 1 / 355687428096000.0};
  static const double cosine_series[] = {
      -1 / 2.0,       1 / 24.0,        -1 / 720.0,         1 / 40320.0,
      -1 / 3628800.0, 1 / 479001600.0, -1 / 87178291200.0, 1 / 20922789888000.0};
  const vd shifted = x * 0.6366197723675814 + DOUBLE_ROUNDING_SHIFT;
  const vd count = shifted - DOUBLE_ROUNDING_SHIFT;
  vd rest = x;
  for (int part = 0; part < 4; part++) rest = vd_fma(count, vd_splat(-quarter_turn[part]), rest);
  const vd square = rest * rest;
  const vd sine = vd_fma(rest * square, vd_polynomial(square, sine_series, 8), rest);
  const vd cosine = vd_fma(square, vd_polynomial(square, cosine_series, 8), vd_splat(1));
  const vd_bits quadrant = (vd_bits)shifted + (uint64_t)quarter_turns;
  vd y = (vd)((vd_bits)vd_select((quadrant & 1) != 0, cosine, sine) ^ (quadrant & 2) << 62);
  if (!quarter_turns) y = vd_select(x == 0.0, x, y);
  const vd_mask far = vd_abs(x) > 0x1p20;
  if (vd_any(far)) {
    for (int lane = 0; lane < DOUBLE_LANES; lane++) {
      if (far[lane]) y[lane] = quarter_turns ? cos(x[lane]) : sin(x[lane]);
    }
  }
  return y;
}

VECTOR_INLINE vd vd_sin(vd x) { return vd_turned_sine(x, 0); }
VECTOR_INLINE vd vd_cos(vd x) { return vd_turned_sine(x, 1); }

VECTOR_INLINE vd vd_lane_by_lane(double (*function)(double), vd x) {
  for (int lane = 0; lane < DOUBLE_LANES; lane++) x[lane] = function(x[lane]);
  return x;
}

VECTOR_INLINE vd vd_erf(vd x) { return vd_lane_by_lane(erf, x); }
VECTOR_INLINE vd vd_gelu(vd x) { return x * 0.5 * vd_lane_by_lane(erfc, x * -0.7071067811865476); }

VECTOR_INLINE vd vd_gelu_tanh(vd x) {
  return x * vd_sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x));
}

#endif
