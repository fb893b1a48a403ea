/* A pixel of an 8-bit depthwise convolution on the DSP instructions, four channels at a time. */
#include "embedded/integer_layer.h"
#include "embedded/tap_list.h"

typedef struct TapWalk {
  const int32_t *first, *end;
  uint32_t flips, minus_zeros;
} TapWalk;

DSP_OUTLINE void sum_taps(const TapWalk *walk, const uint8_t *x, const int16_t *weights,
                          uint32_t *sums) {
  const uint32_t flips = walk->flips, minus_zeros = walk->minus_zeros;
  uint32_t first = 0, second = 0, third = 0, fourth = 0;
  for (const int32_t *tap = walk->first; tap != walk->end; tap += 2) {
    const uint32_t bytes = load_word(x + tap[0]) ^ flips;
    const uint32_t even = add_even_bytes(minus_zeros, bytes);
    const uint32_t odd = add_odd_bytes(minus_zeros, bytes);
    const uint8_t *quad = (const uint8_t *)weights + tap[1];
    first = add_low_product(first, even, load_word(quad));
    second = add_low_by_high(second, odd, load_word(quad));
    third = add_low_by_high(third, load_word(quad + 4), even);
    fourth = add_high_product(fourth, odd, load_word(quad + 4));
  }
  sums[0] = first;
  sums[1] = second;
  sums[2] = third;
  sums[3] = fourth;
}

DSP_OUTLINE void depthwise_pixel(const IntegerLayer *layer, const TapList *list, const uint8_t *x,
                                 int32_t zero, const int16_t *weights, const int32_t *filters,
                                 uint8_t *y) {
  const uint32_t flips = (uint32_t)layer->x_flip * 0x01010101u;
  const TapWalk walk = {list->first, list->end, flips, pair_of(-zero, -zero)};
  const int32_t last = layer->window.groups - 4;
  const Range range = layer->y_range;
  for (int32_t next = 0; next < last + 4; next += 4) {
    const int32_t channel = next < last ? next : last; /* the last four may overlap the others */
    const int32_t *filter = filters + channel * FILTER_WORDS;
    uint32_t sums[4];
    sum_taps(&walk, x + channel, weights + channel, sums);
    uint8_t *to = y + channel;
    to[0] = rescale((int32_t)sums[0], filter, range);
    to[1] = rescale((int32_t)sums[1], filter + FILTER_WORDS, range);
    to[2] = rescale((int32_t)sums[2], filter + 2 * FILTER_WORDS, range);
    to[3] = rescale((int32_t)sums[3], filter + 3 * FILTER_WORDS, range);
  }
}
