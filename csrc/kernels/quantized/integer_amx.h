/* A band of an integer convolution on AMX's tiles.
 *
 * 16 quads of a panel are a right-hand tile as they lie. A left-hand tile is 64 terms of 16 pixels
 * that are evenly spaced, so windows are first unfolded into rows. A block of 32 pixels by 32
 * filters takes all eight tiles: four of sums, two of terms and two of weights. Every tile is
 * whole. Terms beyond a sum's end meet weights of zero, and sums beyond the band are not stored. */
#ifndef MSD_KERNELS_INTEGER_AMX_H
#define MSD_KERNELS_INTEGER_AMX_H

#include "kernels/quantized/integer_strip.h"
#include "simd/amx.h"

#define BLOCK_SIDE (2 * AMX_ROWS)
#define BLOCK_FILTER_TILES (BLOCK_SIDE / INTEGER_TILE_FILTERS)
#define WEIGHT_TILE_BYTES (AMX_ROWS * QUAD_BYTES)
/* So many bytes of rows are unfolded at a time, which the second-level cache holds. */
#define UNFOLDED_BYTES (256 * 1024)
/* Fewer pixels leave the tiles mostly empty, and are quicker on vectors. */
#define MIN_PIXELS_FOR_AMX 8

enum { SUMS_00, SUMS_01, SUMS_10, SUMS_11, TERMS_0, TERMS_1, WEIGHTS_0, WEIGHTS_1 };

#if STAGED_FLIP
#define add_tile_products amx_dpbssd
#else
#define add_tile_products amx_dpbusd
#endif

/* An odd number of lines, which keeps the rows of a tile out of each other's cache sets. */
MSD_INLINE int64_t unfolded_row_bytes(const Runs *runs) {
  return (ceil_div(runs->panel_bytes, WEIGHT_TILE_BYTES) | 1) * AMX_ROW_BYTES;
}

MSD_INLINE int64_t unfolded_rows(const IntegerConv *conv) {
  const int64_t fitting = max_i64(2 * BLOCK_SIDE, UNFOLDED_BYTES / unfolded_row_bytes(&conv->runs));
  return round_up(min_i64(fitting, table_length(conv)), BLOCK_SIDE);
}

/* What a band needs of its spare workspace. */
MSD_INLINE int64_t unfolded_bytes(const IntegerConv *conv) {
  return unfolded_rows(conv) * unfolded_row_bytes(&conv->runs);
}

/* The terms of some pixels. All that a block's tiles cover from any of them can be read. */
typedef struct TermRows {
  const uint8_t *first;
  int64_t stride;
} TermRows;

static inline TermRows unfold_windows(const IntegerConv *conv, const Band *band, int64_t first,
                                      int64_t pixels) {
  const Runs runs = conv->runs;
  const int64_t *params = conv->call->params;
  const bool is_pixelwise = params[INTEGER_KERNEL_ROWS] * params[INTEGER_KERNEL_COLUMNS] *
                                params[INTEGER_ROW_STRIDE] * params[INTEGER_COLUMN_STRIDE] ==
                            1;
  /* Staged pixels are rows already. Their last block ends in the spare workspace at the latest. */
  if (is_pixelwise) return (TermRows){band->windows[first], conv->pixel_bytes};
  const int64_t stride = unfolded_row_bytes(&runs), run_bytes = 4 * runs.quads;
  for (int64_t pixel = 0; pixel < pixels; pixel++) {
    uint8_t *to = band->spare + pixel * stride;
    for (int64_t row = 0; row < runs.rows; row++) {
      const uint8_t *from = band->windows[first + pixel] + row * runs.row_bytes;
      for (int64_t column = 0; column < runs.columns; column++, to += run_bytes) {
        memcpy(to, from + column * runs.column_bytes, (size_t)run_bytes);
      }
    }
  }
  return (TermRows){band->spare, stride};
}

/* The weights of a block's two panels. */
typedef struct BlockWeights {
  _Alignas(64) int8_t ends[2][WEIGHT_TILE_BYTES]; /* what follows the whole tiles, and then zeros */
  const int8_t *panels[2];
  int64_t whole_tiles;
  bool has_end;
} BlockWeights;

static inline void prepare_block_weights(const IntegerConv *conv, int64_t group, int64_t filter,
                                         BlockWeights *weights) {
  const int64_t filters = conv->call->outputs[0].shape[AXIS_CHANNEL];
  const size_t rest = (size_t)(conv->runs.panel_bytes % WEIGHT_TILE_BYTES);
  weights->whole_tiles = conv->runs.panel_bytes / WEIGHT_TILE_BYTES;
  weights->has_end = rest > 0;
  for (int i = 0; i < 2; i++) {
    /* Where there is no second panel, the first stands in. */
    const int64_t own = filter + i * PANEL_FILTERS;
    weights->panels[i] = panel_of(conv, group, own < filters ? own : filter);
    if (!rest) continue;
    memcpy(weights->ends[i], weights->panels[i] + weights->whole_tiles * WEIGHT_TILE_BYTES, rest);
    memset(weights->ends[i] + rest, 0, WEIGHT_TILE_BYTES - rest);
  }
}

