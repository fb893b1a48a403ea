/* A register tile of exact 8-bit products.
 *
 * Weights are int8 in panels of 16 filters: [panel][quad][16][4], a quad being four consecutive
 * terms of a sum. Weights that need 16 bits are [panel][quad][2][16][2] instead. Activations are
 * staged either as bytes, where the ISA can multiply bytes without saturating, or as words. */
#ifndef MSD_KERNELS_INTEGER_TILE_H
#define MSD_KERNELS_INTEGER_TILE_H

#include "kernels/integer.h"

#define PANEL_FILTERS 16
#define QUAD_BYTES (4 * PANEL_FILTERS)

#if defined(MSD_AVX512)
#define INTEGER_TILE_ROWS 8
#define INTEGER_TILE_VECTORS 2
#elif defined(MSD_AVX2)
#define INTEGER_TILE_ROWS 4
#define INTEGER_TILE_VECTORS 2
#elif defined(MSD_NEON)
#define INTEGER_TILE_ROWS 4
#define INTEGER_TILE_VECTORS 4
#else
#define INTEGER_TILE_ROWS 2
#define INTEGER_TILE_VECTORS 4
#endif
#define INTEGER_TILE_FILTERS (INTEGER_TILE_VECTORS * LANES)

/* Whether a tile of one vector will do. Where that is less than a panel, it saves too little. */
MSD_INLINE bool fits_one_vector(int64_t filters) {
  return LANES == PANEL_FILTERS && filters <= LANES;
}

/* Arm multiplies signed bytes by signed ones, and x86 unsigned by signed. */
#if defined(MSD_NEON)
#define STAGED_FLIP 0x80
#else
#define STAGED_FLIP 0
#endif

/* Whether activations are staged as bytes. x86 without VNNI adds two byte products in 16 bits,
 * which is exact only for `narrow` weights: those whose pairs sum to at most 128 in magnitude, as
 * 7-bit weights do. */
MSD_INLINE int multiplies_bytes(int narrow) {
#if defined(MSD_NEON) || (defined(MSD_AVX512) && defined(__AVX512VNNI__))
  return narrow || 1;
#elif defined(MSD_AVX512) || defined(MSD_AVX2)
  return narrow;
#else
  return narrow && 0;
#endif
}

/* In each lane, the sum of the products of two pairs of int16. */
MSD_INLINE vu dot_words(vi a, vi b) {
#if defined(MSD_AVX512)
  return (vu)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(MSD_AVX2)
  return (vu)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return (vu)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return (vu)(((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + (a >> 16) * (b >> 16));
#endif
}

/* sums + terms. GCC regroups a tile's additions and moves its sums about until they spill, unless
 * the instruction is spelled out. */
MSD_INLINE vu added(vu sums, vu terms) {
#if defined(MSD_AVX512) || defined(MSD_AVX2)
  __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(terms));
  return sums;
#else
  return sums + terms;
#endif
}

/* Adds, in each lane, the products of four staged bytes and four weights. */
MSD_INLINE vu add_byte_products(vu sums, vi staged, vi weights) {
#if defined(MSD_AVX512) && defined(__AVX512VNNI__)
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(staged), "v"(weights));
  return sums;
#elif defined(MSD_AVX512)
  const vi pairs = (vi)_mm512_maddubs_epi16((__m512i)staged, (__m512i)weights);
  return added(sums, dot_words(pairs, splat_i32(0x00010001)));
#elif defined(MSD_AVX2)
  const vi pairs = (vi)_mm256_maddubs_epi16((__m256i)staged, (__m256i)weights);
  return added(sums, dot_words(pairs, splat_i32(0x00010001)));
#elif defined(MSD_NEON) && defined(__ARM_FEATURE_DOTPROD)
  return (vu)vdotq_s32((int32x4_t)sums, (int8x16_t)staged, (int8x16_t)weights);
#elif defined(MSD_NEON)
  const int8x16_t a = (int8x16_t)staged, b = (int8x16_t)weights;
  const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
  return sums + (vu)vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(a, b)));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sums += (vu)(((staged >> shift) & 0xFF) * ((vi)((vu)weights << (24 - shift)) >> 24));
  }
  return sums;
#endif
}

