/* Means and variances of floats, and the arguments that the normalising kernels share. */
#ifndef MSD_KERNELS_MOMENTS_H
#define MSD_KERNELS_MOMENTS_H

#include <math.h>

#include "kernels/common/common.h"
#include "kernels/common/folds.h"
#include "kernels/common/lines.h"

enum { NORM_X, NORM_SCALE, NORM_BIAS };
enum { NORM_Y, NORM_MEAN, NORM_INVERSE_DEVIATION };
enum { NORM_EPSILON, NORM_FIRST_OWN_PARAM };

#define NORM_WORK (3 * PASS_WORK)

/* The moments of several lines, one in each lane. A mean is `centre + residue`. Deviations are
 * taken from the centre, a first estimate, so a large offset cancels exactly; the residue is what
 * rounding left out of that estimate. */
typedef struct Moments {
  vf centre, residue, variance;
} Moments;

/* Sums of deviations from a centre, and of their squares. */
typedef struct Deviations {
  vf sum, squares;
} Deviations;

MSD_INLINE void take_deviation(Deviations *total, vf deviation) {
  total->sum += deviation;
  total->squares = vf_fma(deviation, deviation, total->squares);
}

/* Over `count` vectors of `lanes` floats, lying `step` floats apart, lane by lane. */
MSD_INLINE Deviations strip_deviations(const float *x, int64_t count, int64_t step, int lanes,
                                       vf centre) {
  Deviations even = {0}, odd = {0};
  int64_t done = 0;
  for (; done + 2 <= count; done += 2) {
    take_deviation(&even, load_lanes(x + done * step, lanes) - centre);
    take_deviation(&odd, load_lanes(x + (done + 1) * step, lanes) - centre);
  }
  if (done < count) take_deviation(&even, load_lanes(x + done * step, lanes) - centre);
  return (Deviations){even.sum + odd.sum, even.squares + odd.squares};
}

MSD_INLINE Deviations run_deviations(const float *x, int64_t length, float centre) {
  const int tail = length % LANES;
  Deviations total = strip_deviations(x, length / LANES, LANES, LANES, vf_splat(centre));
  if (tail) take_deviation(&total, vf_load_filled(x + length - tail, tail, centre) - centre);
  return total;
}

/* The moments of `rows` rows that follow each other. Unless `is_centred`, the centre is zero and
 * the variance is the mean square. */
MSD_INLINE Moments row_moments(const float *x, int64_t length, int rows, int is_centred) {
  const Fold fold = is_centred ? FOLD_SUM : FOLD_SUM_OF_SQUARES;
  const float share = 1.0f / (float)length;
  vf sums[LANES], squares[LANES];
  for (int r = 0; r < rows; r++) {
    vf total = vf_zero();
    for (int64_t first = 0; first < length; first += FOLD_RUN_LENGTH) {
      total += fold_run(fold, x + r * length + first, min_i64(FOLD_RUN_LENGTH, length - first));
    }
    sums[r] = total;
  }
  const vf means = fold_each(FOLD_SUM, sums, rows) * share;
  if (!is_centred) return (Moments){.variance = means};
  for (int r = 0; r < rows; r++) {
    Deviations total = {0};
    for (int64_t first = 0; first < length; first += FOLD_RUN_LENGTH) {
      const int64_t count = min_i64(FOLD_RUN_LENGTH, length - first);
      const Deviations part = run_deviations(x + r * length + first, count, means[r]);
      total = (Deviations){total.sum + part.sum, total.squares + part.squares};
    }
    sums[r] = total.sum, squares[r] = total.squares;
  }
  const vf residue = fold_each(FOLD_SUM, sums, rows) * share;
  const vf variance = fold_each(FOLD_SUM, squares, rows) * share - residue * residue;
  return (Moments){means, residue, vf_at_least(variance, vf_zero())};
}

/* The moments of `lanes` neighbouring columns. Each block of rows is read twice while it is in
 * the cache, and merged into those before it by Chan's formula. */
MSD_INLINE Moments strip_moments(const float *x, int64_t length, int64_t step, int lanes) {
  enum { BLOCK = 2 * FOLD_DEPTH };
  vf centre = vf_zero(), residue = vf_zero(), squares = vf_zero();
  for (int64_t done = 0; done < length; done += BLOCK) {
    const int64_t count = min_i64(BLOCK, length - done);
    const float *block = x + done * step;
    const float share = 1.0f / (float)count, weight = (float)count / (float)(done + count);
    const vf block_centre = fold_strip(FOLD_SUM, block, count, step, lanes) * share;
    const Deviations part = strip_deviations(block, count, step, lanes, block_centre);
    if (done == 0) centre = block_centre;
    const vf gap = (block_centre - centre) + part.sum * share - residue;
    residue += gap * weight;
    squares += part.squares - part.sum * part.sum * share + gap * gap * ((float)done * weight);
  }
  return (Moments){centre, residue, vf_at_least(squares / (float)length, vf_zero())};
}

MSD_INLINE vf inverse_deviation(const MsdCall *call, Moments moments) {
  vf deviation = moments.variance + (float)real_param(call, NORM_EPSILON);
  for (int lane = 0; lane < LANES; lane++) deviation[lane] = sqrtf(deviation[lane]);
  return 1.0f / deviation;
}

/* y = ((x - centre) * factor + shift) * scale + bias, where scale and bias may be NULL. */
typedef struct RowMap {
  vf centre, factor, shift;
  const float *scale, *bias;
} RowMap;

MSD_INLINE RowMap standardizing_map(Moments moments, int row, float factor) {
  return (RowMap){.centre = vf_splat(moments.centre[row]),
                  .factor = vf_splat(factor),
                  .shift = vf_splat(-moments.residue[row] * factor)};
}

MSD_INLINE void map_lanes(const RowMap *map, const float *x, float *y, int64_t at, int lanes) {
  vf value = vf_fma(load_lanes(x + at, lanes) - map->centre, map->factor, map->shift);
  if (map->scale && map->bias) {
    value = vf_fma(value, load_lanes(map->scale + at, lanes), load_lanes(map->bias + at, lanes));
  } else if (map->scale) {
    value *= load_lanes(map->scale + at, lanes);
  } else if (map->bias) {
    value += load_lanes(map->bias + at, lanes);
  }
  store_lanes(y + at, value, lanes);
}

MSD_INLINE void map_row(const RowMap *map, const float *x, float *y, int64_t length) {
  const int tail = length % LANES;
  for (int64_t at = 0; at < length - tail; at += LANES) map_lanes(map, x, y, at, LANES);
  if (tail) map_lanes(map, x, y, length - tail, tail);
}

#endif
