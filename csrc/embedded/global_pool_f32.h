/* float32 pooling to one pixel. The band is of the input's rows, and y lasts between bands. */
#include "embedded/float_pool.h"

static void global_pool_f32(const Pool *pool, const Band *band, const float *x, float *y) {
  const Band only = {0, 1, band->x_row};
  const Place place = place_of(&pool->window, &only, 0);
  if (band->first == 0) start_pixel(pool, y);
  pool_rows(pool, &place, taps_in_band(&place, band), x, y);
  if (band->first + band->count == pool->window.rows.in) finish_pixel(pool, &place, y);
}
