/* The AVX-512 instructions that the kernels use, in plain C after Intel's manual. Included before
 * a kernel's source, it makes a build for AVX2 take the paths for AVX-512. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __AVX512F__ 1
#define __AVX512BW__ 1
#define __AVX512DQ__ 1
#define __AVX512VL__ 1
#ifdef MODEL_VNNI
#define __AVX512VNNI__ 1
#endif

#define MODEL static __attribute__((noinline, unused))
#define EACH(count) for (int i = 0; i < (count); i++)
#define IS_SET(mask, lane) ((mask) >> (lane) & 1)

typedef int8_t ModelBytes __attribute__((vector_size(64)));
typedef int16_t ModelWords __attribute__((vector_size(64)));
typedef int32_t ModelInts __attribute__((vector_size(64)));

/* Defines model_NAME, whose result `y` has that value in each lane `i`. */
#define LANEWISE(Result, Lanes, name, parameters, value) \
  MODEL Result model_##name parameters {                 \
    Lanes y;                                             \
    EACH((int)(sizeof y / sizeof y[0])) y[i] = value;    \
    return (Result)y;                                    \
  }
#define FLOATS(...) LANEWISE(__m512, __m512, __VA_ARGS__)
#define DOUBLES(...) LANEWISE(__m512d, __m512d, __VA_ARGS__)
#define INTS(...) LANEWISE(__m512i, ModelInts, __VA_ARGS__)
#define WORDS(...) LANEWISE(__m512i, ModelWords, __VA_ARGS__)
#define BYTES(...) LANEWISE(__m512i, ModelBytes, __VA_ARGS__)

/* Likewise, for a result with a bit for each lane. */
#define MASK(Result, name, parameters, holds)          \
  MODEL Result model_##name parameters {               \
    Result y = 0;                                      \
    EACH(8 * (int)sizeof y) y |= (Result)(holds) << i; \
    return y;                                          \
  }

#define INT(x, lane) ((ModelInts)(x))[lane]
#define WORD(x, lane) ((ModelWords)(x))[lane]
#define BYTE(x, lane) ((ModelBytes)(x))[lane]
#define BYTE_PRODUCT(a, b, lane) ((uint8_t)BYTE(a, lane) * BYTE(b, lane))

static inline float model_float_at(const void *from, int lane) {
  float x;
  memcpy(&x, (const char *)from + 4 * lane, sizeof x);
  return x;
}

static inline int model_compare(float a, float b, int predicate) {
  if (predicate == _CMP_NLT_UQ) return !(a < b);
  if (predicate == _CMP_GT_OQ) return a > b;
  __builtin_trap();
}

static inline float model_scale(float x, float power) {
  return power != power ? power : ldexpf(x, (int)fmaxf(-400, fminf(400, floorf(power))));
}

/* The high half of `control` counts the bits of the fraction that are taken away too. */
static inline float model_remainder(float x, int control) {
  if (isinf(x)) return 0;
  if (control & 6) __builtin_trap();
  const double scaled = ldexp(x, control >> 4);
  return (float)(x - ldexp(control & 1 ? floor(scaled) : rint(scaled), -(control >> 4)));
}

/* The lesser magnitude, which passes over a quiet NaN. */
static inline float model_range(float a, float b, int control) {
  if (control != 0xA) __builtin_trap();
  return fminf(fabsf(a), fabsf(b));
}

static inline int model_saturate(int x) { return x > 32767 ? 32767 : x < -32768 ? -32768 : x; }

FLOATS(maskz_loadu_ps, (__mmask16 k, const void *p), IS_SET(k, i) ? model_float_at(p, i) : 0)
FLOATS(broadcast_f32x4, (__m128 a), a[i % 4])
FLOATS(broadcast_f32x8, (__m256 a), a[i % 8])
FLOATS(mask_broadcast_f32x4, (__m512 old, __mmask16 k, __m128 a), IS_SET(k, i) ? a[i % 4] : old[i])
FLOATS(mask_mov_ps, (__m512 old, __mmask16 k, __m512 a), IS_SET(k, i) ? a[i] : old[i])
FLOATS(mask_sub_ps, (__m512 old, __mmask16 k, __m512 a, __m512 b),
       IS_SET(k, i) ? a[i] - b[i] : old[i])
FLOATS(mask3_fmadd_ps, (__m512 a, __m512 b, __m512 c, __mmask16 k),
       IS_SET(k, i) ? fmaf(a[i], b[i], c[i]) : c[i])
FLOATS(fmadd_ps, (__m512 a, __m512 b, __m512 c), fmaf(a[i], b[i], c[i]))
FLOATS(max_ps, (__m512 a, __m512 b), a[i] > b[i] ? a[i] : b[i])
FLOATS(min_ps, (__m512 a, __m512 b), a[i] < b[i] ? a[i] : b[i])
FLOATS(scalef_ps, (__m512 a, __m512 b), model_scale(a[i], b[i]))
FLOATS(maskz_scalef_ps, (__mmask16 k, __m512 a, __m512 b),
       IS_SET(k, i) ? model_scale(a[i], b[i]) : 0)
FLOATS(reduce_ps, (__m512 a, int control), model_remainder(a[i], control))
FLOATS(range_ps, (__m512 a, __m512 b, int control), model_range(a[i], b[i], control))
FLOATS(cvtph_ps, (__m256i a), _cvtsh_ss(((__v16hu)a)[i]))
FLOATS(permutexvar_ps, (__m512i index, __m512 a), a[INT(index, i) & 15])
FLOATS(permutex2var_ps, (__m512 a, __m512i index, __m512 b),
       (INT(index, i) & 16 ? b : a)[INT(index, i) & 15])
