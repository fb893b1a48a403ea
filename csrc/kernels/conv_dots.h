/* A tile for so few columns that they would leave most lanes idle: its vectors run along the
 * depth. The weights of column c are the `panel_stride` floats from `weights + c * panel_stride`.
 */
#ifndef MSD_KERNELS_CONV_DOTS_H
#define MSD_KERNELS_CONV_DOTS_H

#include "kernels/gemm_tile.h"

#define DOT_ROWS 8

MSD_INLINE void add_products(vf sums[DOT_ROWS], const float *const rows[DOT_ROWS],
                             const float *weights, int64_t at, int lanes) {
  const vf w = load_lanes(weights + at, lanes);
  UNROLLED for (int row = 0; row < DOT_ROWS; row++) {
    sums[row] = vf_fma(load_lanes(rows[row] + at, lanes), w, sums[row]);
  }
}

MSD_INLINE void dot_column(const GemmTile *tile, int32_t column) {
  vf sums[DOT_ROWS] = {{0}};
  const int64_t whole = tile->depth - tile->depth % LANES;
  for (int64_t tap = 0; tap < tile->tap_count; tap++) {
    const float *weights = tile->weights + column * tile->panel_stride + tile->taps[tap].weight_row;
    const float *rows[DOT_ROWS];
    UNROLLED for (int row = 0; row < DOT_ROWS; row++) {
      const int64_t real_row = min_i64(row, tile->row_count - 1);
      rows[row] = tile->rows[tap * tile->rows_per_tap + real_row] + tile->taps[tap].input;
    }
    for (int64_t at = 0; at < whole; at += LANES) add_products(sums, rows, weights, at, LANES);
    if (whole < tile->depth) add_products(sums, rows, weights, whole, (int)(tile->depth - whole));
  }
  UNROLLED for (int row = 0; row < DOT_ROWS; row++) {
    if (row >= tile->row_count) break;
    float *out = tile->out + row * tile->out_stride + column;
    *out = vf_sum_lanes(sums[row]) + (tile->accumulates ? *out : 0.0f);
  }
}

/* Computes one tile of up to DOT_ROWS rows, and its epilogue if it has one. */
static inline void run_dots(const GemmTile *tile) {
  for (int32_t column = 0; column < tile->column_count; column++) dot_column(tile, column);
  if (!tile->epilogue) return;
  finish_rows(tile->epilogue, tile->out, tile->out_stride, tile->row_count, tile->first_column,
              tile->column_count, tile->residual, tile->residual_stride);
}

#endif
