/* Nearest, linear and filtered resizing of the two middle axes of tensors (outer, H, W, inner).
 * The input is dense. The output is too, but for gaps between its pixels.
 * ms_dispatch/operators/image/coordinates.py computes the same float32 coordinates, step for step.
 */
#include <math.h>

#include "kernels/common/epilogue.h"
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
  RESIZE_IS_CUBIC, /* this and the rest are read by resize_filtered_f32 alone */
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

/* The inputs on both sides of a coordinate, and the weight of the second. */
typedef struct Neighbours {
  int64_t low, high;
  float weight;
} Neighbours;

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

MSD_INLINE Neighbours neighbours_of(const Resize *resize, const ResizeAxis *axis, int64_t output) {
  const float at = source_coordinate(resize, axis, output);
  if (!(at > 0)) return (Neighbours){0, 0, 0.0f};
  const int64_t low = (int64_t)at, last = axis->inputs - 1;
  if (low >= last) return (Neighbours){last, last, 0.0f};
  const float weight = at - (float)low;
  return (Neighbours){low, low + (weight > 0), weight};
}

MSD_INLINE int64_t nearest_input(const Resize *resize, const ResizeAxis *axis, int64_t output) {
  const Neighbours sides = neighbours_of(resize, axis, output);
  switch (resize->rounding) {
    case FLOOR:
      return sides.low;
    case CEIL:
      return sides.high;
    case ROUND_PREFER_CEIL:
      return sides.weight >= 0.5f ? sides.high : sides.low;
    default:
      return sides.weight > 0.5f ? sides.high : sides.low;
  }
}

MSD_INLINE void copy_pixel(char *to, const char *from, int64_t bytes) {
  if (bytes < VECTOR_BYTES) {
    memcpy(to, from, bytes);
    return;
  }
  for (int64_t at = 0; at < bytes - VECTOR_BYTES; at += VECTOR_BYTES) {
    fetch_page_ahead(to + at);
    memcpy(to + at, from + at, VECTOR_BYTES);
  }
  fetch_page_ahead(to + bytes - 1);
  memcpy(to + bytes - VECTOR_BYTES, from + bytes - VECTOR_BYTES, VECTOR_BYTES);
}

MSD_INLINE void pick_pixels(char *to, int64_t step, const char *row, const int64_t *offsets,
                            int64_t count, int64_t bytes) {
  for (int64_t at = 0; at < count; at++) copy_pixel(to + at * step, row + offsets[at], bytes);
}

static void resize_nearest_rows(void *context, int64_t item, int32_t thread) {
  const Resize *resize = context;
  const int64_t bytes = resize->pixel_bytes, step = resize->output_step;
  const int64_t first = next_index(&item, resize->column_jobs) * JOB_COLUMNS;
  const int64_t count = min_i64(JOB_COLUMNS, resize->columns.outputs - first);
  int64_t offsets[JOB_COLUMNS];
  for (int64_t at = 0; at < count; at++) {
    offsets[at] = nearest_input(resize, &resize->columns, first + at) * bytes;
  }
  const int64_t row_bytes = resize->columns.outputs * step;
  const char *previous = NULL;
  for (int64_t row = item * JOB_ROWS; row < min_i64(resize->all_rows, (item + 1) * JOB_ROWS);
       row++) {
    int64_t image = row;
    const int64_t y =
        nearest_input(resize, &resize->rows, next_index(&image, resize->rows.outputs));
    const char *from =
        resize->x + (image * resize->rows.inputs + y) * resize->columns.inputs * bytes;
    char *to = resize->y + row * row_bytes + first * step;
    if (from == previous && bytes < VECTOR_BYTES && step == bytes) {
      memcpy(to, to - row_bytes, count * bytes);
    } else if (bytes == 4) {
      pick_pixels(to, step, from, offsets, count, 4);
    } else if (bytes == 1) {
      pick_pixels(to, step, from, offsets, count, 1);
    } else {
      pick_pixels(to, step, from, offsets, count, bytes);
    }
    previous = from;
  }
}

/* An output that falls on an input is that input, even an infinite one. */
#define BLEND(low, high, weight) \
  ((weight) > 0 ? (low) * (1.0f - (weight)) + (high) * (weight) : (low))

MSD_INLINE void blend_pixel(float *to, const float *above, const float *below, Neighbours across,
                            float down, int64_t channels) {
  if (channels == 1) {
    const float upper = BLEND(above[across.low], above[across.high], across.weight);
    *to = BLEND(upper, BLEND(below[across.low], below[across.high], across.weight), down);
    return;
  }
  for (int64_t at = 0; at < channels; at += LANES) {
    const int lanes = lanes_left(at, channels);
    const int64_t low = across.low * channels + at, high = across.high * channels + at;
    const vf upper =
        BLEND(load_lanes(above + low, lanes), load_lanes(above + high, lanes), across.weight);
    const vf lower =
        BLEND(load_lanes(below + low, lanes), load_lanes(below + high, lanes), across.weight);
    fetch_page_ahead(to + at);
    store_lanes(to + at, BLEND(upper, lower, down), lanes);
  }
}

