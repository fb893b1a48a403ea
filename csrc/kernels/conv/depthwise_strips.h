/* Any depthwise filter. A vector holds channels, and a tile is a strip of neighbouring pixels in
 * one or two rows. For the usual filter widths and strides each input is loaded once, and serves
 * every pixel that reads it. */
#ifndef MSD_KERNELS_DEPTHWISE_STRIPS_H
#define MSD_KERNELS_DEPTHWISE_STRIPS_H

#include "kernels/conv/depthwise.h"

#define STRIP 8           /* the pixels in a row of a tile */
#define STRIP_FLOATS 5000 /* the inputs under one row of a strip, kept in L1 for the next row */
#define WIDEST_SLIDING_FILTER 7

typedef vf StripSums[STRIP];

/* All are compile-time constants. A `width` of 0 stands for any filter. An interior strip is whole,
 * and reads no side padding. Masked loads take the turns of multiply-adds, so only a strip of the
 * last few channels has them. */
typedef struct StripKind {
  int width, stride;
  bool is_interior, is_masked;
} StripKind;

/* One vector of channels in a row of the input. Bit i of `inside` says whether column i exists. */
typedef struct InputRow {
  const float *x;
  int64_t stride;
  uint32_t inside;
  int lanes;
} InputRow;

MSD_INLINE void load_filter_row(vf *weights, const float *filter, StripKind kind) {
  UNROLLED for (int tap = 0; tap < kind.width; tap++) weights[tap] = vf_load(filter + tap * PANEL);
}

/* Adds a row of inputs to `count` rows of sums, each of which has its own row of the filter. */
MSD_INLINE void slide_filter_rows(StripSums *sums, int count, const float *filter, InputRow row,
                                  StripKind kind) {
  vf weights[2][WIDEST_SLIDING_FILTER];
  UNROLLED for (int i = 0; i < count; i++) {
    load_filter_row(weights[i], filter - i * kind.width * PANEL, kind);
  }
  /* Four columns are addressed from one pointer, which saves most of the additions. */
  int64_t offsets[4] = {0, row.stride, 2 * row.stride, 3 * row.stride};
  UNROLLED for (int i = 1; i < 4; i++) OPAQUE(offsets[i]);
  UNROLLED for (int column = 0; column < (STRIP - 1) * kind.stride + kind.width; column++) {
    if (column % 4 == 0) {
      row.x += column ? 4 * row.stride : 0;
      OPAQUE(row.x);
    }
    if (!kind.is_interior && !(row.inside >> column & 1)) continue;
    const vf input = load_lanes(row.x + offsets[column % 4], row.lanes);
    UNROLLED for (int tap = 0; tap < kind.width; tap++) {
      const int offset = column - tap, pixel = offset / kind.stride;
      if (offset < 0 || offset % kind.stride || pixel >= STRIP) continue;
      UNROLLED for (int i = 0; i < count; i++) {
        sums[i][pixel] = add_product(sums[i][pixel], input, weights[i][tap]);
      }
    }
  }
}

/* One row of any filter, loading each input for every tap that meets it. */
MSD_INLINE void apply_filter_row(StripSums sums, const float *filter, InputRow row,
                                 const WindowAxis *columns, int64_t left, bool is_interior) {
  const int64_t step = columns->stride * row.stride;
  for (int64_t tap = 0; tap < columns->kernel; tap++) {
    const vf weight = vf_load(filter + tap * PANEL);
    const float *from = row.x + tap * columns->dilation * row.stride;
    uint64_t column = left + tap * columns->dilation;
    UNROLLED for (int pixel = 0; pixel < STRIP; pixel++, column += columns->stride, from += step) {
      if (is_interior || column < (uint64_t)columns->inputs) {
        sums[pixel] = vf_fma(load_lanes(from, row.lanes), weight, sums[pixel]);
      }
    }
  }
}

MSD_INLINE void finish_strip(StripSums sums, const Depthwise *conv, float *out,
                             const float *residual, int64_t channel, int64_t pixels, int lanes) {
  const Epilogue *epilogue = &conv->epilogue;
  const vf scale = epilogue->scale ? load_lanes(epilogue->scale + channel, lanes) : vf_splat(1.0f);
  const vf bias = epilogue->bias ? load_lanes(epilogue->bias + channel, lanes) : vf_zero();
  UNROLLED for (int pixel = 0; pixel < STRIP; pixel++) {
    sums[pixel] = vf_fma(sums[pixel], scale, bias);
  }
  if (residual) {
    residual += channel;
    UNROLLED for (int pixel = 0; pixel < STRIP; pixel++, residual += conv->residual.column_stride) {
      if (pixel < pixels) sums[pixel] += load_lanes(residual, lanes);
      OPAQUE(residual);
    }
  }
  if (epilogue->activation == ACTIVATION_CLIP) {
    const vf low = vf_splat(epilogue->alpha), high = vf_splat(epilogue->beta);
    UNROLLED for (int pixel = 0; pixel < STRIP; pixel++) {
      sums[pixel] = clip_vector(sums[pixel], low, high);
    }
  }
  const int64_t stride = conv->window.y.column_stride;
  out += channel;
  UNROLLED for (int pixel = 0; pixel < STRIP; pixel++, out += stride) {
    if (pixel >= pixels) break;
    store_lanes(out, sums[pixel], lanes);
    OPAQUE(out);
  }
}

