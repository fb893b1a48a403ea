/* The masked softmax that turns a block of attention's scores into weights. */
#ifndef MSD_KERNELS_ATTENTION_WEIGHTS_H
#define MSD_KERNELS_ATTENTION_WEIGHTS_H

#include "kernels/attention/attention_job.h"
#include "simd/math.h"

/* A multiple of the height of every tile that is often used. */
#ifdef MSD_AMX
#define QUERY_BLOCK 32
#else
#define QUERY_BLOCK 30
#endif
/* Until they are normalised, weights are 2 to this power too large. That keeps the least of them,
 * and its products, from being subnormal, which is very slow on some processors. */
#define WEIGHT_LIFT 48

/* Quicker than vf_max_lanes, as it may overlook a NaN. */
MSD_INLINE float largest_lane(vf x) {
#if defined(MSD_AVX512)
  return _mm512_reduce_max_ps(x);
#else
  float largest = x[0];
  for (int lane = 1; lane < LANES; lane++) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
#endif
}

/* The scores of a block of queries. Each pass over them finishes all rows before the next starts,
 * so that one row's reduction across lanes overlaps the work on the next. */
typedef struct ScoreBlock {
  int64_t rows;
  float *scores;
  int64_t stride;
  const uint8_t *keep[QUERY_BLOCK];
  const float *bias[QUERY_BLOCK], *window_bias[QUERY_BLOCK];
  float sinks[QUERY_BLOCK]; /* minus infinity for none */
  KeyRange ranges[QUERY_BLOCK];
  float peaks[QUERY_BLOCK];
  float totals[QUERY_BLOCK];  /* of each row's weights */
  float factors[QUERY_BLOCK]; /* what normalises them */
} ScoreBlock;

/* Gives a row of the block the masks of a query, from `first_key` on, and its head's sink. */
MSD_INLINE void assign_row(ScoreBlock *block, int64_t row, const MsdCall *call, int64_t batch,
                           int64_t head, int64_t query, int64_t first_key) {
  const uint8_t *keep = head_row(optional_input(call, ATTENTION_KEEP), batch, head, query);
  const float *bias = head_row(optional_input(call, ATTENTION_BIAS), batch, head, query);
  const MsdTensor *sinks = optional_input(call, ATTENTION_SINKS);
  block->keep[row] = keep ? keep + first_key : NULL;
  block->bias[row] = bias ? bias + first_key : NULL;
  const MsdTensor *windows = optional_input(call, ATTENTION_WINDOW_BIAS);
  block->window_bias[row] =
      windows ? (float *)head_row(windows, batch % windows->shape[0], head, query) + first_key
              : NULL;
  block->sinks[row] = sinks ? ((const float *)sinks->data)[head * sinks->strides[0]] : -INFINITY;
}

/* What is done to a row's scores. Each pointer is NULL where there is no such mask. */
typedef struct RowMasks {
  float scale, softcap, fill;
  const uint8_t *keep;
  const float *bias, *window_bias;
} RowMasks;

MSD_INLINE vf masked_scores(const RowMasks *masks, const float *scores, int64_t key, int count) {
  vf x = load_lanes(scores + key, count) * masks->scale;
  if (masks->softcap != 0) x = vf_tanh(x / masks->softcap) * masks->softcap;
  if (masks->keep) {
    x = vf_select(load_bytes(masks->keep + key, count) != 0, x, vf_splat(masks->fill));
  }
  if (masks->bias) x += load_lanes(masks->bias + key, count);
  return masks->window_bias ? x + load_lanes(masks->window_bias + key, count) : x;
}

/* Scales and masks the scores, and finds each row's peak. A NaN may be missing from that, but it
 * reaches the total. A row's last vector is filled up with minus infinity. */
