/* The loop under every product and convolution in bfloat16: squares of 32 by 32 sums in four tiles.
 *
 * A strip of the right operand stays in the first-level cache while the left one streams past it.
 * The vector units would idle meanwhile, so they finish the square before, a few rows at a time. */
#ifndef MSD_KERNELS_BFLOAT_SQUARES_H
#define MSD_KERNELS_BFLOAT_SQUARES_H

#include "kernels/linalg/bfloat_pieces.h"

/* Where one row of sums goes. */
typedef struct RowPlace {
  float *out;            /* NULL for a row that is not wanted */
  const float *residual; /* may be NULL */
  /* Set if a sum was not finite. Pieces cannot stand for an infinity, so float32 must redo it. */
  bool is_spoilt;
} RowPlace;

/* The depth is a list of taps, each of `chunks` chunks. Lines are read for whole tiles of rows. */
typedef struct SquareProduct {
  int64_t rows, columns, chunks;
  const Line *left; /* consecutive rows of a square are consecutive lines */
  int64_t square_stride;
  LineStrides strides;
  const int64_t *taps; /* how many lines further on each one starts */
  int64_t tap_count;
  TileMatrix right;
  RowPlace *places;
  const Epilogue *epilogue;
  int64_t first_column; /* of the epilogue's scale and bias */
} SquareProduct;

enum { TOP_LEFT, TOP_RIGHT, LOW_LEFT, LOW_RIGHT, TOP_ROWS, LOW_ROWS, LEFT_HALF, RIGHT_HALF };

/* Sums that have left the tiles, and wait for their epilogue. */
typedef struct WaitingSums {
  _Alignas(64) float sums[SQUARE][SQUARE];
  RowPlace *places;
  int64_t column, columns, rows, finished;
} WaitingSums;

/* With `is_staged`, the results stay where the sums were. */
MSD_INLINE void finish_square_row(const Epilogue *epilogue, RowPlace *place, float *sums,
                                  int64_t column, int64_t first_column, int64_t columns,
                                  bool is_staged) {
  float *to = is_staged ? sums : place->out + column;
  const float *residual = place->residual ? place->residual + column : NULL;
  vf zeros = vf_zero(); /* until an infinity or a NaN makes them NaN */
  UNROLLED for (int at = 0; at < SQUARE; at += LANES) {
    if (at >= columns) break;
    const int count = lanes_left(at, columns);
    const vf sum = vf_load(sums + at);
    zeros = vf_fma(sum, vf_zero(), zeros);
    const float *addend = residual ? residual + at : NULL;
    store_lanes(to + at, finish_vector(epilogue, sum, first_column + at, count, addend), count);
  }
  if (__builtin_expect(vi_any(zeros != zeros), 0)) place->is_spoilt = true;
}

MSD_INLINE void finish_rows_of_width(const SquareProduct *p, WaitingSums *waiting, int64_t end,
                                     int64_t columns) {
  const Epilogue epilogue = *p->epilogue; /* stores cannot alias a copy */
  const bool is_staged = needs_activation_pass(&epilogue);
  const int64_t first = waiting->finished, column = waiting->column;
  RowPlace *places = waiting->places;
  for (int64_t row = first; row < end; row++) {
    if (!places[row].out) continue;
    finish_square_row(&epilogue, places + row, waiting->sums[row], column, p->first_column + column,
                      columns, is_staged);
  }
  if (!is_staged) return;
  activate_rows(p->epilogue, waiting->sums[first], SQUARE, end - first, SQUARE);
  for (int64_t row = first; row < end; row++) {
    if (!places[row].out) continue;
    UNROLLED for (int at = 0; at < SQUARE; at += LANES) {
      if (at >= columns) break;
      store_lanes(places[row].out + column + at, vf_load(waiting->sums[row] + at),
                  lanes_left(at, columns));
    }
  }
}

/* Finishes up to `count` more rows. */
static void finish_waiting(const SquareProduct *p, WaitingSums *waiting, int64_t count) {
  const int64_t end = min_i64(waiting->rows, waiting->finished + count);
  if (waiting->columns == SQUARE) {
    finish_rows_of_width(p, waiting, end, SQUARE);
  } else {
    finish_rows_of_width(p, waiting, end, waiting->columns);
  }
  waiting->finished = end;
}

/* Adds the products of one piece of each side. A side that is NULL is in its tiles already. Tiles
 * are not renamed, so each is loaded as long after its last use as can be. */
