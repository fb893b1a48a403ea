/* Clamps the bands of a convolution where that is quicker, and adds what they lost. */
#ifndef MSD_KERNELS_INTEGER_OUTLIERS_H
#define MSD_KERNELS_INTEGER_OUTLIERS_H

#include "kernels/quantized/integer_clamp.h"
#include "kernels/quantized/integer_strip.h"

/* The list of a band's outliers has room for a quarter of its quads. A bit a quad marks them. */
MSD_INLINE int64_t outlier_list_bytes(const IntegerConv *conv) { return conv->bands.bytes / 2; }

MSD_INLINE int64_t outlier_bytes(const IntegerConv *conv) {
  return round_up(outlier_list_bytes(conv) + conv->bands.bytes / 64 + 8, 64);
}

/* In order of their pixels. */
typedef struct Outliers {
  const Outlier *first, *end;
  int64_t to_clamped; /* from a staged byte to its clamped copy */
} Outliers;

#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)

#define MOST_SAMPLES 48

/* The share of the quads in `vectors` vectors that a clamp would cut, going by a sample. */
static inline float share_of_outliers(Clamp clamp, const uint8_t *terms, int64_t vectors) {
  const int64_t samples = min_i64(MOST_SAMPLES, ceil_div(vectors, 4));
  int cut = 0;
  for (int64_t i = 1; i <= samples; i++) {
    /* Multiples of the golden ratio favour no row and no channel. */
    const int64_t vector = (i * 40503 % 65536) * vectors / 65536;
    __m256i clamped;
    cut += __builtin_popcount(clamp_quads(clamp, terms + vector * CLAMPED_BYTES, &clamped));
  }
  return (float)cut / (float)(8 * samples);
}

/* About how many cycles a quad of one pixel takes for a tile of filters. */
MSD_INLINE float quad_cycles(int narrow_quads) {
  return narrow_quads == 0 ? 3.0f : narrow_quads == 1 ? 2.05f : narrow_quads == 2 ? 1.75f : 1.58f;
}

/* Whether a clamp of so many quads lines up with every run, and could repay its own pass. */
MSD_INLINE bool may_clamp(const IntegerConv *conv, const Band *band, int quads) {
  const int narrow_quads = (int)conv->call->params[INTEGER_NARROW_QUADS];
  const float tiles = (float)(band->end_tile - band->first_tile);
  return conv->call->inputs[INTEGER_X].shape[AXIS_CHANNEL] % (4 * quads) == 0 &&
         tiles * (quad_cycles(narrow_quads) - quad_cycles(quads)) > 1;
}

/* The clamp with which the band is quickest. */
static inline Clamp choose_clamp(const IntegerConv *conv, const Band *band, int64_t bytes) {
  const float tiles = (float)(band->end_tile - band->first_tile), outlier_cycles = 4 + 24 / tiles;
  /* Spills multiply the terms as they were staged, so both must be counted from the same floor. */
  const int zero = optional_input(conv->call, INTEGER_SPILLS) ? 0 : conv->zero;
  float least = quad_cycles((int)conv->call->params[INTEGER_NARROW_QUADS]);
  Clamp best = {0};
  for (int quads = 1; quads <= 4; quads *= 2) {
    if (!may_clamp(conv, band, quads)) continue;
    const Clamp clamp = clamp_below(zero, quads);
    const float share = share_of_outliers(clamp, band->staged, bytes / CLAMPED_BYTES);
    const float cycles = quad_cycles(quads) + share * outlier_cycles;
    if (cycles >= least) break;
    least = cycles;
    best = clamp;
  }
  return best;
}

static inline bool list_outliers(Runs runs, const Band *band, OutlierList *result) {
  OutlierList list = *result;
  for (int32_t pixel = 0; pixel < band->pixels; pixel++) {
    const int64_t window = band->windows[pixel] - list.staged;
    Outlier place = {.pixel = pixel};
    for (int64_t row = 0; row < runs.rows; row++) {
      for (int64_t column = 0; column < runs.columns; column++) {
        const int64_t at = window + row * runs.row_bytes + column * runs.column_bytes;
        if (!list_run(&list, (uint64_t)at, runs.quads, place)) return false;
        place.quad += (int32_t)runs.quads;
      }
    }
  }
  *result = list;
  return true;
}

/* Stages and indexes a band with a clamped copy, if that is worth it, and then changes `conv` to
 * match. The copy takes the room that words would have needed. Says whether the band is staged. */
static inline bool stage_clamped(IntegerConv *conv, const Band *band, Outliers *outliers) {
  const bool is_small = band->pixels <= INT32_MAX && conv->runs.panel_bytes <= INT32_MAX;
  const bool may_gain =
      may_clamp(conv, band, 1) || may_clamp(conv, band, 2) || may_clamp(conv, band, 4);
  if (band->pixels < 2 || !is_small || !may_gain) return false;
  IntegerConv narrow = *conv;
  use_factors(&narrow, BYTES_BY_BYTES);
  const int64_t bytes =
      stage_band(&narrow, band->x, band->first_row, band->rows, band->staged) - band->staged;
  const Clamp clamp = bytes < CLAMPED_BYTES ? (Clamp){0} : choose_clamp(conv, band, bytes);
  if (!clamp.quads && !conv->bytes) return false;
  index_band(&narrow, band);
  if (!clamp.quads) return true;

  uint8_t *clamped = band->staged + conv->bands.bytes / 2;
  uint8_t *marks = band->spare + outlier_list_bytes(conv);
  clamp_terms(clamp, band->staged, bytes, clamped, marks);
  OutlierList list = {
      (Outlier *)band->spare,          (Outlier *)marks, band->staged, clamped, marks,
      _mm_set1_epi8((char)clamp.floor)};
  if (!list_outliers(narrow.runs, band, &list)) return conv->bytes;
  *outliers = (Outliers){(const Outlier *)band->spare, list.next, clamped - band->staged};
  narrow.factors = factors_for(clamp.quads);
  narrow.zero -= clamp.floor;
  *conv = narrow;
  return true;
}

/* Adds the products of the outliers of the strip from pixel `first` on, and moves on past them. */
MSD_INLINE void add_outliers(Outliers *outliers, int64_t first, int vectors, Panels panels,
                             PixelSums *sums) {
  const Outlier *next = outliers->first, *const end = outliers->end;
  for (; next != end && next->pixel < first + STRIP_PIXELS; next++) {
    add_outlier(next, vectors, panels, sums[next->pixel - first]);
  }
  outliers->first = next;
}

#else

MSD_INLINE bool stage_clamped(IntegerConv *conv, const Band *band, Outliers *outliers) {
  (void)conv, (void)band, (void)outliers;
  return false;
}

MSD_INLINE void add_outliers(Outliers *outliers, int64_t first, int vectors, Panels panels,
                             PixelSums *sums) {
  (void)outliers, (void)first, (void)vectors, (void)panels, (void)sums;
}

#endif
#endif
