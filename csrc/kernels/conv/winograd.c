/* Winograd convolution, for one group and strides of 1.
 *
 * The output is cut into patches. The inputs of a block of patches are transformed, one matrix
 * product per point sums over the input channels, and the products are transformed back.
 * The arguments are those of conv_f32, with adjacent channels in x, and then the transformed
 * filters as "panels" (points across, points down, chunks * C, M). A long filter is cut into
 * chunks of columns, each of which meets its own inputs as if they were further channels.
 *
 * Last come the levels that winograd_range.h judges each patch by. One that is out of range, as
 * round an outlier, a NaN or the edge of a blank region, is summed directly. */
#include "kernels/conv/conv_direct.h"
#include "kernels/conv/winograd_patches.h"

enum { WINOGRAD_FILTERS = CONV_EPILOGUE_INPUTS + EPILOGUE_INPUTS, WINOGRAD_LEVELS };

/* Each block reads all the filters, so it grows with them. A small one stays in the cache. */
#define SMALL_BLOCK_POINTS 576 /* over all its patches */
#define LARGE_BLOCK_PATCHES 66
#define MAX_BLOCK_PATCHES 72 /* a large block in whole tiles of any height */
#define RESIDENT_FILTER_FLOATS 120000
#define BLOCK_FLOATS 500000 /* the most transformed inputs and products in a block */
#define SHALLOW_DEPTH 128
#define SUM_COLUMNS 64 /* the output channels whose products are held at once */

typedef struct Winograd {
  Convolution conv;
  const Scheme *scheme;
  const float *filters;
  InputLevels levels;
  int64_t depth, points;
  int64_t patch_rows, patch_columns, patches_down, patches_across, patches;
  int64_t block_patches, blocks, column_blocks, parts, work;
  PatchBlock values, products; /* their strides */
  bool overlays; /* whether a point's products take the place of the values of the point before */
  bool streams_filters, is_shallow;
  float *workspace;
  int64_t thread_floats;
} Winograd;

/* Under a dilation of d, d patches interleave. */
MSD_INLINE int64_t patches_along(const WindowAxis *slide, int64_t size) {
  return parts_of(slide->outputs, size * slide->dilation) * slide->dilation;
}

MSD_INLINE int64_t patch_start(const WindowAxis *slide, int64_t size, int64_t index) {
  const int64_t phase = next_index(&index, slide->dilation);
  return index * size * slide->dilation + phase;
}

static void list_patches(const Winograd *winograd, int64_t start, int64_t count, Patch *patches) {
  const Window *window = &winograd->conv.window;
  int64_t image = start, across = next_index(&image, winograd->patches_across);
  int64_t down = next_index(&image, winograd->patches_down);
  for (int64_t at = 0; at < count; at++) {
    patches[at] = (Patch){image, patch_start(&window->rows, winograd->patch_rows, down),
                          patch_start(&window->columns, winograd->patch_columns, across)};
    if (++across < winograd->patches_across) continue;
    across = 0;
    if (++down < winograd->patches_down) continue;
    down = 0;
    image++;
  }
}

/* The weights at one point. */
MSD_INLINE int64_t point_floats(const Winograd *winograd) {
  return round_up(winograd->conv.group_outputs, PANEL) * winograd->depth;
}

/* The products of a block at every point, in whole vectors, for these output channels. */
static void multiply_points(const Winograd *winograd, const PatchBlock *values,
                            const PatchBlock *products, Span channels, Fetches *fetches) {
  static const GemmTap whole_depth = {0, 0};
  const int64_t depth = winograd->depth, count = round_up(channels.end - channels.begin, LANES);
  const int64_t weights_step = point_floats(winograd);
  const float *rows[MAX_TILE_ROWS];
  GemmTile tile = {
      .rows = rows,
      .taps = &whole_depth,
      .tap_count = 1,
      .depth = depth,
      .panel_stride = depth * PANEL,
      .depth_stride = PANEL,
      .out_stride = products->patch_stride,
  };
  const int64_t height = even_share(values->count, tile_rows(count));
  const int64_t steps = parts_of(values->count, height) * depth;
  for (int64_t point = 0; point < winograd->points; point++) {
    for (int64_t column = 0; column < count; column += TILE_COLUMNS) {
      tile.column_count = (int32_t)min_i64(TILE_COLUMNS, count - column);
      tile.weights = winograd->filters + point * weights_step + (channels.begin + column) * depth;
      if (winograd->streams_filters) {
        /* After the last point come the next columns of the first. */
        const bool is_last = point + 1 == winograd->points;
        const int64_t next = is_last ? SUM_COLUMNS * depth - point * weights_step : weights_step;
        clear_fetches(fetches);
        add_fetch(fetches, tile.weights + next, round_up(tile.column_count, PANEL) * depth);
        pace_fetches(fetches, steps);
      }
      const float *row = values->data + point * values->point_stride;
      for (int64_t patch = 0; patch < values->count; patch += height) {
        tile.row_count = (int32_t)min_i64(height, values->count - patch);
        for (int i = 0; i < tile.row_count; i++, row += values->patch_stride) rows[i] = row;
        tile.out =
            products->data + point * products->point_stride + patch * tile.out_stride + column;
        deal_fetches(fetches, &tile);
        run_tile(&tile);
      }
    }
  }
}

