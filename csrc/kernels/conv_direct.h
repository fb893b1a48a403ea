/* Convolution as an implicit matrix product: output pixels are the rows, output channels the
 * columns, and the depth runs over the filter's taps and the input channels. A tile that touches
 * the border of an image aims the taps that fall outside at zeros. */
#ifndef MSD_KERNELS_CONV_DIRECT_H
#define MSD_KERNELS_CONV_DIRECT_H

#include "kernels/conv_boxes.h"
#include "kernels/conv_dots.h"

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
      deal_fetches(&scratch->fetches, tile);
      run_tile(tile);
    }
  }
}

/* Has a pass fetch the weights of the next: further down its panels, or atop the next panels. */
MSD_INLINE void fetch_next_filters(const Convolution *conv, ConvScratch *scratch,
                                   const GemmTile *tile) {
  const TapBlock *block = &scratch->block;
  const int64_t panels = ceil_div(tile->column_count, PANEL), depth = block->count * block->depth;
  const int64_t next =
      tile->epilogue ? panels * tile->panel_stride : (block->taps[0].weight_row + depth) * PANEL;
  clear_fetches(&scratch->fetches);
  for (int64_t panel = 0; panel < panels; panel++) {
    add_fetch(&scratch->fetches, tile->weights + next + panel * tile->panel_stride, depth * PANEL);
  }
  const int64_t tiles = parts_of(scratch->pixels.count, tile_rows(tile->column_count));
  pace_fetches(&scratch->fetches, tiles * depth);
}

/* Has a box fetch the outputs that follow its own, and as large a share of the inputs. Those lie
 * one row of boxes on, and are taken in the order of memory, whichever box will need them. */
MSD_INLINE void fetch_next_pixels(const Convolution *conv, ConvScratch *scratch, Extent first,
                                  Extent size) {
  const Window *window = &conv->window;
  const Slide *rows = &window->rows, *columns = &window->columns;
  const BoxPixels *pixels = &scratch->pixels;
  Fetches *fetches = &scratch->fetches;
  const int64_t out_floats = pixels->count * window->y.column_stride;
  add_fetch(fetches, pixels->out + out_floats, out_floats);
  if (pixels->residual) {
    const int64_t floats = pixels->count * conv->residual.column_stride;
    add_fetch(fetches, pixels->residual + floats, floats);
  }
  if (window->x.channel_stride == 1) {
    const bool is_signal = rows->inputs == 1;
    const int64_t row = is_signal ? 0 : first_input(rows, first.rows) + footprint(rows, size.rows);
    const int64_t column = first.columns * columns->stride * rows->stride +
                           (is_signal ? footprint(columns, size.columns) - columns->pad : 0);
    add_fetch(fetches, pixel_at(&window->x, first.images, row, column),
              pixels->count * rows->stride * columns->stride * window->x.column_stride);
  }
  const int64_t tiles =
      parts_of(pixels->count, tile_rows(conv->group_outputs)) * conv->column_tiles;
  pace_fetches(fetches, tiles * conv->channels * rows->kernel * columns->kernel);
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
    if (row == height) tile.epilogue = &conv->tile_epilogue;
    if (conv->streams_filters) fetch_next_filters(conv, scratch, &tile);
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
  clear_fetches(&scratch->fetches);
  if (conv->streams_images) fetch_next_pixels(conv, scratch, first, size);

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
  if (conv->activates_boxes) {
    activate_rows(&conv->epilogue, scratch->pixels.out, window->y.column_stride,
                  scratch->pixels.count, conv->group_outputs);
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
