/* What the two methods of depthwise convolution are given. */
#ifndef MSD_KERNELS_DEPTHWISE_H
#define MSD_KERNELS_DEPTHWISE_H

#include "kernels/conv/conv_window.h"
#include "kernels/linalg/gemm_tile.h"

/* The rows of outputs whose sums the registers hold at once. */
#define DEPTHWISE_ROWS (VECTOR_REGISTERS / 16)

typedef struct Depthwise {
  Window window;
  Images residual;
  Epilogue epilogue;
  const float *filters;
  int64_t channels;
  bool streams_images; /* whether they lie beyond every cache, which makes fetching ahead pay */
} Depthwise;

/* Outputs of one image. */
typedef struct Region {
  int64_t image;
  Span rows, columns, channels;
} Region;

#endif
