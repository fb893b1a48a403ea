/* What the 8-bit kernels share: bytes to and from vectors, rounding, and the rescaling of sums.
 *
 * One kernel serves int8 and uint8. Flipping the top bit of an int8 adds 128 to it, and a
 * quantised value counts only by its distance from a zero point, which is flipped with it. */
#ifndef MSD_KERNELS_INTEGER_H
#define MSD_KERNELS_INTEGER_H

#include "kernels/common/common.h"
#include "kernels/common/lanes.h"
#include "kernels/common/narrow.h"
#include "simd/vector.h"

MSD_INLINE vi splat_i32(int32_t x) { return x - (vi){0}; }
MSD_INLINE vf to_floats(vi x) { return __builtin_convertvector(x, vf); }

/* What to XOR a tensor's bytes with to make them unsigned. */
MSD_INLINE uint8_t sign_flip(const MsdTensor *tensor) {
  return tensor->dtype.code == MSD_INT ? 0x80 : 0;
}

/* The first element of an int8 or uint8 tensor, and 0 for none. */
MSD_INLINE int32_t first_byte(const MsdTensor *tensor) {
  if (!tensor) return 0;
  return sign_flip(tensor) ? *(const int8_t *)tensor->data : *(const uint8_t *)tensor->data;
}

/* Stores the low byte of each of the first `count` lanes. */
MSD_INLINE void store_bytes(uint8_t *to, vi lanes, int count) {
#if defined(MSD_AVX512)
  _mm_mask_storeu_epi8(to, (__mmask16)((1u << count) - 1), _mm512_cvtepi32_epi8((__m512i)lanes));
#else
#if defined(MSD_AVX2)
  if (count == LANES) {
    const __m256i low = (__m256i)(lanes & 0xFF);
    const __m128i words =
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packus_epi16(words, words));
    return;
  }
#endif
  for (int lane = 0; lane < LANES; lane++) {
    if (lane < count) to[lane] = (uint8_t)lanes[lane];
  }
#endif
}

/* Turns a number of steps into a quantised value. The bounds are steps from the zero point. */
typedef struct Quantizer {
  vf low, high;
  vi zero;
  int16_t lowest, above_lowest; /* the least result, and how far the zero point lies above it */
} Quantizer;

MSD_INLINE Quantizer make_quantizer(int32_t zero, double low, double high) {
  /* Results of float32 have bounds of any size, and no use for `lowest`. */
  const double least = low < high ? low : high;
  const int16_t lowest = (int16_t)(least > -256 && least < 256 ? __builtin_rint(least) : 0);
  return (Quantizer){vf_splat((float)(low - zero)), vf_splat((float)(high - zero)), splat_i32(zero),
                     lowest, (int16_t)(zero - lowest)};
}

/* Only the low byte of each lane counts. Adding 1.5 * 2^23 leaves a float's nearest integer, with
 * ties to even, in the low bits of the sum. */
MSD_INLINE vi quantize_steps(const Quantizer *quantizer, vf steps) {
  const vf bounded = vf_at_most(vf_at_least(steps, quantizer->low), quantizer->high);
  return (vi)(bounded + 12582912.0f) + quantizer->zero;
}

typedef uint8_t vb __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

#if defined(MSD_AVX2)
/* Two vectors as words above the least result, interleaved by halves as x86 packs them. */
MSD_INLINE __m256i quantize_to_words(const Quantizer *quantizer, vf first, vf second) {
  const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(vf_at_most(first, quantizer->high)),
                                           _mm256_cvtps_epi32(vf_at_most(second, quantizer->high)));
  return _mm256_adds_epi16(words, _mm256_set1_epi16(quantizer->above_lowest));
}

/* The results for four vectors: the first halves of all, and then their second halves. */
MSD_INLINE vb quantize_interleaved(const Quantizer *quantizer, const vf steps[4]) {
  const __m256i bytes = _mm256_packus_epi16(quantize_to_words(quantizer, steps[0], steps[1]),
                                            quantize_to_words(quantizer, steps[2], steps[3]));
  return (vb)bytes + (uint8_t)quantizer->lowest;
}
#endif

/* The results for four vectors, in order. A NaN becomes the least. */
MSD_INLINE vb quantize_four(const Quantizer *quantizer, const vf steps[4]) {
#if defined(MSD_AVX2)
  return (vb)_mm256_permutevar8x32_epi32((__m256i)quantize_interleaved(quantizer, steps),
                                         _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#else
  uint8_t bytes[VECTOR_BYTES];
  UNROLLED for (int i = 0; i < 4; i++) {
    const vf ordered = vf_select(steps[i] == steps[i], steps[i], quantizer->low);
    store_bytes(bytes + i * LANES, quantize_steps(quantizer, ordered), LANES);
  }
  return *(const vb *)bytes;
#endif
}

#endif
