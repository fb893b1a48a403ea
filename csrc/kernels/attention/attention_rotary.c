/* Rotary position embeddings. */
#include "kernels/common/common.h"

/* The input and the output are [batch, positions, heads, width]. The caches are [rows, pairs] where
 * there are position numbers, and else [batch, positions, pairs]. All have contiguous rows. */
enum { ROTARY_INPUT, ROTARY_COSINES, ROTARY_SINES, ROTARY_POSITIONS };
enum { ROTARY_INTERLEAVED };

/* Pair i is the features `step * i` and `step * i + gap`. */
MSD_INLINE void rotate_pairs(float *restrict y, const float *x, const float *cosines,
                             const float *sines, int64_t pairs, int64_t step, int64_t gap) {
  for (int64_t i = 0; i < pairs; i++) {
    const float first = x[step * i], second = x[step * i + gap];
    y[step * i] = first * cosines[i] - second * sines[i];
    y[step * i + gap] = first * sines[i] + second * cosines[i];
  }
}

MSD_INLINE int64_t token_offset(const MsdTensor *tensor, int64_t batch, int64_t token) {
  return batch * tensor->strides[0] + token * tensor->strides[1];
}

MSD_INLINE int64_t position_of(const MsdTensor *positions, int64_t batch, int64_t token) {
  return ((const int64_t *)positions->data)[token_offset(positions, batch, token)];
}

MSD_INLINE const float *cache_row(const MsdCall *call, int32_t input, int64_t batch,
                                  int64_t token) {
  const MsdTensor *cache = &call->inputs[input],
                  *positions = optional_input(call, ROTARY_POSITIONS);
  if (!positions) return (const float *)cache->data + token_offset(cache, batch, token);
  return (const float *)cache->data + position_of(positions, batch, token) * cache->strides[0];
}

static void rotate_token(const MsdCall *call, int64_t batch, int64_t token) {
  const MsdTensor *input = &call->inputs[ROTARY_INPUT], *output = &call->outputs[0];
  const MsdTensor *cache = &call->inputs[ROTARY_COSINES];
  const int64_t pairs = cache->shape[cache->ndim - 1], width = input->shape[3];
  const float *cosines = cache_row(call, ROTARY_COSINES, batch, token);
  const float *sines = cache_row(call, ROTARY_SINES, batch, token);
  const float *x = (const float *)input->data + token_offset(input, batch, token);
  float *y = (float *)output->data + token_offset(output, batch, token);
  for (int64_t head = 0; head < input->shape[2]; head++) {
    if (call->params[ROTARY_INTERLEAVED]) {
      rotate_pairs(y, x, cosines, sines, pairs, 2, 1);
    } else {
      rotate_pairs(y, x, cosines, sines, pairs, 1, pairs);
    }
    for (int64_t i = 2 * pairs; i < width; i++) y[i] = x[i];
    x += input->strides[2];
    y += output->strides[2];
  }
}

static int rotary_f32(void *state, MsdCall *call) {
  const MsdTensor *positions = optional_input(call, ROTARY_POSITIONS);
  const int64_t *shape = call->inputs[ROTARY_INPUT].shape;
  for (int64_t batch = 0; batch < shape[0]; batch++) {
    for (int64_t token = 0; token < shape[1]; token++) {
      const int64_t position = positions ? position_of(positions, batch, token) : 0;
      if (position < 0 || position >= call->inputs[ROTARY_COSINES].shape[0]) {
        return fail(call, "a position lies outside the caches");
      }
      rotate_token(call, batch, token);
    }
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(rotary_f32, NULL))
