/* The register tile under every float32 matrix product and convolution.
 *
 * Weights of K rows and N columns are packed as panels, [ceil(N / 16)][K][16], padded with zeros.
 * A tile multiplies a few rows of the input by up to TILE_COLUMNS columns. Its rows are pointers,
 * and its depth is a list of taps, so a convolution over channels-last data needs no unfolding. */
#ifndef MSD_KERNELS_GEMM_TILE_INTERFACE_H
#define MSD_KERNELS_GEMM_TILE_INTERFACE_H

#include "kernels/common/epilogue.h"

#define PANEL 16
#define PANEL_VECTORS (PANEL / LANES)
#define TILE_VECTORS (LANES == 8 ? 2 : 4)
#define TILE_COLUMNS (TILE_VECTORS * LANES) /* a whole number of panels */
#define MAX_TILE_ROWS 10 /* more row pointers would not fit the integer registers */

#define CACHE_LINE 64

/* A run of `depth` consecutive floats in each input row, and the weight rows that they meet. */
typedef struct GemmTap {
  int64_t input;      /* floats from a row's pointer to the run */
  int64_t weight_row; /* the first of the weight rows */
} GemmTap;

/* Fields that are left zero are off. */
typedef struct GemmTile {
  /* Tap t reads row r at rows[t * rows_per_tap + r] + taps[t].input. With `rows_per_tap` 0 the
   * taps share their pointers; with pointers of its own, a tap can aim a row at padding. */
  const float *const *rows;
  int64_t rows_per_tap;
  const GemmTap *taps;
  int64_t tap_count;
  int64_t depth;

  const float *weights; /* row 0 of the tile's first panel; whole vectors are read */
  int64_t panel_stride; /* floats between panels: K * PANEL when packed */
  int64_t depth_stride; /* floats between weight rows: PANEL when packed */

  int32_t row_count;    /* 1 to tile_rows(column_count) */
  int32_t column_count; /* 1 to TILE_COLUMNS */
  float *out;           /* the tile's first element */
  int64_t out_stride;
  bool accumulates;         /* whether `out` holds the sums of earlier blocks of the depth */
  bool fetches_destination; /* whether `out` and `residual` may lie beyond the cache */

  const Epilogue *epilogue; /* NULL stores bare sums, as all blocks but the last must */
  int64_t first_column;     /* where the tile starts in the epilogue's scale and bias */
  const float *residual;    /* the addend of the tile's first element; read with an epilogue */
  int64_t residual_stride;

  /* Weights that a later tile will need, in panels like these. A tile of full width fetches one
   * row of them into the cache for every `ahead_pace` steps of its depth. */
  const float *ahead;
  int64_t ahead_pace;
  /* Or any other memory that will be needed soon. A tile of any width fetches `upcoming_step` more
   * bytes of it for every step of its depth, across its taps, but asks for a line at most. */
  const char *upcoming;
  int64_t upcoming_step;
} GemmTile;

/* The most rows whose sums fit the registers, at a width of `vectors`. */
MSD_INLINE int rows_for_vectors(int vectors) {
  const int sums = VECTOR_REGISTERS * 3 / 4;
  const int pointers = LANES == 16 ? MAX_TILE_ROWS : 8;
  return sums / vectors < pointers ? sums / vectors : pointers;
}

/* The most rows that a tile of `columns` takes: narrow tiles are taller. */
MSD_INLINE int tile_rows(int64_t columns) {
  const int heights[] = {rows_for_vectors(1), rows_for_vectors(2), rows_for_vectors(3),
                         rows_for_vectors(4)};
  return heights[(min_i64(columns, TILE_COLUMNS) - 1) / LANES];
}

/* The width of the next tile when `remaining` columns are left. A tile of one panel is bound by
 * its loads, so five panels go as three and two. */
MSD_INLINE int32_t next_tile_columns(int64_t remaining) {
  if (remaining <= TILE_COLUMNS) return (int32_t)remaining;
  const bool leaves_one_panel = TILE_COLUMNS > PANEL && remaining <= TILE_COLUMNS + PANEL;
  return leaves_one_panel ? TILE_COLUMNS - PANEL : TILE_COLUMNS;
}

/* Vector number `vector` of a row of weights that goes on through the panels. */
MSD_INLINE vf load_panel_vector(const float *row, int64_t panel_stride, int vector) {
  return vf_load(row + vector / PANEL_VECTORS * panel_stride + vector % PANEL_VECTORS * LANES);
}

/* sum + x * weights. In an unrolled loop, GCC interleaves the steps and moves the sums about until
 * they spill, unless the instruction is spelled out. */
MSD_INLINE vf add_product(vf sum, vf x, vf weights) {
#if defined(MSD_AVX2) || defined(MSD_AVX512)
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
  return sum;
#else
  return vf_fma(x, weights, sum);
#endif
}

/* Computes one tile, and its epilogue if it has one. */
SHARED void run_tile(const GemmTile *tile) SHARED_AS(run_tile);

#endif
