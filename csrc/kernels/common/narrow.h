/* Loads elements of 8 or 16 bits, one to a lane of 32. */
#ifndef MSD_KERNELS_NARROW_H
#define MSD_KERNELS_NARROW_H

#include "kernels/common/common.h"
#include "simd/vector.h"

/* `count` unsigned bytes; reads nothing beyond them. */
MSD_INLINE vi load_bytes(const uint8_t *from, int count) {
#if defined(MSD_AVX512)
  return (vi)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((__mmask16)((1u << count) - 1), from));
#else
  vi lanes = {0};
  if (count == LANES) {
#if defined(MSD_AVX2)
    return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
    return (vi){from[0], from[1], from[2], from[3]};
#endif
  }
  for (int lane = 0; lane < count; lane++) lanes[lane] = from[lane];
  return lanes;
#endif
}

/* A whole vector of uint16. */
MSD_INLINE vu load_halfwords(const void *from) {
#if defined(MSD_AVX512)
  return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
#elif defined(MSD_AVX2)
  return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
#else
  uint16_t narrow __attribute__((vector_size(VECTOR_BYTES / 2)));
  memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, vu);
#endif
}

MSD_INLINE vf load_float16(const void *from) {
#if defined(MSD_AVX512)
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif defined(MSD_AVX2) && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif defined(MSD_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)from)));
#else
  const vu halves = load_halfwords(from), magnitude = halves & 0x7fff;
  const vu bias = ((vu)((vi)magnitude >= 0x7c00) & 112) + 112;
  const vf normal = (vf)((magnitude << 13) + (bias << 23));
  const vf subnormal = __builtin_convertvector((vi)magnitude, vf) * 0x1p-24f;
  return (vf)((vu)vf_select((vi)magnitude < 0x400, subnormal, normal) | (halves >> 15 << 31));
#endif
}

#endif