MSD_INLINE void mask_scores(const AttentionJob *job, ScoreBlock *block, bool is_capped,
                            bool has_keep, bool has_bias, bool has_windows) {
  const vf lowest = vf_splat(-INFINITY);
  RowMasks masks = {
      .scale = job->scale, .softcap = is_capped ? job->softcap : 0, .fill = job->fill};
  for (int64_t row = 0; row < block->rows; row++) {
    float *scores = block->scores + row * block->stride;
    if (has_keep) masks.keep = block->keep[row];
    if (has_bias) masks.bias = block->bias[row];
    if (has_windows) masks.window_bias = block->window_bias[row];
    const KeyRange range = block->ranges[row];
    vf peaks = vf_splat(block->sinks[row]);
    int64_t key = range.first;
    for (; key + LANES <= range.end; key += LANES) {
      const vf x = masked_scores(&masks, scores, key, LANES);
      vf_store(scores + key, x);
      peaks = vf_at_least(peaks, x);
    }
    if (key < range.end) {
      const int count = (int)(range.end - key);
      const vf x =
          vf_select(vi_first_lanes(count), masked_scores(&masks, scores, key, count), lowest);
      vf_store(scores + key, x);
      peaks = vf_at_least(peaks, x);
    }
    block->peaks[row] = largest_lane(peaks);
  }
}

/* exp(below_peak), lifted. */
MSD_INLINE vf weight_of(vf below_peak) {
  vf shifted;
#if defined(MSD_AVX512)
  const vf fraction = vf_exp_fraction(below_peak, (float)(1LL << WEIGHT_LIFT), &shifted);
  const vf weight = _mm512_scalef_ps(fraction, shifted - ROUNDING_SHIFT);
#else
  const vf fraction = vf_exp_fraction(below_peak, 1.0f, &shifted);
  const vf weight = fraction * (vf)(((vu)shifted + 127 + WEIGHT_LIFT) << 23);
#endif
  return vf_select_below(below_peak, VANISHING_EXPONENT, vf_zero(), weight);
}

/* Turns scores into weights that are not yet normalised, and finds the factors that will be. Those
 * of the keys in `span` that a row does not see become zeros. */
static void weigh_scores(const AttentionJob *job, ScoreBlock *block, KeyRange span,
                         Undefined undefined) {
  if (job->softcap != 0 || block->keep[0]) {
    mask_scores(job, block, job->softcap != 0, block->keep[0], block->bias[0], true);
  } else if (block->window_bias[0]) {
    mask_scores(job, block, false, false, true, true);
  } else if (block->bias[0]) {
    mask_scores(job, block, false, false, true, false);
  } else {
    mask_scores(job, block, false, false, false, false);
  }
  for (int64_t row = 0; row < block->rows; row++) {
    float *scores = block->scores + row * block->stride;
    const KeyRange range = block->ranges[row];
    const bool may_be_blind = block->peaks[row] == -INFINITY && undefined != UNDEFINED_STAYS_NAN;
    const vf shift = vf_splat(may_be_blind ? 0.0f : block->peaks[row]);
    vf totals = vf_zero();
    for (int64_t key = range.first; key < range.end; key += LANES) {
      const vf weight = weight_of(vf_load(scores + key) - shift);
      vf_store(scores + key, weight);
      totals += weight;
    }
    block->totals[row] = vf_sum_lanes(totals);
    if (block->sinks[row] != -INFINITY) {
      block->totals[row] += weight_of(block->sinks[row] - shift)[0];
    }
  }
  for (int64_t row = 0; row < block->rows; row++) {
    const float total = block->totals[row];
    const bool is_dropped = total == 0 || (total != total && undefined == UNDEFINED_ZERO);
    block->factors[row] = is_dropped ? 0.0f : 1.0f / total;
    const KeyRange range = block->ranges[row];
    float *weights = block->scores + row * block->stride;
    for (int64_t key = span.first; key < range.first; key++) weights[key] = 0;
    for (int64_t key = is_dropped ? range.first : range.end; key < span.end; key++)
      weights[key] = 0;
  }
}

/* Multiplies each row by its factor, and tells whether all the results are finite. */
static bool apply_factors(const ScoreBlock *block, float *rows, int64_t stride, int64_t width) {
  vf zeros = vf_zero(); /* until an infinity or a NaN makes them NaN */
  for (int64_t row = 0; row < block->rows; row++) {
    const float factor = block->factors[row];
    vf own = vf_zero();
    for (int64_t column = 0; column < width; column += LANES) {
      const int count = lanes_left(column, width);
      float *at = rows + row * stride + column;
      const vf scaled = load_lanes(at, count) * factor;
      store_lanes(at, scaled, count);
      own = vf_fma(scaled, vf_zero(), own);
    }
    zeros += own;
  }
  return !vi_any(zeros != zeros);
}

#endif
