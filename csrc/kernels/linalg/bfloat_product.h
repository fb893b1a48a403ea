/* One matrix product in bfloat16 pieces, on one thread. */
#ifndef MSD_KERNELS_BFLOAT_PRODUCT_H
#define MSD_KERNELS_BFLOAT_PRODUCT_H

#include "kernels/linalg/bfloat_squares.h"
#include "kernels/linalg/gemm_product.h"

/* A band of the left operand has up to so many lines: a third of the second-level cache. */
#define BAND_LINES 12288
#define MAX_BAND_ROWS 512

MSD_INLINE int64_t tallest_band(int64_t rows, int64_t depth, int pieces) {
  const int64_t per_square = max_i64(1, ceil_div(depth, CHUNK)) * pieces * SQUARE;
  const int64_t squares = max_i64(1, parts_of(BAND_LINES + 1, per_square) - 1);
  return min_i64(round_up(rows, SQUARE), min_i64(squares * SQUARE, MAX_BAND_ROWS));
}

/* The scratch for `multiply_in_pieces`, at up to so many rows and so much depth. */
MSD_INLINE int64_t band_scratch_lines(int64_t rows, int64_t depth, int pieces) {
  const int64_t most = min_i64(round_up(rows, SQUARE), MAX_BAND_ROWS);
  const int64_t per_row = ceil_div(depth, CHUNK) * pieces;
  return lines_for(most, sizeof(RowPlace)) +
         min_i64(most * per_row, max_i64(BAND_LINES, SQUARE * per_row));
}

static void redo_spoilt_rows(const Product *p, const RowPlace *places) {
  for (int64_t first = 0; first < p->rows; first++) {
    if (!places[first].is_spoilt) continue;
    int64_t end = first + 1;
    while (end < p->rows && places[end].is_spoilt) end++;
    Product spoilt = *p;
    keep_rows(&spoilt, first, end - first);
    multiply(&spoilt);
    first = end;
  }
}

static void multiply_band(const Product *p, TileMatrix right, Line *scratch) {
  static const int64_t only_tap = 0;
  const int64_t chunks = ceil_div(p->depth, CHUNK);
  const LineStrides strides = {SQUARE, right.pieces * SQUARE};
  RowPlace *places = (RowPlace *)scratch;
  Line *left = scratch + lines_for(p->rows, sizeof(RowPlace));
  for (int64_t row = 0; row < p->rows; row++) {
    Line *to = left + row / SQUARE * chunks * strides.chunk + row % SQUARE;
    split_row(to, strides, p->left + row * p->left_stride, p->depth, right.pieces);
    places[row] = (RowPlace){p->out + row * p->out_stride,
                             p->residual ? p->residual + row * p->residual_stride : NULL, false};
  }
  multiply_squares(&(SquareProduct){
      .rows = p->rows,
      .columns = p->columns,
      .chunks = chunks,
      .left = left,
      .square_stride = chunks * strides.chunk,
      .strides = strides,
      .taps = &only_tap,
      .tap_count = 1,
      .right = right,
      .places = places,
      .epilogue = p->epilogue,
      .first_column = p->first_column,
  });
  redo_spoilt_rows(p, places);
}

/* As `multiply`, given the pieces of the right operand too. The caller configures whole tiles. */
static void multiply_in_pieces(const Product *p, TileMatrix right, Line *scratch) {
  const int64_t height =
      round_up(even_share(p->rows, tallest_band(p->rows, p->depth, right.pieces)), SQUARE);
  for (int64_t first = 0; first < p->rows; first += height) {
    Product band = *p;
    keep_rows(&band, first, min_i64(height, p->rows - first));
    multiply_band(&band, right, scratch);
  }
}

#endif
