/* 8-bit convolution. The weights are int8 [filter, row, column, channel]. */
#include "embedded/integer_layer.h"

/* Copies one group's window, less the zero point, and returns the sum of what it wrote. */
static int32_t gather_patch(const IntegerLayer *layer, const Place *place, const uint8_t *x,
                            int32_t zero, int16_t *patch) {
  const Window *window = &layer->window;
  int32_t sum = 0;
  for (int32_t row = 0; row < window->rows.kernel; row++) {
    for (int32_t column = 0; column < window->columns.kernel; column++) {
      const int inside = is_inside(place, row, column);
      const uint8_t *tap = inside ? x + tap_index(window, place, row, column) : x;
      for (int32_t channel = 0; channel < window->channels; channel++) {
        *patch = (int16_t)(inside ? (tap[channel] ^ layer->x_flip) - zero : 0);
        sum += *patch++;
      }
    }
  }
  return sum;
}

static void conv_int8(const IntegerLayer *layer, const Band *band, const void *x,
                      const void *x_zero, const int8_t *weights, const int32_t *filters, void *y,
                      int16_t *patch) {
  const Window *window = &layer->window;
  const int32_t terms = window->rows.kernel * window->columns.kernel * window->channels;
  const int32_t zero = *(const uint8_t *)x_zero ^ layer->x_flip;
  int32_t written = 0;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
    const int8_t *weight = weights;
    const int32_t *filter = filters;
    for (int32_t group = 0; group < window->groups; group++) {
      const uint8_t *first = (const uint8_t *)x + group * window->channels;
      const int32_t patch_sum = gather_patch(layer, &place, first, zero, patch);
      for (int32_t i = 0; i < window->filters; i++, weight += terms, filter += FILTER_WORDS) {
        /* Unsigned, since ONNX lets a sum wrap round. */
        uint32_t sum = (uint32_t)-weight_zero_of(filter) * (uint32_t)patch_sum;
        for (int32_t term = 0; term < terms; term++) sum += (uint32_t)(patch[term] * weight[term]);
        if (layer->keeps_sums) {
          ((int32_t *)y)[written++] = (int32_t)sum;
        } else {
          ((uint8_t *)y)[written++] = rescale((int32_t)sum, filter, layer->y_range);
        }
      }
    }
  }
}
