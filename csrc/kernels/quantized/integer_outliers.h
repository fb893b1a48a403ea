/* Makes staged activations narrow, so that x86 without VNNI can multiply them as bytes, exactly.
 *
 * Its byte product adds two products in 16 bits. No int8 weights can overflow a word while the
 * activations that meet in it sum to at most 256. Most do, even those of two or four quads, as a
 * few outliers set their scale. So a band is counted from a floor a little below its zero point,
 * and clamped where it falls below that or breaks the bound. What was cut off is added afterwards.
 */
#ifndef MSD_KERNELS_INTEGER_OUTLIERS_H
#define MSD_KERNELS_INTEGER_OUTLIERS_H

#include "kernels/quantized/integer_strip.h"

/* What was cut off from a quad of one pixel's terms, or a part of that. */
typedef struct Outlier {
  uint8_t magnitudes[4]; /* up to 128 */
  int16_t sign[2];       /* 1 or -1, twice */
  int32_t quad, pixel;
} Outlier;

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

#define CLAMPED_BYTES 32
#define MOST_SAMPLES 48

typedef struct Clamp {
  int quads; /* whose products are added in words: 1, 2 or 4, and 0 for no clamp */
  uint8_t floor;
} Clamp;

/* Clamps eight quads, and gives a bit for each that lost something. */
MSD_INLINE uint8_t clamp_quads(Clamp clamp, const uint8_t *from, __m256i *clamped) {
  const __m256i terms = _mm256_loadu_si256((const __m256i *)from);
  const __m256i floor = _mm256_set1_epi8((char)clamp.floor);
  const __m256i raised = _mm256_subs_epu8(terms, floor);
  __m256i sums = _mm256_maddubs_epi16(raised, _mm256_set1_epi8(1));
  if (clamp.quads > 1) sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
  if (clamp.quads > 2) sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
  const __m256i fits = _mm256_cmpgt_epi16(_mm256_set1_epi16(257), sums);
  const __m256i share = _mm256_set1_epi8((char)(128 / clamp.quads));
  *clamped = _mm256_min_epu8(raised, _mm256_or_si256(fits, share));
  const __m256i is_whole = _mm256_cmpeq_epi32(_mm256_add_epi8(*clamped, floor), terms);
  return (uint8_t)~_mm256_movemask_ps(_mm256_castsi256_ps(is_whole));
}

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
    const Clamp clamp = {quads, (uint8_t)max_i64(0, zero - 76 / quads)};
    const float share = share_of_outliers(clamp, band->staged, bytes / CLAMPED_BYTES);
    const float cycles = quad_cycles(quads) + share * outlier_cycles;
    if (cycles >= least) break;
    least = cycles;
    best = clamp;
  }
  return best;
}

MSD_INLINE void clamp_terms(Clamp clamp, const uint8_t *from, int64_t bytes, uint8_t *to,
                            uint8_t *marks) {
  for (int64_t at = 0; at < bytes; at += CLAMPED_BYTES) {
    __m256i clamped;
    *marks++ = clamp_quads(clamp, from + at, &clamped);
    _mm256_storeu_si256((__m256i *)(to + at), clamped);
  }
}

MSD_INLINE __m128i load_quad(const uint8_t *from) {
  int32_t quad;
  memcpy(&quad, from, sizeof quad);
  return _mm_cvtsi32_si128(quad);
}

/* The list of outliers while it is being made. */
typedef struct OutlierList {
  Outlier *next, *limit;
  const uint8_t *staged, *clamped, *marks;
  __m128i floor; /* in each byte */
} OutlierList;

MSD_INLINE void append_outlier(OutlierList *list, Outlier place, uint32_t magnitudes,
                               bool is_added) {
  memcpy(place.magnitudes, &magnitudes, sizeof magnitudes);
  place.sign[0] = place.sign[1] = (int16_t)(2 * is_added - 1);
  *list->next++ = place;
}

/* Lists what the quad at byte `at` of the band lost, and says whether there was room. */
MSD_INLINE bool list_quad(OutlierList *list, uint64_t at, Outlier place) {
  if (list->limit - list->next < 4) return false;
  const __m128i whole = load_quad(list->staged + at);
  const __m128i kept = _mm_add_epi8(load_quad(list->clamped + at), list->floor);
  const uint32_t above = (uint32_t)_mm_cvtsi128_si32(_mm_subs_epu8(whole, kept));
  const uint32_t below = (uint32_t)_mm_cvtsi128_si32(_mm_subs_epu8(kept, whole));
  const uint32_t top_bits = 0x80808080, lost = above | below;
  if (__builtin_expect(!((above != 0) & (below != 0)) && !(lost & top_bits), 1)) {
    append_outlier(list, place, lost, above != 0);
    return true;
  }
  const uint32_t parts[4] = {above & top_bits, above & ~top_bits, below & top_bits,
                             below & ~top_bits};
  for (int i = 0; i < 4; i++) {
    if (parts[i]) append_outlier(list, place, parts[i], i < 2);
  }
  return true;
}

/* Lists those of the `quads` quads from byte `at` of the band on; `place` names the first of
 * them. Says whether there was room. */
MSD_INLINE bool list_run(OutlierList *list, uint64_t at, int64_t quads, Outlier place) {
  enum { AT_ONCE = 56 }; /* the bits that a load has left, however it must be shifted */
  for (int64_t first = 0; first < quads; first += AT_ONCE, at += 4 * AT_ONCE) {
    uint64_t marks;
    memcpy(&marks, list->marks + at / CLAMPED_BYTES, sizeof marks);
    marks = marks >> (at / 4 % 8) & ((UINT64_C(1) << min_i64(AT_ONCE, quads - first)) - 1);
    for (; marks; marks &= marks - 1) {
      const int quad = __builtin_ctzll(marks);
      const Outlier own = {.quad = place.quad + (int32_t)(first + quad), .pixel = place.pixel};
      if (!list_quad(list, at + 4 * quad, own)) return false;
    }
  }
  return true;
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
    const vi magnitudes = splat_four_bytes(next->magnitudes);
    const vi sign = splat_four_bytes((const uint8_t *)next->sign);
    const int8_t *quad = panels.first + (int64_t)next->quad * QUAD_BYTES;
    vu *own = sums[next->pixel - first];
    UNROLLED for (int v = 0; v < vectors; v++) {
      own[v] += dot_words((vi)dot_bytes(magnitudes, load_quad_vector(quad, panels.bytes, v)), sign);
    }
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
