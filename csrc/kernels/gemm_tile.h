/* The register tile under every float32 matrix product and convolution.
 *
 * Weights of K rows and N columns are packed as panels, [ceil(N / 16)][K][16], padded with zeros.
 * A tile multiplies a few rows of the input by up to TILE_COLUMNS columns. Its rows are pointers,
 * and its depth is a list of taps, so a convolution over channels-last data needs no unfolding. */
#ifndef MSD_KERNELS_GEMM_TILE_H
#define MSD_KERNELS_GEMM_TILE_H

#include "kernels/epilogue.h"

#define PANEL 16
#define PANEL_VECTORS (PANEL / LANES)
#define TILE_VECTORS (LANES == 8 ? 2 : 4)
#define TILE_COLUMNS (TILE_VECTORS * LANES) /* a whole number of panels */
#define MAX_TILE_ROWS 10 /* more row pointers would not fit the integer registers */

/* A step of AVX2's tile is so short that the loop's own instructions would hold it back. */
#define TILE_UNROLL (LANES == 8 ? 4 : 1)
/* How many rows of weights ahead of their use they are fetched into the first cache. */
#define NEAR_ROWS 8

#define UNROLLED _Pragma("GCC unroll 32")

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
  bool accumulates; /* whether `out` holds the sums of earlier blocks of the depth */

  const Epilogue *epilogue; /* NULL stores bare sums, as all blocks but the last must */
  int64_t first_column;     /* where the tile starts in the epilogue's scale and bias */
  const float *residual;    /* the addend of the tile's first element; read with an epilogue */
  int64_t residual_stride;

  /* Weights that a later tile will need, in panels like these. A tile of full width fetches one
   * row of them into the cache for every `ahead_pace` steps of its depth. */
  const float *ahead;
  int64_t ahead_pace;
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

typedef vf TileSums[MAX_TILE_ROWS][TILE_VECTORS];

/* In what follows, `rows` and `vectors` are compile-time constants, so sums live in registers. */

MSD_INLINE int lanes_of_vector(const GemmTile *tile, int vector, int vectors) {
  return vector < vectors - 1 ? LANES : tile->column_count - vector * LANES;
}

MSD_INLINE void add_rows_to_sums(TileSums sums, const GemmTile *tile, const float *from,
                                 int64_t stride, int rows, int vectors) {
  UNROLLED for (int row = 0; row < rows; row++, from += stride) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      sums[row][v] += load_lanes(from + v * LANES, lanes_of_vector(tile, v, vectors));
    }
  }
}

/* Keeps a sum in its register, and the steps in their order. Without this, GCC interleaves the
 * steps of an unrolled loop until it runs out of registers. */
MSD_INLINE vf pinned(vf sum) {
#if defined(MSD_AVX2) || defined(MSD_AVX512)
  __asm__ volatile("" : "+v"(sum));
#endif
  return sum;
}

MSD_INLINE void multiply_step(TileSums sums, const float *const *inputs, int64_t k,
                              const float *weights, int64_t panel_stride, int rows, int vectors) {
  vf columns[TILE_VECTORS];
  UNROLLED for (int v = 0; v < vectors; v++) {
    columns[v] = load_panel_vector(weights, panel_stride, v);
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    const vf x = vf_splat(inputs[row][k]);
    UNROLLED for (int v = 0; v < vectors; v++) {
      sums[row][v] = pinned(vf_fma(x, columns[v], sums[row][v]));
    }
  }
}

/* The loop that large products spend their time in: a tile of full width over packed weights.
 * Gives the number of steps that it took, which leaves fewer than TILE_UNROLL. */
MSD_INLINE int64_t multiply_panels(TileSums sums, const GemmTile *tile, const float *const *inputs,
                                   const float *weights, int rows) {
  const int64_t depth = tile->depth, panel_stride = tile->panel_stride;
  const float *ahead = tile->ahead;
  int64_t k = 0;
  for (int64_t wait = ahead ? 0 : depth; k + TILE_UNROLL <= depth; k += TILE_UNROLL) {
    /* Asking for every other row is enough, as the processor then brings its neighbour. */
    for (wait -= TILE_UNROLL; wait < 0; wait += 2 * tile->ahead_pace, ahead += 2 * PANEL) {
      UNROLLED for (int panel = 0; panel < TILE_COLUMNS / PANEL; panel++) {
        __builtin_prefetch(ahead + panel * panel_stride, 0, 2);
      }
    }
    UNROLLED for (int step = 0; step < TILE_UNROLL; step++, weights += PANEL) {
#if defined(MSD_AVX512)
      /* Four lines a step are more than the processor fetches into its first cache by itself. */
      UNROLLED for (int panel = 0; panel < TILE_COLUMNS / PANEL; panel++) {
        __builtin_prefetch(weights + panel * panel_stride + NEAR_ROWS * PANEL);
      }
#endif
      multiply_step(sums, inputs, k + step, weights, panel_stride, rows, TILE_VECTORS);
    }
  }
  return k;
}

