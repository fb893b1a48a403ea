/* Convolution of float32 images in bfloat16 pieces, on AMX, for one group.
 *
 * The arguments are those of conv_f32, whose panels are read only to redo pixels. The last input
 * has the pieces of the filters, as [strip][tap][chunk][piece][half][16][32].
 *
 * A block's input is split once, padding included, into a plane for each phase of the strides. In
 * a plane read as one long row, a tap is a fixed distance from its output. So tiles take any 16
 * positions, and those few that lie beyond the end of a row of outputs are dropped.
 *
 * With few channels, a position has a whole row of the window instead, and that is one tap. */
#define MSD_EXTENSIONS "amx"
#define MSD_EXTENSIONS_ONLY

#include "kernels/conv/conv_window.h"
#include "kernels/linalg/bfloat_squares.h"
#include "kernels/linalg/gemm_product.h"

enum { CONV_TILES = CONV_EPILOGUE_INPUTS + EPILOGUE_INPUTS };
enum { TILES_TAP_AXIS = 1, TILES_CHUNK_AXIS, TILES_PIECE_AXIS };

/* A block's planes should fit a quarter of the second-level cache. */
#define PLANE_LINES 8192
#define MIN_POSITIONS 256
#define MAX_POSITIONS 1024

/* Tap t reads plane t % period, at t / period * step positions beyond its output. */
typedef struct Phases {
  int64_t taps, period, step, planes;
  int64_t halo; /* how many more positions there are than outputs */
} Phases;

static Phases phases_of(const WindowAxis *slide, int64_t taps) {
  int64_t period = 1;
  while (period < taps && period * slide->dilation % slide->stride) period++;
  const int64_t step = period * slide->dilation / slide->stride;
  return (Phases){taps, period, step, min_i64(period, taps), (taps - 1) / period * step};
}

typedef struct PieceConvolution {
  const MsdCall *call;
  Window window;
  Images residual;
  Epilogue epilogue;
  int64_t channels, filters, chunks;
  int pieces;
  int64_t joined; /* how many columns of the window a position has */
  Phases down, across;
  int64_t block_rows, block_columns, block_filters, items;
  /* Where the parts of one thread's workspace start, in lines. The planes come first. */
  int64_t places, taps, patch, scratch_lines;
} PieceConvolution;

/* The outputs of one item of work, and how their planes lie. */
typedef struct PieceBlock {
  int64_t image, top, left, first_filter, rows, columns, filters;
  int64_t width; /* of a plane */
  LineStrides strides;
  Line *planes;
  float *patch; /* room for one window */
} PieceBlock;

/* The last tile reads past the last position. An odd count keeps pieces in different cache sets. */
MSD_INLINE int64_t plane_positions(const PieceConvolution *conv, int64_t rows, int64_t columns) {
  return ((rows + conv->down.halo) * (columns + conv->across.halo) + AMX_ROWS) | 1;
}

MSD_INLINE int64_t window_floats(const PieceConvolution *conv) {
  return conv->window.rows.kernel * conv->window.columns.kernel * conv->channels;
}

MSD_INLINE int64_t convolution_work(const PieceConvolution *conv) {
  return element_count(&conv->call->outputs[0]) * window_floats(conv) / 8;
}

/* Threads share the pixels or the filters, so that the larger operand is read once between them. */
static void choose_blocks(PieceConvolution *conv, int64_t lines_per_position) {
  const int64_t height = conv->window.rows.outputs, width = conv->window.columns.outputs;
  const int64_t most =
      min_i64(MAX_POSITIONS, max_i64(MIN_POSITIONS, PLANE_LINES / lines_per_position));
  conv->block_columns = even_share(width, most / min_i64(height, 4));
  conv->block_rows = even_share(height, most / conv->block_columns);
  conv->block_filters = conv->filters;
  const int64_t threads = useful_threads(conv->call, convolution_work(conv));
  const int64_t beside = conv->window.batch * ceil_div(width, conv->block_columns);
  const int64_t bands = ceil_div(height, conv->block_rows);
  if (beside * bands < 4 * threads && beside * bands % threads) {
    if (height >= threads && height * width > conv->filters * threads) {
      conv->block_rows = ceil_div(height, round_up(bands, threads));
    } else {
      conv->block_filters = round_up(ceil_div(conv->filters, threads), SQUARE);
    }
  }
  conv->items =
      beside * ceil_div(height, conv->block_rows) * ceil_div(conv->filters, conv->block_filters);
}

