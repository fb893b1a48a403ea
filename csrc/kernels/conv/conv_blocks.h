/* How a convolution is cut into blocks of output pixels, and where each block finds its input:
 * in place, or staged in the workspace. */
#ifndef MSD_KERNELS_CONV_BLOCKS_H
#define MSD_KERNELS_CONV_BLOCKS_H

#include "kernels/conv/conv_staging.h"
#include "kernels/linalg/gemm_fetch.h"

#define MAX_BLOCK_PIXELS 480
#define MIN_BLOCK_PIXELS 5
#define STAGED_FLOATS 49152 /* a block shrinks until its staged input is this small */
#define SPARE_ORIGINS 8

typedef struct Convolution {
  Window window;
  Images residual;
  Epilogue epilogue;
  const float *filters;
  int64_t groups, channels, group_inputs, group_outputs;
  int64_t depth;       /* the weights of one filter */
  bool streams_images; /* whether they lie beyond the cache */
  /* Whether every block is staged, and whether those are that would read padding. */
  bool stages_always, stages_padding;
  Extent block, blocks;
} Convolution;

/* The pixels of one block, in the order of the output, and the data that they read. */
typedef struct BlockPixels {
  Images source; /* gives the strides between taps */
  bool pads;     /* whether any tap falls outside the data */
  int64_t count;
  float *out;
  const float *residual;
  const float *origins[MAX_BLOCK_PIXELS + SPARE_ORIGINS];  /* of each pixel's first tap */
  int32_t tops[MAX_BLOCK_PIXELS], lefts[MAX_BLOCK_PIXELS]; /* listed only if the block pads */
} BlockPixels;

/* All but the blocks, and `stages_padding`. */
MSD_INLINE void read_convolution(Convolution *conv, const MsdCall *call) {
  conv->window = read_window(call);
  conv->residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL));
  conv->epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS);
  conv->filters = call->inputs[CONV_FILTERS].data;
  conv->groups = call->params[CONV_GROUPS];
  conv->channels = call->inputs[CONV_X].shape[1];
  conv->group_inputs = parts_of(conv->channels, conv->groups);
  conv->group_outputs = parts_of(call->outputs[0].shape[1], conv->groups);
  conv->depth = conv->window.rows.kernel * conv->window.columns.kernel * conv->group_inputs;
  conv->stages_always = conv->window.x.channel_stride != 1 && conv->channels > 1 && conv->depth;
  conv->streams_images =
      element_count(&call->inputs[CONV_X]) + element_count(&call->outputs[0]) > RESIDENT_FLOATS;
}

MSD_INLINE int64_t output_pixels(const Window *window) {
  return window->batch * window->rows.outputs * window->columns.outputs;
}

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

/* Whether a window is so dilated that staging would mostly copy what its block never reads. */
MSD_INLINE bool is_sparse(const Window *window) {
  return window->rows.kernel > 1 && window->rows.dilation * window->columns.dilation > 4;
}

/* Whether the taps of one filter row read one unbroken run. */
MSD_INLINE bool joins_taps(const Convolution *conv, int64_t column_stride) {
  return column_stride * conv->window.columns.dilation == conv->group_inputs;
}

MSD_INLINE int64_t tap_offset(const Window *window, const Images *source, int64_t row,
                              int64_t column) {
  return pixel_offset(source, 0, row * window->rows.dilation, column * window->columns.dilation);
}

/* Part of a row, whole rows or whole images, so that a block's outputs are evenly spaced.
 * No side shrinks as `pixels` grows. */
static inline Extent block_of(const Convolution *conv, int64_t pixels) {
  const Window *window = &conv->window;
  const int64_t width = window->columns.outputs, height = window->rows.outputs;
  Extent block = {1, 1, even_share(width, pixels)};
  if (block.columns < width || !joins_rows(&window->y, window)) return block;
  if (!joins_rows(&conv->residual, window)) return block;
  block.rows =
      height * width <= pixels ? height : even_share(height, parts_of(pixels + 1, width) - 1);
  if (block.rows < height || window->batch == 1 || !joins_images(&window->y, window)) return block;
  if (!joins_images(&conv->residual, window)) return block;
  block.images = even_share(window->batch, pixels / (height * width));
  return block;
}

MSD_INLINE bool has_dense_rows(const Convolution *conv) {
  const Window *window = &conv->window;
  return window->x.column_stride == conv->channels &&
         (window->rows.inputs == 1 ||
          window->x.row_stride == window->columns.inputs * conv->channels);
}

/* Picks the largest block of up to `pixels` whose staging is small, and gives the floats for that.
 */