MSD_INLINE void multiply_pieces(const Line *left, const Line *right, bool is_tall) {
  if (left) amx_stream(TOP_ROWS, left, sizeof(Line));
  if (right) amx_load(LEFT_HALF, right, sizeof(Line));
  amx_dpbf16ps(TOP_LEFT, TOP_ROWS, LEFT_HALF);
  if (right) amx_load(RIGHT_HALF, right + AMX_ROWS, sizeof(Line));
  amx_dpbf16ps(TOP_RIGHT, TOP_ROWS, RIGHT_HALF);
  if (!is_tall) return;
  if (left) amx_stream(LOW_ROWS, left + AMX_ROWS, sizeof(Line));
  amx_dpbf16ps(LOW_LEFT, LOW_ROWS, LEFT_HALF);
  amx_dpbf16ps(LOW_RIGHT, LOW_ROWS, RIGHT_HALF);
}

/* The lines of the next strip, of which `pace` are fetched at each chunk. */
typedef struct NextStrip {
  const Line *next, *end;
  int64_t pace;
} NextStrip;

MSD_INLINE void fetch_strip_ahead(NextStrip *strip) {
  const Line *line = strip->next, *end = line + min_i64(strip->pace, strip->end - line);
  for (; line < end; line++) __builtin_prefetch(line, 0, 2);
  strip->next = end;
}

/* Replaces the waiting sums by those of a square, or of its top half. */
MSD_INLINE void sum_square(const SquareProduct *p, const Line *left, const Line *right,
                           bool is_tall, WaitingSums *waiting, int64_t rows_per_chunk,
                           NextStrip *strip) {
  const LineStrides strides = p->strides;
  const int64_t chunks = p->chunks, pieces = p->right.pieces;
  amx_zero(TOP_LEFT);
  amx_zero(TOP_RIGHT);
  amx_zero(LOW_LEFT);
  amx_zero(LOW_RIGHT);
  for (int64_t tap = 0; tap < p->tap_count; tap++) {
    const Line *rows = left + p->taps[tap];
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
      if (pieces == 1) {
        multiply_pieces(rows, right, is_tall);
      } else { /* The product of the two second pieces is no larger than the rounding of either. */
        multiply_pieces(rows + strides.piece, right, is_tall);
        multiply_pieces(rows, NULL, is_tall);
        multiply_pieces(NULL, right + SQUARE, is_tall);
      }
      rows += strides.chunk;
      right += pieces * SQUARE;
      fetch_strip_ahead(strip);
      if (waiting->finished < waiting->rows) finish_waiting(p, waiting, rows_per_chunk);
    }
  }
  amx_store(TOP_LEFT, waiting->sums[0], sizeof waiting->sums[0]);
  amx_store(TOP_RIGHT, waiting->sums[0] + AMX_ROWS, sizeof waiting->sums[0]);
  if (!is_tall) return;
  amx_store(LOW_LEFT, waiting->sums[AMX_ROWS], sizeof waiting->sums[0]);
  amx_store(LOW_RIGHT, waiting->sums[AMX_ROWS] + AMX_ROWS, sizeof waiting->sums[0]);
}

/* The caller configures whole tiles. */
static void multiply_squares(const SquareProduct *p) {
  const int64_t all_chunks = p->tap_count * p->chunks, strip_lines = p->right.strip_stride;
  /* An activation takes four vectors abreast, and every row is finished by the last chunk. */
  const int64_t rows_per_chunk = all_chunks ? round_up(parts_of(SQUARE, all_chunks), 4) : SQUARE;
  const int64_t pace = parts_of(p->right.pieces * SQUARE, parts_of(max_i64(1, p->rows), SQUARE));
  WaitingSums waiting;
  waiting.rows = waiting.finished = 0;
  const Line *right = p->right.lines;
  for (int64_t column = 0; column < p->columns; column += SQUARE, right += strip_lines) {
    const Line *left = p->left, *next = right + strip_lines;
    NextStrip strip = {next, column + SQUARE < p->columns ? next + strip_lines : next, pace};
    for (int64_t row = 0; row < p->rows; row += SQUARE, left += p->square_stride) {
      if (p->rows - row > AMX_ROWS) {
        sum_square(p, left, right, true, &waiting, rows_per_chunk, &strip);
      } else {
        sum_square(p, left, right, false, &waiting, rows_per_chunk, &strip);
      }
      waiting.places = p->places + row;
      waiting.column = column;
      waiting.columns = min_i64(SQUARE, p->columns - column);
      waiting.rows = min_i64(SQUARE, p->rows - row);
      waiting.finished = 0;
      if (!all_chunks) finish_waiting(p, &waiting, SQUARE);
    }
  }
  if (waiting.finished < waiting.rows) finish_waiting(p, &waiting, SQUARE);
}

/* A workspace is counted in lines, which keeps its parts aligned. */
MSD_INLINE int64_t lines_for(int64_t count, size_t size) {
  return ceil_div(count * (int64_t)size, sizeof(Line));
}

#endif
