/* Depthwise convolution of float32 images whose channels are adjacent.
 *
 * The arguments are those of conv.c, with the filters (C, 1, H, W) packed as "filter_panels".
 * A vector holds channels, and a tile is a few neighbouring pixels of one row. For the usual
 * filter widths and strides each input is loaded once and serves every pixel that reads it. */
#include "kernels/conv_window.h"
#include "kernels/depthwise_rolling.h"
#include "kernels/gemm_tile.h"

#define STRIP 8     /* the pixels in a tile */
#define BAND_ROWS 8 /* the rows that a job covers, strip by strip */
#define JOB_STRIPS 32
#define STRIP_FLOATS 5000     /* the inputs under one row of a strip, kept in L1 for the next row */
#define ROLLING_FLOATS 100000 /* the largest image that may be read once for each vector */
#define WIDEST_SLIDING_FILTER 7

typedef struct Depthwise Depthwise;

/* Up to STRIP columns of some rows of one output image. */
typedef struct Strip {
  int64_t image, column, width;
  Span rows, channels;
} Strip;

typedef void (*StripFunction)(const Depthwise *, const Strip *);

struct Depthwise {
  Window window;
  Images residual;
  Epilogue epilogue;
  const float *filters;
  int64_t channels;
  int64_t band_rows, bands, job_columns, column_jobs, strip_channels;
  bool fetches; /* whether to fetch the next strip but one, as the images lie beyond the cache */
  StripFunction convolve_strip;
};

/* One filter row over a strip, where `width` and `stride` are compile-time constants. Bit i of
 * `inside` says whether the strip's input column i exists. */
MSD_INLINE void slide_filter_row(vf sums[STRIP], const float *x, int64_t x_stride,
                                 const float *filter, uint32_t inside, int lanes, int width,
                                 int stride) {
  vf weights[WIDEST_SLIDING_FILTER];
  UNROLLED for (int tap = 0; tap < width; tap++) weights[tap] = vf_load(filter + tap * PANEL);
  _Pragma("GCC unroll 32") for (int column = 0; column < (STRIP - 1) * stride + width; column++) {
    if (inside >> column & 1) {
      vf input = load_lanes(x, lanes);
      UNROLLED for (int tap = 0; tap < width; tap++) {
        const int offset = column - tap, pixel = offset / stride;
        if (offset < 0 || offset % stride || pixel >= STRIP) continue;
        sums[pixel] = vf_fma(input, weights[tap], sums[pixel]);
      }
    }
    x += x_stride;
    HIDE_FROM_OPTIMIZER(x);
  }
}

/* The same for any filter, loading each input for every tap that meets it. */
MSD_INLINE void apply_filter_row(vf sums[STRIP], const float *x, int64_t x_stride,
                                 const float *filter, const Slide *columns, const Strip *strip,
                                 bool is_interior, int lanes) {
  const int64_t left = first_input(columns, strip->column), step = columns->stride * x_stride;
  for (int64_t tap = 0; tap < columns->kernel; tap++) {
    const vf weight = vf_load(filter + tap * PANEL);
    const float *from = x + tap * columns->dilation * x_stride;
    uint64_t column = left + tap * columns->dilation;
    UNROLLED for (int pixel = 0; pixel < STRIP; pixel++, column += columns->stride, from += step) {
      if (is_interior || column < (uint64_t)columns->inputs) {
        sums[pixel] = vf_fma(load_lanes(from, lanes), weight, sums[pixel]);
      }
    }
  }
}