/* The same for a short depth and filters that stay in the cache. */
static void multiply_points_shallow(const Winograd *winograd, const PatchBlock *values,
                                    const PatchBlock *products, Span channels, Fetches *fetches) {
  const int64_t depth = winograd->depth, count = round_up(channels.end - channels.begin, LANES);
  const float *origins[MAX_BLOCK_PATCHES];
  int64_t offsets[SHALLOW_DEPTH];
  for (int64_t i = 0; i < values->count; i++) origins[i] = values->data + i * values->patch_stride;
  for (int64_t k = 0; k < depth; k++) offsets[k] = k;
  for (int64_t column = 0; column < count; column += next_shallow_columns(count - column)) {
    run_shallow_gemm(&(ShallowGemm){
        .origins = origins,
        .offsets = offsets,
        .pixels = values->count,
        .depth = depth,
        .run = depth,
        .weights = winograd->filters + (channels.begin + column) * depth,
        .columns = next_shallow_columns(count - column),
        .out = products->data + column,
        .out_stride = products->patch_stride,
        .fetches = fetches,
        .repeats = winograd->points - 1,
        .shift_step = values->point_stride,
        .weights_step = point_floats(winograd),
        .out_step = products->point_stride,
    });
  }
}

/* Has a block fetch as much of the images as it covers itself: what follows it in a signal, and
 * in an image its share of the next row of patches, taken in the order of memory. */
static void fetch_next_patches(const Winograd *winograd, Patch first, int64_t count,
                               Fetches *fetches) {
  const Window *window = &winograd->conv.window;
  const int64_t height = winograd->patch_rows, pixels = count * height * winograd->patch_columns;
  const bool is_signal = height == 1;
  const int64_t row = first.row + (is_signal ? 0 : height);
  const int64_t column = is_signal ? first.column + pixels : first.column * height;
  const int64_t below = window->rows.kernel - 1 - window->rows.pad;
  const Images *y = &window->y, *residual = &winograd->conv.residual, *x = &window->x;
  add_fetch(fetches, pixel_at(y, first.image, row, column), pixels * y->column_stride);
  add_fetch(fetches, pixel_at(residual, first.image, row, column),
            pixels * residual->column_stride);
  add_fetch(fetches, pixel_at(x, first.image, row + below, column), pixels * x->column_stride);
  const int64_t outputs = winograd->conv.group_outputs;
  const int64_t tiles = parts_of(count, tile_rows(outputs)) * ceil_div(outputs, TILE_COLUMNS);
  pace_fetches(fetches, tiles * winograd->points * winograd->depth);
}

/* Lists one row of the outputs of a patch, as a block. */
static void list_patch_row(const Winograd *winograd, Patch patch, int64_t row,
                           BlockPixels *pixels) {
  const Window *window = &winograd->conv.window;
  pixels->source = window->x;
  pixels->pads = true;
  pixels->count = outputs_from(&window->columns, patch.column, (int)winograd->patch_columns);
  pixels->out = pixel_at(&window->y, patch.image, row, patch.column);
  pixels->residual = pixel_at(&winograd->conv.residual, patch.image, row, patch.column);
  for (int64_t at = 0; at < pixels->count; at++) {
    const int64_t top = first_input(&window->rows, row);
    const int64_t left =
        first_input(&window->columns, patch.column + at * window->columns.dilation);
    pixels->origins[at] = pixel_at(&window->x, patch.image, top, left);
    pixels->tops[at] = (int32_t)top;
    pixels->lefts[at] = (int32_t)left;
  }
}

