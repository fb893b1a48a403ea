/* Rows of activations rounded to int8, with a scale for each block of the weights.
 *
 * Rows are staged in tiles. A tile of h rows has its terms, [depth / 16][h][16], and after them
 * its RunFactors, [run][h]. A run is the part of a block whose products are summed as integers. */
#ifndef MSD_KERNELS_PACKED_ROUNDING_H
#define MSD_KERNELS_PACKED_ROUNDING_H

#include <float.h>

#include "kernels/quantized/packed_matrix.h"

/* One scale serves no more activations than this. Their sums are then exact in float32. */
#define MAX_ROUNDED_BLOCK 256

typedef struct RunFactors {
  float scale;
  /* What a zero point of 1 adds to the scaled sum or, where all have the same, what that adds. */
  float offset;
} RunFactors;

MSD_INLINE int64_t staged_row_bytes(int64_t depth) {
  return depth + depth / DEPTH_UNIT * (int64_t)sizeof(RunFactors);
}

/* The longest of 32 and 16 that a block is a multiple of. */
MSD_INLINE int64_t short_run(int64_t block) { return block % 32 ? 16 : 32; }

MSD_INLINE int64_t rounded_block(int64_t block) {
  return block <= MAX_ROUNDED_BLOCK ? block : short_run(block);
}

/* The largest magnitude, or NaN. Magnitudes are ordered as their bits are. */
MSD_INLINE float largest_magnitude(const float *x, int64_t count) {
#if defined(MSD_AVX2) || defined(MSD_AVX512)
  const __m256i mask = _mm256_set1_epi32(INT32_MAX);
  __m256i wide = _mm256_setzero_si256();
  for (int64_t k = 0; k < count; k += DEPTH_UNIT) {
    const __m256i low = _mm256_and_si256(_mm256_loadu_si256((const __m256i *)(x + k)), mask);
    const __m256i high = _mm256_and_si256(_mm256_loadu_si256((const __m256i *)(x + k + 8)), mask);
    wide = _mm256_max_epi32(wide, _mm256_max_epi32(low, high));
  }
  __m128i most = _mm_max_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, _MM_SHUFFLE(1, 0, 3, 2)));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, _MM_SHUFFLE(2, 3, 0, 1)));
  return _mm_cvtss_f32(_mm_castsi128_ps(most));
#else
  int32_t most = 0;
  for (int64_t k = 0; k < count; k++) {
    const int32_t magnitude = (int32_t)(bits_of_float(x[k]) & INT32_MAX);
    most = magnitude > most ? magnitude : most;
  }
  return float_of_bits((uint32_t)most);
#endif
}

/* Stores 16 activations as terms, and gives their sum. A word's low nibbles hold its even codes,
 * so for nibbles the even terms of each eight come first. */
MSD_INLINE int32_t round_sixteen(const float *x, float factor, bool for_nibbles, int8_t *to) {
#if defined(MSD_AVX2) || defined(MSD_AVX512)
  const __m256 factors = _mm256_set1_ps(factor);
  const __m256i words =
      _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x), factors)),
                         _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + 8), factors)));
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  const __m128i order = for_nibbles
                            ? _mm_setr_epi8(0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15)
                            : _mm_setr_epi8(0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
  _mm_storeu_si128((__m128i *)to, _mm_shuffle_epi8(bytes, order));
  const __m128i sums = _mm_sad_epu8(_mm_xor_si128(bytes, _mm_set1_epi8(-128)), _mm_setzero_si128());
  return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_unpackhi_epi64(sums, sums))) - 128 * DEPTH_UNIT;
#else
  typedef int8_t Terms __attribute__((vector_size(DEPTH_UNIT)));
  int8_t rounded[DEPTH_UNIT];
  int32_t sum = 0;
  for (int k = 0; k < DEPTH_UNIT; k++) {
    /* As in `quantize_steps`. */
    rounded[k] = (int8_t)bits_of_float(x[k] * factor + 12582912.0f);
    sum += rounded[k];
  }
  Terms terms;
  memcpy(&terms, rounded, sizeof terms);
  if (for_nibbles) {
    terms = (Terms){terms[0], terms[2],  terms[4],  terms[6],  terms[1],  terms[3],
                    terms[5], terms[7],  terms[8],  terms[10], terms[12], terms[14],
                    terms[9], terms[11], terms[13], terms[15]};
  }
  memcpy(to, &terms, sizeof terms);
  return sum;
#endif
}

/* Stages `x` as row number `row` of a tile of `height` rows. The offsets are those of `zero`. */
static inline void round_row(const PackedMatrix *w, int64_t run, float zero,
                             const float *restrict x, int8_t *restrict tile, int row, int height) {
  const int64_t depth = w->depth, block = rounded_block(w->block);
  const bool for_nibbles = w->codes.element == ELEMENT_NIBBLE;
  RunFactors *factors = (RunFactors *)(tile + height * depth) + row;
  int8_t *terms = tile + row * DEPTH_UNIT;
  for (int64_t k = 0; k < depth;) {
    const int64_t end = min_i64(depth, k + block);
    const float largest = largest_magnitude(x + k, end - k);
    const float scale = largest * (1.0f / 127);
    const float factor = largest > 128 / FLT_MAX ? 127.0f / largest : 0.0f;
    for (; k < end; factors += height) {
      int32_t sum = 0;
      for (const int64_t stop = min_i64(end, k + run); k < stop; k += DEPTH_UNIT) {
        sum += round_sixteen(x + k, factor, for_nibbles, terms);
        terms += height * DEPTH_UNIT;
      }
      *factors = (RunFactors){scale, -zero * (float)sum * scale};
    }
  }
}

#endif