MSD_INLINE void finish_strip(vf sums[STRIP], const Depthwise *conv, float *out,
                             const float *residual, int64_t channel, int64_t pixels, int lanes) {
  const Epilogue *epilogue = &conv->epilogue;
  const vf scale = epilogue->scale ? load_lanes(epilogue->scale + channel, lanes) : vf_splat(1.0f);
  const vf bias = epilogue->bias ? load_lanes(epilogue->bias + channel, lanes) : vf_zero();
  UNROLLED for (int pixel = 0; pixel < STRIP; pixel++) sums[pixel] =
      vf_fma(sums[pixel], scale, bias);
  if (residual) {
    residual += channel;
    UNROLLED for (int pixel = 0; pixel < STRIP; pixel++, residual += conv->residual.column_stride) {
      if (pixel < pixels) sums[pixel] += load_lanes(residual, lanes);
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
    if (pixel < pixels) store_lanes(out, sums[pixel], lanes);
    HIDE_FROM_OPTIMIZER(out);
  }
}

MSD_INLINE void fetch_pixels(const float *first, int64_t stride, int count) {
  UNROLLED for (int pixel = 0; pixel < count; pixel++, first += stride) {
    __builtin_prefetch(first, 0, 2);
    HIDE_FROM_OPTIMIZER(first);
  }
}

/* A `width` of 0 stands for any filter. An interior strip is whole, and reads no side padding. */
MSD_INLINE void convolve_strip_as(const Depthwise *conv, const Strip *strip, int width, int stride,
                                  bool is_interior) {
  const Window *window = &conv->window;
  const int64_t left = first_input(&window->columns, strip->column);
  const int64_t filter_row = (width ? width : window->columns.kernel) * PANEL;
  const int64_t x_stride = window->x.column_stride, channels = strip->channels.end;
  const int64_t x_row_step = window->rows.dilation * window->x.row_stride;
  uint32_t inside = UINT32_MAX;
  if (width && !is_interior) {
    const int64_t begin = min_i64(31, max_i64(0, -left));
    const int64_t end = min_i64(31, max_i64(begin, window->columns.inputs - left));
    inside = (1u << end) - (1u << begin);
  }
  for (int64_t row = strip->rows.begin; row < strip->rows.end; row++) {
    const int64_t top = first_input(&window->rows, row);
    const Span taps = taps_inside(&window->rows, top);
    const float *corner = pixel_at(&window->x, strip->image, top, left) + taps.begin * x_row_step;
    const float *residual = pixel_at(&conv->residual, strip->image, row, strip->column);
    float *out = pixel_at(&window->y, strip->image, row, strip->column);
    for (int64_t channel = strip->channels.begin; channel < channels; channel += LANES) {
      /* Without free masks, only the strips that test their columns take part of a vector. */
      const int lanes = is_interior && LANES < 16 ? LANES : (int)min_i64(LANES, channels - channel);
      const float *filter =
          conv->filters + (uint64_t)channel % PANEL +
          ((uint64_t)channel / PANEL * window->rows.kernel + taps.begin) * filter_row;
      const float *x = corner + channel;
      vf sums[STRIP];
      UNROLLED for (int pixel = 0; pixel < STRIP; pixel++) sums[pixel] = vf_zero();
      for (int64_t tap = taps.begin; tap < taps.end; tap++, filter += filter_row, x += x_row_step) {
        if (width) {
          slide_filter_row(sums, x, x_stride, filter, inside, lanes, width, stride);
        } else {
          apply_filter_row(sums, x, x_stride, filter, &window->columns, strip, is_interior, lanes);
        }
      }
      if (is_interior && conv->fetches && channel % PANEL == 0) {
        fetch_pixels(x - x_row_step + 2 * STRIP * window->columns.stride * x_stride, x_stride,
                     STRIP * (stride ? stride : 1));
        fetch_pixels(out + channel + 2 * STRIP * window->y.column_stride, window->y.column_stride,
                     STRIP);
      }
      finish_strip(sums, conv, out, residual, channel, is_interior ? STRIP : strip->width, lanes);
    }
  }
}

MSD_INLINE bool is_interior_strip(const Depthwise *conv, const Strip *strip) {
  const Slide *columns = &conv->window.columns;
  const int64_t left = first_input(columns, strip->column);
  return strip->width == STRIP && left >= 0 &&
         left + footprint(columns, STRIP) <= columns->inputs &&
         (LANES == 16 || conv->channels % LANES == 0);
}

#define DEFINE_STRIP(name, width, stride)                       \
  static void name(const Depthwise *conv, const Strip *strip) { \
    if (is_interior_strip(conv, strip)) {                       \
      convolve_strip_as(conv, strip, width, stride, true);      \
    } else {                                                    \
      convolve_strip_as(conv, strip, width, stride, false);     \
    }                                                           \
  }

DEFINE_STRIP(strip_of_any_filter, 0, 0)
DEFINE_STRIP(strip_of_3, 3, 1)
DEFINE_STRIP(strip_of_5, 5, 1)
DEFINE_STRIP(strip_of_7, 7, 1)
DEFINE_STRIP(strip_of_3_by_2, 3, 2)
DEFINE_STRIP(strip_of_5_by_2, 5, 2)

static StripFunction strip_function(const Slide *columns) {
  if (columns->dilation != 1 || columns->stride > 2) return strip_of_any_filter;
  if (columns->kernel == 3) return columns->stride == 1 ? strip_of_3 : strip_of_3_by_2;
  if (columns->kernel == 5) return columns->stride == 1 ? strip_of_5 : strip_of_5_by_2;
  return columns->kernel == 7 && columns->stride == 1 ? strip_of_7 : strip_of_any_filter;
}

MSD_INLINE void activate_strip(const Depthwise *conv, const Strip *strip) {
  if (!needs_activation_pass(&conv->epilogue)) return;
  const Images *y = &conv->window.y;
  for (int64_t row = strip->rows.begin; row < strip->rows.end; row++) {
    float *out = pixel_at(y, strip->image, row, strip->column);
    activate_rows(&conv->epilogue, out, y->column_stride, strip->width, conv->channels);
  }
}

static void convolve_band(void *context, int64_t item, int32_t thread) {
  const Depthwise *conv = context;
  const int64_t first = next_index(&item, conv->column_jobs) * conv->job_columns;
  const int64_t end = min_i64(conv->window.columns.outputs, first + conv->job_columns);
  const int64_t row = next_index(&item, conv->bands) * conv->band_rows;
  Strip strip = {.image = item,
                 .rows = {row, min_i64(conv->window.rows.outputs, row + conv->band_rows)}};
  for (strip.column = first; strip.column < end; strip.column += STRIP) {
    strip.width = min_i64(STRIP, end - strip.column);
    for (int64_t channel = 0; channel < conv->channels; channel += conv->strip_channels) {
      strip.channels = (Span){channel, min_i64(conv->channels, channel + conv->strip_channels)};
      conv->convolve_strip(conv, &strip);
    }
    activate_strip(conv, &strip);
  }
}

/* The rolling kernel takes a small image whose epilogue is no more than a scale, bias and clip. */
MSD_INLINE bool suits_rolling(const Depthwise *conv) {
  const Window *window = &conv->window;
  const int64_t floats = window->rows.inputs * window->columns.inputs * conv->channels;
  return can_roll(window) && floats <= ROLLING_FLOATS && !conv->residual.data &&
         !needs_activation_pass(&conv->epilogue);
}

static int depthwise_f32(void *state, MsdCall *call) {
  Depthwise conv = {
      .window = read_window(call),
      .residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL)),
      .epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS),
      .filters = call->inputs[CONV_FILTERS].data,
      .channels = call->outputs[0].shape[1],
  };
  const Slide *rows = &conv.window.rows, *columns = &conv.window.columns;
  /* A tap costs about two of a matrix product's multiply-adds. */
  const int64_t work = 2 * element_count(&call->outputs[0]) * rows->kernel * columns->kernel;
  if (suits_rolling(&conv)) {
    Rolling rolling = {conv.window, conv.epilogue, conv.filters, conv.channels};
    const int64_t panels = conv.window.batch * ceil_div(conv.channels, PANEL);
    for_each_item(call, panels, work, roll_panel, &rolling);
    return MSD_OK;
  }
  const int64_t fitting =
      parts_of(STRIP_FLOATS / PANEL, rows->kernel * (STRIP + columns->kernel) + 1);
  conv.strip_channels = PANEL * even_share(ceil_div(conv.channels, PANEL), fitting);
  const int64_t threads = useful_threads(call, work);
  const int64_t most_rows =
      min_i64(BAND_ROWS, parts_of(conv.window.batch * rows->outputs, threads));
  conv.band_rows = even_share(rows->outputs, most_rows);
  conv.bands = parts_of(rows->outputs, conv.band_rows);
  conv.job_columns = STRIP * even_share(ceil_div(columns->outputs, STRIP), JOB_STRIPS);
  conv.column_jobs = parts_of(columns->outputs, conv.job_columns);
  conv.fetches = element_count(&call->inputs[CONV_X]) > 2 * ROLLING_FLOATS;
  conv.convolve_strip = strip_function(columns);
  for_each_item(call, conv.window.batch * conv.bands * conv.column_jobs, work, convolve_band,
                &conv);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(depthwise_f32, NULL))
