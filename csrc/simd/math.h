/* Elementary functions and activations on float vectors. All pass NaN through and are right at the
 * infinities and for subnormals. The coefficients are minimax fits of the relative error. */
#ifndef MSD_SIMD_MATH_H
#define MSD_SIMD_MATH_H

#include <math.h>

#include "simd/gelu_table.h"
#include "simd/vector.h"

/* Adding this rounds a float of magnitude below 2^22 to an integer, held in the sum's low bits. */
#define ROUNDING_SHIFT 0x1.8p23f

VECTOR_INLINE vf vf_abs(vf x) { return (vf)((vi)x & INT32_MAX); }

VECTOR_INLINE vf vf_clamp(vf x, float low, float high) {
  return vf_at_most(vf_at_least(x, vf_splat(low)), vf_splat(high));
}

/* `if_below` where x < limit. Saves AVX-512 the way from a mask register to a vector and back. */
VECTOR_INLINE vf vf_select_below(vf x, float limit, vf if_below, vf otherwise) {
#if defined(MSD_AVX512)
  return _mm512_mask_mov_ps(if_below, _mm512_cmp_ps_mask(x, vf_splat(limit), _CMP_NLT_UQ),
                            otherwise);
#else
  return vf_select(x < limit, if_below, otherwise);
#endif
}

