/* Nearest and linear resizing, of tensors as resize_job.h describes them. */
#include "kernels/common/epilogue.h"
#include "kernels/image/resize_job.h"

/* The inputs on both sides of a coordinate, and the weight of the second. */
typedef struct Neighbours {
  int64_t low, high;
  float weight;
} Neighbours;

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

/* For any dtype. */
static int resize_nearest(void *state, MsdCall *call) {
  return run_resize(call, resize_nearest_rows);
}

static int resize_linear_f32(void *state, MsdCall *call) {
  return run_resize(call, resize_linear_rows);
}

MSD_KERNELS(MSD_KERNEL(resize_nearest, NULL), MSD_KERNEL(resize_linear_f32, NULL))