/* Pixels that a tile fetches its own channels of, between the rows of its filter. */
typedef struct StripAhead {
  const float *first;
  int64_t stride;
} StripAhead;

MSD_INLINE void fetch_strip(const StripAhead *strip, int64_t channel) {
  const float *at = strip->first + channel;
  UNROLLED for (int pixel = 0; pixel < STRIP; pixel++, at += strip->stride) {
    __builtin_prefetch(at, 0, 2);
    OPAQUE(at);
  }
}

/* Lists the lowest inputs, and the outputs, of the next tile but one. Gives their count. */
MSD_INLINE int list_strips_ahead(const Window *window, const Region *strip, int64_t row, int rows,
                                 StripAhead *strips) {
  const int64_t x_stride = window->x.column_stride, y_stride = window->y.column_stride;
  const int64_t column = strip->columns.begin + 2 * STRIP;
  int64_t lowest = first_input(&window->rows, row) + footprint(&window->rows, 1) - 1;
  /* The tiles that reach below the image fetch its top instead, which is no tile's lowest row. */
  if (lowest >= window->rows.inputs) lowest -= window->rows.inputs;
  const float *x =
      pixel_at(&window->x, strip->image, lowest, first_input(&window->columns, column));
  int count = 0;
  for (int i = 0; i < rows; i++) {
    strips[count++] = (StripAhead){x + i * window->x.row_stride, x_stride};
    strips[count++] = (StripAhead){pixel_at(&window->y, strip->image, row + i, column), y_stride};
  }
  if (rows == 1 && window->columns.stride > 1) {
    strips[count++] = (StripAhead){x + STRIP * x_stride, x_stride};
  }
  return count;
}

/* Bit i says whether the input has column `left + i`. */
MSD_INLINE uint32_t columns_inside(const WindowAxis *columns, int64_t left) {
  const int64_t begin = min_i64(31, max_i64(0, -left));
  const int64_t end = min_i64(31, max_i64(begin, columns->inputs - left));
  return (1u << end) - (1u << begin);
}

/* A strip's `rows` rows from `row` on. Two take a stride and a dilation of 1 down the image, so
 * the second meets each input with the filter row above the one that the first does. */
MSD_INLINE void convolve_strip_rows(const Depthwise *conv, const Region *strip, int64_t row,
                                    int rows, StripKind kind) {
  const Window *window = &conv->window;
  const int64_t left = first_input(&window->columns, strip->columns.begin);
  const int64_t top = first_input(&window->rows, row), height = window->rows.kernel;
  const int64_t filter_row = (kind.width ? kind.width : window->columns.kernel) * PANEL;
  const int64_t x_row_step = window->rows.dilation * window->x.row_stride;
  const int64_t pixels = kind.is_interior ? STRIP : strip->columns.end - strip->columns.begin;
  const Span taps = taps_inside(&window->rows, top);
  const bool has_last_row = rows == 2 && (uint64_t)(top + height) < (uint64_t)window->rows.inputs;
  const float *corner = pixel_at(&window->x, strip->image, top, left);
  const float *residual = pixel_at(&conv->residual, strip->image, row, strip->columns.begin);
  float *out = pixel_at(&window->y, strip->image, row, strip->columns.begin);
  InputRow input = {.stride = window->x.column_stride,
                    .inside = columns_inside(&window->columns, left)};
  StripAhead ahead[4];
  const int strips_ahead =
      conv->streams_images ? list_strips_ahead(window, strip, row, rows, ahead) : 0;
  for (int64_t channel = strip->channels.begin; channel < strip->channels.end; channel += LANES) {
    input.lanes = kind.is_masked ? (int)(conv->channels - channel) : LANES;
    input.x = corner + taps.begin * x_row_step + channel;
    const float *filters =
        conv->filters + (uint64_t)channel % PANEL + (uint64_t)channel / PANEL * height * filter_row;
    StripSums sums[2];
    UNROLLED for (int i = 0; i < rows * STRIP; i++) sums[i / STRIP][i % STRIP] = vf_zero();
    int64_t tap = taps.begin;
    int to_fetch = channel % PANEL == 0 ? strips_ahead : 0;
    if (rows == 2 && tap == 0 && tap < taps.end) {
      slide_filter_rows(sums, 1, filters, input, kind);
      tap++;
      input.x += x_row_step;
    }
    for (const float *filter = filters + tap * filter_row; tap < taps.end; tap++) {
      if (kind.width) {
        slide_filter_rows(sums, rows, filter, input, kind);
      } else {
        apply_filter_row(sums[0], filter, input, &window->columns, left, kind.is_interior);
      }
      filter += filter_row;
      input.x += x_row_step;
      if (to_fetch > 0) fetch_strip(&ahead[--to_fetch], channel);
    }
    if (has_last_row) {
      input.x = corner + height * x_row_step + channel;
      slide_filter_rows(sums + 1, 1, filters + (height - 1) * filter_row, input, kind);
    }
    while (to_fetch > 0) fetch_strip(&ahead[--to_fetch], channel);
    UNROLLED for (int i = 0; i < rows; i++) {
      finish_strip(sums[i], conv, out + i * window->y.row_stride,
                   residual ? residual + i * conv->residual.row_stride : NULL, channel, pixels,
                   input.lanes);
    }
  }
  for (int i = 0; i < rows && needs_activation_pass(&conv->epilogue); i++) {
    activate_rows(&conv->epilogue, out + i * window->y.row_stride + strip->channels.begin,
                  window->y.column_stride, pixels, strip->channels.end - strip->channels.begin);
  }
}

