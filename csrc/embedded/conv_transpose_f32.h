/* float32 transposed convolution. `window` is that of the convolution from y to x, whose weights
 * these are: [filter, row, column, channel]. `bias` may be NULL. */
#include "embedded/window.h"

/* Adds one element of x, times its filter, to the window of y under it. */
static inline void spread_value(const Window *window, const Place *place, float value,
                                const float *filter, float *restrict y) {
  for (int32_t row = place->rows.first; row < place->rows.end; row++) {
    for (int32_t column = place->columns.first; column < place->columns.end; column++) {
      const float *tap = filter + (row * window->columns.kernel + column) * window->channels;
      float *to = y + tap_index(window, place, row, column);
      for (int32_t i = 0; i < window->channels; i++) to[i] += value * tap[i];
    }
  }
}

static void conv_transpose_f32(const Window *window, const float *x, const float *weights,
                               const float *bias, float *y) {
  const int32_t terms = window->rows.kernel * window->columns.kernel * window->channels;
  const int32_t channels = window->groups * window->channels;
  const int32_t size = window->images * window->rows.in * window->columns.in * channels;
  const Band whole = {0, window->images * window->rows.out, 0}, *band = &whole;
  for (int32_t i = 0; i < size; i++) y[i] = bias ? bias[i % channels] : 0;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
    for (int32_t filter = 0; filter < window->groups * window->filters; filter++) {
      float *group = y + filter / window->filters * window->channels;
      spread_value(window, &place, *x++, weights + filter * terms, group);
    }
  }
}
