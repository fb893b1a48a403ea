/* A product as blocks that fit the caches, strips of columns, and register tiles. */
#ifndef MSD_KERNELS_GEMM_BLOCKS_H
#define MSD_KERNELS_GEMM_BLOCKS_H

#include "kernels/linalg/gemm_fetch.h"
#include "kernels/linalg/gemm_product_interface.h"

/* The rows of a block. See BLOCK_DEPTH. */
#define BLOCK_ROWS 240
/* With weights that stay in the cache, a block shares it with the next, which it fetches. */
#define FETCHED_BLOCK_ROWS 96
/* Whole tiles of either wide shape. */
#define BLOCK_ROW_UNIT 24
/* A plain matrix of no more floats than this is as quick to read as its panels would be. */
#define SMALL_MATRIX_FLOATS 8192
/* How many rows of a large plain matrix the processor's prefetcher can follow at once. */
#define STREAMED_DEPTH 16
/* Up to this many rows, the number of passes over large weights decides the time. */
#define FEW_PASSES_ROWS 32
/* A tile of less depth is over before its destination could arrive. */
#define FETCHING_DEPTH 64

/* Rows that lie far apart are left out, as most of what would be fetched is not theirs. */
MSD_INLINE void add_rows_to_fetch(Fetches *fetches, const float *first, int64_t stride,
                                  int64_t rows, int64_t width) {
  if (first && stride >= width && stride <= 2 * width) {
    add_fetch(fetches, first, (rows - 1) * stride + width);
  }
}

/* Has a block fetch what `next`, a block of as many rows, reads and writes. */
static inline void fetch_next_block(Fetches *fetches, const Product *next) {
  add_rows_to_fetch(fetches, next->out, next->out_stride, next->rows, next->columns);
  add_rows_to_fetch(fetches, next->residual, next->residual_stride, next->rows, next->columns);
  add_rows_to_fetch(fetches, next->left, next->left_stride, next->rows, next->depth);
  const int64_t tiles =
      parts_of(next->rows, tile_rows(next->columns)) * parts_of(next->columns, TILE_COLUMNS);
  pace_fetches(fetches, tiles * next->depth);
}

/* Has a strip fetch the panels of the next, each in the course of `tiles` tiles. */
MSD_INLINE void fetch_next_strip(Fetches *fetches, const GemmTile *tile, const float *strip,
                                 int panels, int tiles) {
  clear_fetches(fetches);
  for (int panel = 0; panel < panels; panel++) {
    add_fetch(fetches, strip + panel * tile->panel_stride, tile->depth * PANEL);
  }
  fetches->step = CACHE_LINE / tiles;
}

/* Has a strip fetch the next one of a plain matrix with contiguous rows, before that is packed.
 * Each run goes down the rows, and takes the two lines that the processor fetches together. */
MSD_INLINE void fetch_next_columns(Fetches *fetches, const RightMatrix *strip, int64_t depth) {
  clear_fetches(fetches);
  for (int column = 0; column <= TILE_COLUMNS; column += 2 * PANEL) {
    add_fetch(fetches, strip->data + column, depth * strip->depth_stride);
  }
  fetches->step = strip->depth_stride * (int64_t)sizeof(float) / UPCOMING_STEPS;
}

/* Large weights are best read few times. With AVX-512, three panels make a taller tile than four,
 * and so fewer passes for most numbers of rows. But rows that lie a multiple of a page apart
 * compete for one set of the first cache, where those of the taller tile leave no room. */
MSD_INLINE int32_t next_streamed_columns(const Product *p, int64_t remaining) {
  const int32_t narrower = TILE_COLUMNS > PANEL ? TILE_COLUMNS - PANEL : TILE_COLUMNS;
  const bool saves_passes =
      parts_of(p->rows, tile_rows(narrower)) < parts_of(p->rows, tile_rows(TILE_COLUMNS));
  const bool crowds_cache =
      p->rows > FEW_PASSES_ROWS && p->left_stride * sizeof(float) % PAGE_BYTES == 0;
  return saves_passes && !crowds_cache && remaining > TILE_COLUMNS ? narrower
                                                                   : next_tile_columns(remaining);
}

/* Runs the tiles of one strip of columns down all the rows. Between them, they fetch the strip
 * at `ahead` (unless that is NULL), so that memory and arithmetic overlap. */
