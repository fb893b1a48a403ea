/* A pixel of an 8-bit depthwise convolution on Helium, 16 or 8 channels at a time. */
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

#define ADD_EIGHT(sign, x_offset, w_offset, even, odd) \
  "vldrb." sign "16 %q[values], [%[from], #" #x_offset \
  "]\n"                                                \
  "vldrh.16 %q[factors], [%[own], #" #w_offset         \
  "]\n"                                                \
  "vsub.i16 %q[values], %q[values], %[zero]\n"         \
  "vmullb.s16 %q[products], %q[values], %q[factors]\n" \
  "vadd.i32 %q[" #even "], %q[" #even                  \
  "], %q[products]\n"                                  \
  "vmullt.s16 %q[products], %q[values], %q[factors]\n" \
  "vadd.i32 %q[" #odd "], %q[" #odd "], %q[products]\n"

/* `sign` is "s" or "u". A widening load takes its address only from a low register. */
#define SUM_SIXTEEN(sign, own_zero)                                                              \
  __asm__(COUNTED_LOOP("%[count]",                                                               \
                       "ldrd %[from], %[own], [%[tap]], #8\n"                                    \
                       "add %[from], %[x]\nadd %[own], %[weights]\n" ADD_EIGHT(sign, 0, 0, a, b) \
                           ADD_EIGHT(sign, 8, 16, c, d))                                         \
          : [a] "+&w"(a), [b] "+&w"(b), [c] "+&w"(c), [d] "+&w"(d), [values] "=&w"(values),      \
            [factors] "=&w"(factors), [products] "=&w"(products), [from] "=&l"(from),            \
            [own] "=&r"(own), [tap] "+&r"(tap)                                                   \
          : [count] "r"(count), [x] "r"(x), [weights] "r"(weights), [zero] "r"(own_zero)         \
          : "lr", "memory")

/* The results of sixteen channels, for a list that is not empty. */
DSP_INLINE void depthwise_sixteen(const IntegerLayer *layer, const TapList *list, const uint8_t *x,
                                  int32_t zero, const int16_t *weights, const int32_t *filter,
                                  uint8_t *y) {
  const int32_t *tap = list->first, count = (int32_t)(list->end - tap) / 2;
  int32x4_t a = vdupq_n_s32(0), b = a, c = a, d = a, values, factors, products;
  uint32_t from, own;
  if (layer->x_flip) {
    SUM_SIXTEEN("s", zero - 128);
  } else {
    SUM_SIXTEEN("u", zero);
  }
  a = rescale_alternate(a, filter, 4);
  b = rescale_alternate(b, filter + FILTER_WORDS, 4);
  c = rescale_alternate(c, filter + 8 * FILTER_WORDS, 4);
  d = rescale_alternate(d, filter + 9 * FILTER_WORDS, 4);
  const Range range = layer->y_range;
  store_eight_in_range(y, a, b, range, 8);
  store_eight_in_range(y + 8, c, d, range, 8);
}

DSP_OUTLINE void depthwise_pixel(const IntegerLayer *layer, const TapList *list, const uint8_t *x,
                                 int32_t zero, const int16_t *weights, const int32_t *filters,
                                 uint8_t *y) {
  int32_t left = layer->window.groups;
  if (list->first != list->end) {
    for (; left >= 16; left -= 16, x += 16, weights += 16, filters += 16 * FILTER_WORDS, y += 16) {
      depthwise_sixteen(layer, list, x, zero, weights, filters, y);
    }
  }
  for (; left >= 8; left -= 8, x += 8, weights += 8, filters += 8 * FILTER_WORDS, y += 8) {
    depthwise_lanes(8, layer, list, x, zero, weights, filters, y);
  }
  if (left) depthwise_lanes(left, layer, list, x, zero, weights, filters, y);
}
