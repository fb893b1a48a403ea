/* A 3x3 depthwise filter.
 *
 * One vector of channels keeps its nine weights in registers for a band of rows. Along a row, each
 * column of inputs completes one output and goes into the sums of the next two. */
#ifndef MSD_KERNELS_DEPTHWISE_ROLLING_H
#define MSD_KERNELS_DEPTHWISE_ROLLING_H

#include "kernels/depthwise.h"

/* All but `lanes` are compile-time constants. A masked load takes the turn of a multiply-add, so
 * `lanes` is one too where it is LANES. */
typedef struct RollKind {
  int stride, lanes;
  bool fetches; /* whether to fetch the same pixels of the next band */
} RollKind;

/* The three input rows under an output row. One in the padding stays at a vector of zeros. */
typedef struct RollingRows {
  const float *at[3];
  int64_t steps[3];
  float *out;
  int64_t inputs_ahead, outputs_ahead; /* from one band to the next */
} RollingRows;

MSD_INLINE bool can_roll(const Depthwise *conv) {
  const Slide *rows = &conv->window.rows, *columns = &conv->window.columns;
  const bool is_plain = rows->kernel == 3 && columns->kernel == 3 && columns->dilation == 1;
  const int64_t beyond = footprint(columns, columns->outputs) - columns->pad - columns->inputs;
  return is_plain && columns->stride <= 2 && columns->inputs >= 2 && (uint64_t)columns->pad <= 1 &&
         beyond <= 1 && !conv->residual.data;
}

MSD_INLINE void next_column(RollingRows *rows, vf column[3], RollKind kind) {
  UNROLLED for (int i = 0; i < 3; i++) {
    column[i] = load_lanes(rows->at[i], kind.lanes);
    if (kind.fetches && i > 2 - kind.stride)
      __builtin_prefetch(rows->at[i] + rows->inputs_ahead, 0, 2);
    rows->at[i] += rows->steps[i];
  }
}

MSD_INLINE vf add_column(vf sum, const vf column[3], const vf weights[3]) {
  UNROLLED for (int i = 0; i < 3; i++) sum = vf_fma(column[i], weights[i], sum);
  return sum;
}

/* `weights` are by column, then by row. */
MSD_INLINE void roll_row(const Depthwise *conv, RollingRows rows, const vf weights[3][3], vf bias,
                         RollKind kind) {
  const Slide *columns = &conv->window.columns;
  const bool clips = conv->epilogue.activation == ACTIVATION_CLIP;
  const vf low = vf_splat(clips ? conv->epilogue.alpha : -INFINITY);
  const vf high = vf_splat(clips ? conv->epilogue.beta : INFINITY);
  const bool ends_in_padding =
      footprint(columns, columns->outputs) - columns->pad > columns->inputs;
  vf column[3], begun = bias, nearly = bias;
  if (columns->pad == 0) {
    next_column(&rows, column, kind);
    begun = add_column(bias, column, weights[0]);
  }
  if (kind.stride == 1) {
    next_column(&rows, column, kind);
    nearly = add_column(begun, column, weights[1]);
    begun = add_column(bias, column, weights[0]);
  }
  for (int64_t left = columns->outputs - ends_in_padding; left > 0; left--) {
    if (kind.stride == 2) {
      next_column(&rows, column, kind);
      nearly = add_column(begun, column, weights[1]);
    }
    next_column(&rows, column, kind);
    store_lanes(rows.out, clip_vector(add_column(nearly, column, weights[2]), low, high),
                kind.lanes);
    if (kind.fetches) __builtin_prefetch(rows.out + rows.outputs_ahead, 0, 2);
    rows.out += conv->window.y.column_stride;
    if (kind.stride == 1) nearly = add_column(begun, column, weights[1]);
    begun = add_column(bias, column, weights[0]);
  }
  if (!ends_in_padding) return;
  if (kind.stride == 2) {
    next_column(&rows, column, kind);
    nearly = add_column(begun, column, weights[1]);
  }
  store_lanes(rows.out, clip_vector(nearly, low, high), kind.lanes);
}

