/* 8-bit convolution on Helium, two pixels by four filters at a time. */
#include "embedded/integer_layer.h"
#include "embedded/rescale_helium.h"
#include "embedded/runs.h"

DSP_INLINE void fill_bytes(int8_t *to, int32_t value, int32_t count) {
  __asm__ volatile(HELIUM_LOOP(8, "%[count]", "vstrb.8 %q[values], [%[to]], #16\n")
                   : [to] "+&r"(to)
                   : [values] "w"(vdupq_n_s8((int8_t)value)), [count] "r"(count)
                   : "lr", "memory");
}

DSP_INLINE void copy_flipped(int8_t *to, const uint8_t *from, uint8x16_t flips, int32_t count) {
  uint8x16_t bytes;
  __asm__ volatile(HELIUM_LOOP(8, "%[count]",
                               "vldrb.8 %q[bytes], [%[from]], #16\n"
                               "veor %q[bytes], %q[bytes], %q[flips]\n"
                               "vstrb.8 %q[bytes], [%[to]], #16\n")
                   : [to] "+&r"(to), [from] "+&r"(from), [bytes] "=&w"(bytes)
                   : [flips] "w"(flips), [count] "r"(count)
                   : "lr", "memory");
}

/* Copies one group's window to `patch` as int8. */
DSP_OUTLINE void gather_window(const IntegerLayer *layer, const Band *band, int32_t pixel,
                               const uint8_t *x, int32_t zero, int8_t *patch) {
  const Window *window = &layer->window;
  const Place place = place_of(window, band, pixel);
  const Runs runs = runs_at(window, &place);
  const int32_t terms = window->rows.kernel * runs.term_row_step;
  const uint8x16_t flips = vdupq_n_u8((uint8_t)(layer->x_flip ^ 0x80));
  if (runs.rows * runs.columns * runs.length < terms) fill_bytes(patch, zero, terms);
  for (int32_t column = 0; column < runs.columns; column++) {
    for (int32_t row = 0; row < runs.rows; row++) {
      int8_t *to = patch + run_term(&runs, row, column);
      copy_flipped(to, x + run_index(&runs, row, column), flips, runs.length);
    }
  }
}

/* Sixteen terms of each filter of a pair, to q0 and q1. */
#define LOAD_PAIR "vld20.32 {q0, q1}, [%[pair]]\nvld21.32 {q0, q1}, [%[pair]]!\n"
#define MULTIPLY_PIXEL(patch, first, second) \
  "vldrb.8 q2, [%[" patch                    \
  "]], #16\n"                                \
  "vmlava.s8 %[" first                       \
  "], q0, q2\n"                              \
  "vmlava.s8 %[" second "], q1, q2\n"
#define PAIR_CLOBBERS "lr", "d0", "d1", "d2", "d3", "d4", "d5", "memory"

/* For each of 1 or 2 `pixels`, the sums of a pair of filters, as the halves of one number. */
DSP_INLINE void multiply_pair(const int pixels, const int8_t *a, const int8_t *b,
                              const int32_t *pair, int32_t terms, uint64_t *sums) {
  uint32_t a0 = 0, a1 = 0, b0 = 0, b1 = 0;
  if (pixels == 1) {
    __asm__(HELIUM_LOOP(8, "%[terms]", LOAD_PAIR MULTIPLY_PIXEL("a", "a0", "a1"))
            : [a0] "+&Te"(a0), [a1] "+&Te"(a1), [a] "+&r"(a), [pair] "+&r"(pair)
            : [terms] "r"(terms)
            : PAIR_CLOBBERS);
  } else {
    __asm__(HELIUM_LOOP(8, "%[terms]",
                        LOAD_PAIR MULTIPLY_PIXEL("a", "a0", "a1") MULTIPLY_PIXEL("b", "b0", "b1"))
            : [a0] "+&Te"(a0), [a1] "+&Te"(a1), [b0] "+&Te"(b0), [b1] "+&Te"(b1), [a] "+&r"(a),
              [b] "+&r"(b), [pair] "+&r"(pair)
            : [terms] "r"(terms)
            : PAIR_CLOBBERS);
  }
  sums[0] = a0 | (uint64_t)a1 << 32;
  sums[1] = b0 | (uint64_t)b1 << 32;
}

/* This is vcreateq_s32, which GCC 12 gets wrong. */
DSP_INLINE int32x4_t lanes_of(uint64_t low, uint64_t high) {
  int32x4_t lanes;
  __asm__("vmov %e0, %Q1, %R1\nvmov %f0, %Q2, %R2" : "=w"(lanes) : "r"(low), "r"(high));
  return lanes;
}

/* One group's work on one or two pixels. */
typedef struct Tile {
  const int8_t *patches[2];
  const int32_t *weights, *filters;
  int32_t terms, pair_words, zero;
  uint8_t *y;
} Tile;

/* The common case: whole fours of symmetric filters, and bytes for results. */
DSP_INLINE void apply_fours(const int pixels, const IntegerLayer *layer, const Tile *tile) {
  const int32_t step = layer->window.filters * layer->window.groups;
  const int32_t *pair = tile->weights, *filter = tile->filters;
  const uint32x4_t places = vmulq_n_u32(vidupq_n_u32(0, 1), FILTER_WORDS);
  const Range range = layer->y_range;
  for (uint8_t *to = tile->y, *const end = to + layer->window.filters; to != end; to += 4) {
    uint64_t low[2], high[2];
    multiply_pair(pixels, tile->patches[0], tile->patches[1], pair, tile->terms, low);
    pair += tile->pair_words;
    multiply_pair(pixels, tile->patches[0], tile->patches[1], pair, tile->terms, high);
    pair += tile->pair_words;
    const int32x4_t bias = gather_words(filter + FILTER_BIAS, places, 4);
    const int32x4_t multipliers = gather_words(filter + FILTER_MULTIPLIER, places, 4);
    const int32x4_t shifts = gather_words(filter + FILTER_SHIFTS, places, 4);
    filter += 4 * FILTER_WORDS;
    const int32x4_t first = vaddq_s32(lanes_of(low[0], high[0]), bias);
    store_in_range(to, scaled_lanes(first, multipliers, shifts), range, 4);
    if (pixels == 1) continue;
    const int32x4_t second = vaddq_s32(lanes_of(low[1], high[1]), bias);
    store_in_range(to + step, scaled_lanes(second, multipliers, shifts), range, 4);
  }
}

