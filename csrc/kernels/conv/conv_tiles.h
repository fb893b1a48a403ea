/* A block of a convolution by the register tiles of the matrix product, a block of taps at a time.
 * A tile that touches the border of an image aims the taps that fall outside at zeros. */
#ifndef MSD_KERNELS_CONV_TILES_H
#define MSD_KERNELS_CONV_TILES_H

#include "kernels/conv/conv_blocks.h"

#define TAP_BLOCK_DEPTH 768 /* the depth whose weights stay cached while a block's tiles pass */
#define BLOCK_TAPS 32

/* Up to TILE_COLUMNS filters of one group, and what follows from that. */
typedef struct FilterStrip {
  int64_t first_input, first_output, count; /* channels */
  const float *weights;
  const Epilogue *epilogue;
  bool streams; /* whether the filters lie beyond the cache */
} FilterStrip;

/* Taps that are summed in one pass over a block. Each is a run of `depth` floats. */
typedef struct TapBlock {
  Span rows, columns; /* of the filter */
  int64_t count, depth;
  GemmTap taps[BLOCK_TAPS];
} TapBlock;

typedef struct TileScratch {
  const BlockPixels *pixels;
  const float *zeros; /* one for each of a group's inputs, if the block pads */
  Fetches *fetches;   /* for the images, which go before the filters */
  Fetches filter_fetches;
  TapBlock block;
  GemmTap border_taps[BLOCK_TAPS];
  const float *rows[BLOCK_TAPS * MAX_TILE_ROWS];
} TileScratch;

MSD_INLINE GemmTap tap_at(const Convolution *conv, const Images *source, int64_t row,
                          int64_t column) {
  return (GemmTap){
      .input = tap_offset(&conv->window, source, row, column),
      .weight_row = (row * conv->window.columns.kernel + column) * conv->group_inputs,
  };
}

static inline void list_taps(const Convolution *conv, const Images *source, TapBlock *block) {
  const int64_t width = block->columns.end - block->columns.begin;
  const int64_t run = joins_taps(conv, source->column_stride) ? width : 1;
  block->depth = run * conv->group_inputs;
  block->count = 0;
  for (int64_t row = block->rows.begin; row < block->rows.end; row++) {
    for (int64_t column = block->columns.begin; column < block->columns.end; column += run) {
      block->taps[block->count++] = tap_at(conv, source, row, column);
    }
  }
}

MSD_INLINE bool touches_border(const Window *window, const BlockPixels *pixels, int64_t first,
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
static inline void aim_border_tile(const Convolution *conv, TileScratch *scratch, int64_t channel,
                                   int64_t first, GemmTile *tile) {
  const Window *window = &conv->window;
  const BlockPixels *pixels = scratch->pixels;
  const TapBlock *block = &scratch->block;
  const float *zeros = scratch->zeros;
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
        *pointers++ = is_inside ? pixels->origins[at] + (channel + tap.input) : zeros;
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

/* Adds one block of taps, over the inputs from `channel` on, to every pixel in the block. */
static inline void pass_over_block(const Convolution *conv, TileScratch *scratch, int64_t channel,
                                   GemmTile *tile) {
  const BlockPixels *pixels = scratch->pixels;
  const int64_t height = even_share(pixels->count, tile_rows(tile->column_count));
  for (int64_t first = 0; first < pixels->count; first += height) {
    tile->row_count = (int32_t)min_i64(height, pixels->count - first);
    tile->out = pixels->out + first * tile->out_stride + tile->first_column;
    if (pixels->residual) {
      tile->residual = pixels->residual + first * tile->residual_stride + tile->first_column;
    }
    if (pixels->pads && touches_border(&conv->window, pixels, first, tile->row_count)) {
      aim_border_tile(conv, scratch, channel, first, tile);
    } else {
      for (int32_t row = 0; row < tile->row_count; row++) {
        scratch->rows[row] = pixels->origins[first + row] + channel;
      }
      tile->rows_per_tap = 0;
      tile->taps = scratch->block.taps;
      tile->tap_count = scratch->block.count;
      tile->depth = scratch->block.depth;
    }
    deal_fetches(scratch->fetches->count ? scratch->fetches : &scratch->filter_fetches, tile);
    run_tile(tile);
  }
}

/* Has a pass fetch the weights of the next: further down its panels, or atop the next panels. */
MSD_INLINE void fetch_next_filters(TileScratch *scratch, const GemmTile *tile) {
  const TapBlock *block = &scratch->block;
  const int64_t panels = ceil_div(tile->column_count, PANEL), depth = block->count * block->depth;
  const int64_t next =
      tile->epilogue ? panels * tile->panel_stride : (block->taps[0].weight_row + depth) * PANEL;
  Fetches *fetches = &scratch->filter_fetches;
  clear_fetches(fetches);
  for (int64_t panel = 0; panel < panels; panel++) {
    add_fetch(fetches, tile->weights + next + panel * tile->panel_stride, depth * PANEL);
  }
  const int64_t tiles = parts_of(scratch->pixels->count, tile_rows(tile->column_count));
  const bool shares_pass = scratch->fetches->count > 0;
  if (shares_pass) pace_fetches(scratch->fetches, tiles * depth / 2);
  pace_fetches(fetches, shares_pass ? tiles * depth / 2 : tiles * depth);
}

static inline void convolve_by_tiles(const Convolution *conv, TileScratch *scratch,
                                     const FilterStrip *strip) {
  const Images *source = &scratch->pixels->source;
  const int64_t height = conv->window.rows.kernel, width = conv->window.columns.kernel;
  GemmTile tile = {
      .rows = scratch->rows,
      .weights = strip->weights,
      .panel_stride = conv->depth * PANEL,
      .depth_stride = PANEL,
      .column_count = (int32_t)strip->count,
      .out_stride = conv->window.y.column_stride,
      .first_column = strip->first_output,
      .residual_stride = conv->residual.column_stride,
  };
  const bool lists_rows = !scratch->pixels->pads && joins_taps(conv, source->column_stride);
  int64_t taps =
      conv->depth <= TAP_BLOCK_DEPTH ? height * width : TAP_BLOCK_DEPTH / conv->group_inputs;
  taps = max_i64(1, min_i64(taps, lists_rows ? BLOCK_TAPS * width : BLOCK_TAPS));
  const int64_t columns_step = even_share(width, taps);
  const int64_t rows_step = taps >= height * width ? height : even_share(height, taps / width);
  TapBlock *block = &scratch->block;
  clear_fetches(&scratch->filter_fetches);
  int64_t row = 0, column = 0;
  /* A filter without taps still takes one pass, for its epilogue. */
  while (!tile.epilogue) {
    block->rows = (Span){row, min_i64(height, row + rows_step)};
    block->columns = (Span){column, min_i64(width, column + columns_step)};
    list_taps(conv, source, block);
    column = block->columns.end == width ? 0 : block->columns.end;
    if (column == 0) row = block->rows.end;
    if (row == height) tile.epilogue = strip->epilogue;
    if (strip->streams) fetch_next_filters(scratch, &tile);
    tile.fetches_destination =
        strip->streams && conv->streams_images && (!tile.accumulates || scratch->pixels->residual);
    pass_over_block(conv, scratch, strip->first_input, &tile);
    tile.accumulates = true;
  }
}

#endif
