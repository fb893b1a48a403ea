/* 8-bit pooling to one pixel. The band is of the input's rows, and `totals` lasts between bands. */
#include "embedded/integer_pool.h"

static void global_pool_int8(const IntegerPool *layer, const Band *band, const void *x, void *y,
                             int32_t *restrict totals) {
  const Window *window = &layer->pool.window;
  const Band only = {0, 1, band->x_row};
  const Place place = place_of(window, &only, 0);
  const Taps rows = taps_in_band(&place, band);
  const int32_t channels = window->groups, flip = layer->x_flip, zero = layer->x_zero;
  if (band->first == 0) {
    for (int32_t i = 0; i < channels; i++) totals[i] = layer->pool.averages ? 0 : -zero;
  }
  for (int32_t row = rows.first; row < rows.end; row++) {
    for (int32_t column = place.columns.first; column < place.columns.end; column++) {
      const uint8_t *from = (const uint8_t *)x + tap_index(window, &place, row, column);
      if (layer->pool.averages) {
        for (int32_t i = 0; i < channels; i++) totals[i] += (from[i] ^ flip) - zero;
        continue;
      }
      for (int32_t i = 0; i < channels; i++) {
        const int32_t value = (from[i] ^ flip) - zero;
        if (value > totals[i]) totals[i] = value;
      }
    }
  }
  if (band->first + band->count < window->rows.in) return;
  const int32_t divisor = divisor_at(&layer->pool, &place);
  for (int32_t i = 0; i < channels; i++) ((uint8_t *)y)[i] = pooled_byte(layer, totals[i], divisor);
}
