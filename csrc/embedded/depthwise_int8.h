/* 8-bit depthwise convolution. The weights, less their zero points, are [row, column, channel]. */
#include "embedded/integer_layer.h"

static void depthwise_int8(const IntegerLayer *layer, const Band *band, const void *x,
                           const void *x_zero, const int16_t *weights, const int32_t *filters,
                           void *y) {
  const Window *window = &layer->window;
  const int32_t channels = window->groups, flip = layer->x_flip;
  const int32_t zero = *(const uint8_t *)x_zero ^ flip;
  uint8_t *to = y;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
    for (int32_t channel = 0; channel < channels; channel++) {
      int32_t sum = 0;
      for (int32_t row = place.rows.first; row < place.rows.end; row++) {
        for (int32_t column = place.columns.first; column < place.columns.end; column++) {
          const uint8_t value =
              ((const uint8_t *)x)[tap_index(window, &place, row, column) + channel];
          sum += ((value ^ flip) - zero) *
                 weights[(row * window->columns.kernel + column) * channels + channel];
        }
      }
      *to++ = rescale(sum, filters + channel * FILTER_WORDS, layer->y_range);
    }
  }
}
