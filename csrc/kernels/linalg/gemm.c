/* Batched float32 matrix products with an epilogue. */
#define DEFINES_SHARED_FUNCTIONS 1

#include "kernels/linalg/gemm_batch.h"

static int gemm_f32(void *state, MsdCall *call) { return multiply_batch(call); }

static int64_t gemm_f32_workspace(void *state, const MsdCall *call) {
  if (has_packed_weights(call)) return 0;
  const MsdTensor *left = &call->inputs[GEMM_LEFT];
  const int64_t floats = product_scratch_floats(left->shape[left->ndim - 1]);
  return call->threads->count * floats * (int64_t)sizeof(float);
}

MSD_KERNELS(MSD_KERNEL(gemm_f32, gemm_f32_workspace))
