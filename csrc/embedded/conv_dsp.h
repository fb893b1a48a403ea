/* 8-bit convolution on the DSP instructions, two pixels by two filters at a time.
 *
 * The patches of two pixels are int16 [quad, 2, 4], with each quad in the order 0, 2, 1, 3, in
 * which the instructions unpack bytes. */
#include "embedded/dsp.h"
#include "embedded/integer_layer.h"

enum { QUAD_WORDS = 4 };

/* Writes a tap whose channels are whole quads; `from` is NULL for one in the padding. */
DSP_INLINE uint32_t *gather_quads(const uint8_t *from, int32_t channels, uint32_t flips,
                                  int32_t padding, uint32_t *to) {
  uint32_t *const end = to + channels / 4 * QUAD_WORDS;
  if (!from) {
    for (; to != end; to += QUAD_WORDS) to[0] = to[1] = pair_of(padding, padding);
  }
  for (; to != end; to += QUAD_WORDS, from += 4) {
    const uint32_t bytes = load_word(from) ^ flips;
    to[0] = even_bytes(bytes);
    to[1] = odd_bytes(bytes);
  }
  return to;
}

DSP_INLINE void write_term(uint32_t *patch, uint32_t term, int16_t value) {
  uint8_t *word = (uint8_t *)(patch + term / 4 * QUAD_WORDS + (term & 1));
  memcpy(word + (term & 2), &value, sizeof value);
}

/* Copies one group's window, as int8 values, to one pixel's half of the patches. */
DSP_OUTLINE void gather_half(const IntegerLayer *layer, const Band *band, int32_t pixel,
                             const uint8_t *x, int32_t zero, uint32_t *patch) {
  const Window *window = &layer->window;
  const int32_t channels = window->channels, flip = layer->x_flip ^ 0x80;
  const uint32_t flips = (uint32_t)flip * 0x01010101u;
  if (layer->is_pointwise && channels % 4 == 0) {
    const uint8_t *from = x + pointwise_index(window, band, pixel);
    gather_quads(from, channels, flips, zero, patch);
    return;
  }
  const Place place = place_of(window, band, pixel);
  uint32_t term = 0;
  for (int32_t row = 0; row < window->rows.kernel; row++) {
    for (int32_t column = 0; column < window->columns.kernel; column++) {
      const uint8_t *from =
          is_inside(&place, row, column) ? x + tap_index(window, &place, row, column) : NULL;
      if (channels % 4 == 0) {
        patch = gather_quads(from, channels, flips, zero, patch);
        continue;
      }
      for (int32_t channel = 0; channel < channels; channel++) {
        write_term(patch, term++, (int16_t)(from ? (int8_t)(from[channel] ^ flip) : zero));
      }
    }
  }
  while (term % 4) write_term(patch, term++, 0);
}

/* sums[2 * pixel + filter], for `pixels` of 1 or 2. */
DSP_INLINE void add_quad(const int pixels, const uint32_t *patch, const uint8_t *weights,
                         uint32_t *sums) {
  for (int filter = 0; filter < 2; filter++) {
    const uint32_t bytes = load_word(weights + 4 * filter);
    const uint32_t even = even_bytes(bytes), odd = odd_bytes(bytes);
    sums[filter] = add_products(add_products(sums[filter], patch[0], even), patch[1], odd);
    if (pixels == 1) continue;
    sums[2 + filter] = add_products(add_products(sums[2 + filter], patch[2], even), patch[3], odd);
  }
  DSP_FENCE;
}

DSP_INLINE void multiply_patches(const int pixels, const uint32_t *patch, const uint8_t *weights,
                                 uint32_t quads, uint32_t *result) {
  uint32_t sums[4] = {0, 0, 0, 0};
  const uint8_t *const end = weights + 8 * quads;
  for (; quads % 4; quads--, weights += 8, patch += QUAD_WORDS) {
    add_quad(pixels, patch, weights, sums);
  }
  for (; weights != end; weights += 32, patch += 4 * QUAD_WORDS) {
    add_quad(pixels, patch, weights, sums);
    add_quad(pixels, patch + QUAD_WORDS, weights + 8, sums);
    add_quad(pixels, patch + 2 * QUAD_WORDS, weights + 16, sums);
    add_quad(pixels, patch + 3 * QUAD_WORDS, weights + 24, sums);
  }
  result[0] = sums[0];
  result[1] = sums[1];
  result[2] = sums[2];
  result[3] = sums[3];
}

/* Functions of their own, so that each loop has all the registers. */
DSP_OUTLINE void multiply_one(const uint32_t *patch, const uint8_t *weights, uint32_t quads,
                              uint32_t *sums) {
  multiply_patches(1, patch, weights, quads, sums);
}

DSP_OUTLINE void multiply_two(const uint32_t *patch, const uint8_t *weights, uint32_t quads,
                              uint32_t *sums) {
  multiply_patches(2, patch, weights, quads, sums);
}

static uint32_t sum_of_half(const uint32_t *patch, int32_t quads) {
  uint32_t sum = 0;
  for (; quads; quads--, patch += QUAD_WORDS) {
    sum = add_products(add_products(sum, patch[0], 0x00010001u), patch[1], 0x00010001u);
  }
  return sum;
}

