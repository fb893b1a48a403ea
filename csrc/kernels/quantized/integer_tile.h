/* A register tile of exact 8-bit products.
 *
 * Weights are int8 in panels of 16 filters: [panel][quad][16][4], a quad being four consecutive
 * terms of a sum. Weights that need 16 bits are [panel][quad][2][16][2] instead. Activations are
 * staged either as bytes, where the ISA can multiply bytes without saturating, or as words. */
#ifndef MSD_KERNELS_INTEGER_TILE_H
#define MSD_KERNELS_INTEGER_TILE_H

#include "kernels/quantized/integer.h"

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

typedef int16_t vw __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));

/* Whether a tile of one vector will do. With narrow vectors, that saves too little. */
MSD_INLINE bool fits_one_vector(int64_t filters) { return LANES >= 8 && filters <= LANES; }

/* Arm multiplies signed bytes by signed ones, and x86 unsigned by signed. */
#if defined(MSD_NEON)
#define STAGED_FLIP 0x80
#else
#define STAGED_FLIP 0
#endif

/* The types of the staged activations and of the weights. With BYTES_BY_TWO_QUADS and
 * BYTES_BY_FOUR_QUADS, the products of that many are added in 16 bits before they are widened. */
typedef enum Factors {
  BYTES_BY_BYTES,
  BYTES_BY_TWO_QUADS,
  BYTES_BY_FOUR_QUADS,
  WORDS_BY_BYTES,
  WORDS_BY_WORDS
} Factors;

#if defined(MSD_AVX2) || (defined(MSD_AVX512) && !defined(__AVX512VNNI__))
#define SUMS_BYTE_PRODUCTS_IN_WORDS 1
#endif

/* How int8 weights are multiplied, given `narrow_quads` as
 * ms_dispatch/operators/quantized/_spills.py defines it: of how many quads in a row the products
 * can be added in 16 bits. */
MSD_INLINE Factors factors_for(int64_t narrow_quads) {
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  if (narrow_quads > 1) return narrow_quads == 2 ? BYTES_BY_TWO_QUADS : BYTES_BY_FOUR_QUADS;
  return narrow_quads ? BYTES_BY_BYTES : WORDS_BY_BYTES;
#elif defined(MSD_NEON) || defined(MSD_AVX512)
  (void)narrow_quads;
  return BYTES_BY_BYTES;
#else
  (void)narrow_quads;
  return WORDS_BY_BYTES;
#endif
}

MSD_INLINE bool stages_bytes(Factors factors) {
  return factors != WORDS_BY_BYTES && factors != WORDS_BY_WORDS;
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

#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
/* In each word, the saturated sum of the products of two staged bytes and two weights. */
MSD_INLINE vw dot_bytes(vi staged, vi weights) {
#if defined(MSD_AVX512)
  return (vw)_mm512_maddubs_epi16((__m512i)staged, (__m512i)weights);
#else
  return (vw)_mm256_maddubs_epi16((__m256i)staged, (__m256i)weights);
#endif
}

/* As `added`, for words. */
MSD_INLINE vw added_words(vw sums, vw terms) {
  __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(terms));
  return sums;
}

MSD_INLINE vu add_word_pairs(vu sums, vw words) {
  return added(sums, dot_words((vi)words, splat_i32(0x00010001)));
}
#endif

/* Adds, in each lane, the products of four staged bytes and four weights. */
MSD_INLINE vu add_byte_products(vu sums, vi staged, vi weights) {
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  return add_word_pairs(sums, dot_bytes(staged, weights));
#elif defined(MSD_AVX512)
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(staged), "v"(weights));
  return sums;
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
  const vu even = (vu)((vw)((vu)weights << 8) >> 8), odd = (vu)((vw)weights >> 8);
  pairs[0] = (vi)((even & 0xFFFF) | (odd << 16));
  pairs[1] = (vi)((even >> 16) | (odd & 0xFFFF0000));
#endif
}

MSD_INLINE vi splat_four_bytes(const uint8_t *from) {
  int32_t bytes;
  memcpy(&bytes, from, sizeof bytes);
  return splat_i32(bytes);
}

/* A compile-time constant wherever it is passed, so that the sums live in registers. */
typedef struct TileShape {
  int rows, vectors;
  Factors factors;
} TileShape;

typedef vu IntegerSums[INTEGER_TILE_ROWS][INTEGER_TILE_VECTORS];

MSD_INLINE int64_t quad_bytes(Factors factors) {
  return factors == WORDS_BY_WORDS ? 2 * QUAD_BYTES : QUAD_BYTES;
}

MSD_INLINE int64_t staged_quad_bytes(Factors factors) { return stages_bytes(factors) ? 4 : 8; }

/* Vector number `vector` of a quad that goes on through the panels. */
MSD_INLINE vi load_quad_vector(const int8_t *quad, int64_t panel_bytes, int vector) {
  const int filter = vector * LANES;
  vi weights;
  memcpy(&weights, quad + filter / PANEL_FILTERS * panel_bytes + filter % PANEL_FILTERS * 4,
         sizeof weights);
  return weights;
}

