/* float32 depthwise convolution. The weights are [row, column, channel]; `bias` may be NULL. */
#ifndef MSD_EMBEDDED_DEPTHWISE_F32_H
#define MSD_EMBEDDED_DEPTHWISE_F32_H

#include "embedded/window.h"

static inline void depthwise_f32(const Window *window, const Band *band, const float *x,
                                 const float *weights, const float *bias, float *restrict y) {
  const int32_t channels = window->groups;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++, y += channels) {
    const Place place = place_of(window, band, pixel);
    for (int32_t i = 0; i < channels; i++) y[i] = bias ? bias[i] : 0;
    for (int32_t row = place.rows.first; row < place.rows.end; row++) {
      for (int32_t column = place.columns.first; column < place.columns.end; column++) {
        const float *from = x + tap_index(window, &place, row, column);
        const float *tap = weights + (row * window->columns.kernel + column) * channels;
        for (int32_t i = 0; i < channels; i++) y[i] += from[i] * tap[i];
      }
    }
  }
}

#endif
