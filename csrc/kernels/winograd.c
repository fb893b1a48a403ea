/* Winograd convolution, for one group and strides of 1.
 *
 * The output is cut into patches. The inputs of a block of patches are transformed, one matrix
 * product per point sums over the input channels, and the products are transformed back.
 * The arguments are those of conv_f32, with adjacent channels in x, and then the transformed
 * filters as "panels" (points across, points down, chunks * C, M). A long filter is cut into
 * chunks of columns, each of which meets its own inputs as if they were further channels.
 * The outputs of a patch lie as far apart as the taps of a dilated filter.
 *
 * The transforms would spread an infinity or a NaN over a whole patch, so a call that meets one
 * starts again as a direct convolution. */
#include "kernels/conv_direct.h"
#include "kernels/winograd_transforms.h"

enum { WINOGRAD_FILTERS = CONV_EPILOGUE_INPUTS + EPILOGUE_INPUTS };

#define MOST_PATCH_POINTS 36
/* Each block reads all the filters, so it grows with them. A small one stays in the cache. */
#define SMALL_BLOCK_PATCHES 16
#define LARGE_BLOCK_PATCHES 66
#define MOST_BLOCK_PATCHES 72 /* a large block in whole tiles of any height */
#define RESIDENT_FILTER_FLOATS 120000
#define BLOCK_FLOATS 500000 /* the most transformed inputs and products in a block */
#define SWEPT_DEPTH 128
#define SUM_COLUMNS 64 /* the output channels whose products are held at once */

typedef struct Winograd Winograd;

/* Where the outputs of a patch start. */
typedef struct Patch {
  int64_t image, row, column;
} Patch;

/* The transforms for one size of patch and of filter. */
typedef struct Scheme {
  int points_down, points_across, filter_rows, filter_columns;
  void (*gather)(const Winograd *, Patch, const float *zeros, float *values);
  bool (*scatter)(const Winograd *, Patch, const float *products, int64_t first, int64_t count);
} Scheme;

struct Winograd {
  Window window;
  Images residual;
  Epilogue epilogue;
  const Scheme *scheme;
  const float *filters;
  int64_t inputs, chunks, depth, outputs, points;
  int64_t patch_rows, patch_columns, patches_down, patches_across, patches;
  int64_t block_patches, blocks, column_blocks, parts, work;
  /* Floats between patches and between points, in the transformed inputs and in the products. */
  int64_t value_patch_stride, value_point_stride, product_patch_stride, product_point_stride;
  /* How far each column of a patch's inputs is from the first: in pixels, and in memory. */
  int64_t column_gaps[MOST_POINTS], column_bytes[MOST_POINTS];
  float *workspace;
  int64_t thread_floats;
  /* Whether a point's products take the place of the values of the point before it. */
  bool overlays;
  bool streams_filters, streams_images, sweeps, met_special_value;
};

