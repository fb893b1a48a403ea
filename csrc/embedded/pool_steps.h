/* Average and maximum pooling of 16-bit data. */
#include "embedded/pool_layer.h"
#include "embedded/steps.h"

typedef struct SteppedPool {
  Pool pool;
  Steps x, y;
  int32_t multiplier, shift;
} SteppedPool;

static void pool_steps(const SteppedPool *layer, const Band *band, const void *x, void *y) {
  const Window *window = &layer->pool.window;
  int32_t written = 0;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
    const int32_t divisor = divisor_at(&layer->pool, &place);
    for (int32_t channel = 0; channel < window->groups; channel++) {
      int64_t sum = 0, most = layer->x.low - layer->x.zero;
      for (int32_t row = place.rows.first; row < place.rows.end; row++) {
        for (int32_t column = place.columns.first; column < place.columns.end; column++) {
          const int32_t at = tap_index(window, &place, row, column) + channel;
          const int32_t value = read_steps(&layer->x, x, at);
          sum += value;
          if (value > most) most = value;
        }
      }
      const int64_t fine =
          layer->pool.averages ? sum * layer->multiplier / divisor : most * layer->multiplier;
      write_steps(&layer->y, y, written++, shifted_steps(fine, layer->shift));
    }
  }
}
