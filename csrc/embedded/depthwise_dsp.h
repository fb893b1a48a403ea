/* 8-bit depthwise convolution on the DSP instructions, over whole quads of channels.
 *
 * The weights, less their zero points, are int16 [quad, row, column, 4], with each quad in the
 * order 0, 2, 1, 3. `taps` is scratch for two words a tap. */
#include "embedded/dsp.h"
#include "embedded/integer_layer.h"

/* Lists the offsets in x and in the weights of the taps that lie on the input; returns the end. */
DSP_OUTLINE int32_t *list_taps(const Window *window, int32_t pixel, int32_t *taps) {
  const Place place = place_of(window, pixel);
  const int32_t step = window->columns.dilation * window->groups;
  for (int32_t row = place.rows.first; row < place.rows.end; row++) {
    int32_t at = tap_index(window, &place, row, place.columns.first);
    const int32_t first = row * window->columns.kernel;
    for (int32_t tap = first + place.columns.first; tap < first + place.columns.end; tap++) {
      *taps++ = at;
      *taps++ = 4 * tap;
      at += step;
    }
  }
  return taps;
}

typedef struct TapList {
  const int32_t *first, *end;
  uint32_t flips, minus_zeros;
} TapList;

DSP_OUTLINE void sum_taps(const TapList *list, const uint8_t *x, const int16_t *weights,
                          uint32_t *sums) {
  const uint32_t flips = list->flips, minus_zeros = list->minus_zeros;
  uint32_t first = 0, second = 0, third = 0, fourth = 0;
  for (const int32_t *tap = list->first; tap != list->end; tap += 2) {
    const uint32_t bytes = load_word(x + tap[0]) ^ flips;
    const uint32_t even = add_even_bytes(minus_zeros, bytes);
    const uint32_t odd = add_odd_bytes(minus_zeros, bytes);
    const int16_t *quad = weights + tap[1];
    first = add_low_product(first, even, load_word(quad));
    third = add_high_product(third, even, load_word(quad));
    second = add_low_product(second, odd, load_word(quad + 2));
    fourth = add_high_product(fourth, odd, load_word(quad + 2));
  }
  sums[0] = first;
  sums[1] = second;
  sums[2] = third;
  sums[3] = fourth;
}

static void depthwise_dsp(const IntegerLayer *layer, const void *x, const void *x_zero,
                          const int16_t *weights, const int32_t *filters, void *y, int32_t *taps) {
  const Window *window = &layer->window;
  const int32_t channels = window->groups, area = window->rows.kernel * window->columns.kernel;
  const int32_t zero = *(const uint8_t *)x_zero ^ layer->x_flip, total = output_pixels(window);
  const Range range = layer->y_range;
  TapList list = {taps, taps, (uint32_t)layer->x_flip * 0x01010101u, pair_of(-zero, -zero)};
  uint8_t *to = y;
  for (int32_t pixel = 0; pixel < total; pixel++) {
    const int32_t *filter = filters;
    list.end = list_taps(window, pixel, taps);
    for (int32_t channel = 0; channel < channels; channel += 4) {
      uint32_t sums[4];
      sum_taps(&list, (const uint8_t *)x + channel, weights + channel * area, sums);
      for (int i = 0; i < 4; i++, filter += FILTER_WORDS) {
        *to++ = rescale((int32_t)sums[i], filter, range);
      }
    }
  }
}