static PieceConvolution piece_convolution(const MsdCall *call) {
  const int64_t *tiles = call->inputs[CONV_TILES].shape;
  PieceConvolution conv = {
      .call = call,
      .window = read_window(call),
      .residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL)),
      .epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS),
      .channels = call->inputs[CONV_X].shape[1],
      .filters = call->outputs[0].shape[1],
      .chunks = tiles[TILES_CHUNK_AXIS],
      .pieces = (int)tiles[TILES_PIECE_AXIS],
  };
  if (!element_count(&call->outputs[0])) return conv;
  const WindowAxis *rows = &conv.window.rows, *columns = &conv.window.columns;
  conv.down = phases_of(rows, rows->kernel);
  conv.across = phases_of(columns, tiles[TILES_TAP_AXIS] / rows->kernel);
  conv.joined = columns->kernel / conv.across.taps;
  const int64_t per_position = conv.down.planes * conv.across.planes * conv.chunks * conv.pieces;
  choose_blocks(&conv, per_position);
  const int64_t positions = plane_positions(&conv, conv.block_rows, conv.block_columns);
  conv.places = positions * per_position;
  conv.taps = conv.places + lines_for(positions, sizeof(RowPlace));
  conv.patch = conv.taps + lines_for(tiles[TILES_TAP_AXIS], sizeof(int64_t));
  conv.scratch_lines = conv.patch + lines_for(window_floats(&conv), sizeof(float));
  return conv;
}

MSD_INLINE bool is_inside(const WindowAxis *slide, int64_t input) {
  return input >= 0 && input < slide->inputs;
}

/* The channels of `count` columns of the window that starts at an input, with zeros for padding. */
static void gather_window_row(float *to, const PieceConvolution *conv, int64_t image, int64_t row,
                              int64_t column, int64_t count) {
  const Window *window = &conv->window;
  const int64_t channels = conv->channels, stride = window->x.channel_stride;
  for (; count; count--, column += window->columns.dilation, to += channels) {
    if (is_inside(&window->rows, row) && is_inside(&window->columns, column)) {
      const float *from = window->x.data + pixel_offset(&window->x, image, row, column);
      for (int64_t channel = 0; channel < channels; channel++) to[channel] = from[channel * stride];
    } else {
      memset(to, 0, (size_t)channels * sizeof(float));
    }
  }
}

/* One row of a plane, whose first position is the input at `row` and `column`. */
static void split_plane_row(const PieceConvolution *conv, const PieceBlock *block, Line *to,
                            int64_t row, int64_t column) {
  const Window *window = &conv->window;
  const WindowAxis *slide = &window->columns;
  const int64_t run = conv->joined * conv->channels, reach = (conv->joined - 1) * slide->dilation;
  const bool is_dense =
      is_inside(&window->rows, row) && (window->x.channel_stride == 1 || conv->channels == 1) &&
      (conv->joined == 1 || window->x.column_stride * slide->dilation == conv->channels);
  for (const Line *end = to + block->width; to < end; to++, column += slide->stride) {
    const float *from = block->patch;
    if (is_dense && column >= 0 && column + reach < slide->inputs) {
      from = window->x.data + pixel_offset(&window->x, block->image, row, column);
    } else {
      gather_window_row(block->patch, conv, block->image, row, column, conv->joined);
    }
    split_row(to, block->strides, from, run, conv->pieces);
  }
}

MSD_INLINE int64_t plane_offset(const PieceConvolution *conv, const PieceBlock *block, int64_t down,
                                int64_t across) {
  return (down * conv->across.planes + across) * conv->chunks * block->strides.chunk;
}

static void split_planes(const PieceConvolution *conv, const PieceBlock *block) {
  const WindowAxis *rows = &conv->window.rows, *columns = &conv->window.columns;
  for (int64_t at = 0; at < block->rows + conv->down.halo; at++) {
    for (int64_t down = 0; down < conv->down.planes; down++) {
      for (int64_t across = 0; across < conv->across.planes; across++) {
        Line *plane = block->planes + plane_offset(conv, block, down, across);
        split_plane_row(conv, block, plane + at * block->width,
                        first_input(rows, block->top + at) + down * rows->dilation,
                        first_input(columns, block->left) + across * columns->dilation);
      }
    }
  }
}

static void list_taps(const PieceConvolution *conv, const PieceBlock *block, int64_t *taps) {
  const Phases *down = &conv->down, *across = &conv->across;
  for (int64_t row = 0; row < down->taps; row++) {
    for (int64_t column = 0; column < across->taps; column++) {
      *taps++ = plane_offset(conv, block, row % down->period, column % across->period) +
                row / down->period * down->step * block->width +
                column / across->period * across->step;
    }
  }
}