/* Writes these output channels of some patches by the direct method. */
static __attribute__((noinline)) void sum_patches_directly(const Winograd *winograd,
                                                           const Patch *patches, int64_t count,
                                                           Span channels, const float *zeros) {
  Convolution conv = winograd->conv;
  const WindowAxis *rows = &conv.window.rows;
  conv.window.y.column_stride *= conv.window.columns.dilation;
  conv.residual.column_stride *= conv.window.columns.dilation;
  BlockPixels pixels;
  Fetches none = {0};
  TileScratch scratch = {.pixels = &pixels, .zeros = zeros, .fetches = &none};
  for (int64_t first = channels.begin; first < channels.end; first += TILE_COLUMNS) {
    const FilterStrip strip = {.first_output = first,
                               .count = min_i64(TILE_COLUMNS, channels.end - first),
                               .weights = conv.filters + first * conv.depth,
                               .epilogue = &conv.epilogue};
    for (const Patch *patch = patches; patch < patches + count; patch++) {
      const int64_t height = outputs_from(rows, patch->row, (int)winograd->patch_rows);
      for (int64_t i = 0; i < height; i++) {
        list_patch_row(winograd, *patch, patch->row + i * rows->dilation, &pixels);
        convolve_by_tiles(&conv, &scratch, &strip);
      }
    }
  }
}

static void convolve_patches(void *context, int64_t item, int32_t thread) {
  const Winograd *winograd = context;
  const Convolution *conv = &winograd->conv;
  const int64_t start = next_index(&item, winograd->blocks) * winograd->block_patches;
  Patch patches[MAX_BLOCK_PATCHES], rejects[MAX_BLOCK_PATCHES];
  PatchBlock values = winograd->values, products = winograd->products;
  values.patches = products.patches = patches;
  const int64_t count = values.count = min_i64(winograd->block_patches, winograd->patches - start);
  list_patches(winograd, start, count, patches);
  float *zeros = winograd->workspace + thread * winograd->thread_floats;
  products.data = zeros + values.patch_stride;
  values.data = products.data + (winograd->overlays ? 1 : winograd->points) * products.point_stride;
  stage_zeros(zeros, conv->channels);
  winograd->scheme->gather(conv, &winograd->levels, &values, rejects, zeros);
  products.count = values.count;

  Fetches fetches = {0};
  if (conv->streams_images && !winograd->streams_filters && values.count == count) {
    fetch_next_patches(winograd, patches[0], values.count, &fetches);
  }
  const int64_t end = parts_of(winograd->column_blocks * (item + 1), winograd->parts);
  for (int64_t at = parts_of(winograd->column_blocks * item, winograd->parts); at < end; at++) {
    const Span channels = {at * SUM_COLUMNS, min_i64(conv->group_outputs, (at + 1) * SUM_COLUMNS)};
    if (values.count < count)
      sum_patches_directly(winograd, rejects, count - values.count, channels, zeros);
    if (values.count == 0) continue;
    if (winograd->is_shallow) {
      multiply_points_shallow(winograd, &values, &products, channels, &fetches);
    } else {
      multiply_points(winograd, &values, &products, channels, &fetches);
    }
    winograd->scheme->scatter(conv, &products, channels);
  }
}

static void split_into_blocks(Winograd *winograd, const MsdCall *call) {
  const int64_t depth = winograd->depth, outputs = winograd->conv.group_outputs;
  winograd->work = winograd->patches * winograd->points * depth * outputs;
  const int64_t threads = useful_threads(call, winograd->work);
  const int64_t growth = max_i64(1, depth * outputs / (SUM_COLUMNS * SUM_COLUMNS));
  const int64_t wanted =
      min_i64(LARGE_BLOCK_PATCHES, parts_of(growth * SMALL_BLOCK_POINTS, winograd->points));
  const int64_t fitting = parts_of(BLOCK_FLOATS, winograd->points * (depth + SUM_COLUMNS));
  int64_t blocks = parts_of(winograd->patches, max_i64(MAX_TILE_ROWS, min_i64(wanted, fitting)));
  winograd->column_blocks = ceil_div(outputs, SUM_COLUMNS);
  winograd->parts = blocks < threads ? min_i64(threads, winograd->column_blocks) : 1;
  const int64_t sharers = parts_of(threads, winograd->parts);
  blocks = parts_of(blocks, sharers) * sharers;
  const int64_t patches = parts_of(winograd->patches, blocks);
  /* Whole tiles of a shallow GEMM on AVX-512. No size of the workspace may depend on the ISA level.
   */
  const int64_t tiled = outputs > 3 * PANEL ? round_up(patches, 6) : round_up(patches, 8);
  winograd->block_patches = winograd->is_shallow ? tiled : patches;
  winograd->blocks = parts_of(winograd->patches, winograd->block_patches);
}

