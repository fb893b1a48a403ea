/* What a paired product needs to know of its weights, which stay in their ordinary panels.
 *
 * The table has a row for each block of the depth. That starts with the worth of each step, which
 * is the mean size of its weights over a bar. A row of inputs is paired if the sum of its sizes
 * times these worths reaches its norm. Two things set the bar:
 *
 * - The sum must not fall far below what it is for even inputs and weights.
 * - The steps where a column's weights are far below their means must leave a good part of it to
 *   the others. By the Cauchy-Schwarz inequality they make up at most the row's norm times the norm
 *   of those means.
 *
 * So every sum has terms that are large beside its error, however the inputs are spread. */
#ifndef MSD_KERNELS_PAIRED_TABLE_H
#define MSD_KERNELS_PAIRED_TABLE_H

#include <math.h>

#include "kernels/linalg/paired_tile.h"

/* After the worths come these measures, each for all the columns: what a column is divided by, the
 * reciprocal of that, and minus the sum of the terms b0 * b1. */
enum { MEASURE_SIZE, MEASURE_FACTOR, MEASURE_START, MEASURES };
/* The widest strip of any ISA level, to which the columns are filled up. */
#define MAX_PAIRED_COLUMNS 32

#define MOST_UNEVENNESS 5.0f
#define SMALL_WEIGHT_SHARE (1.0f / 64)
#define SMALL_WEIGHTS_MARGIN 1.5f
/* A column's size and its reciprocal are normal, and no sum overflows before the last step. */
#define LEAST_COLUMN_EXPONENT (-126)
#define MOST_COLUMN_EXPONENT 60

/* One block of the depth of packed weights, and its row of the table. */
typedef struct MeasuredBlock {
  const float *panels;
  int64_t depth, panel_count, panel_stride;
  float *worths, *measures;
  int64_t measure_stride;
} MeasuredBlock;

MSD_INLINE float power_of_two(int32_t exponent) {
  const uint32_t bits = (uint32_t)(exponent + 127) << 23;
  float power;
  memcpy(&power, &bits, sizeof power);
  return power;
}

/* Finds the sizes of a panel's columns, which stay 0 for those of zeros. Gives the number of the
 * others, or -1 if one is out of range. */
static inline int size_columns(const MeasuredBlock *block, const float *panel, float *measures) {
  double squares[PANEL] = {0};
  for (int64_t k = 0; k < block->depth; k++, panel += PANEL) {
    _Pragma("GCC unroll 1") for (int n = 0; n < PANEL; n++) {
      squares[n] += (double)panel[n] * panel[n];
    }
  }
  int live = 0;
  for (int n = 0; n < PANEL; n++) {
    if (squares[n] == 0) continue;
    const double mean = squares[n] / (double)block->depth;
    uint64_t bits;
    memcpy(&bits, &mean, sizeof bits);
    const int32_t exponent = (int32_t)(bits >> 53) - 511;
    if (exponent < LEAST_COLUMN_EXPONENT || exponent > MOST_COLUMN_EXPONENT) return -1;
    measures[MEASURE_SIZE * block->measure_stride + n] = power_of_two(exponent);
    measures[MEASURE_FACTOR * block->measure_stride + n] = power_of_two(-exponent);
    live++;
  }
  return live;
}

/* Finds the starts of a panel's columns, and adds its weights' sizes to `totals`, lane by lane. */
static inline void sum_columns(const MeasuredBlock *block, const float *panel, float *measures,
                               float *totals) {
  const int64_t stride = block->measure_stride, depth = block->depth;
  for (int n = 0; n < PANEL; n += LANES) {
    const vf factor = vf_load(measures + MEASURE_FACTOR * stride + n);
    vf start = vf_zero(), before = vf_zero();
    for (int64_t period = 0; period < depth; period += PAIRING_PERIOD) {
      UNROLLED for (int step = 0; step < PAIRING_PERIOD; step++) {
        const int64_t k = period + step;
        if (k == depth) break;
        const vf weight = vf_load(panel + k * PANEL + n) * factor;
        vf_store(totals + k * PANEL + n, vf_load(totals + k * PANEL + n) + size_of(weight));
        if (step % 2 && starts_pair(step - 1)) {
          start = vf_fma(subtracts_at(step) ? before : -before, weight, start);
        }
        before = weight;
      }
    }
    vf_store(measures + MEASURE_START * stride + n, start);
  }
}

/* The largest sum over a column of the squared `means` of the steps where its weights are small. */
static inline float small_weights_share(const MeasuredBlock *block, const float *means) {
  vf most = vf_zero();
  for (int64_t n = 0; n < block->panel_count * PANEL; n += LANES) {
    const float *weights = block->panels + n / PANEL * block->panel_stride + n % PANEL;
    const vf factor = vf_load(block->measures + MEASURE_FACTOR * block->measure_stride + n);
    vf sum = vf_zero();
    for (int64_t k = 0; k < block->depth; k++) {
      const vf mean = vf_splat(means[k]), size = size_of(vf_load(weights + k * PANEL) * factor);
      sum += vf_select(size < mean * SMALL_WEIGHT_SHARE, mean * mean, vf_zero());
    }
    most = vf_at_least(most, vf_select(factor > 0, sum, vf_zero()));
  }
  return vf_max_lanes(most);
}

/* Fills in a row of zeros. Its worths stay zero if a column is not finite or out of range.
 * `totals` has room for a panel of the block's depth. */
static inline void measure_block(const MeasuredBlock *block, float *totals) {
  int64_t live = 0;
  memset(totals, 0, block->depth * PANEL * sizeof(float));
  for (int64_t at = 0; at < block->panel_count; at++) {
    const float *panel = block->panels + at * block->panel_stride;
    const int count = size_columns(block, panel, block->measures + at * PANEL);
    if (count < 0) return;
    live += count;
    sum_columns(block, panel, block->measures + at * PANEL, totals);
  }
  float *means = block->worths;
  for (int64_t k = 0; live && k < block->depth; k++) {
    for (int n = 0; n < PANEL; n++) means[k] += totals[k * PANEL + n];
    means[k] /= (float)live;
  }
  const float bar = fmaxf(sqrtf((float)block->depth) / MOST_UNEVENNESS,
                          sqrtf(small_weights_share(block, means)) * SMALL_WEIGHTS_MARGIN);
  for (int64_t k = 0; k < block->depth; k++) block->worths[k] = means[k] / bar;
}

#endif
