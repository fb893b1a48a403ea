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
 * reciprocal of that, and minus the sum of the terms b0 * b1. Of the last only the first counts: it
 * is the level that rows and columns are brought to, a power of two. */
enum { MEASURE_SIZE, MEASURE_FACTOR, MEASURE_START, MEASURE_LEVEL, MEASURES };
/* The widest strip of any ISA level, to which the columns are filled up. */
#define MAX_PAIRED_COLUMNS 32

#define MOST_UNEVENNESS 5.0f
#define SMALL_WEIGHT_SHARE (1.0f / 64)
#define SMALL_WEIGHTS_MARGIN 1.5f
/* The level is that of most columns. A panel whose columns are this near it stays as it is. */
#define LEVEL_SLACK 2.0f
#define ROOT_OF_TWO 1.41421356f
#define MOST_LEVEL_EXPONENT 16
/* A column's size and its reciprocal are normal, and no sum overflows before the last step. */
#define LEAST_COLUMN_SIZE 0x1p-126f
#define MOST_COLUMN_SIZE 0x1p60f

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

/* The exponent of the power of two that is nearest to a normal number. */
MSD_INLINE int32_t nearest_exponent(float size) {
  const float raised = size * ROOT_OF_TWO;
  uint32_t bits;
  memcpy(&bits, &raised, sizeof bits);
  return (int32_t)(bits >> 23) - 127;
}

/* Finds the root mean square of each column of a panel. False if one is out of range. */
static inline bool size_columns(const MeasuredBlock *block, const float *panel, float *sizes) {
  double squares[PANEL] = {0};
  for (int64_t k = 0; k < block->depth; k++, panel += PANEL) {
    _Pragma("GCC unroll 1") for (int n = 0; n < PANEL; n++) {
      squares[n] += (double)panel[n] * panel[n];
    }
  }
  for (int n = 0; n < PANEL; n++) {
    const double size = sqrt(squares[n] / (double)block->depth);
    if (size != 0 && !(size >= LEAST_COLUMN_SIZE && size <= MOST_COLUMN_SIZE)) return false;
    sizes[n] = (float)size;
  }
  return true;
}

MSD_INLINE bool is_near(float size, float level, float slack) {
  return (size * slack >= level) & (size <= level * slack);
}

/* The level that the most columns are near, or better still very near, of those up to 1. */
static inline float common_level(const float *sizes, int64_t count) {
  float best = 1;
  int64_t most = 0;
  for (int32_t exponent = 0; exponent >= -MOST_LEVEL_EXPONENT; exponent--) {
    const float level = power_of_two(exponent);
    int64_t near = 0;
    for (int64_t n = 0; n < count; n++) {
      near += is_near(sizes[n], level, LEVEL_SLACK) + is_near(sizes[n], level, ROOT_OF_TWO);
    }
    if (near <= most) continue;
    most = near;
    best = level;
  }
  return best;
}

/* Turns the sizes of a panel's columns into powers of two over the level, and finds their factors.
 * Both stay 0 for a column of zeros. Gives the number of the others. */
static inline int level_columns(float *sizes, float *factors, float level) {
  bool stays = true;
  for (int n = 0; n < PANEL; n++) stays &= sizes[n] == 0 || is_near(sizes[n], level, LEVEL_SLACK);
  int live = 0;
  for (int n = 0; n < PANEL; n++) {
    if (sizes[n] == 0) continue;
    sizes[n] = stays ? 1 : power_of_two(nearest_exponent(sizes[n])) / level;
    factors[n] = 1 / sizes[n];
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
  float *sizes = block->measures + MEASURE_SIZE * block->measure_stride;
  float *factors = block->measures + MEASURE_FACTOR * block->measure_stride;
  for (int64_t at = 0; at < block->panel_count; at++) {
    if (!size_columns(block, block->panels + at * block->panel_stride, sizes + at * PANEL)) return;
  }
  const float level = common_level(sizes, block->panel_count * PANEL);
  block->measures[MEASURE_LEVEL * block->measure_stride] = level;
  int64_t live = 0;
  memset(totals, 0, block->depth * PANEL * sizeof(float));
  for (int64_t at = 0; at < block->panel_count; at++) {
    live += level_columns(sizes + at * PANEL, factors + at * PANEL, level);
    sum_columns(block, block->panels + at * block->panel_stride, block->measures + at * PANEL,
                totals);
  }
  float *means = block->worths;
  for (int64_t k = 0; live && k < block->depth; k++) {
    for (int n = 0; n < PANEL; n++) means[k] += totals[k * PANEL + n];
    means[k] /= (float)live;
  }
  const float bar = fmaxf(level * sqrtf((float)block->depth) / MOST_UNEVENNESS,
                          sqrtf(small_weights_share(block, means)) * SMALL_WEIGHTS_MARGIN);
  for (int64_t k = 0; k < block->depth; k++) block->worths[k] = means[k] / bar;
}

#endif
