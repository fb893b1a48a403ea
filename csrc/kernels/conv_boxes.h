/* How a direct convolution is cut into boxes of output pixels, and where each box finds its input.
 *
 * Channels-last data is read in place. Images of few channels, whose taps would be too short to be
 * checked against the border one by one, are staged: copied, with their padding, to the workspace.
 */
#ifndef MSD_KERNELS_CONV_BOXES_H
#define MSD_KERNELS_CONV_BOXES_H

#include "kernels/conv_fetch.h"
#include "kernels/conv_window.h"
#include "kernels/gemm_tile.h"

#define BOX_PIXELS 240
#define STAGED_FLOATS 49152 /* a box shrinks until its staged input is this small */
#define TAP_BLOCK_DEPTH 768 /* the depth whose weights stay cached while a box's tiles pass */
#define BLOCK_TAPS 32
#define SHALLOW_FLOATS 8192
#define SHALLOW_BOX_PIXELS 24

typedef struct Extent {
  int64_t images, rows, columns;
} Extent;

typedef struct Convolution {
  Window window;
  Images residual;
  Epilogue epilogue;
  const float *filters;
  bool has_dot_filters; /* whether the filters are "nhwc" and not "filter_panels" */
  int64_t groups, channels, group_inputs, group_outputs;

  bool stages;
  bool streams_filters, streams_images; /* whether these lie beyond the cache */
  bool activates_boxes; /* whether rows are too short for an activation pass after each tile */
  Epilogue tile_epilogue;
  Extent box, boxes;
  int64_t column_tiles; /* per group */
  int64_t parts;        /* the jobs that share a box's column tiles */
  int64_t work;
  char *workspace;
  int64_t thread_bytes;
} Convolution;

/* The pixels of one box, in the order of the output, and the data that they read. */
typedef struct BoxPixels {
  Images source;
  bool pads; /* whether any tap falls outside `source` */
  int64_t count;
  float *out;
  const float *residual;
  int64_t origins[BOX_PIXELS]; /* the offset in `source` of each pixel's first tap */
  int32_t tops[BOX_PIXELS], lefts[BOX_PIXELS];
} BoxPixels;

/* Taps that are summed in one pass over a box. Each is a run of `depth` floats. */
typedef struct TapBlock {
  Span rows, columns; /* of the filter */
  int64_t count, depth;
  GemmTap taps[BLOCK_TAPS];
} TapBlock;

/* The start of each thread's workspace. Zeros or the staged input follow it. */
typedef struct __attribute__((aligned(64))) ConvScratch {
  BoxPixels pixels;
  TapBlock block;
  Fetches fetches;
  GemmTap border_taps[BLOCK_TAPS];
  const float *rows[BLOCK_TAPS * MAX_TILE_ROWS];
} ConvScratch;

/* Whether the pixels of consecutive rows, or of consecutive images, are evenly spaced.
 * That holds for images that were left out, whose strides are all zero. */
MSD_INLINE bool joins_rows(const Images *images, const Window *window) {
  return window->rows.outputs == 1 ||
         images->row_stride == window->columns.outputs * images->column_stride;
}

MSD_INLINE bool joins_images(const Images *images, const Window *window) {
  const int64_t pixels = window->rows.outputs * window->columns.outputs;
  return images->image_stride == pixels * images->column_stride;
}

MSD_INLINE int64_t staged_floats(const Convolution *conv, Extent box) {
  return box.images * footprint(&conv->window.rows, box.rows) *
         footprint(&conv->window.columns, box.columns) * conv->channels;
}

/* Part of a row, whole rows or whole images, so that a box's outputs are evenly spaced. */
static inline Extent box_of(const Convolution *conv, int64_t pixels) {
  const Window *window = &conv->window;
  const int64_t width = window->columns.outputs, height = window->rows.outputs;
  Extent box = {1, 1, even_share(width, pixels)};
  if (box.columns < width || !joins_rows(&window->y, window)) return box;
  if (!joins_rows(&conv->residual, window)) return box;
  box.rows = height * width <= pixels ? height : even_share(height, pixels / width);
  if (box.rows < height || window->batch == 1 || !joins_images(&window->y, window)) return box;
  if (!joins_images(&conv->residual, window)) return box;
  box.images = even_share(window->batch, pixels / (height * width));
  return box;
}

