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

/* For each of 1 or 2 `pixels`, puts the sums of a pair of filters in one half of its vector in
 * `sums`: "e" is the lower half, and "f" the upper. */
#define MULTIPLY_PAIR(half, pixels, tile, weights, sums)                                        \
  do {                                                                                          \
    const int8_t *a = (tile)->patches[0], *b = (tile)->patches[1];                              \
    const int32_t *pair = (weights);                                                            \
    uint32_t a0 = 0, a1 = 0, b0 = 0, b1 = 0;                                                    \
    if ((pixels) == 1) {                                                                        \
      __asm__(HELIUM_LOOP(8, "%[terms]",                                                        \
                          LOAD_PAIR MULTIPLY_PIXEL("a", "a0", "a1")) "vmov %" half              \
                                                                     "[first], %[a0], %[a1]\n"  \
              : [a0] "+&Te"(a0), [a1] "+&Te"(a1), [a] "+&r"(a), [pair] "+&r"(pair),             \
                [first] "+w"((sums)[0])                                                         \
              : [terms] "r"((tile)->terms)                                                      \
              : PAIR_CLOBBERS);                                                                 \
    } else {                                                                                    \
      __asm__(                                                                                  \
          HELIUM_LOOP(8, "%[terms]",                                                            \
                      LOAD_PAIR MULTIPLY_PIXEL("a", "a0", "a1") MULTIPLY_PIXEL(                 \
                          "b", "b0", "b1")) "vmov %" half                                       \
                                            "[first], %[a0], %[a1]\n"                           \
                                            "vmov %" half "[second], %[b0], %[b1]\n"            \
          : [a0] "+&Te"(a0), [a1] "+&Te"(a1), [b0] "+&Te"(b0), [b1] "+&Te"(b1), [a] "+&r"(a),   \
            [b] "+&r"(b), [pair] "+&r"(pair), [first] "+w"((sums)[0]), [second] "+w"((sums)[1]) \
          : [terms] "r"((tile)->terms)                                                          \
          : PAIR_CLOBBERS);                                                                     \
    }                                                                                           \
  } while (0)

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
  const int32_t *next = tile->weights, *filter = tile->filters;
  const uint32x4_t places = vmulq_n_u32(vidupq_n_u32(0, 1), FILTER_WORDS);
  const Range range = layer->y_range;
  int32x4_t sums[2] = {vdupq_n_s32(0), vdupq_n_s32(0)};
  for (uint8_t *to = tile->y, *const end = to + layer->window.filters / 4 * 4; to != end; to += 4) {
    MULTIPLY_PAIR("e", pixels, tile, next, sums);
    MULTIPLY_PAIR("f", pixels, tile, next + tile->pair_words, sums);
    next += 2 * tile->pair_words;
    const int32x4_t bias = gather_words(filter + FILTER_BIAS, places, 4);
    const int32x4_t multipliers = gather_words(filter + FILTER_MULTIPLIER, places, 4);
    const int32x4_t shifts = gather_words(filter + FILTER_SHIFTS, places, 4);
    filter += 4 * FILTER_WORDS;
    sums[0] = scaled_lanes(vaddq_s32(sums[0], bias), multipliers, shifts);
    store_in_range(to, sums[0], range, 4);
    if (pixels == 1) continue;
    sums[1] = scaled_lanes(vaddq_s32(sums[1], bias), multipliers, shifts);
    store_in_range(to + step, sums[1], range, 4);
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

/* Writes the first `count` of four results from element `at` of the tile's y on. */
DSP_INLINE void finish_four(const IntegerLayer *layer, const Tile *tile, const int32_t *filter,
                            int32x4_t sums, int32_t patch_sum, int32_t at, int32_t count) {
  const uint32x4_t places = vmulq_n_u32(vidupq_n_u32(0, 1), FILTER_WORDS);
  const int32x4_t bias = gather_words(filter + FILTER_BIAS, places, count);
  const int32x4_t shifts = gather_words(filter + FILTER_SHIFTS, places, count);
  sums = vsubq_s32(sums, vmulq_n_s32(vshrq_n_s32(shifts, 16), patch_sum));
  if (layer->keeps_sums) {
    sums = vsubq_s32(sums, vmulq_n_s32(bias, tile->zero));
    vstrwq_p_s32((int32_t *)(void *)tile->y + at, sums, vctp32q((uint32_t)count));
  } else {
    const int32x4_t multipliers = gather_words(filter + FILTER_MULTIPLIER, places, count);
    sums = scaled_lanes(vaddq_s32(sums, bias), multipliers, shifts);
    store_in_range(tile->y + at, sums, layer->y_range, count);
  }
}

/* Any case, for the filters from `first` on. Of one pixel, both patches are the same. */
DSP_OUTLINE void apply_filters(const IntegerLayer *layer, const Tile *tile, int32_t pixels,
                               int32_t first) {
  const int32_t count = layer->window.filters, step = count * layer->window.groups;
  int32_t patch_sums[2] = {0, 0};
  for (int32_t pixel = 0; layer->weights_have_zero && pixel < pixels; pixel++) {
    patch_sums[pixel] = sum_of_patch(tile->patches[pixel], tile->terms);
  }
  int32x4_t sums[2] = {vdupq_n_s32(0), vdupq_n_s32(0)};
  for (int32_t i = first; i < count; i += 4) {
    const int32_t left = count - i, *filter = tile->filters + i * FILTER_WORDS;
    const int32_t *next = tile->weights + i / 2 * tile->pair_words;
    MULTIPLY_PAIR("e", 2, tile, next, sums);
    if (left > 2) MULTIPLY_PAIR("f", 2, tile, next + tile->pair_words, sums);
    finish_four(layer, tile, filter, sums[0], patch_sums[0], i, left);
    if (pixels == 2) finish_four(layer, tile, filter, sums[1], patch_sums[1], step + i, left);
  }
}

static void conv_cortex_m(const IntegerLayer *layer, const Band *band, const void *x,
                          const void *x_zero, const int32_t *weights, const int32_t *filters,
                          void *y, uint32_t *patches) {
  const Window *window = &layer->window;
  const int32_t total = pixels_in(window, band), width = layer->keeps_sums ? 4 : 1;
  const int32_t x_step = window->groups * window->channels;
  const int32_t y_step = window->groups * window->filters * width;
  const int32_t common =
      layer->weights_have_zero || layer->keeps_sums ? 0 : window->filters / 4 * 4;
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
      if (common) (second ? apply_fours_to_two : apply_fours_to_one)(layer, &tile);
      if (common < window->filters) apply_filters(layer, &tile, 1 + second, common);
    }
  }
}
