/* Softmax and the logistic function in fixed point, where ONE_SHARE stands for 1. */
#ifndef MSD_EMBEDDED_EXP_STEPS_H
#define MSD_EMBEDDED_EXP_STEPS_H

#include "embedded/steps.h"

#define SHARE_BITS 30
#define ONE_SHARE ((int64_t)1 << SHARE_BITS)
#define LN2_SHARE 744261118
#define EXPONENT_BITS 40

/* 2 to the power of minus `exponent`, which is not negative and has EXPONENT_BITS after the point.
 */
static inline int64_t falling_power(int64_t exponent) {
  const int64_t halvings = exponent >> EXPONENT_BITS;
  if (halvings > SHARE_BITS) return 0;
  const int64_t fraction = exponent >> (EXPONENT_BITS - SHARE_BITS) & (ONE_SHARE - 1);
  const int64_t natural = fraction * LN2_SHARE >> SHARE_BITS;
  int64_t series = ONE_SHARE;
  for (int32_t k = 9; k > 0; k--)
    series = ONE_SHARE - (int32_t)(natural * series >> SHARE_BITS) / k;
  return series >> halvings;
}

/* 1 / (1 + 2^-exponent). */
static inline int64_t logistic_share(int64_t exponent) {
  const int64_t power = falling_power(exponent < 0 ? -exponent : exponent);
  return (exponent < 0 ? power : ONE_SHARE) * ONE_SHARE / (ONE_SHARE + power);
}

#endif
