/* Splits float32 matrices into the bfloat16 pieces that AMX multiplies.
 *
 * The first piece of a number is its leading 8 bits, and the second the leading 8 of what is left.
 * A line is a row of a tile: 16 words, each with a piece of two numbers. Those lie 16 apart along
 * the depth, on both sides of a product, so that no lane has to move. */
#ifndef MSD_KERNELS_BFLOAT_PIECES_H
#define MSD_KERNELS_BFLOAT_PIECES_H

#include "kernels/linalg/gemm_pack.h"
#include "simd/amx.h"

/* The depth of one product of tiles. */
#define CHUNK 32
/* The rows, and the columns, of the four tiles of sums. */
#define SQUARE 32

typedef struct Line {
  float words[AMX_ROWS];
} Line;

/* Veltkamp's splitting. An infinity, a NaN or a number above 5e33 gives no finite result. */
MSD_INLINE vf first_piece(vf x) {
  const vf shifted = vf_fma(x, vf_splat(65536.0f), x);
  return vf_fma(x, vf_splat(-65536.0f), shifted);
}

/* It is rounded once its lower half is dropped. */
MSD_INLINE vf second_piece(vf x, vf first) { return (vf)((vu)(x - first) + 0x8000); }

MSD_INLINE vf upper_halves(vf low, vf high) {
  return (vf)((vu)low >> 16 | ((vu)high & 0xffff0000));
}

/* The words of each piece of two vectors. */
MSD_INLINE void split_pair(vf low, vf high, int pieces, vf words[2]) {
  const vf first_low = first_piece(low), first_high = first_piece(high);
  words[0] = upper_halves(first_low, first_high);
  if (pieces > 1) {
    words[1] = upper_halves(second_piece(low, first_low), second_piece(high, first_high));
  }
}

/* The vector at `index` of a run of `size` floats, with zeros beyond its end. */
MSD_INLINE vf load_or_zeros(const float *run, int64_t index, int64_t size) {
  return index < size ? load_lanes(run + index, lanes_left(index, size)) : vf_zero();
}

/* How many lines lie between the pieces of a chunk of a left operand, and between its chunks. */
typedef struct LineStrides {
  int64_t piece, chunk;
} LineStrides;

MSD_INLINE void split_chunk(Line *to, int64_t piece_stride, const float *from, int64_t count,
                            int pieces) {
  UNROLLED for (int lane = 0; lane < AMX_ROWS; lane += LANES) {
    vf words[2];
    split_pair(load_or_zeros(from, lane, count), load_or_zeros(from, AMX_ROWS + lane, count),
               pieces, words);
    vf_store(to->words + lane, words[0]);
    if (pieces > 1) vf_store(to[piece_stride].words + lane, words[1]);
  }
}

/* One row of a left operand. Its last chunk is filled up with zeros. */
MSD_INLINE void split_row(Line *to, LineStrides strides, const float *from, int64_t depth,
                          int pieces) {
  for (; depth >= CHUNK; depth -= CHUNK, from += CHUNK, to += strides.chunk) {
    split_chunk(to, strides.piece, from, CHUNK, pieces);
  }
  if (depth) split_chunk(to, strides.piece, from, depth, pieces);
}

/* A right operand, as [strip of 32 columns][chunk][piece][half of the strip][16 lines]. A line has
 * a word for each column. ms_dispatch/storage/bfloat_tiles.py packs weights in the same way. */
typedef struct TileMatrix {
  const Line *lines;
  int64_t strip_stride;
  int pieces;
} TileMatrix;

MSD_INLINE TileMatrix tile_matrix(const void *lines, int64_t depth, int pieces) {
  return (TileMatrix){lines, ceil_div(depth, CHUNK) * pieces * SQUARE, pieces};
}

MSD_INLINE int64_t tile_matrix_lines(int64_t depth, int64_t columns, int pieces) {
  return ceil_div(columns, SQUARE) * ceil_div(depth, CHUNK) * pieces * SQUARE;
}

/* The part from row `k` and from `column` on. Both are multiples of 32. */
MSD_INLINE TileMatrix tiles_from(TileMatrix matrix, int64_t k, int64_t column) {
  matrix.lines += column / SQUARE * matrix.strip_stride + k / CHUNK * matrix.pieces * SQUARE;
  return matrix;
}

/* These two fill LANES columns of a chunk from the `depth` by `count` floats that there are. */

MSD_INLINE void split_from_rows(float *to, const float *from, int64_t stride, int64_t depth,
                                int64_t count, int pieces) {
  for (int k = 0; k < AMX_ROWS; k++) {
    vf words[2];
    split_pair(load_or_zeros(from + k * stride, 0, k < depth ? count : 0),
               load_or_zeros(from + (AMX_ROWS + k) * stride, 0, AMX_ROWS + k < depth ? count : 0),
               pieces, words);
    vf_store(to + k * AMX_ROWS, words[0]);
    if (pieces > 1) vf_store(to + (SQUARE + k) * AMX_ROWS, words[1]);
  }
}

MSD_INLINE void split_from_columns(float *to, const float *from, int64_t stride, int64_t depth,
                                   int64_t count, int pieces) {
  Line columns[2 * LANES];
  for (int column = 0; column < LANES; column++) {
    split_chunk(columns + column, LANES, from + column * stride, column < count ? depth : 0,
                pieces);
  }
  for (int piece = 0; piece < pieces; piece++) {
    for (int k = 0; k < AMX_ROWS; k += LANES) {
      vf square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) {
        square[i] = vf_load(columns[piece * LANES + i].words + k);
      }
      vf_transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) {
        vf_store(to + (piece * SQUARE + k + i) * AMX_ROWS, square[i]);
      }
    }
  }
}

/* Packs a plain matrix with dense rows or dense columns into tile_matrix_lines(...) lines. */
static inline TileMatrix split_matrix(Line *lines, const RightMatrix *matrix, int64_t depth,
                                      int64_t columns, int pieces) {
  const TileMatrix tiles = tile_matrix(lines, depth, pieces);
  const int64_t down = matrix->depth_stride, across = matrix->column_stride;
  for (int64_t k = 0; k < depth; k += CHUNK) {
    for (int64_t column = 0; column < round_up(columns, SQUARE); column += LANES) {
      Line *tile = (Line *)tiles_from(tiles, k, column).lines + (column & AMX_ROWS);
      float *to = tile->words + column % AMX_ROWS;
      const float *from = matrix->data + k * down + column * across;
      if (across == 1 || columns == 1) {
        split_from_rows(to, from, down, depth - k, columns - column, pieces);
      } else {
        split_from_columns(to, from, across, depth - k, columns - column, pieces);
      }
    }
  }
  return tiles;
}

#endif
