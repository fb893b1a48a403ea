/* Transposition of a square of floats that is held in vectors. */
#ifndef MSD_SIMD_TRANSPOSE_H
#define MSD_SIMD_TRANSPOSE_H

#include "simd/vector.h"

/* The lanes of the first halves of `a` and `b` in turn, and then those of their second halves. */
VECTOR_INLINE void vf_zip(vf a, vf b, vf zipped[2]) {
#if LANES == 16
  zipped[0] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  zipped[1] =
      __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
#elif LANES == 8
  zipped[0] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
  zipped[1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
#else
  zipped[0] = __builtin_shufflevector(a, b, 0, 4, 1, 5);
  zipped[1] = __builtin_shufflevector(a, b, 2, 6, 3, 7);
#endif
}

/* Interleaving the two halves log2(LANES) times transposes a square. */
VECTOR_INLINE void vf_transpose(vf square[LANES]) {
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    vf zipped[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) vf_zip(square[i], square[i + LANES / 2], zipped + 2 * i);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) square[i] = zipped[i];
  }
}

#endif
