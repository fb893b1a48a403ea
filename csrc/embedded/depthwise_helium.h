/* A pixel of an 8-bit depthwise convolution on Helium, eight channels at a time. */
#include "embedded/integer_layer.h"
#include "embedded/rescale_helium.h"
#include "embedded/tap_list.h"

/* For `count` of four channels, with a channel between each and the next. */
DSP_INLINE int32x4_t rescale_alternate(int32x4_t sums, const int32_t *filter, int32_t count) {
  const uint32x4_t places = vmulq_n_u32(vidupq_n_u32(0, 2), FILTER_WORDS);
  sums = vaddq_s32(sums, gather_words(filter + FILTER_BIAS, places, count));
  return scaled_lanes(sums, gather_words(filter + FILTER_MULTIPLIER, places, count),
                      gather_words(filter + FILTER_SHIFTS, places, count));
}

/* The results of `count` channels, from 1 to 8. */
DSP_INLINE void depthwise_lanes(const int32_t count, const IntegerLayer *layer, const TapList *list,
                                const uint8_t *x, int32_t zero, const int16_t *weights,
                                const int32_t *filter, uint8_t *y) {
  const mve_pred16_t lanes = vctp16q((uint32_t)count);
  const uint16x8_t flips = vdupq_n_u16((uint16_t)layer->x_flip);
  int32x4_t even = vdupq_n_s32(0), odd = even;
  for (const int32_t *tap = list->first; tap != list->end; tap += 2) {
    const uint8_t *from = x + tap[0];
    const int16_t *own = (const void *)((const uint8_t *)weights + tap[1]);
    const uint16x8_t bytes = load_eight(from, count);
    const int16x8_t factors = count == 8 ? vldrhq_s16(own) : vldrhq_z_s16(own, lanes);
    const int16x8_t values =
        vsubq_n_s16(vreinterpretq_s16_u16(veorq_u16(bytes, flips)), (int16_t)zero);
    even = vaddq_s32(even, vmullbq_int_s16(values, factors));
    odd = vaddq_s32(odd, vmulltq_int_s16(values, factors));
  }
  even = rescale_alternate(even, filter, (count + 1) / 2);
  odd = rescale_alternate(odd, filter + FILTER_WORDS, count / 2);
  store_eight_in_range(y, even, odd, layer->y_range, count);
}

DSP_OUTLINE void depthwise_pixel(const IntegerLayer *layer, const TapList *list, const uint8_t *x,
                                 int32_t zero, const int16_t *weights, const int32_t *filters,
                                 uint8_t *y) {
  int32_t left = layer->window.groups;
  for (; left >= 8; left -= 8, x += 8, weights += 8, filters += 8 * FILTER_WORDS, y += 8) {
    depthwise_lanes(8, layer, list, x, zero, weights, filters, y);
  }
  if (left) depthwise_lanes(left, layer, list, x, zero, weights, filters, y);
}
