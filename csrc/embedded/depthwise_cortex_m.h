/* 8-bit depthwise convolution over at least four channels, on Helium or else the DSP instructions.
 *
 * The weights, less their zero points, are [row, column, channel]. `taps` is scratch for a list. */
#include "embedded/helium.h"
#include "embedded/integer_layer.h"
#include "embedded/tap_list.h"

#if HAS_HELIUM
#include "embedded/depthwise_helium.h"
#else
#include "embedded/depthwise_dsp.h"
#endif

static void depthwise_cortex_m(const IntegerLayer *layer, const Band *band, const void *x,
                               const void *x_zero, const int16_t *weights, const int32_t *filters,
                               void *y, int32_t *taps) {
  const Window *window = &layer->window;
  const int32_t zero = *(const uint8_t *)x_zero ^ layer->x_flip, total = pixels_in(window, band);
  TapList list = {taps, taps, {0, 0, 0}, {0, 0, 0}};
  uint8_t *to = y;
  for (int32_t pixel = 0; pixel < total; pixel++, to += window->groups) {
    const Place place = place_of(window, band, pixel);
    const uint8_t *from = (const uint8_t *)x + list_taps(window, &place, &list);
    depthwise_pixel(layer, &list, from, zero, weights, filters, to);
  }
}