static void lay_out_workspace(Winograd *winograd) {
  PatchBlock *values = &winograd->values, *products = &winograd->products;
  const int64_t outputs = winograd->conv.group_outputs;
  values->patch_stride = round_up(winograd->depth, PANEL);
  products->patch_stride = min_i64(SUM_COLUMNS, round_up(outputs, PANEL));
  /* A further cache line between points spreads them over the cache's sets. */
  values->point_stride = (winograd->block_patches * values->patch_stride) | PANEL;
  products->point_stride = (winograd->block_patches * products->patch_stride) | PANEL;
  if (winograd->column_blocks == 1) {
    values->point_stride = max_i64(values->point_stride, products->point_stride);
    products->point_stride = values->point_stride;
    /* A shallow GEMM takes one strip of columns through all the points before the next. */
    winograd->overlays = !winograd->is_shallow || outputs <= SHALLOW_COLUMNS;
  }
  winograd->thread_floats =
      values->patch_stride + winograd->points * (values->point_stride + products->point_stride);
}

/* False where the call is better off, or only possible, as a direct convolution. */
static bool read_winograd(Winograd *winograd, const MsdCall *call) {
  const MsdTensor *filters = &call->inputs[WINOGRAD_FILTERS];
  *winograd = (Winograd){.filters = filters->data,
                         .depth = filters->shape[3],
                         .points = filters->shape[0] * filters->shape[1],
                         .workspace = call->workspace};
  read_convolution(&winograd->conv, call);
  const Window *window = &winograd->conv.window;
  if (winograd->conv.channels < PANEL) return false;
  const int64_t chunks = parts_of(winograd->depth, winograd->conv.channels);
  const Scheme *scheme = winograd->scheme = find_scheme(window, filters->shape, chunks);
  if (!scheme) return false;
  winograd->patch_rows = scheme->points_down - scheme->filter_rows + 1;
  winograd->patch_columns = scheme->points_across - scheme->filter_columns + 1;
  winograd->patches_down = patches_along(&window->rows, winograd->patch_rows);
  winograd->patches_across = patches_along(&window->columns, winograd->patch_columns);
  winograd->patches = window->batch * winograd->patches_down * winograd->patches_across;
  const int64_t products = winograd->patches * winograd->points * winograd->depth;
  if (winograd->patches < MAX_TILE_ROWS ||
      products >= output_pixels(window) * winograd->conv.depth) {
    return false;
  }
  winograd->streams_filters = winograd->points * point_floats(winograd) > RESIDENT_FILTER_FLOATS;
  winograd->is_shallow = !winograd->streams_filters && winograd->depth <= SHALLOW_DEPTH;
  split_into_blocks(winograd, call);
  lay_out_workspace(winograd);
  return true;
}

static int winograd_f32(void *state, MsdCall *call) {
  Winograd winograd;
  if (!read_winograd(&winograd, call)) return convolve_directly(call);
  winograd.levels = read_input_levels(&call->inputs[WINOGRAD_LEVELS], winograd.conv.channels);
  for_each_item(call, winograd.blocks * winograd.parts, winograd.work, convolve_patches, &winograd);
  return MSD_OK;
}

static int64_t winograd_f32_workspace(void *state, const MsdCall *call) {
  Winograd winograd;
  const int64_t floats = read_winograd(&winograd, call) ? winograd.thread_floats : 0;
  return max_i64(call->threads->count * floats * (int64_t)sizeof(float), direct_workspace(call));
}

MSD_KERNELS(MSD_KERNEL(winograd_f32, winograd_f32_workspace))
