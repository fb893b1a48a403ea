/* Sums, extremes and products along contiguous rows of doubles, as in folds.h. */
#ifndef MSD_KERNELS_FOLDS64_H
#define MSD_KERNELS_FOLDS64_H

#include "kernels/common/folds.h"
#include "simd/math64.h"

/* The longest row that `fold_doubles` sums accurately. */
#define FOLD_DOUBLES_LENGTH (FOLD_DEPTH * FOLD_CHAINS * DOUBLE_LANES)

/* The fold that joins partial results of another. */
MSD_INLINE Fold joining(Fold fold) {
  return fold == FOLD_SUM_OF_MAGNITUDES || fold == FOLD_SUM_OF_SQUARES ? FOLD_SUM : fold;
}

MSD_INLINE double take_double(Fold fold, double partial, double value) {
  switch (fold) {
    case FOLD_SUM:
      return partial + value;
    case FOLD_SUM_OF_MAGNITUDES:
      return partial + fabs(value);
    case FOLD_SUM_OF_SQUARES:
      return partial + value * value;
    case FOLD_MAXIMUM:
      return ((partial > value) | (partial != partial)) ? partial : value;
    case FOLD_MINIMUM:
      return ((partial < value) | (partial != partial)) ? partial : value;
    default:
      return partial * value;
  }
}

MSD_INLINE vd take_vector(Fold fold, vd partial, vd x) {
  switch (fold) {
    case FOLD_SUM:
      return partial + x;
    case FOLD_SUM_OF_MAGNITUDES:
      return partial + vd_abs(x);
    case FOLD_SUM_OF_SQUARES:
      return vd_fma(x, x, partial);
    /* A NaN in `x` sets every bit, which also is a NaN, and which no comparison then replaces. */
    case FOLD_MAXIMUM:
      return (vd)((vd_mask)vd_at_least(partial, x) | (x != x));
    case FOLD_MINIMUM:
      return (vd)((vd_mask)vd_at_most(partial, x) | (x != x));
    default:
      return partial * x;
  }
}

MSD_INLINE double fold_doubles(Fold fold, const double *x, int64_t length) {
  double total = fold_identity(fold);
  int64_t at = 0;
  if (length >= 2 * DOUBLE_LANES) {
    vd chains[FOLD_CHAINS];
    for (int i = 0; i < FOLD_CHAINS; i++) chains[i] = vd_splat(total);
    for (; at + FOLD_CHAINS * DOUBLE_LANES <= length; at += FOLD_CHAINS * DOUBLE_LANES) {
      for (int i = 0; i < FOLD_CHAINS; i++) {
        chains[i] = take_vector(fold, chains[i], vd_load(x + at + i * DOUBLE_LANES));
      }
    }
    vd lanes = chains[0];
    for (int i = 1; i < FOLD_CHAINS; i++) lanes = take_vector(joining(fold), lanes, chains[i]);
    for (; at + DOUBLE_LANES <= length; at += DOUBLE_LANES) {
      lanes = take_vector(fold, lanes, vd_load(x + at));
    }
    total = lanes[0];
    for (int i = 1; i < DOUBLE_LANES; i++) total = take_double(joining(fold), total, lanes[i]);
  }
  for (; at < length; at++) total = take_double(fold, total, x[at]);
  return total;
}

#endif