MSD_INLINE void roll_vector(const Depthwise *conv, const Region *band, int64_t channel,
                            RollKind kind) {
  static const float zeros[LANES] = {0};
  const Window *window = &conv->window;
  const Epilogue *epilogue = &conv->epilogue;
  const vf scale =
      epilogue->scale ? load_lanes(epilogue->scale + channel, kind.lanes) : vf_splat(1.0f);
  const vf bias = epilogue->bias ? load_lanes(epilogue->bias + channel, kind.lanes) : vf_zero();
  const float *filter = conv->filters + channel / PANEL * 9 * PANEL + channel % PANEL;
  vf weights[3][3];
  UNROLLED for (int tap = 0; tap < 9; tap++) {
    weights[tap % 3][tap / 3] = vf_load(filter + tap * PANEL) * scale;
  }
  const float *x = pixel_at(&window->x, band->image, 0, 0) + channel;
  const int64_t end = band->rows.end, height = end - band->rows.begin;
  RollingRows rows = {.out = pixel_at(&window->y, band->image, band->rows.begin, 0) + channel,
                      .inputs_ahead = height * window->rows.stride * window->x.row_stride,
                      .outputs_ahead = height * window->y.row_stride};
  for (int64_t row = band->rows.begin; row < end; row++, rows.out += window->y.row_stride) {
    UNROLLED for (int i = 0; i < 3; i++) {
      const int64_t input = first_input(&window->rows, row) + i * window->rows.dilation;
      const bool is_inside = (uint64_t)input < (uint64_t)window->rows.inputs;
      rows.at[i] = is_inside ? x + input * window->x.row_stride : zeros;
      rows.steps[i] = is_inside ? window->x.column_stride : 0;
    }
    roll_row(conv, rows, weights, bias, kind);
  }
}

MSD_INLINE void roll_channels(const Depthwise *conv, const Region *band, int stride) {
  for (int64_t channel = band->channels.begin; channel < band->channels.end; channel += LANES) {
    const int lanes = lanes_left(channel, band->channels.end);
    if (conv->streams_images && channel % PANEL == 0) {
      roll_vector(conv, band, channel, (RollKind){stride, lanes, .fetches = true});
    } else if (lanes == LANES) {
      roll_vector(conv, band, channel, (RollKind){stride, LANES});
    } else {
      roll_vector(conv, band, channel, (RollKind){stride, lanes});
    }
  }
}

MSD_INLINE void activate_band(const Depthwise *conv, const Region *band) {
  const Images *y = &conv->window.y;
  const int64_t width = conv->window.columns.outputs;
  const bool joins_rows = y->row_stride == width * y->column_stride;
  const int64_t rows = joins_rows ? band->rows.end - band->rows.begin : 1;
  for (int64_t row = band->rows.begin; row < band->rows.end; row += rows) {
    activate_rows(&conv->epilogue, pixel_at(y, band->image, row, 0) + band->channels.begin,
                  y->column_stride, rows * width, band->channels.end - band->channels.begin);
  }
}

/* The band has all the columns. */
static void roll_band(const Depthwise *shared, const Region *band) {
  const Depthwise conv = *shared; /* stores cannot alias a copy */
  if (conv.window.columns.stride == 2) {
    roll_channels(&conv, band, 2);
  } else {
    roll_channels(&conv, band, 1);
  }
  if (needs_activation_pass(&conv.epilogue)) activate_band(shared, band);
}

/* The same in bands that are low enough for their inputs to stay cached from vector to vector. */
static void roll_region(const Depthwise *conv, const Region *region) {
  const int64_t fewest_pixels = 48;
  const int64_t rows = parts_of(fewest_pixels, conv->window.columns.outputs);
  Region band = *region;
  for (int64_t row = region->rows.begin; row < region->rows.end; row += rows) {
    band.rows = (Span){row, min_i64(region->rows.end, row + rows)};
    roll_band(conv, &band);
  }
}

#endif