MSD_INLINE int64_t fit_block(Convolution *conv, int64_t pixels) {
  const Window *window = &conv->window;
  conv->block = block_of(conv, pixels);
  conv->stages_padding &=
      conv->depth && (reads_padding(&window->rows) || reads_padding(&window->columns));
  if (!conv->stages_always && !conv->stages_padding) return 0;
  int64_t floats = staged_floats(window, conv->channels, conv->block);
  for (pixels /= 2; pixels >= MIN_BLOCK_PIXELS && floats > STAGED_FLOATS; pixels /= 2) {
    conv->block = block_of(conv, pixels);
    floats = staged_floats(window, conv->channels, conv->block);
  }
  /* Staged sides are as far apart as the rows of the input. */
  const int64_t height = min_i64(window->rows.inputs, footprint(&window->rows, conv->block.rows));
  if (height > 1 && !conv->stages_always && has_dense_rows(conv)) {
    floats = max_i64(floats, height * window->x.row_stride);
  }
  return round_up(floats + STAGING_SLACK, PANEL);
}

/* Shrinks the block to at most `pixels`, and gives the number of blocks. */
MSD_INLINE int64_t count_blocks(Convolution *conv, int64_t pixels) {
  const Window *window = &conv->window;
  if (conv->block.images * conv->block.rows * conv->block.columns > pixels) {
    conv->block = block_of(conv, pixels);
  }
  conv->blocks = (Extent){parts_of(window->batch, conv->block.images),
                          parts_of(window->rows.outputs, conv->block.rows),
                          parts_of(window->columns.outputs, conv->block.columns)};
  return conv->blocks.images * conv->blocks.rows * conv->blocks.columns;
}

/* Takes a block's number off `*item`. */
MSD_INLINE Block next_block(const Convolution *conv, int64_t *item) {
  const Window *window = &conv->window;
  Extent first;
  first.columns = next_index(item, conv->blocks.columns) * conv->block.columns;
  first.rows = next_index(item, conv->blocks.rows) * conv->block.rows;
  first.images = next_index(item, conv->blocks.images) * conv->block.images;
  return (Block){first,
                 {min_i64(conv->block.images, window->batch - first.images),
                  min_i64(conv->block.rows, window->rows.outputs - first.rows),
                  min_i64(conv->block.columns, window->columns.outputs - first.columns)}};
}

MSD_INLINE bool pads_outputs(const WindowAxis *slide, int64_t first, int64_t count) {
  const int64_t start = first_input(slide, first);
  return start < 0 || start + footprint(slide, count) > slide->inputs;
}

/* Lists the origins of a block of `size`, whose first pixel's is `corner`, `pitch` to a row. */
MSD_INLINE void list_origins(const Window *window, const Images *source, const float *corner,
                             Extent size, const float **origins, int64_t pitch) {
  const int64_t step = window->columns.stride * source->column_stride;
  const int64_t row_step = window->rows.stride * source->row_stride;
  if (pitch == size.columns && row_step == pitch * step) {
    pitch = size.columns *= size.rows;
    size.rows = 1;
  }
  for (int64_t image = 0; image < size.images; image++) {
    for (int64_t row = 0; row < size.rows; row++, origins += pitch) {
      const float *first = corner + image * source->image_stride + row * row_step;
      for (int64_t at = 0; at < size.columns; at++) origins[at] = first + at * step;
    }
  }
}

static inline void list_corners(const Window *window, const Block *block, BlockPixels *pixels) {
  const int64_t left = first_input(&window->columns, block->first.columns);
  const int64_t stride = window->columns.stride, columns = block->size.columns;
  for (int64_t image = 0, count = 0; image < block->size.images; image++) {
    for (int64_t row = 0; row < block->size.rows; row++, count += columns) {
      const int64_t top = first_input(&window->rows, block->first.rows + row);
      for (int64_t at = 0; at < columns; at++) {
        pixels->tops[count + at] = (int32_t)top;
        pixels->lefts[count + at] = (int32_t)(left + at * stride);
      }
    }
  }
}

/* The columns of a block that read the padding at its left and right, if they are few of many. */
static inline bool find_sides(const Convolution *conv, const Block *block, Block sides[2]) {
  const WindowAxis *columns = &conv->window.columns;
  if (block->size.images > 1 || !has_dense_rows(conv)) return false;
  const int64_t left = first_input(columns, block->first.columns);
  const int64_t width = footprint(columns, block->size.columns);
  sides[0] = sides[1] = *block;
  sides[0].size.columns = parts_of(max_i64(0, -left), columns->stride);
  sides[1].size.columns = parts_of(max_i64(0, left + width - columns->inputs), columns->stride);
  sides[1].first.columns += block->size.columns - sides[1].size.columns;
  const int64_t staged =
      footprint(columns, sides[0].size.columns + 1) + footprint(columns, sides[1].size.columns + 1);
  return 2 * (staged * conv->channels + STAGING_SLACK) <=
         min_i64(width, columns->inputs) * conv->channels;
}

