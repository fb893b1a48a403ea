/* Convolution as an implicit matrix product: output pixels are the rows, output channels the
 * columns, and the depth runs over the filter's taps and the input channels.
 *
 * Work goes in boxes of output pixels. Where a box reads channels-last data in place, a tile that
 * touches the border aims its taps at zeros. Images of few channels, whose taps would be too short
 * for that, are staged: the box's input is copied, with its padding, to the workspace. */
#ifndef MSD_KERNELS_CONV_DIRECT_H
#define MSD_KERNELS_CONV_DIRECT_H

#include "kernels/conv_dots.h"
#include "kernels/conv_window.h"
#include "kernels/gemm_tile.h"

#define BOX_PIXELS 240
#define STAGED_FLOATS 16384 /* a box shrinks until its staged input is this small */
#define TAP_BLOCK_DEPTH 768 /* the depth whose weights stay cached while a box's tiles pass */
#define BLOCK_TAPS 32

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
  if (conv->groups > 1 || conv->channels >= 32) return false;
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
  int64_t box_pixels = BOX_PIXELS;
  conv->parts = 1;
  if (threads > 1 && pixels < 4 * threads * BOX_PIXELS) {
    /* With few pixels the weights are the larger operand, so each thread takes some of them. */
    conv->parts = min_i64(tiles, 2 * threads);
    if (conv->parts < threads) box_pixels = min_i64(BOX_PIXELS, ceil_div(pixels, 2 * threads));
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

MSD_INLINE GemmTap tap_at(const Convolution *conv, const Images *source, int64_t row,
                          int64_t column) {
  const Window *window = &conv->window;
  return (GemmTap){
      .input =
          pixel_offset(source, 0, row * window->rows.dilation, column * window->columns.dilation),
      .weight_row = (row * window->columns.kernel + column) * conv->group_inputs,
  };
}

/* Whether the taps of one filter row read one unbroken run. */
MSD_INLINE bool joins_taps(const Convolution *conv, const Images *source) {
  return source->column_stride * conv->window.columns.dilation == conv->group_inputs;
}

static inline void list_taps(const Convolution *conv, const Images *source, TapBlock *block) {
  const int64_t run = joins_taps(conv, source) ? block->columns.end - block->columns.begin : 1;
  block->depth = run * conv->group_inputs;
  block->count = 0;
  for (int64_t row = block->rows.begin; row < block->rows.end; row++) {
    for (int64_t column = block->columns.begin; column < block->columns.end; column += run) {
      block->taps[block->count++] = tap_at(conv, source, row, column);
    }
  }
}

MSD_INLINE bool touches_border(const Window *window, const BoxPixels *pixels, int64_t first,
                               int64_t count) {
  const int32_t last_top = (int32_t)(window->rows.inputs - footprint(&window->rows, 1));
  const int32_t last_left = (int32_t)(window->columns.inputs - footprint(&window->columns, 1));
  int32_t margins = 0;
  for (int64_t at = first; at < first + count; at++) {
    const int32_t top = pixels->tops[at], left = pixels->lefts[at];
    margins |= top | left | (last_top - top) | (last_left - left);
  }
  return margins < 0;
}

/* Gives each tap pointers of its own, and leaves out those that meet nothing but padding. */
static inline void aim_border_tile(const Convolution *conv, ConvScratch *scratch, const float *data,
                                   int64_t first, GemmTile *tile) {
  const Window *window = &conv->window;
  const BoxPixels *pixels = &scratch->pixels;
  const TapBlock *block = &scratch->block;
  const float *zeros = (const float *)(scratch + 1);
  const uint64_t height = window->rows.inputs, width = window->columns.inputs;
  const int64_t rows = tile->row_count;
  int64_t count = 0;
  for (int64_t row = block->rows.begin; row < block->rows.end; row++) {
    for (int64_t column = block->columns.begin; column < block->columns.end; column++) {
      const GemmTap tap = tap_at(conv, &pixels->source, row, column);
      const int64_t down = row * window->rows.dilation, right = column * window->columns.dilation;
      const float **pointers = scratch->rows + count * rows;
      bool reads_any = false;
      for (int64_t at = first; at < first + rows; at++) {
        const bool is_inside = ((uint64_t)(pixels->tops[at] + down) < height) &
                               ((uint64_t)(pixels->lefts[at] + right) < width);
        *pointers++ = is_inside ? data + (pixels->origins[at] + tap.input) : zeros;
        reads_any |= is_inside;
      }
      scratch->border_taps[count] = (GemmTap){0, tap.weight_row};
      count += reads_any;
    }
  }
  tile->rows_per_tap = rows;
  tile->taps = scratch->border_taps;
  tile->tap_count = count;
  tile->depth = conv->group_inputs;
}

/* Adds one block of taps to one column tile of every pixel in the box. */
static inline void pass_over_box(const Convolution *conv, ConvScratch *scratch, const float *data,
                                 GemmTile *tile) {
  const BoxPixels *pixels = &scratch->pixels;
  const int64_t most = conv->has_dot_filters ? DOT_ROWS : tile_rows(tile->column_count);
  const int64_t height = even_share(pixels->count, most);
  for (int64_t first = 0; first < pixels->count; first += height) {
    tile->row_count = (int32_t)min_i64(height, pixels->count - first);
    tile->out = pixels->out + first * tile->out_stride + tile->first_column;
    if (pixels->residual) {
      tile->residual = pixels->residual + first * tile->residual_stride + tile->first_column;
    }
    if (pixels->pads && touches_border(&conv->window, pixels, first, tile->row_count)) {
      aim_border_tile(conv, scratch, data, first, tile);
    } else {
      for (int32_t row = 0; row < tile->row_count; row++) {
        scratch->rows[row] = data + pixels->origins[first + row];
      }
      tile->rows_per_tap = 0;
      tile->taps = scratch->block.taps;
      tile->tap_count = scratch->block.count;
      tile->depth = scratch->block.depth;
    }
    if (conv->has_dot_filters) {
      run_dots(tile);
    } else {
      run_tile(tile);
    }
  }
}

/* The output channels of `group` from `first`, `count` of them, for every pixel in the box. */
static inline void convolve_columns(const Convolution *conv, ConvScratch *scratch, int64_t group,
                                    int64_t first, int64_t count) {
  const Images *source = &scratch->pixels.source;
  const int64_t height = conv->window.rows.kernel, width = conv->window.columns.kernel;
  const int64_t depth = height * width * conv->group_inputs;
  const int64_t padded_outputs =
      conv->has_dot_filters ? conv->group_outputs : round_up(conv->group_outputs, PANEL);
  GemmTile tile = {
      .rows = scratch->rows,
      .weights = conv->filters + (group * padded_outputs + first) * depth,
      .panel_stride = conv->has_dot_filters ? depth : depth * PANEL,
      .depth_stride = PANEL,
      .column_count = (int32_t)count,
      .out_stride = conv->window.y.column_stride,
      .first_column = group * conv->group_outputs + first,
      .residual_stride = conv->residual.column_stride,
  };
  const bool lists_rows = !scratch->pixels.pads && joins_taps(conv, source);
  int64_t taps = depth <= TAP_BLOCK_DEPTH ? height * width : TAP_BLOCK_DEPTH / conv->group_inputs;
  taps = max_i64(1, min_i64(taps, lists_rows ? BLOCK_TAPS * width : BLOCK_TAPS));
  const int64_t columns_step = even_share(width, taps);
  const int64_t rows_step = taps >= height * width ? height : even_share(height, taps / width);
  TapBlock *block = &scratch->block;
  int64_t row = 0, column = 0;
  /* A filter without taps still takes one pass, for its epilogue. */
  while (!tile.epilogue) {
    block->rows = (Span){row, min_i64(height, row + rows_step)};
    block->columns = (Span){column, min_i64(width, column + columns_step)};
    list_taps(conv, source, block);
    column = block->columns.end == width ? 0 : block->columns.end;
    if (column == 0) row = block->rows.end;
    if (row == height) tile.epilogue = &conv->epilogue;
    pass_over_box(conv, scratch, source->data + group * conv->group_inputs, &tile);
    tile.accumulates = true;
  }
}

static void convolve_box(void *context, int64_t item, int32_t thread) {
  const Convolution *conv = context;
  const Window *window = &conv->window;
  ConvScratch *scratch = (ConvScratch *)(conv->workspace + thread * conv->thread_bytes);
  Extent first;
  first.columns = next_index(&item, conv->boxes.columns) * conv->box.columns;
  first.rows = next_index(&item, conv->boxes.rows) * conv->box.rows;
  first.images = next_index(&item, conv->boxes.images) * conv->box.images;
  const Extent size = {min_i64(conv->box.images, window->batch - first.images),
                       min_i64(conv->box.rows, window->rows.outputs - first.rows),
                       min_i64(conv->box.columns, window->columns.outputs - first.columns)};
  list_pixels(conv, first, size, &scratch->pixels, (float *)(scratch + 1));

  const int64_t tiles = conv->groups * conv->column_tiles;
  const int64_t panels = ceil_div(conv->group_outputs, PANEL);
  const int64_t end = parts_of(tiles * (item + 1), conv->parts);
  for (int64_t at = parts_of(tiles * item, conv->parts); at < end; at++) {
    int64_t group = at;
    const int64_t tile = next_index(&group, conv->column_tiles);
    const int64_t begin = parts_of(panels * tile, conv->column_tiles) * PANEL;
    const int64_t stop = parts_of(panels * (tile + 1), conv->column_tiles) * PANEL;
    convolve_columns(conv, scratch, group, begin, min_i64(stop, conv->group_outputs) - begin);
  }
}

static inline int64_t direct_workspace(const MsdCall *call, bool has_dot_filters) {
  if (element_count(&call->outputs[0]) == 0) return 0;
  Convolution conv;
  read_convolution(&conv, call, has_dot_filters);
  return conv.thread_bytes * call->threads->count;
}

static inline int convolve_directly(MsdCall *call, bool has_dot_filters) {
  Convolution conv;
  read_convolution(&conv, call, has_dot_filters);
  const int64_t items = conv.boxes.images * conv.boxes.rows * conv.boxes.columns * conv.parts;
  for_each_item(call, items, conv.work, convolve_box, &conv);
  return MSD_OK;
}

#endif