static void resize_linear_rows(void *context, int64_t item, int32_t thread) {
  const Resize *resize = context;
  const int64_t channels = resize->pixel_bytes / sizeof(float);
  const int64_t step = resize->output_step / sizeof(float);
  const int64_t first = next_index(&item, resize->column_jobs) * JOB_COLUMNS;
  const int64_t count = min_i64(JOB_COLUMNS, resize->columns.outputs - first);
  Neighbours across[JOB_COLUMNS];
  for (int64_t at = 0; at < count; at++)
    across[at] = neighbours_of(resize, &resize->columns, first + at);
  const int64_t row_floats = resize->columns.inputs * channels;
  for (int64_t row = item * JOB_ROWS; row < min_i64(resize->all_rows, (item + 1) * JOB_ROWS);
       row++) {
    int64_t image = row;
    const Neighbours down =
        neighbours_of(resize, &resize->rows, next_index(&image, resize->rows.outputs));
    const float *x = (const float *)resize->x + image * resize->rows.inputs * row_floats;
    float *to = (float *)resize->y + (row * resize->columns.outputs + first) * step;
    for (int64_t at = 0; at < count; at++, to += step) {
      blend_pixel(to, x + down.low * row_floats, x + down.high * row_floats, across[at],
                  down.weight, channels);
    }
  }
}

/* The weights of the inputs round a coordinate: a triangle, or Keys' cubic of coefficient `a`. */
typedef struct Filter {
  int is_cubic, excludes_outside;
  float a;
  float width; /* above 1 where the filter is stretched against aliasing */
  int64_t inputs;
} Filter;

MSD_INLINE float filter_weight(const Filter *filter, int64_t input, float at) {
  if (filter->excludes_outside && (input < 0 || input >= filter->inputs)) return 0.0f;
  const float distance = fabsf((float)input - at) / filter->width, a = filter->a;
  if (distance >= (filter->is_cubic ? 2.0f : 1.0f)) return 0.0f;
  if (!filter->is_cubic) return 1 - distance;
  if (distance < 1) return (distance - 1) * (((a + 2) * distance - 1) * distance - 1);
  return a * (distance - 1) * (distance - 2) * (distance - 2);
}

MSD_INLINE void add_weighted(float *to, const float *from, float weight, int64_t channels) {
  if (channels == 1) {
    *to += weight * *from;
    return;
  }
  for (int64_t at = 0; at < channels; at += LANES) {
    const int lanes = lanes_left(at, channels);
    store_lanes(to + at, load_lanes(to + at, lanes) + weight * load_lanes(from + at, lanes), lanes);
  }
}

/* Filters along the columns alone. The rows of a job share the work of finding each weight. */
static void resize_filtered_rows(void *context, int64_t item, int32_t thread) {
  const Resize *resize = context;
  const ResizeAxis *axis = &resize->columns;
  const int64_t *params = resize->call->params;
  const Filter filter = {
      .is_cubic = params[RESIZE_IS_CUBIC] != 0,
      .excludes_outside = params[RESIZE_EXCLUDE_OUTSIDE] != 0,
      .a = (float)real_param(resize->call, RESIZE_CUBIC_A),
      .width = params[RESIZE_ANTIALIAS] && axis->scale < 1 ? 1 / axis->scale : 1.0f,
      .inputs = axis->inputs,
  };
  const int64_t channels = resize->pixel_bytes / sizeof(float);
  const int64_t step = resize->output_step / sizeof(float);
  const int64_t reach = (int64_t)ceilf((filter.is_cubic ? 2 : 1) * filter.width);
  const int64_t first = next_index(&item, resize->column_jobs) * JOB_COLUMNS;
  const int64_t top = item * JOB_ROWS, rows = min_i64(JOB_ROWS, resize->all_rows - top);
  const int64_t x_row = axis->inputs * channels, y_row = axis->outputs * step;
  for (int64_t output = first; output < min_i64(axis->outputs, first + JOB_COLUMNS); output++) {
    float at = source_coordinate(resize, axis, output);
    if (reach == 1) at = fminf(fmaxf(at, 0.0f), (float)(axis->inputs - 1));
    const int64_t low = (int64_t)floorf(at) + 1 - reach, end = low + 2 * reach;
    float total = 0, *to = (float *)resize->y + top * y_row + output * step;
    for (int64_t input = low; input < end; input++) total += filter_weight(&filter, input, at);
    for (int64_t row = 0; row < rows; row++) {
      if (channels == 1) {
        to[row * y_row] = 0;
      } else {
        memset(to + row * y_row, 0, (size_t)resize->pixel_bytes);
      }
    }
    for (int64_t input = low; input < end; input++) {
      const float weight = filter_weight(&filter, input, at) / total;
      const int64_t inside = input < 0 ? 0 : min_i64(input, axis->inputs - 1);
      const float *from = (const float *)resize->x + top * x_row + inside * channels;
      for (int64_t row = 0; row < rows && weight != 0; row++) {
        add_weighted(to + row * y_row, from + row * x_row, weight, channels);
      }
    }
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

/* For any dtype. */
static int resize_nearest(void *state, MsdCall *call) {
  return run_resize(call, resize_nearest_rows);
}

static int resize_linear_f32(void *state, MsdCall *call) {
  return run_resize(call, resize_linear_rows);
}

/* For an H of 1. */
static int resize_filtered_f32(void *state, MsdCall *call) {
  return run_resize(call, resize_filtered_rows);
}

MSD_KERNELS(MSD_KERNEL(resize_nearest, NULL), MSD_KERNEL(resize_linear_f32, NULL),
            MSD_KERNEL(resize_filtered_f32, NULL))
