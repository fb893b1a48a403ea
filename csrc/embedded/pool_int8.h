/* 8-bit average and maximum pooling. */
#ifndef MSD_EMBEDDED_POOL_INT8_H
#define MSD_EMBEDDED_POOL_INT8_H

#include "embedded/integer_pool.h"

static void pool_int8(const IntegerPool *layer, const Band *band, const void *x, void *y) {
  const Window *window = &layer->pool.window;
  uint8_t *to = y;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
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
      *to++ = pooled_byte(layer, layer->pool.averages ? sum : most, divisor);
    }
  }
}

#endif
