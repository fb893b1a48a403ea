/* Max and average pooling of float32 images (N, C, H, W) whose channels are adjacent.
 * Params: the window's, then those below. A maximum is NaN if any of its inputs is. */
#include <math.h>

#include "kernels/common/epilogue.h"
#include "kernels/common/folds.h"
#include "kernels/conv/conv_window.h"

/* An average divides by the number of taps that fall in the input or in its counted padding. */
enum { POOL_COUNTS_PADDING = WINDOW_PARAMS, POOL_PAD_BELOW, POOL_PAD_RIGHT };

#define POOL_VECTORS 4
#define JOB_COLUMNS 1024

typedef struct Pool {
  Window window;
  int64_t channels, column_jobs;
  /* The window's axes, over the input and the padding that an average counts. */
  WindowAxis counted_rows, counted_columns;
} Pool;

/* The taps of one window that fall inside the input. */
typedef struct PoolTaps {
  int64_t rows, columns, row_step, column_step;
} PoolTaps;

/* Pools `vectors` vectors of channels, the last of them of `lanes` lanes. */
MSD_INLINE void pool_channels(Fold fold, const float *x, PoolTaps taps, float scale, float *out,
                              int vectors, int lanes) {
  vf totals[POOL_VECTORS];
  for (int v = 0; v < vectors; v++) totals[v] = vf_splat(fold_identity(fold));
  for (int64_t row = 0; row < taps.rows; row++, x += taps.row_step) {
    const float *from = x;
    for (int64_t column = 0; column < taps.columns; column++, from += taps.column_step) {
      for (int v = 0; v < vectors; v++) {
        const vf input = load_lanes(from + v * LANES, v < vectors - 1 ? LANES : lanes);
        totals[v] = fold_join(fold, totals[v], input);
      }
    }
  }
  for (int v = 0; v < vectors; v++) {
    const vf result = fold == FOLD_SUM ? totals[v] * scale : totals[v];
    store_lanes(out + v * LANES, result, v < vectors - 1 ? LANES : lanes);
  }
}

MSD_INLINE void pool_pixel(Fold fold, const float *x, PoolTaps taps, float scale, float *out,
                           int64_t channels) {
  for (; channels >= POOL_VECTORS * LANES; channels -= POOL_VECTORS * LANES) {
    pool_channels(fold, x, taps, scale, out, POOL_VECTORS, LANES);
    x += POOL_VECTORS * LANES;
    out += POOL_VECTORS * LANES;
  }
  if (channels > 3 * LANES) {
    pool_channels(fold, x, taps, scale, out, 4, (int)channels - 3 * LANES);
  } else if (channels > 2 * LANES) {
    pool_channels(fold, x, taps, scale, out, 3, (int)channels - 2 * LANES);
  } else if (channels > LANES) {
    pool_channels(fold, x, taps, scale, out, 2, (int)channels - LANES);
  } else if (channels > 0) {
    pool_channels(fold, x, taps, scale, out, 1, (int)channels);
  }
}

/* A whole window of a constant size, with its loops unrolled. */
MSD_INLINE void pool_square(Fold fold, const float *x, PoolTaps taps, float scale, float *out,
                            int64_t channels, int side) {
  for (int64_t channel = 0; channel < channels; channel += LANES, x += LANES) {
    const int lanes = (int)min_i64(LANES, channels - channel);
    vf total = vf_zero();
    for (int row = 0; row < side; row++) {
      const float *from = x + row * taps.row_step;
      vf line = load_lanes(from, lanes);
      for (int column = 1; column < side; column++) {
        line = fold_join(fold, line, load_lanes(from + column * taps.column_step, lanes));
      }
      total = row ? fold_join(fold, total, line) : line;
    }
    fetch_page_ahead(x + (side - 1) * taps.row_step);
    fetch_page_ahead(out + channel);
    store_lanes(out + channel, fold == FOLD_SUM ? total * scale : total, lanes);
  }
}

/* A long window over one dense channel, with the vectors along the window. */
MSD_INLINE float pool_long_window(Fold fold, const float *x, PoolTaps taps) {
  vf total = vf_splat(fold_identity(fold));
  for (int64_t row = 0; row < taps.rows; row++, x += taps.row_step) {
    int64_t at = 0;
    for (; at + LANES < taps.columns; at += LANES) total = fold_join(fold, total, vf_load(x + at));
    /* The last vector ends with the window, less the lanes that have been taken already. */
    const vi is_fresh = vi_lane_numbers() >= (int32_t)(at + LANES - taps.columns);
    const vf last = vf_load(x + taps.columns - LANES);
    total = fold_join(fold, total, vf_select(is_fresh, last, vf_splat(fold_identity(fold))));
  }
  return fold_lanes(fold, total)[0];
}

