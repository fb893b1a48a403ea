/* The widest float vector of the ISA being compiled for, on the compiler's vector types.
 * Intrinsics appear only for what those lack: fused multiply-add, masks and min/max. */
#ifndef MSD_SIMD_VECTOR_H
#define MSD_SIMD_VECTOR_H

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define MSD_AVX512 1
#define VECTOR_BYTES 64
#define VECTOR_REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__)
#define MSD_AVX2 1
#define VECTOR_BYTES 32
#define VECTOR_REGISTERS 16
#elif defined(__aarch64__)
#define MSD_NEON 1
#define VECTOR_BYTES 16
#define VECTOR_REGISTERS 32
#else
#define VECTOR_BYTES 16
#define VECTOR_REGISTERS 16
#endif

#if defined(MSD_AVX512) || defined(MSD_AVX2)
#include <immintrin.h>
#elif defined(MSD_NEON)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define LANES (VECTOR_BYTES / 4)
#define VECTOR_INLINE static inline __attribute__((always_inline))

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef float vf_unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef float aliasing_float __attribute__((may_alias));

VECTOR_INLINE vf vf_zero(void) { return (vf){0}; }

/* Subtracting zero is exact for every value, -0 included, so this compiles to a broadcast. */
VECTOR_INLINE vf vf_splat(float x) { return x - vf_zero(); }

VECTOR_INLINE vf vf_load(const float *from) { return *(const vf_unaligned *)from; }
VECTOR_INLINE void vf_store(float *to, vf x) { *(vf_unaligned *)to = x; }

/* All ones in the first `count` lanes. */
VECTOR_INLINE vi vi_first_lanes(int count) {
  static const int32_t lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  vi lanes;
  memcpy(&lanes, lane_numbers, sizeof lanes);
  return lanes < count;
}

/* The first `count` lanes (0 to LANES) from memory and zeros after; reads nothing beyond them. */
VECTOR_INLINE vf vf_load_partial(const float *from, int count) {
#if defined(MSD_AVX512)
  return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), from);
#elif defined(MSD_AVX2)
  return _mm256_maskload_ps(from, (__m256i)vi_first_lanes(count));
#else
  vf x = vf_zero();
  for (int lane = 0; lane < LANES; lane++) {
    if (lane < count) x[lane] = ((const aliasing_float *)from)[lane];
  }
  return x;
#endif
}

VECTOR_INLINE void vf_store_partial(float *to, vf x, int count) {
#if defined(MSD_AVX512)
  _mm512_mask_storeu_ps(to, (__mmask16)((1u << count) - 1), x);
#elif defined(MSD_AVX2)
  _mm256_maskstore_ps(to, (__m256i)vi_first_lanes(count), x);
#else
  for (int lane = 0; lane < LANES; lane++) {
    if (lane < count) ((aliasing_float *)to)[lane] = x[lane];
  }
#endif
}

/* a * b + c, rounded once where the ISA can. */
VECTOR_INLINE vf vf_fma(vf a, vf b, vf c) {
#if defined(MSD_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(MSD_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(MSD_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

/* `mask` is the result of a comparison. */
VECTOR_INLINE vf vf_select(vi mask, vf if_set, vf if_clear) {
  return (vf)((mask & (vi)if_set) | (~mask & (vi)if_clear));
}

/* `x` raised to `bound`, which must not be NaN. A NaN in `x` passes through. */
VECTOR_INLINE vf vf_at_least(vf x, vf bound) {
#if defined(MSD_AVX512)
  return _mm512_max_ps(bound, x);
#elif defined(MSD_AVX2)
  return _mm256_max_ps(bound, x);
#elif defined(MSD_NEON)
  return vmaxq_f32(bound, x);
#elif defined(__SSE2__)
  return _mm_max_ps(bound, x);
#else
  return vf_select(bound > x, bound, x);
#endif
}

/* `x` lowered to `bound`, which must not be NaN. A NaN in `x` passes through. */
VECTOR_INLINE vf vf_at_most(vf x, vf bound) {
#if defined(MSD_AVX512)
  return _mm512_min_ps(bound, x);
#elif defined(MSD_AVX2)
  return _mm256_min_ps(bound, x);
#elif defined(MSD_NEON)
  return vminq_f32(bound, x);
#elif defined(__SSE2__)
  return _mm_min_ps(bound, x);
#else
  return vf_select(bound < x, bound, x);
#endif
}

/* NumPy's maximum and minimum: NaN if either operand is. */
VECTOR_INLINE vf vf_max(vf a, vf b) { return vf_select((a > b) | (a != a), a, b); }
VECTOR_INLINE vf vf_min(vf a, vf b) { return vf_select((a < b) | (a != a), a, b); }

VECTOR_INLINE float vf_sum_lanes(vf x) {
#if defined(MSD_AVX512)
  return _mm512_reduce_add_ps(x);
#elif defined(MSD_AVX2)
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
#else
  return (x[0] + x[2]) + (x[1] + x[3]);
#endif
}

/* The largest lane, or NaN if any lane is. */
VECTOR_INLINE float vf_max_lanes(vf x) {
#if defined(MSD_AVX512)
  x = vf_max(x, _mm512_shuffle_f32x4(x, x, _MM_SHUFFLE(1, 0, 3, 2)));
  x = vf_max(x, _mm512_shuffle_f32x4(x, x, _MM_SHUFFLE(2, 3, 0, 1)));
#elif defined(MSD_AVX2)
  x = vf_max(x, _mm256_permute2f128_ps(x, x, 1));
#endif
  float best = x[0];
  for (int lane = 1; lane < 4; lane++) best = ((best > x[lane]) | (best != best)) ? best : x[lane];
  return best;
}

#endif
