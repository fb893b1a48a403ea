/* Transposition of a square of doubles that is held in vectors, as in transpose.h. */
#ifndef MSD_SIMD_TRANSPOSE64_H
#define MSD_SIMD_TRANSPOSE64_H

#include "simd/math64.h"

VECTOR_INLINE void vd_zip(vd a, vd b, vd zipped[2]) {
#if DOUBLE_LANES == 8
  zipped[0] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
  zipped[1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
#elif DOUBLE_LANES == 4
  zipped[0] = __builtin_shufflevector(a, b, 0, 4, 1, 5);
  zipped[1] = __builtin_shufflevector(a, b, 2, 6, 3, 7);
#else
  zipped[0] = __builtin_shufflevector(a, b, 0, 2);
  zipped[1] = __builtin_shufflevector(a, b, 1, 3);
#endif
}

VECTOR_INLINE void vd_transpose(vd square[DOUBLE_LANES]) {
  enum { HALF = DOUBLE_LANES / 2 };
#pragma GCC unroll 4
  for (int round = 1; round < DOUBLE_LANES; round *= 2) {
    vd zipped[DOUBLE_LANES];
#pragma GCC unroll 4
    for (int i = 0; i < HALF; i++) vd_zip(square[i], square[i + HALF], zipped + 2 * i);
#pragma GCC unroll 8
    for (int i = 0; i < DOUBLE_LANES; i++) square[i] = zipped[i];
  }
}

#endif
