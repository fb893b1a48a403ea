/* Makes staged activations narrow, so that x86 without VNNI can multiply them as bytes, exactly.
 *
 * Its byte product adds two products in 16 bits. No int8 weights can overflow a word while the
 * activations that meet in it sum to at most 256. Most do, even those of two or four quads, as a
 * few outliers set their scale. So they are counted from a floor a little below their zero point,
 * and clamped where they fall below that or break the bound. What was cut off is added afterwards.
 */
#ifndef MSD_KERNELS_INTEGER_CLAMP_H
#define MSD_KERNELS_INTEGER_CLAMP_H

#include "kernels/quantized/integer_tile.h"

#define CLAMPED_BYTES 32

/* What was cut off from a quad of one pixel's terms, or a part of that. */
typedef struct Outlier {
  uint8_t magnitudes[4]; /* up to 128 */
  int16_t sign[2];       /* 1 or -1, twice */
  int32_t quad, pixel;
} Outlier;

#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)

typedef struct Clamp {
  int quads; /* whose products are added in words: 1, 2 or 4, and 0 for no clamp */
  uint8_t floor;
} Clamp;

MSD_INLINE Clamp clamp_below(int zero, int quads) {
  return (Clamp){quads, (uint8_t)max_i64(0, zero - 76 / quads)};
}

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

/* Lists what the quad at byte `at` of the terms lost, and says whether there was room. */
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

/* Lists those of the `quads` quads from byte `at` of the terms on; `place` names the first of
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

MSD_INLINE void add_outlier(const Outlier *outlier, int vectors, Panels panels, vu *sums) {
  const vi magnitudes = splat_four_bytes(outlier->magnitudes);
  const vi sign = splat_four_bytes((const uint8_t *)outlier->sign);
  const int8_t *quad = panels.first + (int64_t)outlier->quad * QUAD_BYTES;
  UNROLLED for (int v = 0; v < vectors; v++) {
    sums[v] += dot_words((vi)dot_bytes(magnitudes, load_quad_vector(quad, panels.bytes, v)), sign);
  }
}

#endif
#endif
