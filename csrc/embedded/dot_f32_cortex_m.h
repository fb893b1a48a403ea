/* The dot product of two runs of float32, on Helium where the compiler has it. */
#ifndef MSD_EMBEDDED_DOT_F32_CORTEX_M_H
#define MSD_EMBEDDED_DOT_F32_CORTEX_M_H

#include "embedded/helium.h"

#if HAS_HELIUM_FLOAT
DSP_INLINE float sum_of_lanes(float32x4_t x) {
  x = vaddq_f32(x, vrev64q_f32(x));
  return vgetq_lane_f32(x, 0) + vgetq_lane_f32(x, 2);
}

static inline float dot_f32_cortex_m(const float *a, const float *b, int32_t count) {
  float32x4_t sums = vdupq_n_f32(0), p, q;
  if (count == 0) return 0;
  __asm__(HELIUM_LOOP(32, "%[count]",
                      "vldrw.32 %q[p], [%[a]], #16\n"
                      "vldrw.32 %q[q], [%[b]], #16\n"
                      "vfma.f32 %q[sums], %q[p], %q[q]\n")
          : [sums] "+&w"(sums), [p] "=&w"(p), [q] "=&w"(q), [a] "+&r"(a), [b] "+&r"(b)
          : [count] "r"(count)
          : "lr", "memory");
  return sum_of_lanes(sums);
}
#else
#include "embedded/dot_f32.h"
#define dot_f32_cortex_m dot_f32
#endif

#endif
