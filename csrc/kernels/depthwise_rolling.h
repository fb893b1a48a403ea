/* A 3x3 depthwise filter over an image that is already in the cache.
 *
 * One vector of channels keeps its nine weights in registers for a whole image. Along a row, each
 * column of inputs completes one output and goes into the sums of the next two. */
#ifndef MSD_KERNELS_DEPTHWISE_ROLLING_H
#define MSD_KERNELS_DEPTHWISE_ROLLING_H

#include <math.h>

#include "kernels/conv_window.h"
#include "kernels/gemm_tile.h"

typedef struct Rolling {
  Window window;
  Epilogue epilogue;
  const float *filters;
  int64_t channels;
} Rolling;

/* The three input rows under an output row. One in the padding stays at a vector of zeros. */
typedef struct RollingRows {
  const float *at[3];
  int64_t steps[3];
} RollingRows;

MSD_INLINE bool can_roll(const Window *window) {
  const Slide *rows = &window->rows, *columns = &window->columns;
  const bool is_plain = rows->kernel == 3 && columns->kernel == 3 && columns->dilation == 1;
  const int64_t beyond = footprint(columns, columns->outputs) - columns->pad - columns->inputs;
  return is_plain && columns->stride <= 2 && columns->inputs >= 2 && (uint64_t)columns->pad <= 1 &&
         beyond <= 1;
}

MSD_INLINE void next_column(RollingRows *rows, vf column[3], int lanes) {
  UNROLLED for (int i = 0; i < 3; i++) {
    column[i] = load_lanes(rows->at[i], lanes);
    rows->at[i] += rows->steps[i];
  }
}

MSD_INLINE vf add_column(vf sum, const vf column[3], const vf weights[3]) {
  UNROLLED for (int i = 0; i < 3; i++) sum = vf_fma(column[i], weights[i], sum);
  return sum;
}

/* `weights` are by column, then by row. `stride` is a compile-time constant. */
MSD_INLINE void roll_row(const Rolling *conv, RollingRows rows, const vf weights[3][3], vf bias,
                         float *out, int stride, int lanes) {
  const Slide *columns = &conv->window.columns;
  const int64_t out_stride = conv->window.y.column_stride;
  const bool clips = conv->epilogue.activation == ACTIVATION_CLIP;
  const vf low = vf_splat(clips ? conv->epilogue.alpha : -INFINITY);
  const vf high = vf_splat(clips ? conv->epilogue.beta : INFINITY);
  const bool ends_in_padding =
      footprint(columns, columns->outputs) - columns->pad > columns->inputs;
  vf column[3], begun = bias, nearly = bias;
  if (columns->pad == 0) {
    next_column(&rows, column, lanes);
    begun = add_column(bias, column, weights[0]);
  }
  if (stride == 1) {
    next_column(&rows, column, lanes);
    nearly = add_column(begun, column, weights[1]);
    begun = add_column(bias, column, weights[0]);
  }
  for (int64_t left = columns->outputs - ends_in_padding; left > 0; left--, out += out_stride) {
    if (stride == 2) {
      next_column(&rows, column, lanes);
      nearly = add_column(begun, column, weights[1]);
    }
    next_column(&rows, column, lanes);
    store_lanes(out, clip_vector(add_column(nearly, column, weights[2]), low, high), lanes);
    if (stride == 1) nearly = add_column(begun, column, weights[1]);
    begun = add_column(bias, column, weights[0]);
  }
  if (!ends_in_padding) return;
  if (stride == 2) {
    next_column(&rows, column, lanes);
    nearly = add_column(begun, column, weights[1]);
  }
  store_lanes(out, clip_vector(nearly, low, high), lanes);
}

MSD_INLINE void roll_image(const Rolling *conv, int64_t image, int64_t channel, int stride,
                           int lanes) {
  static const float zeros[LANES] = {0};
  const Window *window = &conv->window;
  const Epilogue *epilogue = &conv->epilogue;
  const vf scale = epilogue->scale ? load_lanes(epilogue->scale + channel, lanes) : vf_splat(1.0f);
  const vf bias = epilogue->bias ? load_lanes(epilogue->bias + channel, lanes) : vf_zero();
  const float *filter = conv->filters + channel / PANEL * 9 * PANEL + channel % PANEL;
  vf weights[3][3];
  UNROLLED for (int tap = 0; tap < 9; tap++) {
    weights[tap % 3][tap / 3] = vf_load(filter + tap * PANEL) * scale;
  }
  const float *x = pixel_at(&window->x, image, 0, 0) + channel;
  float *out = pixel_at(&window->y, image, 0, 0) + channel;
  for (int64_t row = 0; row < window->rows.outputs; row++, out += window->y.row_stride) {
    RollingRows rows;
    UNROLLED for (int i = 0; i < 3; i++) {
      const int64_t input = first_input(&window->rows, row) + i * window->rows.dilation;
      const bool is_inside = (uint64_t)input < (uint64_t)window->rows.inputs;
      rows.at[i] = is_inside ? x + input * window->x.row_stride : zeros;
      rows.steps[i] = is_inside ? window->x.column_stride : 0;
    }
    roll_row(conv, rows, weights, bias, out, stride, lanes);
  }
}

/* An item is the channels of one panel, so that no two threads write to one cache line. */
static void roll_panel(void *context, int64_t item, int32_t thread) {
  const Rolling local = *(const Rolling *)context, *conv = &local; /* stores cannot alias a copy */
  const int64_t first = next_index(&item, ceil_div(conv->channels, PANEL)) * PANEL;
  const int64_t end = min_i64(conv->channels, first + PANEL);
  for (int64_t channel = first; channel < end; channel += LANES) {
    const int lanes = (int)min_i64(LANES, end - channel);
    const bool is_whole = LANES < 16 && lanes == LANES; /* masks are free on AVX-512 alone */
    if (conv->window.columns.stride == 2) {
      roll_image(conv, item, channel, 2, lanes);
    } else if (is_whole) {
      roll_image(conv, item, channel, 1, LANES);
    } else {
      roll_image(conv, item, channel, 1, lanes);
    }
  }
}

#endif