MSD_INLINE int64_t taps_of_output(const WindowAxis *slide, int64_t output) {
  const Span taps = taps_inside(slide, first_input(slide, output));
  return taps.end - taps.begin;
}

MSD_INLINE void pool_row(Fold fold, const Pool *pool, int64_t item) {
  const Window *window = &pool->window;
  const WindowAxis columns = window->columns;
  const int64_t first = next_index(&item, pool->column_jobs) * JOB_COLUMNS;
  const int64_t end = min_i64(columns.outputs, first + JOB_COLUMNS);
  const int64_t row = next_index(&item, window->rows.outputs), image = item;
  const int64_t top = first_input(&window->rows, row), x_stride = window->x.column_stride;
  const Span down = taps_inside(&window->rows, top);
  const float *x = pixel_at(&window->x, image, top + down.begin * window->rows.dilation, 0);
  PoolTaps taps = {.rows = down.end - down.begin,
                   .row_step = window->rows.dilation * window->x.row_stride,
                   .column_step = columns.dilation * x_stride};
  const int64_t counted_rows = taps_of_output(&pool->counted_rows, row);
  const int64_t last_left = columns.inputs - footprint(&columns, 1);
  const float inner_scale = 1.0f / (float)max_i64(1, counted_rows * columns.kernel);
  float *out = pixel_at(&window->y, image, row, first);
  const int64_t side = taps.rows == columns.kernel ? taps.rows : 0;
  const int64_t out_stride = window->y.column_stride, channels = pool->channels;
  /* Neighbouring pixels of few channels, a step apart, are pooled as one pixel of many. */
  const bool joins_pixels =
      channels < LANES && columns.stride == 1 && x_stride == channels && out_stride == channels;
  for (int64_t column = first; column < end; column++, out += out_stride) {
    int64_t left = first_input(&columns, column);
    const bool is_inside = left >= 0 && left <= last_left;
    if (is_inside && joins_pixels) {
      const int64_t further = min_i64(end - 1 - column, last_left - left);
      taps.columns = columns.kernel;
      pool_pixel(fold, x + left * x_stride, taps, inner_scale, out, (1 + further) * channels);
      column += further;
      out += further * out_stride;
      continue;
    }
    if (is_inside && side == 2) {
      pool_square(fold, x + left * x_stride, taps, inner_scale, out, channels, 2);
      continue;
    }
    if (is_inside && side == 3) {
      pool_square(fold, x + left * x_stride, taps, inner_scale, out, channels, 3);
      continue;
    }
    float scale = inner_scale;
    taps.columns = columns.kernel;
    if (!is_inside) {
      const Span across = taps_inside(&columns, left);
      const int64_t counted = counted_rows * taps_of_output(&pool->counted_columns, column);
      left += across.begin * columns.dilation;
      taps.columns = across.end - across.begin;
      scale = 1.0f / (float)max_i64(1, counted);
    }
    if (channels == 1 && taps.column_step == 1 && taps.columns >= LANES) {
      *out = pool_long_window(fold, x + left, taps) * (fold == FOLD_SUM ? scale : 1.0f);
    } else {
      pool_pixel(fold, x + left * x_stride, taps, scale, out, channels);
    }
  }
}

static void max_pool_row(void *context, int64_t item, int32_t thread) {
  pool_row(FOLD_MAXIMUM, context, item);
}

static void average_pool_row(void *context, int64_t item, int32_t thread) {
  pool_row(FOLD_SUM, context, item);
}

MSD_INLINE WindowAxis with_counted_padding(const MsdCall *call, WindowAxis slide,
                                           int32_t pad_after) {
  if (!call->params[POOL_COUNTS_PADDING]) return slide;
  slide.inputs += slide.pad + call->params[pad_after];
  slide.pad = 0;
  return slide;
}

static int run_pool(MsdCall *call, MsdJob job) {
  const Window window = read_window(call);
  Pool pool = {
      .window = window,
      .channels = call->outputs[0].shape[1],
      .column_jobs = ceil_div(window.columns.outputs, JOB_COLUMNS),
      .counted_rows = with_counted_padding(call, window.rows, POOL_PAD_BELOW),
      .counted_columns = with_counted_padding(call, window.columns, POOL_PAD_RIGHT),
  };
  const int64_t taps = window.rows.kernel * window.columns.kernel;
  const int64_t items = window.batch * window.rows.outputs * pool.column_jobs;
  for_each_item(call, items, 4 * taps * element_count(&call->outputs[0]), job, &pool);
  return MSD_OK;
}

static int max_pool_f32(void *state, MsdCall *call) { return run_pool(call, max_pool_row); }
static int average_pool_f32(void *state, MsdCall *call) { return run_pool(call, average_pool_row); }

MSD_KERNELS(MSD_KERNEL(max_pool_f32, NULL), MSD_KERNEL(average_pool_f32, NULL))
