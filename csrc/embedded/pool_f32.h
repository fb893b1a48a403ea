/* float32 average and maximum pooling. */
#include "embedded/float_pool.h"

static void pool_f32(const Pool *pool, const Band *band, const float *x, float *y) {
  const Window *window = &pool->window;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++, y += window->groups) {
    const Place place = place_of(window, band, pixel);
    start_pixel(pool, y);
    pool_rows(pool, &place, place.rows, x, y);
    finish_pixel(pool, &place, y);
  }
}
