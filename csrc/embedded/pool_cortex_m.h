/* pool_int8.h, on Helium where the compiler has it. An average is of at most 45 taps. */
#include "embedded/helium.h"

#if HAS_HELIUM
#include "embedded/integer_pool.h"
#include "embedded/rescale_helium.h"

/* The taps of a window that lie on the input, and what is done with their total. */
typedef struct PoolWalk {
  int32_t rows, columns, row_step, column_step;
  int32_t excess;      /* what the zero points add to the total */
  uint32_t reciprocal; /* 2^31 / divisor, rounded up */
} PoolWalk;

/* As pooled_byte, but for the range. For so few taps the reciprocal divides exactly. */
DSP_INLINE int32x4_t pooled_steps(const int averages, const IntegerPool *layer,
                                  const PoolWalk *walk, uint32x4_t totals) {
  int32x4_t pooled = vshlq_n_s32(vsubq_n_s32(vreinterpretq_s32_u32(totals), walk->excess), 12);
  if (averages) {
    const uint32x4_t doubled = vreinterpretq_u32_s32(vshlq_n_s32(vabsq_s32(pooled), 1));
    const uint32x4_t quotients = vmulhq_u32(doubled, vdupq_n_u32(walk->reciprocal));
    const int32x4_t signs = vshrq_n_s32(pooled, 31);
    pooled = vsubq_s32(veorq_s32(vreinterpretq_s32_u32(quotients), signs), signs);
  }
  return scaled_lanes(pooled, vdupq_n_s32(layer->multiplier), vdupq_n_s32(layer->shifts));
}

/* The results of `count` channels, from 1 to 8. */
DSP_INLINE void pool_lanes(const int averages, int32_t count, const IntegerPool *layer,
                           const PoolWalk *walk, const uint8_t *x, uint8_t *y) {
  const uint16x8_t flips = vdupq_n_u16((uint16_t)layer->x_flip);
  uint16x8_t totals = vdupq_n_u16(0);
  for (int32_t row = 0; row < walk->rows; row++, x += walk->row_step) {
    for (int32_t column = 0; column < walk->columns; column++) {
      const uint16x8_t bytes = veorq_u16(load_eight(x + column * walk->column_step, count), flips);
      totals = averages ? vaddq_u16(totals, bytes) : vmaxq_u16(totals, bytes);
    }
  }
  const int32x4_t even = pooled_steps(averages, layer, walk, vmovlbq_u16(totals));
  const int32x4_t odd = pooled_steps(averages, layer, walk, vmovltq_u16(totals));
  store_eight_in_range(y, even, odd, layer->y_range, count);
}

DSP_INLINE void pool_channels(const int averages, const IntegerPool *layer, const PoolWalk *walk,
                              const uint8_t *x, uint8_t *y) {
  int32_t left = layer->pool.window.groups;
  for (; left >= 8; left -= 8, x += 8, y += 8) pool_lanes(averages, 8, layer, walk, x, y);
  if (left) pool_lanes(averages, left, layer, walk, x, y);
}

DSP_OUTLINE void pool_cortex_m(const IntegerPool *layer, const Band *band, const void *x, void *y) {
  const Window *window = &layer->pool.window;
  PoolWalk walk = {0, 0, 0, 0, layer->x_zero, 0};
  walk.row_step = window->rows.dilation * window->columns.in * window->groups;
  walk.column_step = window->columns.dilation * window->groups;
  uint8_t *to = y;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++, to += window->groups) {
    const Place place = place_of(window, band, pixel);
    const int32_t first = tap_index(window, &place, place.rows.first, place.columns.first);
    walk.rows = place.rows.end - place.rows.first;
    walk.columns = place.columns.end - place.columns.first;
    if (layer->pool.averages) {
      walk.excess = walk.rows * walk.columns * layer->x_zero;
      walk.reciprocal = 0x7FFFFFFFu / (uint32_t)divisor_at(&layer->pool, &place) + 1;
      pool_channels(1, layer, &walk, (const uint8_t *)x + first, to);
    } else {
      pool_channels(0, layer, &walk, (const uint8_t *)x + first, to);
    }
  }
}
#else
#include "embedded/pool_int8.h"
#define pool_cortex_m pool_int8
#endif
