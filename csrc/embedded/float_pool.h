/* What the float32 pools share. A NaN wins a maximum. */
#ifndef MSD_EMBEDDED_FLOAT_POOL_H
#define MSD_EMBEDDED_FLOAT_POOL_H

#include <math.h>

#include "embedded/pool_layer.h"

static inline void start_pixel(const Pool *pool, float *y) {
  for (int32_t i = 0; i < pool->window.groups; i++) y[i] = pool->averages ? 0 : -INFINITY;
}

/* Takes these rows of the window into the pixel. */
static inline void pool_rows(const Pool *pool, const Place *place, Taps rows, const float *x,
                             float *restrict y) {
  for (int32_t row = rows.first; row < rows.end; row++) {
    for (int32_t column = place->columns.first; column < place->columns.end; column++) {
      const float *from = x + tap_index(&pool->window, place, row, column);
      for (int32_t i = 0; i < pool->window.groups; i++) {
        if (pool->averages) {
          y[i] += from[i];
        } else if (from[i] > y[i] || isnan(from[i])) {
          y[i] = from[i];
        }
      }
    }
  }
}

static inline void finish_pixel(const Pool *pool, const Place *place, float *y) {
  if (!pool->averages) return;
  const float divisor = (float)divisor_at(pool, place);
  for (int32_t i = 0; i < pool->window.groups; i++) y[i] /= divisor;
}

#endif
