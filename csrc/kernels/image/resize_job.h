/* Resizing the two middle axes of tensors (outer, H, W, inner), in jobs of rows and columns.
 * The input is dense. The output is too, but for gaps between its pixels.
 * ms_dispatch/operators/image/coordinates.py computes the same float32 coordinates, step for step.
 */
#ifndef MSD_KERNELS_RESIZE_JOB_H
#define MSD_KERNELS_RESIZE_JOB_H

#include "kernels/conv/conv_window.h"

typedef enum Coordinates {
  HALF_PIXEL,
  HALF_PIXEL_SYMMETRIC,
  PYTORCH_HALF_PIXEL,
  ALIGN_CORNERS,
  ASYMMETRIC,
  TF_HALF_PIXEL_FOR_NN,
} Coordinates;

typedef enum Rounding { ROUND_PREFER_FLOOR, ROUND_PREFER_CEIL, FLOOR, CEIL } Rounding;

/* A scale of 0 stands for the ratio of the sizes. */
enum {
  RESIZE_COORDINATES,
  RESIZE_ROUNDING,
  RESIZE_ROW_SCALE,
  RESIZE_COLUMN_SCALE,
  RESIZE_IS_CUBIC, /* this and the rest are read by resize_filtered alone */
  RESIZE_CUBIC_A,
  RESIZE_ANTIALIAS,
  RESIZE_EXCLUDE_OUTSIDE,
};

#define JOB_COLUMNS 256
#define JOB_ROWS 16

typedef struct ResizeAxis {
  int64_t inputs, outputs;
  float scale;
  float length; /* of the output, before it was rounded down */
} ResizeAxis;

typedef struct Resize {
  const MsdCall *call;
  const char *x;
  char *y;
  ResizeAxis rows, columns;
  Coordinates coordinates;
  Rounding rounding;
  int64_t pixel_bytes, output_step; /* the bytes from one output pixel to the next */
  int64_t all_rows, column_jobs;
} Resize;

MSD_INLINE float source_coordinate(const Resize *resize, const ResizeAxis *axis, int64_t output) {
  const float at = (float)output, inputs = (float)axis->inputs;
  if (axis->scale == 1.0f && axis->inputs == axis->outputs) return at;
  switch (resize->coordinates) {
    case HALF_PIXEL_SYMMETRIC: {
      const float shift = inputs / 2 * (1 - (float)axis->outputs / axis->length);
      return shift + (at + 0.5f) / axis->scale - 0.5f;
    }
    case PYTORCH_HALF_PIXEL:
      return axis->outputs > 1 ? (at + 0.5f) / axis->scale - 0.5f : 0.0f;
    case ALIGN_CORNERS:
      return axis->outputs > 1 ? at * (inputs - 1) / (float)(axis->outputs - 1) : 0.0f;
    case ASYMMETRIC:
      return at / axis->scale;
    case TF_HALF_PIXEL_FOR_NN:
      return (at + 0.5f) / axis->scale;
    default:
      return (at + 0.5f) / axis->scale - 0.5f;
  }
}

MSD_INLINE ResizeAxis read_resize_axis(const MsdCall *call, int32_t axis, int32_t param) {
  const int64_t inputs = call->inputs[0].shape[axis], outputs = call->outputs[0].shape[axis];
  const float scale = (float)real_param(call, param);
  if (scale == 0)
    return (ResizeAxis){inputs, outputs, (float)outputs / (float)inputs, (float)outputs};
  return (ResizeAxis){inputs, outputs, scale, scale * (float)inputs};
}

static int run_resize(MsdCall *call, MsdJob job) {
  const MsdTensor *y = &call->outputs[0];
  Resize resize = {
      .call = call,
      .x = call->inputs[0].data,
      .y = y->data,
      .rows = read_resize_axis(call, 1, RESIZE_ROW_SCALE),
      .columns = read_resize_axis(call, 2, RESIZE_COLUMN_SCALE),
      .coordinates = (Coordinates)call->params[RESIZE_COORDINATES],
      .rounding = (Rounding)call->params[RESIZE_ROUNDING],
      .pixel_bytes = y->shape[3] * item_size(y),
      .output_step = y->strides[2] * item_size(y),
      .all_rows = y->shape[0] * y->shape[1],
      .column_jobs = ceil_div(y->shape[2], JOB_COLUMNS),
  };
  const int64_t items = ceil_div(resize.all_rows, JOB_ROWS) * resize.column_jobs;
  for_each_item(call, items, 8 * element_count(y), job, &resize);
  return MSD_OK;
}

#endif
