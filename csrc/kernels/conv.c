/* Convolution of float32 images as an implicit matrix product: output pixels are the rows, output
 * channels the columns, and the depth runs over the filter's taps and the input channels.
 *
 * Inputs: x (N, C, H, W) with any strides, each group's filters as "filter_panels", and the
 * epilogue's. The output and the residual (N, M, H', W') have adjacent channels.
 * Params: the window's, groups, the epilogue's. */
#include "kernels/conv_direct.h"
#include "kernels/conv_sweep_loops.h"

static int conv_f32(void *state, MsdCall *call) { return convolve_directly(call); }

static int64_t conv_f32_workspace(void *state, const MsdCall *call) {
  return direct_workspace(call);
}

MSD_KERNELS(MSD_KERNEL(conv_f32, conv_f32_workspace))
