/* The dot product of two runs of float32. */
#ifndef MSD_EMBEDDED_DOT_F32_H
#define MSD_EMBEDDED_DOT_F32_H

#include <stdint.h>

/* Four sums at a time, so that no addition waits for the one before it. */
static inline float dot_f32(const float *a, const float *b, int32_t count) {
  float sums[4] = {0, 0, 0, 0};
  for (int32_t quad = 0; quad < count / 4; quad++, a += 4, b += 4) {
    sums[0] += a[0] * b[0];
    sums[1] += a[1] * b[1];
    sums[2] += a[2] * b[2];
    sums[3] += a[3] * b[3];
  }
  for (int32_t i = 0; i < count % 4; i++) sums[0] += a[i] * b[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

#endif