/* Whether a comparison held in any lane. */
VECTOR_INLINE int vi_any(vi mask) {
#if defined(MSD_AVX512)
  return _mm512_movepi32_mask((__m512i)mask) != 0;
#elif defined(MSD_AVX2)
  return _mm256_movemask_ps((vf)mask) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

/* The polynomial whose `count` coefficients start at the constant term. */
VECTOR_INLINE vf vf_polynomial(vf x, const float *coefficients, int count) {
  vf sum = vf_splat(coefficients[count - 1]);
#pragma GCC unroll 16
  for (int power = count - 2; power >= 0; power--) {
    sum = vf_fma(sum, x, vf_splat(coefficients[power]));
  }
  return sum;
}

/* x - n * log(2) for the nearest integer n; `shifted` gets n + ROUNDING_SHIFT. */
VECTOR_INLINE vf vf_reduce_by_log2(vf x, vf *shifted) {
  *shifted = vf_fma(x, vf_splat(1.44269504f), vf_splat(ROUNDING_SHIFT));
  const vf count = *shifted - ROUNDING_SHIFT;
  return vf_fma(count, vf_splat(2.12194440e-4f), vf_fma(count, vf_splat(-0.693359375f), x));
}

/* Below this, exp gives a plain zero: masked softmax scores land there, and a multiplication that
 * underflows is very slow on some processors. */
#define VANISHING_EXPONENT -104.0f

/* exp(x) is the result, divided by `scale`, times 2^n; `shifted` gets n + ROUNDING_SHIFT. */
VECTOR_INLINE vf vf_exp_fraction(vf x, float scale, vf *shifted) {
  const float series[] = {scale,
                          0.999999702f * scale,
                          0.499991506f * scale,
                          0.166676372f * scale,
                          0.0418979637f * scale,
                          0.00829030573f * scale};
  const vf rest = vf_reduce_by_log2(vf_at_least(x, vf_splat(VANISHING_EXPONENT)), shifted);
  return vf_polynomial(rest, series, 6);
}

/* As vf_exp, and quicker, for x up to 40. */
VECTOR_INLINE vf vf_exp_bounded(vf x) {
  vf shifted;
#if defined(MSD_AVX512)
  const vf fraction = vf_exp_fraction(x, 1.0f, &shifted);
  const __mmask16 remains = _mm512_cmp_ps_mask(x, vf_splat(VANISHING_EXPONENT), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(remains, fraction, shifted - ROUNDING_SHIFT);
#else
  /* The fraction lends 2^64 to the power, which is then normal even where the result is not. */
  const vf fraction = vf_exp_fraction(x, 0x1p-64f, &shifted);
  const vu power = ((vu)shifted + 127 + 64) << 23;
  return fraction * (vf)(power & ~(vu)(x < VANISHING_EXPONENT));
#endif
}

/* Within 3 ulp. */
VECTOR_INLINE vf vf_exp(vf x) {
  x = vf_at_most(x, vf_splat(89.0f));
#if defined(MSD_AVX512)
  return vf_exp_bounded(x);
#else
  /* Two factors, so that each is a normal number even where the result is not. */
  vf shifted;
  const vf fraction = vf_exp_fraction(x, 1.0f, &shifted);
  const vi exponent = (vi)((vu)shifted - (vu)vf_splat(ROUNDING_SHIFT));
  const vi half = exponent >> 1;
  const vf first = (vf)((vu)(half + 127) << 23);
  const vf second = (vf)((vu)(exponent - half + 127) << 23);
  return (vf)((vi)fraction & ~(x < VANISHING_EXPONENT)) * first * second;
#endif
}

/* Within 2 ulp. */
VECTOR_INLINE vf vf_log(vf x) {
  static const float series[] = {-0.499999881f, 0.333333254f,  -0.250015855f,
                                 0.200019777f,  -0.166090235f, 0.141817614f,
                                 -0.132434294f, 0.129048154f,  -0.0762098804f};
  const vi subnormal = x < 0x1p-126f;
  const vu bits = (vu)vf_select(subnormal, x * 0x1p23f, x);
  /* x is 2^exponent * (1 + rest), with 1 + rest between the roots of 1/2 and of 2. */
  const vi exponent = (vi)(bits - (vu)vf_splat(0.707106781f)) >> 23;
  const vf rest = (vf)(bits - ((vu)exponent << 23)) - 1.0f;
  const vf power = __builtin_convertvector(exponent - (subnormal & 23), vf);
  vf y = vf_fma(rest * rest, vf_polynomial(rest, series, 9), power * -2.12194440e-4f) + rest;
  y = vf_fma(power, vf_splat(0.693359375f), y);
  y = vf_select(x < INFINITY, y, x);
  y = vf_select(x < 0.0f, vf_splat(NAN), y);
  return vf_select(x == 0.0f, vf_splat(-INFINITY), y);
}

/* exp(x) - 1, within 3 ulp. */
VECTOR_INLINE vf vf_expm1(vf x) {
  static const float series[] = {1 / 2.0f,   1 / 6.0f,   1 / 24.0f,
                                 1 / 120.0f, 1 / 720.0f, 1 / 5040.0f};
  vf shifted;
  const vf rest = vf_reduce_by_log2(vf_clamp(x, -20.0f, 89.0f), &shifted);
  const vf excess = vf_fma(rest * rest, vf_polynomial(rest, series, 6), rest);
  /* Half of the power of two, as the whole may overflow where the result does not. */
  const vf half = (vf)(((vu)shifted + 126) << 23);
  return vf_select(vf_abs(x) < 0x1p-25f, x, 2.0f * vf_fma(half, excess, half - 0.5f));
}

/* log(1 + x), within 3 ulp. */
VECTOR_INLINE vf vf_log1p(vf x) {
  const vf sum = 1.0f + x;
  const vf lost = (x - (sum - 1.0f)) / sum;
  return vf_select(sum == 1.0f, x, vf_log(sum) + vf_select(lost == lost, lost, vf_zero()));
}

/* x * P(x^2) / Q(x^2), for an odd function that has reached 1 where x^2 is `last_square`. */
VECTOR_INLINE vf vf_saturating_ratio(vf x, float last_square, const float *numerator,
                                     const float *denominator, int count) {
  const vf square = vf_at_most(x * x, vf_splat(last_square));
  const vf above = x * vf_polynomial(square, numerator, count);
  return vf_clamp(above / vf_polynomial(square, denominator, count), -1.0f, 1.0f);
}

/* Within 7 ulp. */
VECTOR_INLINE vf vf_tanh(vf x) {
  static const float numerator[] = {1.0f, 0.133775011f, 0.00349129247f, 2.05341294e-05f,
                                    1.32429143e-08f};
  static const float denominator[] = {1.0f, 0.46710822f, 0.0258609224f, 0.000327842456f,
                                      7.7324853e-07f};
  return vf_saturating_ratio(x, 81.0f, numerator, denominator, 5);
}

/* Within 8 ulp. */
VECTOR_INLINE vf vf_erf(vf x) {
  static const float numerator[] = {1.12837923f,    0.192935124f,    0.0530194566f,
                                    0.00385640957f, 0.000283824018f, 1.98988187e-06f};
  static const float denominator[] = {1.0f,          0.504317105f,  0.115096182f,
                                      0.0151539184f, 0.0011787574f, 3.74130614e-05f};
  return vf_saturating_ratio(x, 15.5f, numerator, denominator, 6);
}

/* Within 4 ulp, in the lower tail too. */
VECTOR_INLINE vf vf_sigmoid(vf x) {
  const vf decay = vf_exp_bounded((vf)((vi)x | INT32_MIN));
  return vf_select_below(x, 0.0f, decay, vf_splat(1.0f)) / (1.0f + decay);
}

/* 2^x, within 3 ulp, for x from -126 to 128.5; from 128 on it is infinite. */
VECTOR_INLINE vf vf_exp2_in_range(vf x) {
  static const float series[] = {1.0f,          0.693151295f,   0.240164444f,
                                 0.0557999127f, 0.00901702885f, 0.00186713052f};
#if defined(MSD_AVX512)
  const vf rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(vf_polynomial(rest, series, 6), x);
#else
  /* Just short of a half, so that an integer is its own floor and its power comes out exact. */
  const vf shifted = (x - 0.4999f) + ROUNDING_SHIFT;
  const vf rest = x - (shifted - ROUNDING_SHIFT);
  return vf_polynomial(rest, series, 6) * (vf)(((vu)shifted + 127) << 23);
#endif
}

#if defined(MSD_AVX2)
#define MOST_GELUS_ABREAST 4
/* One step for each of `count` vectors. GCC would otherwise finish one vector before it starts the
 * next, and so long a chain fills the processor's queue. */
#define ABREAST(result, step)                               \
  _Pragma("GCC unroll 4") for (int v = 0; v < count; v++) { \
    result[v] = step;                                       \
    __asm__ volatile("" : "+x"(result[v]));                 \
  }

/* GELU of `count` vectors, in place. Twice the tail of the normal distribution is (1 + u)^-16 for a
 * polynomial u. The first squarings leave the 1 out, as it would swallow the digits of u. */
VECTOR_INLINE void vf_gelu_abreast(vf *x, int count) {
  static const float series[] = {0.0498678759f,    0.0211366452f,   0.00328841619f,
                                 2.79387114e-05f,  5.10798309e-05f, 7.2369553e-06f,
                                 -1.06276275e-06f, 1.51900821e-07f};
  vf distance[MOST_GELUS_ABREAST], u[MOST_GELUS_ABREAST];
  ABREAST(distance, vf_abs(vf_at_most(x[v], vf_splat(20.0f))))
  ABREAST(u, vf_fma(distance[v], vf_splat(series[7]), vf_splat(series[6])))
#pragma GCC unroll 8
  for (int power = 5; power >= 0; power--) {
    ABREAST(u, vf_fma(u[v], distance[v], vf_splat(series[power])))
  }
  ABREAST(u, u[v] * distance[v])
  ABREAST(u, u[v] * (u[v] + 2.0f))
  ABREAST(u, u[v] * (u[v] + 2.0f))
  ABREAST(u, vf_fma(u[v], u[v] + 2.0f, vf_splat(1.0f)))
  ABREAST(u, distance[v] / (u[v] * u[v]))
  ABREAST(x, vf_fma(u[v], vf_splat(-0.5f), vf_at_least(x[v], vf_zero())))
}
#undef ABREAST
#endif

/* Both GELUs work from the tail of their distribution, as 1 + erf and 1 + tanh cancel there.
 * They are within 6 ulp above -1, and within 1e-4 of the result, or 1e-8, below. */
VECTOR_INLINE vf vf_gelu(vf x) {
#if defined(MSD_AVX512)
  return vf_gelu_by_table(x);
#elif defined(MSD_AVX2)
  vf_gelu_abreast(&x, 1);
  return x;
#else
  static const float log2_of_tail[] = {-1.0f,
                                       -1.15111172f,
                                       -0.459149688f,
                                       -0.0526690334f,
                                       0.00729596242f,
                                       -0.000294724508f,
                                       -0.000133338865f,
                                       3.28205861e-05f,
                                       -3.30548619e-06f,
                                       1.30718149e-07f};
  const vf distance = vf_at_most(vf_abs(x), vf_splat(6.0f));
  const vf tail = vf_exp2_in_range(vf_polynomial(distance, log2_of_tail, 10));
  const vf share = vf_select_below(x, 0.0f, tail, 1.0f - tail);
  return x * vf_select_below(x, -6.0f, vf_zero(), share);
#endif
}

VECTOR_INLINE vf vf_gelu_tanh(vf x) {
  const vf power = x * vf_fma(x * x, vf_splat(-0.102943240f), vf_splat(-2.30220819f));
  return x / (1.0f + vf_exp2_in_range(vf_clamp(power, -30.0f, 128.25f)));
}

/* The sine of x plus `quarter_turns` right angles; within 3 ulp. */
VECTOR_INLINE vf vf_turned_sine(vf x, uint32_t quarter_turns) {
  static const float sine[] = {1.0f, -0.166666538f, 0.00833207089f, -0.000195030691f};
  static const float cosine[] = {1.0f, -0.5f, 0.0416666158f, -0.00138865097f, 2.43677023e-05f};
  /* A right angle, in parts so short that their products with a count below 2^13 are exact. */
  static const float right_angle[] = {0x1.92p0f, 0x1.fb4p-12f, 0x1.444p-24f, 0x1.68c234p-39f};
  const vf shifted = vf_fma(x, vf_splat(0.636619772f), vf_splat(ROUNDING_SHIFT));
  const vf count = shifted - ROUNDING_SHIFT;
  vf rest = x;
  for (int part = 0; part < 4; part++) rest = vf_fma(count, vf_splat(-right_angle[part]), rest);
  const vf square = rest * rest;
  const vu quadrant = (vu)shifted + quarter_turns;
  vf y = vf_select((quadrant & 1) != 0, vf_polynomial(square, cosine, 5),
                   rest * vf_polynomial(square, sine, 4));
  y = (vf)((vu)y ^ (quadrant & 2) << 30);

  const vi far = vf_abs(x) > 12000.0f;
  if (vi_any(far)) {
    for (int lane = 0; lane < LANES; lane++) {
      if (far[lane]) y[lane] = quarter_turns ? cosf(x[lane]) : sinf(x[lane]);
    }
  }
  return y;
}

VECTOR_INLINE vf vf_sin(vf x) { return vf_turned_sine(x, 0); }
VECTOR_INLINE vf vf_cos(vf x) { return vf_turned_sine(x, 1); }

#endif