MSD_INLINE void convolve_strip_as(const Depthwise *conv, const Region *strip, StripKind kind) {
  const WindowAxis *rows = &conv->window.rows;
  int64_t row = strip->rows.begin;
  /* A narrower filter has too few multiplications to gain by two rows. */
  const bool has_pairs =
      DEPTHWISE_ROWS == 2 && kind.width >= 5 && kind.stride == 1 && !kind.is_masked;
  if (has_pairs && rows->stride == 1 && rows->dilation == 1 && rows->kernel > 1) {
    for (; row + 2 <= strip->rows.end; row += 2) convolve_strip_rows(conv, strip, row, 2, kind);
  }
  for (; row < strip->rows.end; row++) convolve_strip_rows(conv, strip, row, 1, kind);
}

MSD_INLINE bool is_interior_strip(const Depthwise *conv, const Region *strip) {
  const WindowAxis *columns = &conv->window.columns;
  const int64_t left = first_input(columns, strip->columns.begin);
  return strip->columns.end - strip->columns.begin == STRIP && left >= 0 &&
         left + footprint(columns, STRIP) <= columns->inputs;
}

#define DEFINE_STRIP(name, width, stride)                                               \
  static void name(const Depthwise *conv, const Region *strip) {                        \
    if (strip->channels.end % LANES) {                                                  \
      convolve_strip_as(conv, strip, (StripKind){width, stride, .is_masked = true});    \
    } else if (is_interior_strip(conv, strip)) {                                        \
      convolve_strip_as(conv, strip, (StripKind){width, stride, .is_interior = true});  \
    } else {                                                                            \
      convolve_strip_as(conv, strip, (StripKind){width, stride, .is_interior = false}); \
    }                                                                                   \
  }

DEFINE_STRIP(strip_of_any_filter, 0, 0)
DEFINE_STRIP(strip_of_3, 3, 1)
DEFINE_STRIP(strip_of_5, 5, 1)
DEFINE_STRIP(strip_of_7, 7, 1)
DEFINE_STRIP(strip_of_3_by_2, 3, 2)
DEFINE_STRIP(strip_of_5_by_2, 5, 2)

typedef void (*StripFunction)(const Depthwise *, const Region *);

static StripFunction strip_function(const WindowAxis *columns) {
  if (columns->dilation != 1 || columns->stride > 2) return strip_of_any_filter;
  if (columns->kernel == 3) return columns->stride == 1 ? strip_of_3 : strip_of_3_by_2;
  if (columns->kernel == 5) return columns->stride == 1 ? strip_of_5 : strip_of_5_by_2;
  return columns->kernel == 7 && columns->stride == 1 ? strip_of_7 : strip_of_any_filter;
}

/* The region has all the channels. */
static void convolve_by_strips(const Depthwise *conv, const Region *region) {
  const WindowAxis *rows = &conv->window.rows, *columns = &conv->window.columns;
  const StripFunction convolve_strip = strip_function(columns);
  const int64_t fitting =
      parts_of(STRIP_FLOATS / PANEL, rows->kernel * (STRIP + columns->kernel) + 1);
  const int64_t channels = PANEL * even_share(ceil_div(conv->channels, PANEL), fitting);
  const int64_t whole = conv->channels / LANES * LANES;
  Region strip = *region;
  for (int64_t column = region->columns.begin; column < region->columns.end; column += STRIP) {
    strip.columns = (Span){column, min_i64(region->columns.end, column + STRIP)};
    for (int64_t channel = 0; channel < whole; channel += channels) {
      strip.channels = (Span){channel, min_i64(whole, channel + channels)};
      convolve_strip(conv, &strip);
    }
    strip.channels = (Span){whole, conv->channels};
    if (whole < conv->channels) convolve_strip(conv, &strip);
  }
}

#endif
