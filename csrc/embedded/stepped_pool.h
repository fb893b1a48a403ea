/* What the pools of 16-bit data share. */
#ifndef MSD_EMBEDDED_STEPPED_POOL_H
#define MSD_EMBEDDED_STEPPED_POOL_H

#include "embedded/pool_layer.h"
#include "embedded/steps.h"

typedef struct SteppedPool {
  Pool pool;
  Steps x, y;
  int32_t multiplier, shift;
} SteppedPool;

static inline int32_t empty_total(const SteppedPool *layer) {
  return layer->pool.averages ? 0 : layer->x.low - layer->x.zero;
}

/* `total`, with one channel's taps of these rows added to it or compared with it. */
static inline int32_t pooled_total(const SteppedPool *layer, const Place *place, Taps rows,
                                   const void *x, int32_t channel, int32_t total) {
  for (int32_t row = rows.first; row < rows.end; row++) {
    for (int32_t column = place->columns.first; column < place->columns.end; column++) {
      const int32_t at = tap_index(&layer->pool.window, place, row, column) + channel;
      const int32_t value = read_steps(&layer->x, x, at);
      total = layer->pool.averages ? total + value : value > total ? value : total;
    }
  }
  return total;
}

static inline int64_t summed_steps(const SteppedPool *layer, const Place *place, int32_t total) {
  const int64_t fine = (int64_t)total * layer->multiplier;
  const int32_t divisor = layer->pool.averages ? divisor_at(&layer->pool, place) : 1;
  return shifted_steps(divisor > 1 ? fine / divisor : fine, layer->shift);
}

#endif
