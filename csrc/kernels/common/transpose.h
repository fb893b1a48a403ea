/* Transposes matrices of 4-byte elements, four whole vectors at a time. */
#ifndef MSD_KERNELS_TRANSPOSE_H
#define MSD_KERNELS_TRANSPOSE_H

#include "kernels/common/common.h"
#include "simd/vector.h"

#define QUADS (LANES / 4)
/* The rows that read whole cache lines, and the columns whose lines stay cached from band to band.
 */
#define TRANSPOSED_BAND 16
#define TRANSPOSED_SLAB 256

typedef float Quad __attribute__((vector_size(16), aligned(1), may_alias));
typedef float AnyVector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

/* A vector of quads that lie `step` bytes apart. The loads do half of the shuffling. */
MSD_INLINE vf load_quads(const char *from, int64_t step) {
#if defined(MSD_AVX512)
  __m512 x = _mm512_broadcast_f32x4(*(const Quad *)from);
  for (int i = 1; i < QUADS; i++) {
    x = _mm512_mask_broadcast_f32x4(x, (__mmask16)(0xF << 4 * i), *(const Quad *)(from + i * step));
  }
  return x;
#elif defined(MSD_AVX2)
  return _mm256_set_m128(*(const Quad *)(from + step), *(const Quad *)from);
#else
  return *(const Quad *)from;
#endif
}

/* Picks these lanes within every quad. Those of `b` are numbered from LANES. */
#define IN_QUAD(at, w, x, y, z) at + w, at + x, at + y, at + z
#if LANES == 16
#define IN_QUADS(...)                                                        \
  IN_QUAD(0, __VA_ARGS__), IN_QUAD(4, __VA_ARGS__), IN_QUAD(8, __VA_ARGS__), \
      IN_QUAD(12, __VA_ARGS__)
#elif LANES == 8
#define IN_QUADS(...) IN_QUAD(0, __VA_ARGS__), IN_QUAD(4, __VA_ARGS__)
#else
#define IN_QUADS(...) __VA_ARGS__
#endif
#if defined(__clang__)
#define SHUFFLE_QUADS(a, b, ...) __builtin_shufflevector(a, b, IN_QUADS(__VA_ARGS__))
#else
#define SHUFFLE_QUADS(a, b, ...) __builtin_shuffle(a, b, (vi){IN_QUADS(__VA_ARGS__)})
#endif

/* Reads LANES runs of four elements, and writes the first of each as one run, and so on. */
MSD_INLINE void transpose_quads(char *to, int64_t to_step, const char *from, int64_t from_step) {
  vf runs[4];
  for (int i = 0; i < 4; i++) runs[i] = load_quads(from + i * from_step, 4 * from_step);
  vf low[2], high[2];
  for (int i = 0; i < 2; i++) {
    low[i] = SHUFFLE_QUADS(runs[2 * i], runs[2 * i + 1], 0, LANES, 1, LANES + 1);
    high[i] = SHUFFLE_QUADS(runs[2 * i], runs[2 * i + 1], 2, LANES + 2, 3, LANES + 3);
  }
  for (int i = 0; i < 2; i++, to += 2 * to_step) {
    const vf *pairs = i ? high : low;
    *(AnyVector *)to = SHUFFLE_QUADS(pairs[0], pairs[1], 0, 1, LANES, LANES + 1);
    *(AnyVector *)(to + to_step) = SHUFFLE_QUADS(pairs[0], pairs[1], 2, 3, LANES + 2, LANES + 3);
  }
}

/* The same for four runs alone. */
MSD_INLINE void transpose_four(char *to, int64_t to_step, const char *from, int64_t from_step) {
  const Quad a = *(const Quad *)from, b = *(const Quad *)(from + from_step);
  const Quad c = *(const Quad *)(from + 2 * from_step), d = *(const Quad *)(from + 3 * from_step);
  const Quad ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  const Quad cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  *(Quad *)to = (Quad){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  *(Quad *)(to + to_step) = (Quad){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  *(Quad *)(to + 2 * to_step) = (Quad){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  *(Quad *)(to + 3 * to_step) = (Quad){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

/* The blocks of four rows and `width` columns, from row `top` and column `left` on, that make up
 * one band of one slab. */
MSD_INLINE void transpose_band(char *restrict to, int64_t to_step, const char *restrict from,
                               int64_t from_step, int64_t rows, int64_t columns, int64_t top,
                               int64_t left, int width) {
  const int64_t bottom = min_i64(top + TRANSPOSED_BAND, rows);
  for (const int64_t right = min_i64(left + TRANSPOSED_SLAB, columns); left < right;
       left += width) {
    const int64_t column = min_i64(left, columns - width);
    for (int64_t next = top; next < bottom; next += 4) {
      const int64_t row = min_i64(next, rows - 4);
      char *corner = to + row * to_step + column * 4;
      /* Stores to so many runs in turn would each wait for their cache lines. */
      for (int i = 0; i < 4 && width > 4; i++) __builtin_prefetch(corner + i * to_step + 128);
      if (width == LANES) {
        transpose_quads(corner, to_step, from + column * from_step + row * 4, from_step);
      } else {
        transpose_four(corner, to_step, from + column * from_step + row * 4, from_step);
      }
    }
  }
}

/* Writes `rows` runs of `columns` elements, from `columns` runs of `rows`. Steps count bytes.
 * There are at least four of each, as the last block overlaps the one before it. */
static inline void transpose_matrix(char *to, int64_t to_step, const char *from, int64_t from_step,
                                    int64_t rows, int64_t columns) {
  for (int64_t left = 0; left < columns; left += TRANSPOSED_SLAB) {
    for (int64_t top = 0; top < rows; top += TRANSPOSED_BAND) {
      if (columns >= LANES) {
        transpose_band(to, to_step, from, from_step, rows, columns, top, left, LANES);
      } else {
        transpose_band(to, to_step, from, from_step, rows, columns, top, left, 4);
      }
    }
  }
}

#endif
