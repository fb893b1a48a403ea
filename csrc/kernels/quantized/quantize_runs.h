/* Quantises a run of floats, by a scale that is given or that follows from their range. */
#ifndef MSD_KERNELS_QUANTIZE_RUNS_H
#define MSD_KERNELS_QUANTIZE_RUNS_H

#include <math.h>

#include "kernels/quantized/integer.h"

/* A NaN becomes the lowest value. */
MSD_INLINE void quantize_lanes(const Quantizer *quantizer, const float *from, vf scale, uint8_t *to,
                               int count) {
  const vf steps = load_lanes(from, count) / scale;
  const vf ordered = vf_select(steps == steps, steps, quantizer->low);
  store_bytes(to, quantize_steps(quantizer, ordered), count);
}

static inline void quantize_run(const float *from, int64_t size, float scale, int32_t zero,
                                int32_t lowest, uint8_t *to) {
  const Quantizer quantizer = make_quantizer(zero, lowest, lowest + 255);
  int64_t i = 0;
  for (; i + 4 * LANES <= size; i += 4 * LANES) {
    vf steps[4];
    UNROLLED for (int v = 0; v < 4; v++) steps[v] = vf_load(from + i + v * LANES) / scale;
    *(vb *)(to + i) = quantize_four(&quantizer, steps);
  }
  for (; i < size; i += LANES) {
    quantize_lanes(&quantizer, from + i, vf_splat(scale), to + i, lanes_left(i, size));
  }
}

/* The range of the values and zero; NaNs are passed over. */
static inline void find_range(const float *x, int64_t size, float *least, float *most) {
  enum { CHAINS = 4 };
  vf low[CHAINS] = {{0}}, high[CHAINS] = {{0}};
  int64_t i = 0;
  for (; i + CHAINS * LANES <= size; i += CHAINS * LANES) {
    for (int chain = 0; chain < CHAINS; chain++) {
      const vf values = vf_load(x + i + chain * LANES);
      low[chain] = vf_select(values < low[chain], values, low[chain]);
      high[chain] = vf_select(values > high[chain], values, high[chain]);
    }
  }
  *least = *most = 0;
  for (int chain = 1; chain < CHAINS; chain++) {
    low[0] = vf_at_most(low[0], low[chain]);
    high[0] = vf_at_least(high[0], high[chain]);
  }
  for (int lane = 0; lane < LANES; lane++) {
    if (low[0][lane] < *least) *least = low[0][lane];
    if (high[0][lane] > *most) *most = high[0][lane];
  }
  for (; i < size; i++) {
    if (x[i] < *least) *least = x[i];
    if (x[i] > *most) *most = x[i];
  }
}

typedef struct DynamicSteps {
  float scale;
  int32_t zero;
} DynamicSteps;

/* As DynamicQuantizeLinear does, for uint8. */
static inline DynamicSteps choose_steps(const float *x, int64_t size) {
  float least, most;
  find_range(x, size, &least, &most);
  const float scale = most == least ? 1.0f : (most - least) / 255.0f;
  const float steps = -least / scale;
  return (DynamicSteps){scale, steps > 0 ? (int32_t)rintf(steps < 255 ? steps : 255) : 0};
}

#endif
