/* Convolution of float32 images as an implicit matrix product: output pixels are the rows, output
 * channels the columns, and the depth runs over the filter's taps and the input channels.
 *
 * Inputs: x (N, C, H, W) with any strides, each group's filters as "filter_panels", and the
 * epilogue's. The output and the residual (N, M, H', W') have adjacent channels.
 * Params: the window's, groups, the epilogue's. */
#include "kernels/conv/conv_direct.h"
#include "kernels/conv/shallow_gemm_loops.h"

static int conv_f32(void *state, MsdCall *call) { return convolve_directly(call); }

static int64_t conv_f32_workspace(void *state, const MsdCall *call) {
  return direct_workspace(call);
}

/* Whether any of `count` floats is NaN, or larger than `limit` in size. */
static bool run_exceeds(const float *x, int64_t count, float limit) {
  int exceeds = 0;
  for (int64_t at = 0; at < count; at++) exceeds |= !(fabsf(x[at]) <= limit);
  return exceeds;
}

/* The same for all of `x`, taken in runs that are as long as its strides allow. */
static bool images_exceed(const MsdTensor *x, float limit) {
  int64_t sizes[4], run = 1, runs = element_count(x);
  if (runs == 0) return false;
  const int64_t *strides = x->strides;
  memcpy(sizes, x->shape, sizeof sizes);
  for (int pass = 0; pass < 4; pass++) {
    for (int axis = 0; axis < 4; axis++) {
      if (strides[axis] != run) continue;
      run *= sizes[axis];
      sizes[axis] = 1;
    }
  }
  runs /= run;
  for (int64_t at = 0; at < runs; at++) {
    int64_t rest = at, offset = 0;
    for (int axis = 3; axis >= 0; axis--) offset += next_index(&rest, sizes[axis]) * strides[axis];
    if (run_exceeds((const float *)x->data + offset, run, limit)) return true;
  }
  return false;
}

enum { CONV_INPUT_LIMIT = CONV_EPILOGUE_PARAMS + EPILOGUE_PARAMS };

/* conv_f32 if an input is NaN or larger in size than one more param, and else nothing. It follows a
 * call whose filters are right only up to that limit, and writes over its output. */
static int conv_if_large_f32(void *state, MsdCall *call) {
  const float limit = (float)real_param(call, CONV_INPUT_LIMIT);
  return images_exceed(&call->inputs[CONV_X], limit) ? convolve_directly(call) : MSD_OK;
}

static int64_t conv_if_large_f32_workspace(void *state, const MsdCall *call) {
  return direct_workspace(call);
}

MSD_KERNELS(MSD_KERNEL(conv_f32, conv_f32_workspace),
            MSD_KERNEL(conv_if_large_f32, conv_if_large_f32_workspace))
