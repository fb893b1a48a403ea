/* The dot product of two runs of float32. */
#ifndef MSD_EMBEDDED_DOT_F32_H
#define MSD_EMBEDDED_DOT_F32_H

#include <stdint.h>

/* Four sums at a time, so that no addition waits for the one before it. */
static inline float dot_f32(const float *a, const float *b, int32_t count) {
  float sums[4] = {0, 0, 0, 0};
  for (; count >= 4; count -= 4, a += 4, b += 4) {
    sums[0] += a[0] * b[0];
    sums[1] += a[1] * b[1];
    sums[2] += a[2] * b[2];
    sums[3] += a[3] * b[3];
  }
  for (; count; count--) sums[0] += *a++ * *b++;
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

#endif
