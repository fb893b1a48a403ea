/* Sums, extremes and products of floats, along rows and down columns.
 *
 * Long runs are halved until they are short, so rounding error grows with the logarithm of their
 * length. */
#ifndef MSD_KERNELS_FOLDS_H
#define MSD_KERNELS_FOLDS_H

#include <math.h>

#include "kernels/common/common.h"
#include "kernels/common/lanes.h"
#include "simd/math.h"

typedef enum Fold {
  FOLD_SUM,
  FOLD_SUM_OF_MAGNITUDES,
  FOLD_SUM_OF_SQUARES,
  FOLD_MAXIMUM,
  FOLD_MINIMUM,
  FOLD_PRODUCT,
} Fold;

/* Independent accumulators, which hide the latency of an addition. */
#define FOLD_CHAINS 4
/* The most terms that one accumulator takes in sequence. */
#define FOLD_DEPTH 64

MSD_INLINE float fold_identity(Fold fold) {
  switch (fold) {
    case FOLD_MAXIMUM:
      return -INFINITY;
    case FOLD_MINIMUM:
      return INFINITY;
    case FOLD_PRODUCT:
      return 1;
    default:
      return 0;
  }
}

/* Joins two partial results. */
MSD_INLINE vf fold_join(Fold fold, vf a, vf b) {
  switch (fold) {
    /* A NaN in `a` passes the bound, and one in `b` sets every bit, which also is a NaN. */
    case FOLD_MAXIMUM:
      return (vf)((vi)vf_at_least(a, b) | (b != b));
    case FOLD_MINIMUM:
      return (vf)((vi)vf_at_most(a, b) | (b != b));
    case FOLD_PRODUCT:
      return a * b;
    default:
      return a + b;
  }
}

/* Takes the elements `x` into a partial result. */
MSD_INLINE vf fold_take(Fold fold, vf partial, vf x) {
  if (fold == FOLD_SUM_OF_MAGNITUDES) return partial + vf_abs(x);
  if (fold == FOLD_SUM_OF_SQUARES) return vf_fma(x, x, partial);
  return fold_join(fold, partial, x);
}

MSD_INLINE vi vi_lane_numbers(void) {
  vi numbers;
  for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

/* Each lane exchanged with the one whose number differs in the bit `distance`. */
MSD_INLINE vf vf_swap_lanes(vf x, int distance) {
#ifdef __clang__
  vf swapped;
  for (int lane = 0; lane < LANES; lane++) swapped[lane] = x[lane ^ distance];
  return swapped;
#else
  return __builtin_shuffle(x, vi_lane_numbers() ^ distance);
#endif
}

/* The lanes of `x` joined into one result, which every lane then holds. */
MSD_INLINE vf fold_lanes(Fold fold, vf x) {
#pragma GCC unroll 4
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    x = fold_join(fold, x, vf_swap_lanes(x, distance));
  }
  return x;
}

/* Lane r of the result joins the lanes of `rows[r]`, for the first `count` rows. A full group
 * takes a fraction of the shuffles that `fold_lanes` would. Overwrites `rows`. */
MSD_INLINE vf fold_each(Fold fold, vf rows[LANES], int count) {
  if (count < 1) return vf_splat(fold_identity(fold));
#pragma GCC unroll 4
  for (int distance = 1; distance < LANES; distance *= 2, count = (count + 1) / 2) {
    const vi is_second = (vi_lane_numbers() & distance) != 0;
    for (int i = 0; i < count; i += 2) {
      const vf first = rows[i], second = rows[i + (i + 1 < count)];
      rows[i / 2] = fold_join(fold, vf_select(is_second, second, first),
                              vf_swap_lanes(vf_select(is_second, first, second), distance));
    }
  }
  return rows[0];
}

/* How many rows to take together, so that several passes over them stay in the nearest cache. */
MSD_INLINE int64_t rows_in_group(int64_t length) {
  enum { GROUP_FLOATS = 2048 };
  return length * LANES <= GROUP_FLOATS ? LANES : ceil_div(GROUP_FLOATS, length);
}

/* The first `count` lanes from memory, and `filler` after them. */
MSD_INLINE vf vf_load_filled(const float *from, int count, float filler) {
  return vf_select(vi_first_lanes(count), vf_load_partial(from, count), vf_splat(filler));
}

/* Folds `count` vectors of `lanes` floats, lying `step` floats apart, lane by lane. */
MSD_INLINE vf fold_strip(Fold fold, const float *x, int64_t count, int64_t step, int lanes) {
  vf total = vf_splat(fold_identity(fold));
  int64_t done = 0;
  if (count >= FOLD_CHAINS) {
    vf chains[FOLD_CHAINS] = {total, total, total, total};
    for (; done + FOLD_CHAINS <= count; done += FOLD_CHAINS) {
      for (int i = 0; i < FOLD_CHAINS; i++) {
        chains[i] = fold_take(fold, chains[i], load_lanes(x + (done + i) * step, lanes));
      }
    }
    total = fold_join(fold, fold_join(fold, chains[0], chains[1]),
                      fold_join(fold, chains[2], chains[3]));
  }
  for (; done < count; done++) {
    total = fold_take(fold, total, load_lanes(x + done * step, lanes));
  }
  return total;
}

/* Folds a contiguous run into LANES partial results. */
MSD_INLINE vf fold_run(Fold fold, const float *x, int64_t length) {
  const int64_t vectors = length / LANES;
  const int tail = length % LANES;
  const vf total = fold_strip(fold, x, vectors, LANES, LANES);
  if (tail == 0) return total;
  return fold_take(fold, total, vf_load_filled(x + vectors * LANES, tail, fold_identity(fold)));
}

/* The longest row that `fold_run` sums accurately. */
#define FOLD_RUN_LENGTH (FOLD_DEPTH * FOLD_CHAINS * LANES)

#endif
