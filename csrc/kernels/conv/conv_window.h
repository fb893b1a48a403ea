/* A window that slides over a batch of images: what convolutions and pools have in common.
 * ms_dispatch/lowering/window.py is the Python side. */
#ifndef MSD_KERNELS_CONV_WINDOW_H
#define MSD_KERNELS_CONV_WINDOW_H

#include <stdbool.h>

#include "kernels/common/common.h"

/* The params of one axis. A kernel's params start with those of the rows, then of the columns. */
enum { SLIDE_KERNEL, SLIDE_STRIDE, SLIDE_DILATION, SLIDE_PAD, SLIDE_PARAMS };
enum { WINDOW_PARAMS = 2 * SLIDE_PARAMS };

/* The arguments of every convolution. Its epilogue's come last. */
enum { CONV_X, CONV_FILTERS, CONV_EPILOGUE_INPUTS };
enum { CONV_GROUPS = WINDOW_PARAMS, CONV_EPILOGUE_PARAMS };

/* Tap t of output o reads input o * stride - pad + t * dilation. `pad` may be negative. */
typedef struct WindowAxis {
  int64_t inputs, outputs, kernel, stride, dilation, pad;
} WindowAxis;

typedef struct Span {
  int64_t begin, end;
} Span;

/* A float32 tensor of shape N, C, H, W, with its strides by name. */
typedef struct Images {
  float *data;
  int64_t image_stride, channel_stride, row_stride, column_stride;
} Images;

/* Input 0 and output 0 of a call, and the window between them. */
typedef struct Window {
  Images x, y;
  WindowAxis rows, columns;
  int64_t batch;
} Window;

/* No data where `tensor` is NULL. */
MSD_INLINE Images read_images(const MsdTensor *tensor) {
  if (!tensor) return (Images){0};
  const int64_t *strides = tensor->strides;
  return (Images){tensor->data, strides[0], strides[1], strides[2], strides[3]};
}

MSD_INLINE WindowAxis read_window_axis(const MsdCall *call, int axis) {
  const int64_t *params = call->params + axis * SLIDE_PARAMS;
  return (WindowAxis){
      .inputs = call->inputs[0].shape[2 + axis],
      .outputs = call->outputs[0].shape[2 + axis],
      .kernel = params[SLIDE_KERNEL],
      .stride = params[SLIDE_STRIDE],
      .dilation = params[SLIDE_DILATION],
      .pad = params[SLIDE_PAD],
  };
}

MSD_INLINE Window read_window(const MsdCall *call) {
  return (Window){
      .x = read_images(&call->inputs[0]),
      .y = read_images(&call->outputs[0]),
      .rows = read_window_axis(call, 0),
      .columns = read_window_axis(call, 1),
      .batch = call->outputs[0].shape[0],
  };
}

MSD_INLINE int64_t pixel_offset(const Images *images, int64_t image, int64_t row, int64_t column) {
  return image * images->image_stride + row * images->row_stride + column * images->column_stride;
}

/* NULL where the images have no data. */
MSD_INLINE float *pixel_at(const Images *images, int64_t image, int64_t row, int64_t column) {
  return images->data ? images->data + pixel_offset(images, image, row, column) : NULL;
}

/* Asks for the memory a page further on. A stream of stores to main memory is half as fast without
 * this, and the processor's own prefetcher stops at the end of each page. */
MSD_INLINE void fetch_page_ahead(const void *at) {
  __builtin_prefetch((const char *)at + 4096, 0, 2);
}

MSD_INLINE int64_t first_input(const WindowAxis *slide, int64_t output) {
  return output * slide->stride - slide->pad;
}

/* How many inputs, padding included, that many neighbouring outputs read. */
MSD_INLINE int64_t footprint(const WindowAxis *slide, int64_t outputs) {
  return (outputs - 1) * slide->stride + (slide->kernel - 1) * slide->dilation + 1;
}

MSD_INLINE bool reads_padding(const WindowAxis *slide) {
  return slide->pad > 0 || footprint(slide, slide->outputs) - slide->pad > slide->inputs;
}

/* Takes the fastest-moving index, below `count`, off `*item`. */
MSD_INLINE int64_t next_index(int64_t *item, int64_t count) {
  if (count == 1) return 0;
  const int64_t rest = parts_of(*item + 1, count) - 1, index = *item - rest * count;
  *item = rest;
  return index;
}

/* The taps that fall inside the input, for a window that starts at `first`. */
MSD_INLINE Span taps_inside(const WindowAxis *slide, int64_t first) {
  const int64_t begin = parts_of(max_i64(0, -first), slide->dilation);
  const int64_t end = parts_of(max_i64(0, slide->inputs - first), slide->dilation);
  return (Span){begin, max_i64(begin, min_i64(end, slide->kernel))};
}

#endif
