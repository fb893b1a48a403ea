/* Conversions between float32 and 8 bits. */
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

MSD_INLINE int32_t zero_point_at(const MsdTensor *zeros, int64_t index) {
  if (!zeros) return 0;
  const uint8_t flip = sign_flip(zeros);
  return (((const uint8_t *)zeros->data)[index * zeros->strides[0]] ^ flip) - flip;
}

/* x and y are dense [outer, channel, inner]; the scales and optional zero points are [channel]. */
static inline int quantize_f32(void *state, MsdCall *call) {
  (void)state;
  const MsdTensor *x = &call->inputs[0], *scales = &call->inputs[1], *y = &call->outputs[0];
  const int64_t channels = x->shape[1], inner = x->shape[2];
  for (int64_t run = 0; run < x->shape[0] * channels; run++) {
    const int64_t channel = run % channels;
    quantize_run((const float *)x->data + run * inner, inner,
                 ((const float *)scales->data)[channel * scales->strides[0]],
                 zero_point_at(optional_input(call, 2), channel), -sign_flip(y),
                 (uint8_t *)y->data + run * inner);
  }
  return MSD_OK;
}

/* Takes the same arguments as quantize_f32. */
static inline int dequantize_f32(void *state, MsdCall *call) {
  (void)state;
  const MsdTensor *x = &call->inputs[0], *scales = &call->inputs[1];
  const int64_t channels = x->shape[1], inner = x->shape[2];
  const uint8_t flip = sign_flip(x);
  for (int64_t run = 0; run < x->shape[0] * channels; run++) {
    const int64_t channel = run % channels;
    const uint8_t *restrict from = (const uint8_t *)x->data + run * inner;
    float *restrict to = (float *)call->outputs[0].data + run * inner;
    const float scale = ((const float *)scales->data)[channel * scales->strides[0]];
    const int32_t zero = zero_point_at(optional_input(call, 2), channel) + flip;
    for (int64_t i = 0; i < inner; i++) to[i] = (float)((from[i] ^ flip) - zero) * scale;
  }
  return MSD_OK;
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

/* From a dense x: uint8 values, their scale and their zero point. */
static inline int dynamic_quantize_f32(void *state, MsdCall *call) {
  (void)state;
  const float *x = call->inputs[0].data;
  const int64_t size = element_count(&call->inputs[0]);
  float least, most;
  find_range(x, size, &least, &most);
  const float scale = most == least ? 1.0f : (most - least) / 255.0f;
  const float steps = -least / scale;
  const int32_t zero = steps > 0 ? (int32_t)rintf(steps < 255 ? steps : 255) : 0;
  quantize_run(x, size, scale, zero, 0, call->outputs[0].data);
  *(float *)call->outputs[1].data = scale;
  *(uint8_t *)call->outputs[2].data = (uint8_t)zero;
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(quantize_f32, NULL), MSD_KERNEL(dequantize_f32, NULL),
            MSD_KERNEL(dynamic_quantize_f32, NULL))
