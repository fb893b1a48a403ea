/* Conversions of IEEE half precision in plain C99, without branches so that loops vectorise. */
#ifndef MSD_SIMD_HALF_H
#define MSD_SIMD_HALF_H

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline uint32_t bits_of_float(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

static inline float float_of_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static inline float half_to_float(uint16_t half) {
  const uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
  const uint32_t bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (bias << 23);
  const uint32_t subnormal = bits_of_float((float)(int32_t)magnitude * 0x1p-24f);
  return float_of_bits(sign | (magnitude < 0x400 ? subnormal : normal));
}

/* Rounds to nearest, ties to even. */
static inline uint16_t half_from_float(float x) {
  const uint32_t sign = bits_of_float(x) >> 16 & 0x8000, magnitude = bits_of_float(x) & 0x7fffffff;
  const uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  /* Floats next to 0.5 lie as far apart as subnormal halves do, so the sum does the rounding. */
  const uint32_t subnormal = bits_of_float(fabsf(x) + 0.5f) - bits_of_float(0.5f);
  const uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  const uint32_t within = magnitude < bits_of_float(0x1p-14f) ? subnormal : normal;
  return (uint16_t)(sign | (magnitude < bits_of_float(0x1p16f) ? within : beyond));
}

/* A float that rounds to the same half as `x` does: an inexact one has its last bit set. */
static inline float float_rounded_to_odd(double x) {
  const float nearest = (float)x;
  const uint32_t truncated = bits_of_float(nearest) - (fabs((double)nearest) > fabs(x));
  return float_of_bits(truncated | ((double)nearest != x));
}

#endif
