/* 16-bit pooling to one pixel. The band is of the input's rows, and `totals` lasts between bands.
 */
#include "embedded/stepped_pool.h"

static void global_pool_steps(const SteppedPool *layer, const Band *band, const void *x, void *y,
                              int32_t *totals) {
  const Window *window = &layer->pool.window;
  const Band only = {0, 1, band->x_row};
  const Place place = place_of(window, &only, 0);
  for (int32_t i = 0; i < window->groups; i++) {
    const int32_t before = band->first ? totals[i] : empty_total(layer);
    totals[i] = pooled_total(layer, &place, taps_in_band(&place, band), x, i, before);
  }
  if (band->first + band->count < window->rows.in) return;
  for (int32_t i = 0; i < window->groups; i++) {
    write_steps(&layer->y, y, i, summed_steps(layer, &place, totals[i]));
  }
}
