/* Conversions between float32 and 8 bits. */
#include "kernels/quantized/quantize_runs.h"

MSD_INLINE int32_t zero_point_at(const MsdTensor *zeros, int64_t index) {
  if (!zeros) return 0;
  const uint8_t flip = sign_flip(zeros);
  return (((const uint8_t *)zeros->data)[index * zeros->strides[0]] ^ flip) - flip;
}

/* x and y are dense [outer, channel, inner]; the scales and optional zero points are [channel]. */
static inline int quantize_f32(void *state, MsdCall *call) {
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

/* From a dense x: uint8 values, their scale and their zero point. */
static inline int dynamic_quantize_f32(void *state, MsdCall *call) {
  const float *x = call->inputs[0].data;
  const int64_t size = element_count(&call->inputs[0]);
  const DynamicSteps steps = choose_steps(x, size);
  quantize_run(x, size, steps.scale, steps.zero, 0, call->outputs[0].data);
  *(float *)call->outputs[1].data = steps.scale;
  *(uint8_t *)call->outputs[2].data = (uint8_t)steps.zero;
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(quantize_f32, NULL), MSD_KERNEL(dequantize_f32, NULL),
            MSD_KERNEL(dynamic_quantize_f32, NULL))