MSD_INLINE void add_block_step(const uint8_t *terms, int64_t stride, const int8_t *first_panel,
                               const int8_t *second_panel) {
  amx_load(TERMS_0, terms, stride);
  amx_load(WEIGHTS_0, first_panel, QUAD_BYTES);
  add_tile_products(SUMS_00, TERMS_0, WEIGHTS_0);
  amx_load(WEIGHTS_1, second_panel, QUAD_BYTES);
  add_tile_products(SUMS_01, TERMS_0, WEIGHTS_1);
  amx_load(TERMS_1, terms + AMX_ROWS * stride, stride);
  add_tile_products(SUMS_10, TERMS_1, WEIGHTS_0);
  add_tile_products(SUMS_11, TERMS_1, WEIGHTS_1);
}

typedef PixelSums BlockSums[BLOCK_FILTER_TILES][BLOCK_SIDE];

MSD_INLINE vu *sums_from(BlockSums sums, int pixel, int filter) {
  return &sums[filter / INTEGER_TILE_FILTERS][pixel][filter % INTEGER_TILE_FILTERS / LANES];
}

static inline void multiply_block(const uint8_t *terms, int64_t stride, const BlockWeights *weights,
                                  BlockSums sums) {
  amx_zero(SUMS_00);
  amx_zero(SUMS_01);
  amx_zero(SUMS_10);
  amx_zero(SUMS_11);
  const int8_t *const first = weights->panels[0], *const second = weights->panels[1];
  const int64_t whole_bytes = weights->whole_tiles * WEIGHT_TILE_BYTES;
  for (int64_t at = 0; at < whole_bytes; at += WEIGHT_TILE_BYTES, terms += AMX_ROW_BYTES) {
    add_block_step(terms, stride, first + at, second + at);
  }
  if (weights->has_end) add_block_step(terms, stride, weights->ends[0], weights->ends[1]);
  amx_store(SUMS_00, sums_from(sums, 0, 0), sizeof(PixelSums));
  amx_store(SUMS_01, sums_from(sums, 0, PANEL_FILTERS), sizeof(PixelSums));
  amx_store(SUMS_10, sums_from(sums, AMX_ROWS, 0), sizeof(PixelSums));
  amx_store(SUMS_11, sums_from(sums, AMX_ROWS, PANEL_FILTERS), sizeof(PixelSums));
}

/* `pixels` pixels from `first` on, for the block of filters that starts with tile `tile`. */
static inline void convolve_blocks(const IntegerConv *conv, const Band *band, TermRows terms,
                                   int64_t first, int64_t pixels, int64_t tile) {
  const int tiles = (int)min_i64(BLOCK_FILTER_TILES, band->end_tile - tile);
  FilterTile filters[BLOCK_FILTER_TILES];
  for (int i = 0; i < tiles; i++) prepare_filters(conv, band->group, tile + i, &filters[i]);
  BlockWeights weights;
  prepare_block_weights(conv, band->group, tile * INTEGER_TILE_FILTERS, &weights);
  for (int64_t pixel = 0; pixel < pixels; pixel += BLOCK_SIDE) {
    _Alignas(64) BlockSums sums;
    multiply_block(terms.first + pixel * terms.stride, terms.stride, &weights, sums);
    const int count = (int)min_i64(BLOCK_SIDE, pixels - pixel);
    for (int i = 0; i < tiles; i++) {
      finish_strip(conv, band, &filters[i], first + pixel, count, sums[i]);
    }
  }
}

/* The weights have no spills. The tiles are this thread's for just this call. */
static inline void convolve_band_on_amx(IntegerConv *conv, const Band *band) {
  use_factors(conv, BYTES_BY_BYTES);
  stage_band(conv, band->x, band->first_row, band->rows, band->staged);
  index_band(conv, band);
  amx_configure_whole_tiles();
  for (int64_t first = 0; first < band->pixels; first += unfolded_rows(conv)) {
    const int64_t pixels = min_i64(unfolded_rows(conv), band->pixels - first);
    const TermRows terms = unfold_windows(conv, band, first, pixels);
    for (int64_t tile = band->first_tile; tile < band->end_tile; tile += BLOCK_FILTER_TILES) {
      convolve_blocks(conv, band, terms, first, pixels, tile);
    }
  }
  amx_release();
}

#endif