/* Adds the products of one quad of weights and the terms that lie `at` bytes into each pixel. */
MSD_INLINE void add_quad(TileShape shape, IntegerSums sums, const uint8_t *const *pixels,
                         int64_t at, const int8_t *quad, int64_t panel_bytes) {
  const bool bytes = stages_bytes(shape.factors);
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

#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
/* As two calls of `add_quad` would, in fewer steps. */
MSD_INLINE void add_two_quads(TileShape shape, IntegerSums sums, const uint8_t *const *pixels,
                              int64_t at, const int8_t *quad, int64_t panel_bytes) {
  vi weights[INTEGER_TILE_VECTORS][2];
  UNROLLED for (int v = 0; v < shape.vectors; v++) {
    weights[v][0] = load_quad_vector(quad, panel_bytes, v);
    weights[v][1] = load_quad_vector(quad + QUAD_BYTES, panel_bytes, v);
  }
  UNROLLED for (int row = 0; row < shape.rows; row++) {
    const vi first = splat_four_bytes(pixels[row] + at);
    const vi second = splat_four_bytes(pixels[row] + at + 4);
    UNROLLED for (int v = 0; v < shape.vectors; v++) {
      const vw words = dot_bytes(first, weights[v][0]) + dot_bytes(second, weights[v][1]);
      sums[row][v] = add_word_pairs(sums[row][v], words);
    }
  }
}

/* As four calls would. The words take the registers, so `sums` had better be in memory. */
MSD_INLINE void add_four_quads(TileShape shape, IntegerSums sums, const uint8_t *const *pixels,
                               int64_t at, const int8_t *quad, int64_t panel_bytes) {
  vw words[INTEGER_TILE_ROWS][INTEGER_TILE_VECTORS];
  UNROLLED for (int i = 0; i < 4; i++) {
    vi weights[INTEGER_TILE_VECTORS];
    UNROLLED for (int v = 0; v < shape.vectors; v++) {
      weights[v] = load_quad_vector(quad + i * QUAD_BYTES, panel_bytes, v);
    }
    UNROLLED for (int row = 0; row < shape.rows; row++) {
      const vi staged = splat_four_bytes(pixels[row] + at + 4 * i);
      UNROLLED for (int v = 0; v < shape.vectors; v++) {
        const vw products = dot_bytes(staged, weights[v]);
        words[row][v] = i ? added_words(words[row][v], products) : products;
      }
    }
  }
  UNROLLED for (int row = 0; row < shape.rows; row++) {
    UNROLLED for (int v = 0; v < shape.vectors; v++) {
      sums[row][v] += dot_words((vi)words[row][v], splat_i32(0x00010001));
    }
  }
}
#endif

MSD_INLINE int quads_at_once(Factors factors) {
  return factors == BYTES_BY_FOUR_QUADS ? 4 : factors == BYTES_BY_TWO_QUADS ? 2 : 1;
}

/* Adds as many quads as the factors take at once. */
MSD_INLINE void add_quads(TileShape shape, IntegerSums sums, const uint8_t *const *pixels,
                          int64_t at, const int8_t *quad, int64_t panel_bytes) {
  switch (shape.factors) {
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
    case BYTES_BY_FOUR_QUADS:
      add_four_quads(shape, sums, pixels, at, quad, panel_bytes);
      break;
    case BYTES_BY_TWO_QUADS:
      add_two_quads(shape, sums, pixels, at, quad, panel_bytes);
      break;
#endif
    default:
      add_quad(shape, sums, pixels, at, quad, panel_bytes);
  }
}

/* The panels of a tile's filters. */
typedef struct Panels {
  const int8_t *first;
  int64_t bytes; /* of each */
  int64_t lead;  /* the tile fetches what lies this many bytes beyond the weights that it reads */
} Panels;

/* Adds a run of `quads` quads, from `at` bytes into each pixel on, and moves the panels on. */
MSD_INLINE void add_run(TileShape shape, IntegerSums sums, const uint8_t *const *pixels, int64_t at,
                        int64_t quads, Panels *panels) {
  const int unroll = quads_at_once(shape.factors);
  const int fetched = shape.factors == WORDS_BY_WORDS ? 0 : unroll;
  const int64_t step = staged_quad_bytes(shape.factors);
  for (const int64_t end = at + quads * step; at < end; at += unroll * step) {
    OPAQUE(at); /* one index for all rows, in place of a pointer each */
    OPAQUE(panels->first);
    UNROLLED for (int i = 0; i < fetched; i++) {
      __builtin_prefetch(panels->first + panels->lead + i * QUAD_BYTES, 0, 2);
    }
    add_quads(shape, sums, pixels, at, panels->first, panels->bytes);
    panels->first += unroll * quad_bytes(shape.factors);
  }
}

MSD_INLINE void copy_sums(TileShape shape, IntegerSums to, IntegerSums from) {
  UNROLLED for (int row = 0; row < shape.rows; row++) {
    UNROLLED for (int v = 0; v < shape.vectors; v++) to[row][v] = from[row][v];
  }
}

#endif