MSD_INLINE bool is_worth_staging(const Convolution *conv) {
  const Window *window = &conv->window;
  if (window->rows.kernel == 0 || window->columns.kernel == 0) return false;
  if (window->x.channel_stride != 1 && conv->channels > 1) return true;
  if (conv->group_inputs >= 32) return false;
  if (window->x.column_stride != conv->channels && window->columns.kernel > 1) return true;
  if (!reads_padding(&window->rows) && !reads_padding(&window->columns)) return false;
  const bool is_mostly_border = window->columns.outputs < 64 || window->rows.outputs < 8;
  const bool is_dilated = window->rows.dilation > 1 || window->columns.dilation > 1;
  return !is_dilated && (conv->channels <= 4 || is_mostly_border);
}

static inline void split_into_jobs(Convolution *conv, const MsdCall *call) {
  const Window *window = &conv->window;
  const int64_t pixels = window->batch * window->rows.outputs * window->columns.outputs;
  const int64_t taps = window->rows.kernel * window->columns.kernel;
  const int64_t tiles = conv->groups * conv->column_tiles;
  conv->work =
      pixels * taps * conv->group_inputs * conv->groups * max_i64(LANES, conv->group_outputs);
  const int64_t threads = call->threads->count == 1 ? 1 : useful_threads(call, conv->work);
  /* Where there are several passes, each writes a slice of every pixel. If their weights are few,
   * a small box keeps those slices together in the cache. */
  const int64_t depth = taps * conv->group_inputs;
  const bool is_shallow = conv->column_tiles > 1 && depth * conv->group_outputs <= SHALLOW_FLOATS;
  int64_t box_pixels = is_shallow ? SHALLOW_BOX_PIXELS : BOX_PIXELS;
  conv->parts = 1;
  if (threads > 1 && pixels < 4 * threads * BOX_PIXELS) {
    /* With few pixels the weights are the larger operand, so each thread takes some of them. */
    conv->parts = min_i64(tiles, 2 * threads);
    if (conv->parts < threads) box_pixels = min_i64(box_pixels, ceil_div(pixels, 2 * threads));
  }
  conv->box = box_of(conv, box_pixels);
  while (conv->stages && box_pixels > MAX_TILE_ROWS &&
         staged_floats(conv, conv->box) > STAGED_FLOATS) {
    box_pixels /= 2;
    conv->box = box_of(conv, box_pixels);
  }
  conv->boxes = (Extent){parts_of(window->batch, conv->box.images),
                         parts_of(window->rows.outputs, conv->box.rows),
                         parts_of(window->columns.outputs, conv->box.columns)};
}

static inline void read_convolution(Convolution *conv, const MsdCall *call, bool has_dot_filters) {
  conv->window = read_window(call);
  conv->residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL));
  conv->epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS);
  conv->filters = call->inputs[CONV_FILTERS].data;
  conv->has_dot_filters = has_dot_filters;
  conv->groups = call->params[CONV_GROUPS];
  conv->channels = call->inputs[CONV_X].shape[1];
  conv->group_inputs = parts_of(conv->channels, conv->groups);
  conv->group_outputs = parts_of(call->outputs[0].shape[1], conv->groups);
  conv->column_tiles = ceil_div(conv->group_outputs, TILE_COLUMNS);
  conv->stages = is_worth_staging(conv);
  split_into_jobs(conv, call);
  conv->streams_filters =
      !has_dot_filters && element_count(&call->inputs[CONV_FILTERS]) > RESIDENT_FLOATS;
  const int64_t image_floats =
      element_count(&call->inputs[CONV_X]) + element_count(&call->outputs[0]);
  conv->streams_images =
      !conv->streams_filters && conv->parts == 1 && image_floats > RESIDENT_FLOATS;
  conv->tile_epilogue = conv->epilogue;
  conv->activates_boxes =
      needs_activation_pass(&conv->epilogue) && conv->groups == 1 && conv->group_outputs < PANEL;
  if (conv->activates_boxes) {
    conv->tile_epilogue.activation = ACTIVATION_NONE;
    conv->tile_epilogue.rescales = false;
  }
  const int64_t floats = conv->stages ? staged_floats(conv, conv->box) : conv->group_inputs;
  conv->workspace = call->workspace;
  conv->thread_bytes = sizeof(ConvScratch) + round_up(floats * sizeof(float), 64);
}

