/* Convolution of float32 images, with groups and an epilogue.
 *
 * Inputs: x (N, C, H, W) with any strides, the filters, and the epilogue's. The output and the
 * residual (N, M, H', W') have adjacent channels. Params: the window's, groups, the epilogue's. */
#include "kernels/conv_direct.h"

/* Each group's filters are packed as "filter_panels". */
static int conv_f32(void *state, MsdCall *call) { return convolve_directly(call, false); }

static int64_t conv_f32_workspace(void *state, const MsdCall *call) {
  return direct_workspace(call, false);
}

/* For groups of a few filters, packed as "nhwc". */
static int conv_dots_f32(void *state, MsdCall *call) { return convolve_directly(call, true); }

static int64_t conv_dots_f32_workspace(void *state, const MsdCall *call) {
  return direct_workspace(call, true);
}

MSD_KERNELS(MSD_KERNEL(conv_f32, conv_f32_workspace),
            MSD_KERNEL(conv_dots_f32, conv_dots_f32_workspace))