/* Each lane's four weights as int16: the first two in `pairs[0]`, the others in `pairs[1]`. */
MSD_INLINE void widen_weights(vi weights, vi pairs[2]) {
#if defined(MSD_AVX512)
  const __m512i order = _mm512_set4_epi32(0x0F0D0E0C, 0x0B090A08, 0x07050604, 0x03010200);
  const __m512i crossed = _mm512_shuffle_epi8((__m512i)weights, order);
  pairs[0] = (vi)_mm512_maddubs_epi16(_mm512_set1_epi16(1), crossed);
  pairs[1] = (vi)_mm512_srai_epi16(crossed, 8);
#elif defined(MSD_AVX2)
  const __m128i order = _mm_set_epi32(0x0F0D0E0C, 0x0B090A08, 0x07050604, 0x03010200);
  const __m256i crossed = _mm256_shuffle_epi8((__m256i)weights, _mm256_set_m128i(order, order));
  pairs[0] = (vi)_mm256_maddubs_epi16(_mm256_set1_epi16(1), crossed);
  pairs[1] = (vi)_mm256_srai_epi16(crossed, 8);
#else
  typedef int16_t words __attribute__((vector_size(VECTOR_BYTES)));
  const vu even = (vu)((words)((vu)weights << 8) >> 8), odd = (vu)((words)weights >> 8);
  pairs[0] = (vi)((even & 0xFFFF) | (odd << 16));
  pairs[1] = (vi)((even >> 16) | (odd & 0xFFFF0000));
#endif
}

MSD_INLINE vi splat_four_bytes(const uint8_t *from) {
  int32_t bytes;
  memcpy(&bytes, from, sizeof bytes);
  return splat_i32(bytes);
}

/* The types of the staged activations and of the weights. */
typedef enum Factors { BYTES_BY_BYTES, WORDS_BY_BYTES, WORDS_BY_WORDS } Factors;

/* A compile-time constant wherever it is passed, so that the sums live in registers. */
typedef struct TileShape {
  int rows, vectors;
  Factors factors;
} TileShape;

typedef vu TileSums[INTEGER_TILE_ROWS][INTEGER_TILE_VECTORS];

MSD_INLINE int64_t quad_bytes(Factors factors) {
  return factors == WORDS_BY_WORDS ? 2 * QUAD_BYTES : QUAD_BYTES;
}

MSD_INLINE int64_t staged_quad_bytes(Factors factors) { return factors == BYTES_BY_BYTES ? 4 : 8; }

/* Vector number `vector` of a quad that goes on through the panels. */
MSD_INLINE vi load_quad_vector(const int8_t *quad, int64_t panel_bytes, int vector) {
  const int filter = vector * LANES;
  vi weights;
  memcpy(&weights, quad + filter / PANEL_FILTERS * panel_bytes + filter % PANEL_FILTERS * 4,
         sizeof weights);
  return weights;
}

/* Adds the products of one quad of weights and the terms that lie `at` bytes into each pixel. */
MSD_INLINE void add_quad(TileShape shape, TileSums sums, const uint8_t *const *pixels, int64_t at,
                         const int8_t *quad, int64_t panel_bytes) {
  const bool bytes = shape.factors == BYTES_BY_BYTES;
  const int halves = bytes ? 1 : 2;
  vi weights[INTEGER_TILE_VECTORS][2];
  UNROLLED for (int v = 0; v < shape.vectors; v++) {
    weights[v][0] = load_quad_vector(quad, panel_bytes, v);
    if (shape.factors == WORDS_BY_BYTES) widen_weights(weights[v][0], weights[v]);
    if (shape.factors == WORDS_BY_WORDS) {
      weights[v][1] = load_quad_vector(quad + QUAD_BYTES, panel_bytes, v);
    }
  }
  UNROLLED for (int half = 0; half < halves; half++) {
    UNROLLED for (int row = 0; row < shape.rows; row++) {
      const vi staged = splat_four_bytes(pixels[row] + at + 4 * half);
      UNROLLED for (int v = 0; v < shape.vectors; v++) {
        sums[row][v] = bytes ? add_byte_products(sums[row][v], staged, weights[v][0])
                             : added(sums[row][v], dot_words(staged, weights[v][half]));
      }
    }
  }
}

/* Adds a run of `quads` quads, from `at` bytes into each pixel on. */
MSD_INLINE void add_run(TileShape shape, TileSums sums, const uint8_t *const *pixels, int64_t at,
                        int64_t quads, const int8_t *weights, int64_t panel_bytes) {
  const int64_t step = staged_quad_bytes(shape.factors);
  for (const int64_t end = at + quads * step; at < end; at += step) {
    OPAQUE(at); /* one index for all rows, in place of a pointer each */
    add_quad(shape, sums, pixels, at, weights, panel_bytes);
    weights += quad_bytes(shape.factors);
  }
}

MSD_INLINE void copy_sums(TileShape shape, TileSums to, TileSums from) {
  UNROLLED for (int row = 0; row < shape.rows; row++) {
    UNROLLED for (int v = 0; v < shape.vectors; v++) to[row][v] = from[row][v];
  }
}

#endif