DSP_OUTLINE void apply_fours_to_one(const IntegerLayer *layer, const Tile *tile) {
  apply_fours(1, layer, tile);
}

DSP_OUTLINE void apply_fours_to_two(const IntegerLayer *layer, const Tile *tile) {
  apply_fours(2, layer, tile);
}

DSP_INLINE int32_t sum_of_patch(const int8_t *patch, int32_t terms) {
  int32_t sum = 0;
  __asm__(HELIUM_LOOP(8, "%[terms]", "vldrb.8 q0, [%[patch]], #16\nvaddva.s8 %[sum], q0\n")
          : [sum] "+&Te"(sum), [patch] "+&r"(patch)
          : [terms] "r"(terms)
          : "lr", "d0", "d1", "memory");
  return sum;
}

/* Any other case. Of one pixel, both patches are the same. */
DSP_OUTLINE void apply_filters(const IntegerLayer *layer, const Tile *tile, int32_t pixels) {
  const int32_t count = layer->window.filters, step = count * layer->window.groups;
  const uint32x4_t places = vmulq_n_u32(vidupq_n_u32(0, 1), FILTER_WORDS);
  const int8_t *a = tile->patches[0], *b = tile->patches[1];
  const int32_t patch_sums[2] = {sum_of_patch(a, tile->terms), sum_of_patch(b, tile->terms)};
  for (int32_t i = 0; i < count; i += 4) {
    const int32_t left = count - i, *filter = tile->filters + i * FILTER_WORDS;
    const int32_t *pair = tile->weights + i / 2 * tile->pair_words;
    uint64_t low[2], high[2] = {0, 0};
    multiply_pair(2, a, b, pair, tile->terms, low);
    if (left > 2) multiply_pair(2, a, b, pair + tile->pair_words, tile->terms, high);
    const int32x4_t bias = gather_words(filter + FILTER_BIAS, places, left);
    const int32x4_t multipliers = gather_words(filter + FILTER_MULTIPLIER, places, left);
    const int32x4_t shifts = gather_words(filter + FILTER_SHIFTS, places, left);
    for (int32_t pixel = 0; pixel < pixels; pixel++) {
      const int32x4_t excess = vmulq_n_s32(vshrq_n_s32(shifts, 16), patch_sums[pixel]);
      int32x4_t sums = vsubq_s32(lanes_of(low[pixel], high[pixel]), excess);
      if (layer->keeps_sums) {
        sums = vsubq_s32(sums, vmulq_n_s32(bias, tile->zero));
        vstrwq_p_s32((int32_t *)(void *)tile->y + pixel * step + i, sums, vctp32q((uint32_t)left));
      } else {
        sums = scaled_lanes(vaddq_s32(sums, bias), multipliers, shifts);
        store_in_range(tile->y + pixel * step + i, sums, layer->y_range, left);
      }
    }
  }
}

static void conv_cortex_m(const IntegerLayer *layer, const Band *band, const void *x,
                          const void *x_zero, const int32_t *weights, const int32_t *filters,
                          void *y, uint32_t *patches) {
  const Window *window = &layer->window;
  const int32_t total = pixels_in(window, band), width = layer->keeps_sums ? 4 : 1;
  const int32_t x_step = window->groups * window->channels;
  const int32_t y_step = window->groups * window->filters * width;
  const int is_common = window->filters % 4 == 0 && !layer->weights_have_zero && !layer->keeps_sums;
  const int reads_in_place = layer->is_pointwise && layer->x_flip;
  Tile tile;
  tile.terms = window->rows.kernel * window->columns.kernel * window->channels;
  tile.pair_words = (tile.terms + 3) / 4 * 2;
  tile.zero = signed_zero(layer, x_zero);
  for (int32_t group = 0; group < window->groups; group++) {
    const uint8_t *first = (const uint8_t *)x + group * window->channels;
    const int32_t skipped = pointwise_index(window, band, 0);
    tile.weights = weights + group * ((window->filters + 1) / 2) * tile.pair_words;
    tile.filters = filters + group * window->filters * FILTER_WORDS;
    for (int32_t pixel = 0; pixel < total; pixel += 2) {
      const int32_t second = pixel + 1 < total;
      if (reads_in_place) {
        tile.patches[0] = (const int8_t *)first + skipped + pixel * x_step;
        tile.patches[1] = tile.patches[0] + second * x_step;
      } else {
        int8_t *a = (int8_t *)patches, *b = a + second * tile.terms;
        gather_window(layer, band, pixel, first, tile.zero, a);
        if (second) gather_window(layer, band, pixel + 1, first, tile.zero, b);
        tile.patches[0] = a;
        tile.patches[1] = b;
      }
      tile.y = (uint8_t *)y + pixel * y_step + group * window->filters * width;
      if (is_common) {
        (second ? apply_fours_to_two : apply_fours_to_one)(layer, &tile);
      } else {
        apply_filters(layer, &tile, 1 + second);
      }
    }
  }
}