static void list_places(const PieceConvolution *conv, const PieceBlock *block, RowPlace *place) {
  for (int64_t row = block->top; row < block->top + block->rows; row++) {
    for (int64_t at = 0; at < block->width; at++, place++) {
      *place = (RowPlace){0};
      if (at >= block->columns) continue;
      const float *residual = pixel_at(&conv->residual, block->image, row, block->left + at);
      place->out = pixel_at(&conv->window.y, block->image, row, block->left + at);
      place->out += block->first_filter;
      if (residual) place->residual = residual + block->first_filter;
    }
  }
}

static void redo_pixel(const PieceConvolution *conv, const PieceBlock *block, const RowPlace *place,
                       int64_t position) {
  const WindowAxis *rows = &conv->window.rows, *columns = &conv->window.columns;
  const int64_t top = first_input(rows, block->top + position / block->width);
  const int64_t left = first_input(columns, block->left + position % block->width);
  for (int64_t row = 0; row < rows->kernel; row++) {
    gather_window_row(block->patch + row * columns->kernel * conv->channels, conv, block->image,
                      top + row * rows->dilation, left, columns->kernel);
  }
  const int64_t depth = window_floats(conv);
  const RightMatrix panels = packed_matrix(conv->call->inputs[CONV_FILTERS].data, depth);
  multiply(&(Product){
      .rows = 1,
      .columns = block->filters,
      .depth = depth,
      .left = block->patch,
      .right = matrix_from(panels, 0, block->first_filter),
      .out = place->out,
      .epilogue = &conv->epilogue,
      .first_column = block->first_filter,
      .residual = place->residual,
  });
}

static PieceBlock block_at(const PieceConvolution *conv, int64_t item, Line *scratch) {
  const int64_t height = conv->window.rows.outputs, width = conv->window.columns.outputs;
  PieceBlock block = {.planes = scratch, .patch = (float *)(scratch + conv->patch)};
  block.first_filter =
      next_index(&item, parts_of(conv->filters, conv->block_filters)) * conv->block_filters;
  block.left = next_index(&item, parts_of(width, conv->block_columns)) * conv->block_columns;
  block.top = next_index(&item, parts_of(height, conv->block_rows)) * conv->block_rows;
  block.image = item;
  block.rows = min_i64(conv->block_rows, height - block.top);
  block.columns = min_i64(conv->block_columns, width - block.left);
  block.filters = min_i64(conv->block_filters, conv->filters - block.first_filter);
  block.width = block.columns + conv->across.halo;
  block.strides.piece = plane_positions(conv, block.rows, block.columns);
  block.strides.chunk = conv->pieces * block.strides.piece;
  return block;
}

static void convolve_piece_block(void *context, int64_t item, int32_t thread) {
  const PieceConvolution *conv = context;
  Line *scratch = (Line *)conv->call->workspace + thread * conv->scratch_lines;
  const PieceBlock block = block_at(conv, item, scratch);
  RowPlace *places = (RowPlace *)(scratch + conv->places);
  int64_t *taps = (int64_t *)(scratch + conv->taps);
  split_planes(conv, &block);
  list_taps(conv, &block, taps);
  list_places(conv, &block, places);
  const int64_t tap_count = conv->down.taps * conv->across.taps;
  const TileMatrix filters = tile_matrix(conv->call->inputs[CONV_TILES].data,
                                         tap_count * conv->chunks * CHUNK, conv->pieces);
  const SquareProduct product = {
      .rows = block.rows * block.width - conv->across.halo,
      .columns = block.filters,
      .chunks = conv->chunks,
      .left = block.planes,
      .square_stride = SQUARE,
      .strides = block.strides,
      .taps = taps,
      .tap_count = tap_count,
      .right = tiles_from(filters, 0, block.first_filter),
      .places = places,
      .epilogue = &conv->epilogue,
      .first_column = block.first_filter,
  };
  amx_configure_whole_tiles();
  multiply_squares(&product);
  amx_release();
  for (int64_t position = 0; position < product.rows; position++) {
    if (places[position].is_spoilt) redo_pixel(conv, &block, places + position, position);
  }
}

static int conv_bfloat(void *state, MsdCall *call) {
  PieceConvolution conv = piece_convolution(call);
  for_each_item(call, conv.items, convolution_work(&conv), convolve_piece_block, &conv);
  return MSD_OK;
}

static int64_t conv_bfloat_workspace(void *state, const MsdCall *call) {
  return call->threads->count * piece_convolution(call).scratch_lines * (int64_t)sizeof(Line);
}

MSD_KERNELS(MSD_KERNEL(conv_bfloat, conv_bfloat_workspace))
