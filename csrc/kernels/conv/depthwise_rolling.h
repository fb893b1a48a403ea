/* A 3x3 depthwise filter.
 *
 * One vector of channels keeps its nine weights in registers for a band of rows. Along a row, each
 * column of inputs completes one output and goes into the sums of the next two. */
#ifndef MSD_KERNELS_DEPTHWISE_ROLLING_H
#define MSD_KERNELS_DEPTHWISE_ROLLING_H

#include "kernels/conv/depthwise.h"

/* A band has at least so many outputs, to repay loading the weights. */
#define ROLLED_BAND_PIXELS 48
#define ROLLED_BAND_FLOATS 2048

/* All but `lanes` are compile-time constants. A masked load takes the turn of a multiply-add, so
 * `lanes` is one too where it is LANES. Two `rows` take a stride and dilation of 1 down the image.
 */
typedef struct RollKind {
  int stride, lanes, rows;
  bool fetches; /* whether to fetch the same pixels of the next band */
} RollKind;

/* The input rows under the output rows. One in the padding stays at a vector of zeros. */
typedef struct RollingRows {
  const float *at[4];
  int64_t steps[4];
  float *out;
  int64_t inputs_ahead, outputs_ahead; /* from one band to the next */
} RollingRows;

typedef struct RollingFilter {
  vf weights[3][3]; /* by column, then by row */
  vf biases[2];     /* the same for each row */
  vf low, high;
} RollingFilter;

MSD_INLINE bool can_roll(const Depthwise *conv) {
  const WindowAxis *rows = &conv->window.rows, *columns = &conv->window.columns;
  const bool is_plain = rows->kernel == 3 && columns->kernel == 3 && columns->dilation == 1;
  const int64_t beyond = footprint(columns, columns->outputs) - columns->pad - columns->inputs;
  return is_plain && columns->stride <= 2 && columns->inputs >= 2 && (uint64_t)columns->pad <= 1 &&
         beyond <= 1 && !conv->residual.data;
}

MSD_INLINE void next_column(RollingRows *rows, vf *column, RollKind kind) {
  UNROLLED for (int i = 0; i < kind.rows + 2; i++) {
    column[i] = load_lanes(rows->at[i], kind.lanes);
    if (kind.fetches && i > 2 - kind.stride) {
      __builtin_prefetch(rows->at[i] + rows->inputs_ahead, 0, 2);
    }
    rows->at[i] += rows->steps[i];
  }
}

/* For each row, `to` gets `from` plus the column of inputs times a column of weights. */
MSD_INLINE void add_column(vf *to, const vf *from, const vf *column, const vf weights[3],
                           RollKind kind) {
  UNROLLED for (int row = 0; row < kind.rows; row++) {
    vf sum = from[row];
    UNROLLED for (int i = 0; i < 3; i++) sum = vf_fma(column[row + i], weights[i], sum);
    to[row] = sum;
  }
}

MSD_INLINE void store_column(RollingRows *rows, const vf *sums, const RollingFilter *filter,
                             const Images *y, RollKind kind) {
  UNROLLED for (int row = 0; row < kind.rows; row++) {
    const vf clipped = clip_vector(sums[row], filter->low, filter->high);
    store_lanes(rows->out + row * y->row_stride, clipped, kind.lanes);
  }
  if (kind.fetches) __builtin_prefetch(rows->out + rows->outputs_ahead, 0, 2);
  rows->out += y->column_stride;
}

MSD_INLINE void roll_rows(const Window *window, RollingRows rows, const RollingFilter *filter,
                          RollKind kind) {
  const WindowAxis *columns = &window->columns;
  const bool ends_in_padding =
      footprint(columns, columns->outputs) - columns->pad > columns->inputs;
  /* The sums of the outputs that have met one column of the filter, two, and all three. */
  vf column[4], begun[2] = {filter->biases[0], filter->biases[1]}, nearly[2], done[2];
  if (columns->pad == 0) {
    next_column(&rows, column, kind);
    add_column(begun, filter->biases, column, filter->weights[0], kind);
  }
  if (kind.stride == 1) {
    next_column(&rows, column, kind);
    add_column(nearly, begun, column, filter->weights[1], kind);
    add_column(begun, filter->biases, column, filter->weights[0], kind);
  }
  for (int64_t left = columns->outputs - ends_in_padding; left > 0; left--) {
    if (kind.stride == 2) {
      next_column(&rows, column, kind);
      add_column(nearly, begun, column, filter->weights[1], kind);
    }
    next_column(&rows, column, kind);
    add_column(done, nearly, column, filter->weights[2], kind);
    store_column(&rows, done, filter, &window->y, kind);
    if (kind.stride == 1) add_column(nearly, begun, column, filter->weights[1], kind);
    add_column(begun, filter->biases, column, filter->weights[0], kind);
  }
  if (!ends_in_padding) return;
  if (kind.stride == 2) {
    next_column(&rows, column, kind);
    add_column(nearly, begun, column, filter->weights[1], kind);
  }
  store_column(&rows, nearly, filter, &window->y, kind);
}