/* Copies `count` pixels, channels last. */
MSD_INLINE void stage_pixels(const Images *x, const float *from, float *to, int64_t count,
                             int64_t channels) {
  const int64_t column_stride = x->column_stride, channel_stride = x->channel_stride;
  if (column_stride == channels && (channel_stride == 1 || channels == 1)) {
    memcpy(to, from, count * channels * sizeof(float));
  } else if (column_stride == 1 && channels == 3) {
    /* Colour planes: with constant strides the compiler interleaves whole vectors. */
    float *restrict pixels = to;
    for (int64_t at = 0; at < count; at++) {
      for (int c = 0; c < 3; c++) pixels[at * 3 + c] = from[c * channel_stride + at];
    }
  } else {
    for (int64_t c = 0; c < channels; c++) {
      for (int64_t at = 0; at < count; at++) {
        to[at * channels + c] = from[c * channel_stride + at * column_stride];
      }
    }
  }
}

/* Copies what a box reads to `to`, padding included, and describes the copy. */
static inline Images stage_box(const Convolution *conv, Extent first, Extent size, float *to) {
  const Window *window = &conv->window;
  const int64_t height = footprint(&window->rows, size.rows);
  const int64_t width = footprint(&window->columns, size.columns), channels = conv->channels;
  const int64_t top = first_input(&window->rows, first.rows);
  const int64_t left = first_input(&window->columns, first.columns);
  const int64_t begin = max_i64(0, -left), end = min_i64(width, window->columns.inputs - left);
  const Images staged = {to, height * width * channels, 1, width * channels, channels};
  for (int64_t image = 0; image < size.images; image++) {
    for (int64_t row = top; row < top + height; row++, to += width * channels) {
      if (row < 0 || row >= window->rows.inputs || end <= begin) {
        memset(to, 0, width * channels * sizeof(float));
        continue;
      }
      const float *from = pixel_at(&window->x, first.images + image, row, left + begin);
      if (begin > 0) memset(to, 0, begin * channels * sizeof(float));
      stage_pixels(&window->x, from, to + begin * channels, end - begin, channels);
      if (end < width) memset(to + end * channels, 0, (width - end) * channels * sizeof(float));
    }
  }
  return staged;
}

static inline void list_pixels(const Convolution *conv, Extent first, Extent size,
                               BoxPixels *pixels, float *spare) {
  const Window *window = &conv->window;
  int64_t image = 0, top = 0, left = 0;
  if (conv->stages) {
    pixels->source = stage_box(conv, first, size, spare);
    pixels->pads = false;
  } else {
    image = first.images;
    top = first_input(&window->rows, first.rows);
    left = first_input(&window->columns, first.columns);
    pixels->source = window->x;
    pixels->pads = top < 0 || top + footprint(&window->rows, size.rows) > window->rows.inputs ||
                   left < 0 ||
                   left + footprint(&window->columns, size.columns) > window->columns.inputs;
    if (pixels->pads) memset(spare, 0, conv->group_inputs * sizeof(float));
  }
  pixels->out = pixel_at(&window->y, first.images, first.rows, first.columns);
  pixels->residual = pixel_at(&conv->residual, first.images, first.rows, first.columns);
  const int64_t stride = window->columns.stride, step = stride * pixels->source.column_stride;
  int64_t count = 0;
  for (int64_t n = 0; n < size.images; n++) {
    for (int64_t row = 0; row < size.rows; row++, count += size.columns) {
      const int64_t y = top + row * window->rows.stride;
      const int64_t origin = pixel_offset(&pixels->source, image + n, y, left);
      for (int64_t at = 0; at < size.columns; at++)
        pixels->origins[count + at] = origin + at * step;
      for (int64_t at = 0; pixels->pads && at < size.columns; at++) {
        pixels->tops[count + at] = (int32_t)y;
        pixels->lefts[count + at] = (int32_t)(left + at * stride);
      }
    }
  }
  pixels->count = count;
}

#endif