/* Aims the pixels of the sides at copies that have the strides of the input. */
static inline void stage_sides(const Convolution *conv, const Block *block, const Block sides[2],
                               BlockPixels *pixels, float *stage) {
  const Window *window = &conv->window;
  for (const Block *side = sides; side < sides + 2; side++) {
    if (side->size.columns == 0) continue;
    stage_inputs(window, conv->channels, side, stage, window->x.row_stride);
    const float **origins = pixels->origins + (side->first.columns - block->first.columns);
    list_origins(window, &window->x, stage, side->size, origins, block->size.columns);
    stage += footprint(&window->columns, side->size.columns) * conv->channels + STAGING_SLACK;
  }
}

/* `stage` has the room that `fit_block` gave. */
static inline void list_pixels(const Convolution *conv, const Block *block, BlockPixels *pixels,
                               float *stage) {
  const Window *window = &conv->window;
  const Extent first = block->first, size = block->size;
  const bool pads_rows = pads_outputs(&window->rows, first.rows, size.rows);
  const bool pads =
      conv->depth && (pads_rows || pads_outputs(&window->columns, first.columns, size.columns));
  const bool stages = conv->stages_always || (pads && conv->stages_padding);
  Block sides[2];
  const bool stages_sides =
      stages && !conv->stages_always && !pads_rows && find_sides(conv, block, sides);
  if (stages && !stages_sides) {
    const int64_t pitch = footprint(&window->columns, size.columns) * conv->channels;
    pixels->source = stage_inputs(window, conv->channels, block, stage, pitch);
  } else {
    pixels->source = window->x;
    pixels->source.data = pixel_at(&window->x, first.images, first_input(&window->rows, first.rows),
                                   first_input(&window->columns, first.columns));
  }
  list_origins(window, &pixels->source, pixels->source.data, size, pixels->origins, size.columns);
  if (stages_sides) stage_sides(conv, block, sides, pixels, stage);
  pixels->pads = pads && !stages;
  if (pixels->pads) list_corners(window, block, pixels);
  pixels->count = size.images * size.rows * size.columns;
  pixels->out = pixel_at(&window->y, first.images, first.rows, first.columns);
  pixels->residual = pixel_at(&conv->residual, first.images, first.rows, first.columns);
}

/* Has a block fetch the rows that it reads itself, where they are whole. */
MSD_INLINE void fetch_own_inputs(const Convolution *conv, const Block *block, Fetches *fetches) {
  const Window *window = &conv->window;
  if (conv->stages_always || !has_dense_rows(conv) || window->rows.stride > window->rows.kernel)
    return;
  const int64_t top = max_i64(0, first_input(&window->rows, block->first.rows));
  const int64_t left = max_i64(0, first_input(&window->columns, block->first.columns));
  const int64_t rows =
      min_i64(window->rows.inputs - top, footprint(&window->rows, block->size.rows));
  if (rows > 1 && block->size.columns < window->columns.outputs) return;
  const int64_t columns =
      min_i64(window->columns.inputs, footprint(&window->columns, block->size.columns));
  add_fetch(fetches, pixel_at(&window->x, block->first.images, top, left),
            pixel_offset(&window->x, block->size.images - 1, rows - 1, columns));
}

/* Has a block fetch the outputs that follow its own, and as large a share of the inputs. Those lie
 * one row of blocks on, and are taken in the order of memory, whichever block will need them. */
MSD_INLINE void fetch_next_block(const Convolution *conv, const Block *block,
                                 const BlockPixels *pixels, Fetches *fetches) {
  const Window *window = &conv->window;
  const WindowAxis *rows = &window->rows, *columns = &window->columns;
  const Extent first = block->first, size = block->size;
  const int64_t out_floats = pixels->count * window->y.column_stride;
  add_fetch(fetches, pixels->out + out_floats, out_floats);
  if (pixels->residual) {
    const int64_t floats = pixels->count * conv->residual.column_stride;
    add_fetch(fetches, pixels->residual + floats, floats);
  }
  if (window->x.channel_stride != 1) return;
  const bool is_signal = rows->inputs == 1;
  const int64_t row = is_signal ? 0 : first_input(rows, first.rows) + footprint(rows, size.rows);
  const int64_t column = first.columns * columns->stride * rows->stride +
                         (is_signal ? footprint(columns, size.columns) - columns->pad : 0);
  add_fetch(fetches, pixel_at(&window->x, first.images, row, column),
            pixels->count * rows->stride * columns->stride * window->x.column_stride);
}

#endif