MSD_INLINE void multiply_strip(const Product *p, GemmTile *tile, const float *left,
                               const float *ahead, Fetches *fetches) {
  const float *rows[MAX_TILE_ROWS];
  const int64_t left_stride = p->left_stride;
  const int most = tile_rows(tile->column_count);
  const int64_t sums = p->rows * p->columns;
  const bool may_be_cold =
      p->depth * p->columns > CACHED_FLOATS
          ? sums > CACHED_FLOATS / 2
          : tile->residual && !fetches->count && sums > SMALL_MATRIX_FLOATS / 2;
  tile->fetches_destination = may_be_cold && tile->depth >= FETCHING_DEPTH;
  const int panels = (tile->column_count + PANEL - 1) / PANEL;
  const int64_t pace = ahead ? (uint32_t)(p->rows + most - 1) / (uint32_t)most : 0;
  if (pace >= 2 * panels) {
    /* With this many tiles, one panel each asks less often for the same line. */
    fetch_next_strip(fetches, tile, ahead, panels, pace >= 4 * panels ? 4 : 2);
    ahead = NULL;
  }
  const int64_t share = ahead ? (uint32_t)(tile->depth + pace - 1) / (uint32_t)pace * PANEL : 0;
  tile->rows = rows;
  tile->ahead_pace = pace;
  for (int64_t row = 0, index = 0; row < p->rows; index++) {
    /* The last two tiles share their rows evenly, as a very low tile waits on its own sums. */
    const int64_t rest = p->rows - row;
    const int count = (int)(rest >= 2 * most ? most : rest > most ? (rest + 1) / 2 : rest);
    UNROLLED for (int i = 0; i < MAX_TILE_ROWS; i++) rows[i] = left + i * left_stride;
    left += count * left_stride;
    tile->row_count = count;
    tile->ahead = ahead ? ahead + index * share : NULL;
    deal_fetches(fetches, tile);
    run_tile(tile);
    tile->out += count * tile->out_stride;
    if (tile->residual) tile->residual += count * tile->residual_stride;
    row += count;
  }
  tile->rows = NULL;
}

/* Adds `depth` steps, from step `k` on, to every sum. */
static inline void multiply_block(const Product *p, int64_t k, int64_t depth, bool reads_in_place,
                                  Fetches *fetches) {
  static const GemmTap whole_depth = {0, 0};
  const bool streams = !reads_in_place && p->depth * p->columns > CACHED_FLOATS;
  const bool is_last = k + depth == p->depth;
  const bool activates = is_last && needs_activation_pass(p->epilogue);
  const Epilogue linear = {.scale = p->epilogue->scale, .bias = p->epilogue->bias};
  GemmTile tile = {
      .taps = &whole_depth,
      .tap_count = 1,
      .depth = depth,
      .out_stride = p->out_stride,
      .accumulates = k > 0,
      .epilogue = activates ? &linear
                  : is_last ? p->epilogue
                            : NULL,
      .residual_stride = p->residual_stride,
  };
  for (int64_t column = 0, activated = 0; column < p->columns; column += tile.column_count) {
    const int64_t remaining = p->columns - column;
    tile.column_count =
        streams ? next_streamed_columns(p, remaining) : next_tile_columns(remaining);
    RightMatrix strip = matrix_from(p->right, k, column);
    if (!strip.packed && !(reads_in_place && tile.column_count % LANES == 0)) {
      strip = pack_matrix(p->scratch, &strip, depth, tile.column_count);
    }
    tile.weights = strip.data;
    tile.panel_stride = strip.panel_stride;
    tile.depth_stride = strip.depth_stride;
    tile.out = p->out + column;
    tile.first_column = p->first_column + column;
    tile.residual = p->residual ? p->residual + column : NULL;

    const int64_t end = column + tile.column_count;
    const float *ahead = NULL;
    if (streams && (end < p->columns || !is_last)) {
      const RightMatrix next =
          end < p->columns ? matrix_from(p->right, k, end) : matrix_from(p->right, k + depth, 0);
      if (next.packed) ahead = next.data;
      if (!next.packed && next.column_stride == 1) fetch_next_columns(fetches, &next, depth);
    }
    multiply_strip(p, &tile, p->left + k, ahead, fetches);

    if (activates && (end - activated >= ACTIVATED_COLUMNS || end == p->columns)) {
      activate_rows(p->epilogue, p->out + activated, p->out_stride, p->rows, end - activated);
      activated = end;
    }
  }
}

static inline void multiply_by_tiles(const Product *p) {
  const bool is_small = p->depth * p->columns <= SMALL_MATRIX_FLOATS;
  const bool reads_in_place = !p->right.packed && p->right.column_stride == 1 &&
                              (is_small || p->rows <= tile_rows(TILE_COLUMNS));
  const int64_t depth =
      even_share(p->depth, reads_in_place && !is_small ? STREAMED_DEPTH : BLOCK_DEPTH);
  const bool fetches_rows = p->right.packed && p->depth * p->columns <= CACHED_FLOATS;
  const int64_t most_rows = fetches_rows ? FETCHED_BLOCK_ROWS : BLOCK_ROWS;
  const int64_t rows = round_up(even_share(p->rows, most_rows), BLOCK_ROW_UNIT);
  for (int64_t row = 0; row < p->rows; row += rows) {
    Product block = *p;
    keep_rows(&block, row, min_i64(rows, p->rows - row));
    Fetches fetches = {0};
    if (fetches_rows && row + rows < p->rows) {
      Product next = *p;
      keep_rows(&next, row + rows, min_i64(rows, p->rows - row - rows));
      fetch_next_block(&fetches, &next);
    }
    int64_t k = 0;
    do { /* a depth of 0 still has zeros to store */
      multiply_block(&block, k, min_i64(depth, p->depth - k), reads_in_place, &fetches);
      k += depth;
    } while (k < p->depth);
  }
}

#endif