FLOATS(shuffle_f32x4, (__m512 a, __m512 b, int order),
       (i < 8 ? a : b)[(order >> i / 4 * 2 & 3) * 4 + i % 4])
LANEWISE(__m256, __m256, extractf32x8_ps, (__m512 a, int half), a[8 * half + i])

DOUBLES(fmadd_pd, (__m512d a, __m512d b, __m512d c), fma(a[i], b[i], c[i]))
DOUBLES(max_pd, (__m512d a, __m512d b), a[i] > b[i] ? a[i] : b[i])
DOUBLES(min_pd, (__m512d a, __m512d b), a[i] < b[i] ? a[i] : b[i])

INTS(set4_epi32, (int d, int c, int b, int a), ((int[]){a, b, c, d})[i % 4])
INTS(cvtepu8_epi32, (__m128i a), ((__v16qu)a)[i])
INTS(cvtepu16_epi32, (__m256i a), ((__v16hu)a)[i])
INTS(max_epi32, (__m512i a, __m512i b), INT(a, i) > INT(b, i) ? INT(a, i) : INT(b, i))
INTS(madd_epi16, (__m512i a, __m512i b),
     (int64_t)WORD(a, 2 * i) * WORD(b, 2 * i) + WORD(a, 2 * i + 1) * WORD(b, 2 * i + 1))
INTS(dpbusd_epi32, (__m512i sums, __m512i a, __m512i b),
     (int64_t)INT(sums, i) + BYTE_PRODUCT(a, b, 4 * i) + BYTE_PRODUCT(a, b, 4 * i + 1) +
         BYTE_PRODUCT(a, b, 4 * i + 2) + BYTE_PRODUCT(a, b, 4 * i + 3))

WORDS(maddubs_epi16, (__m512i a, __m512i b),
      model_saturate(BYTE_PRODUCT(a, b, 2 * i) + BYTE_PRODUCT(a, b, 2 * i + 1)))

BYTES(abs_epi8, (__m512i a), BYTE(a, i) < 0 ? -BYTE(a, i) : BYTE(a, i))
BYTES(mask_sub_epi8, (__m512i old, __mmask64 k, __m512i a, __m512i b),
      IS_SET(k, i) ? BYTE(a, i) - BYTE(b, i) : BYTE(old, i))
BYTES(shuffle_epi8, (__m512i a, __m512i index),
      BYTE(index, i) < 0 ? 0 : BYTE(a, i / 16 * 16 + (BYTE(index, i) & 15)))
LANEWISE(__m128i, __v16qu, cvtepi32_epi8, (__m512i a), INT(a, i))
LANEWISE(__m128i, __v16qu, maskz_loadu_epi8, (__mmask16 k, const uint8_t *p),
         IS_SET(k, i) ? p[i] : 0)

MASK(__mmask16, cmp_ps_mask, (__m512 a, __m512 b, int how), model_compare(a[i], b[i], how))
MASK(__mmask16, cmpgt_epi32_mask, (__m512i a, __m512i b), INT(a, i) > INT(b, i))
MASK(__mmask8, movepi64_mask, (__m512i a), a[i] < 0)
MASK(__mmask16, movepi32_mask, (__m512i a), INT(a, i) < 0)
MASK(__mmask64, movepi8_mask, (__m512i a), BYTE(a, i) < 0)

MODEL void model_store(void *to, __mmask16 k, const void *lanes, int bytes) {
  EACH(16) {
    if (IS_SET(k, i)) memcpy((char *)to + i * bytes, (const char *)lanes + i * bytes, bytes);
  }
}

/* Defines model_NAME, which folds the upper half of the lanes `a` into the lower half `b`. */
#define FOLD(Result, Lanes, name, value)        \
  MODEL Result model_##name(Lanes x) {          \
    for (int half = 8; half; half /= 2) {       \
      EACH(half) {                              \
        const Result a = x[half + i], b = x[i]; \
        x[i] = value;                           \
      }                                         \
    }                                           \
    return x[0];                                \
  }

FOLD(float, __m512, reduce_add_ps, a + b)
FOLD(float, __m512, reduce_max_ps, a > b ? a : b)
FOLD(int32_t, ModelInts, reduce_max_ints, a > b ? a : b)

#define model_reduce_max_epi32(a) model_reduce_max_ints((ModelInts)(a))
#define model_mask_storeu_ps(to, k, a) model_store(to, k, (__m512[]){a}, 4)
#define model_mask_storeu_epi8(to, k, a) model_store(to, k, (__m128i[]){a}, 1)
#define model_castps512_ps256(a) model_extractf32x8_ps(a, 0)
#define model_setzero_si512() ((__m512i){0})
#define model_set1_epi16(x) ((__m512i)((ModelWords){0} + (int16_t)(x)))
#define model_set1_epi32(x) ((__m512i)((ModelInts){0} + (int32_t)(x)))
#define model_srai_epi16(a, bits) ((__m512i)((ModelWords)(a) >> (bits)))

/* The instructions that the kernels spell out. */
#define MODEL_ASM(sums, value) (sums) = (__typeof__(sums))(value)
#define model_vpaddd(sums, a) MODEL_ASM(sums, (__v16su)(sums) + (__v16su)(a))
#define model_vpaddw(sums, a) MODEL_ASM(sums, (__v32hu)(sums) + (__v32hu)(a))
#define model_vpdpbusd(sums, a, b) \
  MODEL_ASM(sums, model_dpbusd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b)))
#define model_vfmadd231ps(sum, a, b) MODEL_ASM(sum, model_fmadd_ps(a, b, sum))