MSD_INLINE void multiply_tap(TileSums sums, const GemmTile *tile, int64_t tap, int rows,
                             int vectors) {
  const int64_t depth = tile->depth, depth_stride = tile->depth_stride;
  const int64_t panel_stride = tile->panel_stride;
  const float *weights = tile->weights + tile->taps[tap].weight_row * depth_stride;
  const float *inputs[MAX_TILE_ROWS];
  UNROLLED for (int row = 0; row < rows; row++) {
    inputs[row] = tile->rows[tap * tile->rows_per_tap + row] + tile->taps[tap].input;
  }
  int64_t k = 0;
  if (vectors == TILE_VECTORS && depth_stride == PANEL) {
    k = multiply_panels(sums, tile, inputs, weights, rows);
    weights += k * PANEL;
  }
  for (; k < depth; k++, weights += depth_stride) {
    multiply_step(sums, inputs, k, weights, panel_stride, rows, vectors);
  }
}

MSD_INLINE void finish_sums(TileSums sums, const GemmTile *tile, int rows, int vectors) {
  const Epilogue *epilogue = tile->epilogue;
  if (epilogue->scale) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      const vf scale = load_lanes(epilogue->scale + tile->first_column + v * LANES,
                                  lanes_of_vector(tile, v, vectors));
      UNROLLED for (int row = 0; row < rows; row++) sums[row][v] *= scale;
    }
  }
  if (epilogue->bias) {
    add_rows_to_sums(sums, tile, epilogue->bias + tile->first_column, 0, rows, vectors);
  }
  if (tile->residual) {
    add_rows_to_sums(sums, tile, tile->residual, tile->residual_stride, rows, vectors);
  }
  if (epilogue->activation == ACTIVATION_CLIP) {
    const vf low = vf_splat(epilogue->alpha), high = vf_splat(epilogue->beta);
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] =
          clip_vector(sums[row][v], low, high);
    }
  }
}

MSD_INLINE void store_sums(TileSums sums, const GemmTile *tile, int rows, int vectors) {
  float *out = tile->out;
  const int64_t stride = tile->out_stride;
  const int last_lanes = lanes_of_vector(tile, vectors - 1, vectors);
  UNROLLED for (int row = 0; row < rows; row++, out += stride) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      store_lanes(out + v * LANES, sums[row][v], v < vectors - 1 ? LANES : last_lanes);
    }
  }
}

MSD_INLINE void run_tile_of(const GemmTile *tile, int rows, int vectors) {
  if (vectors > TILE_VECTORS || rows > rows_for_vectors(vectors)) return;
  TileSums sums;
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = vf_zero();
  }
  for (int64_t tap = 0; tap < tile->tap_count; tap++) multiply_tap(sums, tile, tap, rows, vectors);
  if (tile->accumulates) add_rows_to_sums(sums, tile, tile->out, tile->out_stride, rows, vectors);
  if (tile->epilogue) finish_sums(sums, tile, rows, vectors);
  store_sums(sums, tile, rows, vectors);
}

// clang-format off
#define EACH_TILE_HEIGHT(X, vectors)                                                  \
  X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors) \
  X(7, vectors) X(8, vectors) X(9, vectors) X(10, vectors)
#define EACH_TILE(X) \
  EACH_TILE_HEIGHT(X, 1) EACH_TILE_HEIGHT(X, 2) EACH_TILE_HEIGHT(X, 3) EACH_TILE_HEIGHT(X, 4)
// clang-format on
#define DEFINE_TILE(rows, vectors)                                   \
  static inline void tile_##rows##x##vectors(const GemmTile *tile) { \
    run_tile_of(tile, rows, vectors);                                \
  }
#define NAME_TILE(rows, vectors) tile_##rows##x##vectors,

EACH_TILE(DEFINE_TILE)

/* Computes one tile, and its epilogue if it has one. */
MSD_INLINE void run_tile(const GemmTile *tile) {
  static void (*const shapes[])(const GemmTile *) = {EACH_TILE(NAME_TILE)};
  shapes[(uint32_t)(tile->column_count - 1) / LANES * MAX_TILE_ROWS + tile->row_count - 1](tile);
  if (tile->epilogue && needs_activation_pass(tile->epilogue)) {
    activate_rows(tile->epilogue, tile->out, tile->out_stride, tile->row_count, tile->column_count);
  }
}

#endif