/* Rolls the band's rows from `row` on, `kind.rows` at a time. Gives the first that it left. */
MSD_INLINE int64_t roll_from(const Window *window, const Region *band, int64_t row, int64_t channel,
                             const RollingFilter *filter, RollKind kind) {
  static const float zeros[LANES] = {0};
  const float *x = pixel_at(&window->x, band->image, 0, 0) + channel;
  const int64_t end = band->rows.end, height = end - band->rows.begin;
  RollingRows rows = {.out = pixel_at(&window->y, band->image, row, 0) + channel,
                      .inputs_ahead = height * window->rows.stride * window->x.row_stride,
                      .outputs_ahead = height * window->y.row_stride};
  for (; row + kind.rows <= end; row += kind.rows, rows.out += kind.rows * window->y.row_stride) {
    UNROLLED for (int i = 0; i < kind.rows + 2; i++) {
      const int64_t input = first_input(&window->rows, row) + i * window->rows.dilation;
      const bool is_inside = (uint64_t)input < (uint64_t)window->rows.inputs;
      rows.at[i] = is_inside ? x + input * window->x.row_stride : zeros;
      rows.steps[i] = is_inside ? window->x.column_stride : 0;
    }
    roll_rows(window, rows, filter, kind);
  }
  return row;
}

MSD_INLINE void roll_vector(const Depthwise *conv, const Region *band, int64_t channel, int stride,
                            int lanes, bool fetches) {
  const Epilogue *epilogue = &conv->epilogue;
  const bool clips = epilogue->activation == ACTIVATION_CLIP;
  const vf scale = epilogue->scale ? load_lanes(epilogue->scale + channel, lanes) : vf_splat(1.0f);
  const vf bias = epilogue->bias ? load_lanes(epilogue->bias + channel, lanes) : vf_zero();
  const float *weights = conv->filters + channel / PANEL * 9 * PANEL + channel % PANEL;
  RollingFilter filter;
  UNROLLED for (int tap = 0; tap < 9; tap++) {
    filter.weights[tap % 3][tap / 3] = vf_load(weights + tap * PANEL) * scale;
  }
  filter.biases[0] = filter.biases[1] = bias;
  filter.low = vf_splat(clips ? epilogue->alpha : -INFINITY);
  filter.high = vf_splat(clips ? epilogue->beta : INFINITY);
  const Window *window = &conv->window;
  int64_t row = band->rows.begin;
  const bool has_pairs = DEPTHWISE_ROWS == 2 && stride == 1 && !fetches;
  if (has_pairs && window->rows.stride == 1 && window->rows.dilation == 1) {
    row = roll_from(window, band, row, channel, &filter, (RollKind){stride, lanes, .rows = 2});
  }
  roll_from(window, band, row, channel, &filter, (RollKind){stride, lanes, 1, fetches});
}

MSD_INLINE void roll_channels(const Depthwise *conv, const Region *band, int stride) {
  for (int64_t channel = band->channels.begin; channel < band->channels.end; channel += LANES) {
    const int lanes = lanes_left(channel, band->channels.end);
    if (conv->streams_images && channel % PANEL == 0) {
      roll_vector(conv, band, channel, stride, lanes, true);
    } else if (lanes == LANES) {
      roll_vector(conv, band, channel, stride, LANES, false);
    } else {
      roll_vector(conv, band, channel, stride, lanes, false);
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
  const int64_t pixels = max_i64(ROLLED_BAND_PIXELS, parts_of(ROLLED_BAND_FLOATS, conv->channels));
  const int64_t rows = round_up(parts_of(pixels, conv->window.columns.outputs), DEPTHWISE_ROWS);
  Region band = *region;
  for (int64_t row = region->rows.begin; row < region->rows.end; row += rows) {
    band.rows = (Span){row, min_i64(region->rows.end, row + rows)};
    roll_band(conv, &band);
  }
}

#endif