DSP_INLINE void rescale_pixels(uint32_t sum, uint32_t next_sum, const int32_t *filter, Range range,
                               uint8_t *to, int32_t step) {
  const uint8_t next = rescale((int32_t)next_sum, filter, range);
  to[0] = rescale((int32_t)sum, filter, range);
  to[step] = next;
}

/* The common case: whole pairs of symmetric filters, and bytes for results. */
DSP_OUTLINE void apply_pairs_to_one(const IntegerLayer *layer, const uint32_t *patch, int32_t quads,
                                    const uint8_t *weights, const int32_t *filter, uint8_t *to) {
  const Range range = layer->y_range;
  for (uint8_t *const end = to + layer->window.filters; to != end; to += 2) {
    uint32_t sums[4];
    multiply_one(patch, weights, (uint32_t)quads, sums);
    weights += 8 * quads;
    const uint8_t next = rescale((int32_t)sums[1], filter + FILTER_WORDS, range);
    to[0] = rescale((int32_t)sums[0], filter, range);
    to[1] = next;
    filter += 2 * FILTER_WORDS;
  }
}

DSP_OUTLINE void apply_pairs_to_two(const IntegerLayer *layer, const uint32_t *patches,
                                    int32_t quads, const uint8_t *weights, const int32_t *filter,
                                    uint8_t *to) {
  const int32_t step = layer->window.filters * layer->window.groups;
  const Range range = layer->y_range;
  for (uint8_t *const end = to + layer->window.filters; to != end; to += 2) {
    uint32_t sums[4];
    multiply_two(patches, weights, (uint32_t)quads, sums);
    weights += 8 * quads;
    rescale_pixels(sums[0], sums[2], filter, range, to, step);
    rescale_pixels(sums[1], sums[3], filter + FILTER_WORDS, range, to + 1, step);
    filter += 2 * FILTER_WORDS;
  }
}

/* One group's results for the gathered pixels, from element `first` of y on. */
DSP_OUTLINE void apply_filters(const IntegerLayer *layer, int32_t pixels, const uint32_t *patches,
                               int32_t quads, const uint8_t *weights, const int32_t *filter,
                               int32_t zero, void *y, int32_t first) {
  const int32_t count = layer->window.filters, step = count * layer->window.groups;
  uint32_t patch_sums[2] = {0, 0}, sums[4];
  for (int32_t pixel = 0; layer->weights_have_zero && pixel < pixels; pixel++) {
    patch_sums[pixel] = sum_of_half(patches + 2 * pixel, quads);
  }
  for (int32_t i = 0; i < count; i++, filter += FILTER_WORDS) {
    if (i % 2 == 0) {
      (pixels == 2 ? multiply_two : multiply_one)(patches, weights, (uint32_t)quads, sums);
      weights += 8 * quads;
    }
    for (int32_t pixel = 0; pixel < pixels; pixel++) {
      const uint32_t excess = (uint32_t)weight_zero_of(filter) * patch_sums[pixel];
      const int32_t sum = (int32_t)(sums[2 * pixel + (i & 1)] - excess);
      if (layer->keeps_sums) {
        const uint32_t offset = (uint32_t)zero * (uint32_t)filter[FILTER_BIAS];
        ((int32_t *)y)[first + i + pixel * step] = (int32_t)((uint32_t)sum - offset);
      } else {
        ((uint8_t *)y)[first + i + pixel * step] = rescale(sum, filter, layer->y_range);
      }
    }
  }
}

static void conv_cortex_m(const IntegerLayer *layer, const Band *band, const void *x,
                          const void *x_zero, const int32_t *weights, const int32_t *filters,
                          void *y, uint32_t *patches) {
  const Window *window = &layer->window;
  const int32_t quads = (window->rows.kernel * window->columns.kernel * window->channels + 3) / 4;
  const int32_t group_bytes = (window->filters + 1) / 2 * quads * 8;
  const int32_t zero = signed_zero(layer, x_zero), total = pixels_in(window, band);
  const int is_common = window->filters % 2 == 0 && !layer->weights_have_zero && !layer->keeps_sums;
  for (int32_t pixel = 0; pixel < total; pixel += 2) {
    const int32_t pixels = pixel + 1 < total ? 2 : 1;
    for (int32_t group = 0; group < window->groups; group++) {
      const uint8_t *first = (const uint8_t *)x + group * window->channels;
      gather_half(layer, band, pixel, first, zero, patches);
      if (pixels == 2) gather_half(layer, band, pixel + 1, first, zero, patches + 2);
      const uint8_t *own = (const uint8_t *)weights + group * group_bytes;
      const int32_t *filter = filters + group * window->filters * FILTER_WORDS;
      const int32_t at = (pixel * window->groups + group) * window->filters;
      if (is_common && pixels == 2) {
        apply_pairs_to_two(layer, patches, quads, own, filter, (uint8_t *)y + at);
      } else if (is_common) {
        apply_pairs_to_one(layer, patches, quads, own, filter, (uint8_t *)y + at);
      } else {
        apply_filters(layer, pixels, patches, quads, own, filter, zero, y, at);
      }
    }
  }
}