MSD_INLINE void gather_as(const Winograd *conv, Patch patch, const float *zeros, float *values,
                          int down, int across) {
  const Window *window = &conv->window;
  const int64_t top = patch.row - window->rows.pad, left = patch.column - window->columns.pad;
  /* Rows of a fixed length, and no branches, let the compiler work out the addresses as vectors. */
  uintptr_t pixels[MOST_POINTS][MOST_POINTS], has_columns[MOST_POINTS];
  _Pragma("GCC unroll 1") for (int j = 0; j < MOST_POINTS; j++) {
    has_columns[j] =
        -(uintptr_t)((uint64_t)(left + conv->column_gaps[j]) < (uint64_t)window->columns.inputs);
  }
  UNROLLED for (int i = 0; i < down; i++) {
    const int64_t row = top + i * window->rows.dilation;
    const uintptr_t has_row = -(uintptr_t)((uint64_t)row < (uint64_t)window->rows.inputs);
    const uintptr_t start = (uintptr_t)window->x.data - (uintptr_t)zeros +
                            pixel_offset(&window->x, patch.image, row, left) * sizeof(float);
    _Pragma("GCC unroll 1") for (int j = 0; j < MOST_POINTS; j++) {
      pixels[i][j] =
          (uintptr_t)zeros + ((start + conv->column_bytes[j]) & has_row & has_columns[j]);
    }
  }
  const int64_t channels = conv->inputs, point_stride = conv->value_point_stride;
  for (int64_t channel = 0; channel < channels; channel += LANES) {
    const int lanes = (int)min_i64(LANES, channels - channel);
    vf halfway[MOST_POINTS][MOST_POINTS], line[MOST_POINTS], result[MOST_POINTS];
    UNROLLED for (int i = 0; i < down; i++) {
      UNROLLED for (int j = 0; j < across; j++) {
        line[j] = load_lanes((const float *)pixels[i][j] + channel, lanes);
      }
      transform_inputs(line, halfway[i], across);
    }
    float *to = values + channel;
    UNROLLED for (int j = 0; j < across; j++) {
      UNROLLED for (int i = 0; i < down; i++) line[i] = halfway[i][j];
      transform_inputs(line, result, down);
      UNROLLED for (int i = 0; i < down; i++, to += point_stride) {
        vf_store(to, result[i]);
        HIDE_FROM_OPTIMIZER(to);
      }
    }
  }
}

MSD_INLINE Images spaced_as_patch(const Window *window, Images images) {
  images.row_stride *= window->rows.dilation;
  images.column_stride *= window->columns.dilation;
  return images;
}

/* How many outputs there are at `first` and at whole dilations after it. */
MSD_INLINE int64_t outputs_from(const Slide *slide, int64_t first) {
  return parts_of(slide->outputs - first, slide->dilation);
}

/* Writes `count` channels of a patch, from `first` on. Returns whether every sum was finite. */
MSD_INLINE bool scatter_as(const Winograd *conv, Patch patch, const float *products, int64_t first,
                           int64_t count, int down, int across, int rows, int columns) {
  const Window *window = &conv->window;
  const Epilogue epilogue = conv->epilogue;
  const Images y = spaced_as_patch(window, window->y);
  const Images addends = spaced_as_patch(window, conv->residual);
  const int64_t height = min_i64(rows, outputs_from(&window->rows, patch.row));
  const int64_t width = min_i64(columns, outputs_from(&window->columns, patch.column));
  const int64_t point_stride = conv->product_point_stride;
  float *out = pixel_at(&window->y, patch.image, patch.row, patch.column);
  const float *residual = pixel_at(&conv->residual, patch.image, patch.row, patch.column);
  vf poison = vf_zero();
  for (int64_t channel = first; channel < first + count; channel += LANES, products += LANES) {
    const int lanes = (int)min_i64(LANES, first + count - channel);
    vf halfway[MOST_POINTS][MOST_POINTS], line[MOST_POINTS], sums[MOST_POINTS];
    const float *from = products;
    UNROLLED for (int j = 0; j < across; j++) {
      UNROLLED for (int i = 0; i < down; i++, from += point_stride) {
        line[i] = load_lanes(from, lanes);
        HIDE_FROM_OPTIMIZER(from);
      }
      transform_products(line, halfway[j], down, rows);
    }
    const vf scale = epilogue.scale ? load_lanes(epilogue.scale + channel, lanes) : vf_splat(1.0f);
    const vf bias = epilogue.bias ? load_lanes(epilogue.bias + channel, lanes) : vf_zero();
    UNROLLED for (int i = 0; i < rows; i++) {
      if (i >= height) break;
      UNROLLED for (int j = 0; j < across; j++) line[j] = halfway[j][i];
      transform_products(line, sums, across, columns);
      /* The first and the last output of a row depend on all its inputs between them. */
      poison = vf_fma(sums[0] + sums[columns - 1], vf_zero(), poison);
      UNROLLED for (int j = 0; j < columns; j++) {
        if (j >= width) break;
        vf sum = vf_fma(sums[j], scale, bias);
        if (residual)
          sum += load_lanes(residual + pixel_offset(&addends, 0, i, j) + channel, lanes);
        if (epilogue.activation == ACTIVATION_CLIP) {
          sum = clip_vector(sum, vf_splat(epilogue.alpha), vf_splat(epilogue.beta));
        }
        store_lanes(out + pixel_offset(&y, 0, i, j) + channel, sum, lanes);
      }
    }
  }
  for (int64_t i = 0; needs_activation_pass(&epilogue) && i < height; i++) {
    activate_rows(&conv->epilogue, out + i * y.row_stride + first, y.column_stride, width, count);
  }
  return vf_sum_lanes(poison) == 0.0f;
}

