/* What the pools share. Each channel is a group of its own. */
#ifndef MSD_EMBEDDED_POOL_LAYER_H
#define MSD_EMBEDDED_POOL_LAYER_H

#include "embedded/window.h"

typedef struct Pool {
  Window window;
  int32_t averages; /* or else takes the maximum */
  int32_t counts_padding, pad_bottom, pad_right;
} Pool;

static inline int32_t counted_taps(const Pool *pool, const Axis *axis, Taps taps, int32_t after) {
  int32_t count = axis->kernel;
  if (!pool->counts_padding) return taps.end - taps.first;
  while (count && taps.origin + (count - 1) * axis->dilation >= axis->in + after) count--;
  return count;
}

/* What an average divides by; at least 1. */
static inline int32_t divisor_at(const Pool *pool, const Place *place) {
  const int32_t count = counted_taps(pool, &pool->window.rows, place->rows, pool->pad_bottom) *
                        counted_taps(pool, &pool->window.columns, place->columns, pool->pad_right);
  return count ? count : 1;
}

/* Of a pool with one output pixel, the taps that lie in a band of the input's rows. */
static inline Taps taps_in_band(const Place *place, const Band *band) {
  Taps taps = place->rows;
  const int32_t first = band->first - taps.origin, end = first + band->count;
  if (taps.first < first) taps.first = first;
  if (taps.end > end) taps.end = end;
  return taps;
}

#endif
