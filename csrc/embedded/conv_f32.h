/* float32 convolution. The weights are [filter, row, column, channel]; `bias` may be NULL. */
#include "embedded/dot_f32.h"
#include "embedded/window.h"

static inline float filter_response(const Window *window, const Place *place, const float *x,
                                    const float *filter) {
  const int32_t channels = window->channels, first = place->columns.first;
  const int32_t columns = place->columns.end - first;
  /* The taps of a row are one run of memory, unless there are gaps between them. */
  const int32_t joined = window->groups == 1 && window->columns.dilation == 1 ? columns : 1;
  float sum = 0;
  for (int32_t row = place->rows.first; row < place->rows.end; row++) {
    for (int32_t column = first; column < first + columns; column += joined) {
      sum +=
          dot_f32(x + tap_index(window, place, row, column),
                  filter + (row * window->columns.kernel + column) * channels, joined * channels);
    }
  }
  return sum;
}

static void conv_f32(const Window *window, const float *x, const float *weights, const float *bias,
                     float *y) {
  const int32_t terms = window->rows.kernel * window->columns.kernel * window->channels;
  for (int32_t pixel = 0; pixel < output_pixels(window); pixel++) {
    const Place place = place_of(window, pixel);
    for (int32_t group = 0, filter = 0; group < window->groups; group++) {
      for (int32_t i = 0; i < window->filters; i++, filter++) {
        const float sum =
            filter_response(window, &place, x + group * window->channels, weights + filter * terms);
        *y++ = bias ? sum + bias[filter] : sum;
      }
    }
  }
}
