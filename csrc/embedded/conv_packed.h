/* float32 convolution with packed weights, [filter, row, column, channel]. A matrix product is a
 * 1x1 convolution. `bias` may be NULL. */
#include "embedded/packed_rows.h"
#include "embedded/window.h"

typedef struct PackedLayer {
  Window window;
  Packing packing;
} PackedLayer;

static void gather_floats(const Window *window, const Place *place, const float *x, float *patch) {
  for (int32_t row = 0; row < window->rows.kernel; row++) {
    for (int32_t column = 0; column < window->columns.kernel; column++) {
      const int inside = is_inside(place, row, column);
      const float *tap = inside ? x + tap_index(window, place, row, column) : x;
      for (int32_t i = 0; i < window->channels; i++) *patch++ = inside ? tap[i] : 0;
    }
  }
}

static void conv_packed(const PackedLayer *layer, const Band *band, const float *x,
                        const void *codes, const float *scales, const int8_t *zeros,
                        const float *bias, float *y, float *patch) {
  const Window *window = &layer->window;
  const PackedRows weights = {&layer->packing, codes, scales, zeros};
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
    for (int32_t group = 0, filter = 0; group < window->groups; group++) {
      gather_floats(window, &place, x + group * window->channels, patch);
      for (int32_t i = 0; i < window->filters; i++, filter++) {
        *y++ = dot_packed(&weights, filter, patch) + (bias ? bias[filter] : 0);
      }
    }
  }
}
