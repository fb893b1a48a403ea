/* 8-bit average and maximum pooling. */
#include "embedded/pool_layer.h"
#include "embedded/rescale.h"

typedef struct IntegerPool {
  Pool pool;
  int32_t x_flip, x_zero;
  int32_t multiplier, shifts; /* these apply to a value with 12 bits after the point */
  Range y_range;
} IntegerPool;

static void pool_int8(const IntegerPool *layer, const void *x, void *y) {
  const Window *window = &layer->pool.window;
  uint8_t *to = y;
  for (int32_t pixel = 0; pixel < output_pixels(window); pixel++) {
    const Place place = place_of(window, pixel);
    const int32_t divisor = divisor_at(&layer->pool, &place);
    for (int32_t channel = 0; channel < window->groups; channel++) {
      int32_t sum = 0, most = -layer->x_zero;
      for (int32_t row = place.rows.first; row < place.rows.end; row++) {
        int32_t at = tap_index(window, &place, row, place.columns.first) + channel;
        for (int32_t column = place.columns.first; column < place.columns.end; column++) {
          const int32_t value = (((const uint8_t *)x)[at] ^ layer->x_flip) - layer->x_zero;
          sum += value;
          most = value > most ? value : most;
          at += window->columns.dilation * window->groups;
        }
      }
      const int32_t pooled =
          layer->pool.averages ? (int32_t)((int64_t)sum * 4096 / divisor) : most * 4096;
      *to++ = to_range(scaled(pooled, layer->multiplier, layer->shifts), layer->y_range);
    }
  }
}
