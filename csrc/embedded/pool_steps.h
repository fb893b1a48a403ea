/* Average and maximum pooling of 16-bit data. */
#include "embedded/stepped_pool.h"

static void pool_steps(const SteppedPool *layer, const Band *band, const void *x, void *y) {
  const Window *window = &layer->pool.window;
  for (int32_t pixel = 0, written = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
    for (int32_t channel = 0; channel < window->groups; channel++) {
      const int32_t total = pooled_total(layer, &place, place.rows, x, channel, empty_total(layer));
      write_steps(&layer->y, y, written++, summed_steps(layer, &place, total));
    }
  }
}
