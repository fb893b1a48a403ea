/* float32 average and maximum pooling. A NaN wins a maximum. */
#include <math.h>

#include "embedded/pool_layer.h"

static void pool_f32(const Pool *pool, const float *x, float *restrict y) {
  const Window *window = &pool->window;
  const int32_t channels = window->groups;
  for (int32_t pixel = 0; pixel < output_pixels(window); pixel++, y += channels) {
    const Place place = place_of(window, pixel);
    for (int32_t i = 0; i < channels; i++) y[i] = pool->averages ? 0 : -INFINITY;
    for (int32_t row = place.rows.first; row < place.rows.end; row++) {
      for (int32_t column = place.columns.first; column < place.columns.end; column++) {
        const float *from = x + tap_index(window, &place, row, column);
        for (int32_t i = 0; i < channels; i++) {
          if (pool->averages) {
            y[i] += from[i];
          } else if (from[i] > y[i] || isnan(from[i])) {
            y[i] = from[i];
          }
        }
      }
    }
    const float divisor = pool->averages ? (float)divisor_at(pool, &place) : 1;
    for (int32_t i = 0; i < channels; i++) y[i] /= divisor;
  }
}