/* Points down and across, then the rows and columns of a chunk of the filter. */
#define EACH_SCHEME(X) \
  X(6, 6, 3, 3) X(4, 4, 3, 3) X(6, 6, 2, 2) X(1, 6, 1, 3) X(1, 8, 1, 4) X(1, 8, 1, 5)

#define DEFINE_SCHEME(down, across, rows, columns)                                              \
  static void gather_##down##across##columns(const Winograd *conv, Patch patch,                 \
                                             const float *zeros, float *values) {               \
    gather_as(conv, patch, zeros, values, down, across);                                        \
  }                                                                                             \
  static bool scatter_##down##across##columns(                                                  \
      const Winograd *conv, Patch patch, const float *products, int64_t first, int64_t count) { \
    return scatter_as(conv, patch, products, first, count, down, across, down - rows + 1,       \
                      across - columns + 1);                                                    \
  }
#define LIST_SCHEME(down, across, rows, columns) \
  {down, across, rows, columns, gather_##down##across##columns, scatter_##down##across##columns},

EACH_SCHEME(DEFINE_SCHEME)

static const Scheme *find_scheme(const Window *window, const int64_t *points, int64_t chunks) {
  static const Scheme schemes[] = {EACH_SCHEME(LIST_SCHEME)};
  for (size_t i = 0; i < sizeof schemes / sizeof schemes[0]; i++) {
    const Scheme *scheme = &schemes[i];
    if (scheme->points_down == points[1] && scheme->points_across == points[0] &&
        scheme->filter_rows == window->rows.kernel &&
        scheme->filter_columns == ceil_div(window->columns.kernel, chunks)) {
      return scheme;
    }
  }
  return NULL;
}

/* Under a dilation of d, d patches interleave. */
MSD_INLINE int64_t patches_along(const Slide *slide, int64_t size) {
  return ceil_div(slide->outputs, size * slide->dilation) * slide->dilation;
}

MSD_INLINE int64_t patch_start(const Slide *slide, int64_t size, int64_t index) {
  const int64_t phase = next_index(&index, slide->dilation);
  return index * size * slide->dilation + phase;
}

static void list_patches(const Winograd *conv, int64_t start, int64_t count, Patch *patches) {
  int64_t image = start, across = next_index(&image, conv->patches_across);
  int64_t down = next_index(&image, conv->patches_down);
  for (int64_t at = 0; at < count; at++) {
    patches[at] = (Patch){image, patch_start(&conv->window.rows, conv->patch_rows, down),
                          patch_start(&conv->window.columns, conv->patch_columns, across)};
    if (++across < conv->patches_across) continue;
    across = 0;
    if (++down < conv->patches_down) continue;
    down = 0;
    image++;
  }
}

/* The products of `patches` patches at every point, for `count` output channels from `first`. */
static void multiply_points(const Winograd *conv, const float *values, int64_t patches,
                            int64_t first, int64_t count, float *products, Fetches *fetches) {
  static const GemmTap whole_depth = {0, 0};
  const int64_t point_floats = round_up(conv->outputs, PANEL) * conv->depth;
  const float *rows[MAX_TILE_ROWS];
  GemmTile tile = {
      .rows = rows,
      .taps = &whole_depth,
      .tap_count = 1,
      .depth = conv->depth,
      .panel_stride = conv->depth * PANEL,
      .depth_stride = PANEL,
      .out_stride = conv->product_patch_stride,
  };
  const int64_t height = even_share(patches, tile_rows(count));
  const int64_t steps = parts_of(patches, height) * conv->depth;
  for (int64_t point = 0; point < conv->points; point++) {
    for (int64_t column = 0; column < count; column += TILE_COLUMNS) {
      tile.column_count = (int32_t)min_i64(TILE_COLUMNS, count - column);
      tile.weights = conv->filters + point * point_floats + (first + column) * conv->depth;
      if (conv->streams_filters) {
        /* After the last point come the next columns of the first. */
        const int64_t next = point + 1 < conv->points
                                 ? point_floats
                                 : SUM_COLUMNS * conv->depth - point * point_floats;
        clear_fetches(fetches);
        add_fetch(fetches, tile.weights + next, round_up(tile.column_count, PANEL) * conv->depth);
        pace_fetches(fetches, steps);
      }
      const float *row = values + point * conv->value_point_stride;
      for (int64_t patch = 0; patch < patches; patch += height) {
        tile.row_count = (int32_t)min_i64(height, patches - patch);
        for (int i = 0; i < tile.row_count; i++, row += conv->value_patch_stride) rows[i] = row;
        tile.out = products + point * conv->product_point_stride + patch * tile.out_stride + column;
        deal_fetches(fetches, &tile);
        run_tile(&tile);
      }
    }
  }
}

/* The same for a short depth and filters that stay in the cache. */
static void sweep_points(const Winograd *conv, const float *values, int64_t patches, int64_t first,
                         int64_t count, float *products, Fetches *fetches) {
  const float *origins[MOST_BLOCK_PATCHES];
  int64_t offsets[SWEPT_DEPTH];
  for (int64_t i = 0; i < patches; i++) origins[i] = values + i * conv->value_patch_stride;
  for (int64_t k = 0; k < conv->depth; k++) offsets[k] = k;
  for (int64_t column = 0; column < count; column += TILE_COLUMNS) {
    run_sweep(&(Sweep){
        .origins = origins,
        .offsets = offsets,
        .pixels = patches,
        .depth = conv->depth,
        .run = conv->depth,
        .weights = conv->filters + (first + column) * conv->depth,
        .columns = round_up(min_i64(TILE_COLUMNS, count - column), LANES),
        .out = products + column,
        .out_stride = conv->product_patch_stride,
        .fetches = fetches,
        .repeats = conv->points - 1,
        .shift_step = conv->value_point_stride,
        .weights_step = round_up(conv->outputs, PANEL) * conv->depth,
        .out_step = conv->product_point_stride,
    });
  }
}

/* Has a block fetch as much of the images as it covers itself: what follows it in a signal, and
 * in an image its share of the next row of patches, taken in the order of memory. */
static void fetch_next_patches(const Winograd *conv, Patch first, int64_t count, Fetches *fetches) {
  const Window *window = &conv->window;
  const int64_t height = conv->patch_rows, pixels = count * height * conv->patch_columns;
  const bool is_signal = height == 1;
  const int64_t row = first.row + (is_signal ? 0 : height);
  const int64_t column = is_signal ? first.column + pixels : first.column * height;
  const int64_t below = window->rows.kernel - 1 - window->rows.pad;
  const Images *y = &window->y, *residual = &conv->residual, *x = &window->x;
  add_fetch(fetches, pixel_at(y, first.image, row, column), pixels * y->column_stride);
  add_fetch(fetches, pixel_at(residual, first.image, row, column),
            pixels * residual->column_stride);
  add_fetch(fetches, pixel_at(x, first.image, row + below, column), pixels * x->column_stride);
  const int64_t tiles =
      parts_of(count, tile_rows(conv->outputs)) * ceil_div(conv->outputs, TILE_COLUMNS);
  pace_fetches(fetches, tiles * conv->points * conv->depth);
}

static void convolve_block(void *context, int64_t item, int32_t thread) {
  Winograd *conv = context;
  float *zeros = conv->workspace + thread * conv->thread_floats;
  float *products = zeros + conv->value_patch_stride;
  float *values = products + (conv->overlays ? 1 : conv->points) * conv->product_point_stride;
  const int64_t start = next_index(&item, conv->blocks) * conv->block_patches;
  const int64_t count = min_i64(conv->block_patches, conv->patches - start);
  memset(zeros, 0, conv->inputs * sizeof(float));
  Patch patches[MOST_BLOCK_PATCHES];
  list_patches(conv, start, count, patches);
  for (int64_t at = 0; at < count; at++) {
    Patch patch = patches[at];
    float *to = values + at * conv->value_patch_stride;
    for (int64_t chunk = 0; chunk < conv->chunks; chunk++, to += conv->inputs) {
      conv->scheme->gather(conv, patch, zeros, to);
      patch.column += conv->scheme->filter_columns * conv->window.columns.dilation;
    }
  }
  Fetches fetches = {0};
  if (conv->streams_images) fetch_next_patches(conv, patches[0], count, &fetches);
  bool is_finite = true;
  const int64_t end = conv->column_blocks * (item + 1) / conv->parts;
  for (int64_t block = conv->column_blocks * item / conv->parts; block < end; block++) {
    const int64_t first = block * SUM_COLUMNS, width = min_i64(SUM_COLUMNS, conv->outputs - first);
    (conv->sweeps ? sweep_points : multiply_points)(conv, values, count, first, width, products,
                                                    &fetches);
    for (int64_t at = 0; at < count; at++) {
      const float *sums = products + at * conv->product_patch_stride;
      is_finite &= conv->scheme->scatter(conv, patches[at], sums, first, width);
    }
  }
  if (!is_finite) __atomic_store_n(&conv->met_special_value, true, __ATOMIC_RELAXED);
}

static void split_into_blocks(Winograd *conv, const MsdCall *call) {
  conv->work = conv->patches * conv->points * conv->depth * conv->outputs;
  const int64_t threads = useful_threads(call, conv->work);
  const int64_t fitting = BLOCK_FLOATS / (conv->points * (conv->depth + SUM_COLUMNS));
  const int64_t filter_floats = conv->points * conv->depth * round_up(conv->outputs, PANEL);
  conv->streams_filters = filter_floats > RESIDENT_FILTER_FLOATS;
  const int64_t image_floats =
      element_count(&call->inputs[CONV_X]) + element_count(&call->outputs[0]);
  conv->streams_images = !conv->streams_filters && image_floats > RESIDENT_FLOATS;
  conv->sweeps = !conv->streams_filters && conv->depth <= SWEPT_DEPTH;
  const int64_t growth = max_i64(1, conv->depth * conv->outputs / (SUM_COLUMNS * SUM_COLUMNS));
  const int64_t wanted =
      min_i64(LARGE_BLOCK_PATCHES, growth * SMALL_BLOCK_PATCHES * MOST_PATCH_POINTS / conv->points);
  const int64_t most = max_i64(MAX_TILE_ROWS, min_i64(wanted, fitting));
  int64_t blocks = ceil_div(conv->patches, most);
  conv->column_blocks = ceil_div(conv->outputs, SUM_COLUMNS);
  conv->parts = blocks < threads ? min_i64(threads, conv->column_blocks) : 1;
  blocks = round_up(blocks, ceil_div(threads, conv->parts));
  conv->block_patches = ceil_div(conv->patches, blocks);
  /* Whole tiles, and the same on each ISA level. */
  if (conv->sweeps) conv->block_patches = round_up(conv->block_patches, conv->outputs > 48 ? 6 : 8);
  conv->blocks = ceil_div(conv->patches, conv->block_patches);
  /* The last chunk of a patch, too, is stored in whole vectors. */
  conv->value_patch_stride =
      round_up(conv->depth - conv->inputs + round_up(conv->inputs, PANEL), PANEL);
  /* A further cache line between points spreads them over the cache's sets. */
  conv->value_point_stride = (conv->block_patches * conv->value_patch_stride) | PANEL;
  conv->product_patch_stride = min_i64(SUM_COLUMNS, round_up(conv->outputs, PANEL));
  conv->product_point_stride = (conv->block_patches * conv->product_patch_stride) | PANEL;
  if (conv->column_blocks == 1) {
    conv->value_point_stride = conv->product_point_stride =
        max_i64(conv->value_point_stride, conv->product_point_stride);
  }
  conv->thread_floats = conv->value_patch_stride +
                        conv->points * (conv->value_point_stride + conv->product_point_stride);
  conv->overlays = conv->column_blocks == 1 && (!conv->sweeps || conv->outputs <= TILE_COLUMNS);
}

/* False where the call is better off, or only possible, as a direct convolution. */
static bool read_winograd(Winograd *conv, const MsdCall *call) {
  const MsdTensor *filters = &call->inputs[WINOGRAD_FILTERS];
  *conv = (Winograd){
      .window = read_window(call),
      .residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL)),
      .epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS),
      .filters = filters->data,
      .inputs = call->inputs[CONV_X].shape[1],
      .depth = filters->shape[3],
      .outputs = call->outputs[0].shape[1],
      .points = filters->shape[0] * filters->shape[1],
      .workspace = call->workspace,
  };
  const Slide *rows = &conv->window.rows, *columns = &conv->window.columns;
  conv->chunks = conv->depth / conv->inputs;
  conv->scheme = find_scheme(&conv->window, filters->shape, conv->chunks);
  if (!conv->scheme) return false;
  conv->patch_rows = conv->scheme->points_down - rows->kernel + 1;
  conv->patch_columns = conv->scheme->points_across - conv->scheme->filter_columns + 1;
  conv->patches_down = patches_along(rows, conv->patch_rows);
  conv->patches_across = patches_along(columns, conv->patch_columns);
  conv->patches = conv->window.batch * conv->patches_down * conv->patches_across;
  const int64_t pixels = conv->window.batch * rows->outputs * columns->outputs;
  const int64_t products = conv->patches * conv->points * conv->chunks;
  if (conv->patches < MAX_TILE_ROWS || products >= pixels * rows->kernel * columns->kernel)
    return false;
  split_into_blocks(conv, call);
  return true;
}

static void space_columns(Winograd *conv) {
  const Window *window = &conv->window;
  for (int j = 0; j < MOST_POINTS; j++) {
    conv->column_gaps[j] = j * window->columns.dilation;
    conv->column_bytes[j] = conv->column_gaps[j] * window->x.column_stride * sizeof(float);
  }
}

static int winograd_f32(void *state, MsdCall *call) {
  Winograd conv;
  if (read_winograd(&conv, call)) {
    space_columns(&conv);
    for_each_item(call, conv.blocks * conv.parts, conv.work, convolve_block, &conv);
    if (!conv.met_special_value) return MSD_OK;
  }
  return convolve_directly(call);
}

static int64_t winograd_f32_workspace(void *state, const MsdCall *call) {
  Winograd conv;
  const int64_t floats = read_winograd(&conv, call) ? conv.thread_floats : 0;
  return max_i64(call->threads->count * floats * (int64_t)sizeof(float), direct_workspace(call));
}

MSD_KERNELS(MSD_KERNEL(winograd_f32, winograd_f32_workspace))
