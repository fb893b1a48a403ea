/* The register tile's code, for each of its shapes. */
#ifndef MSD_KERNELS_GEMM_TILE_LOOPS_H
#define MSD_KERNELS_GEMM_TILE_LOOPS_H

#include "kernels/linalg/gemm_tile_interface.h"

/* How many rows of weights ahead of their use they are fetched into the first cache. */
#define NEAR_ROWS 8
/* The steps between two fetches of upcoming memory. */
#define UPCOMING_STEPS (LANES >= 8 ? 2 : 1)
#define PAGE_BYTES 4096
/* How much of the depth is in one unrolled step of a loop over packed weights. */
#define UNROLL (LANES >= 8 ? 4 : 1)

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

/* Where a tile has got to in a tap. Its rows share one index, and each panel has a pointer. */
typedef struct TileCursor {
  const float *inputs[MAX_TILE_ROWS];
  const float *panels[TILE_COLUMNS / PANEL];
  int64_t k;
} TileCursor;

MSD_INLINE int panels_of(int vectors) { return (vectors + PANEL_VECTORS - 1) / PANEL_VECTORS; }

MSD_INLINE void advance(TileCursor *at, int steps, int64_t depth_stride, int vectors) {
  at->k += steps;
  UNROLLED for (int panel = 0; panel < panels_of(vectors); panel++) {
    at->panels[panel] += steps * depth_stride;
    OPAQUE(at->panels[panel]);
  }
}

/* The step that lies `step` beyond the cursor, which is 0 unless the weights are packed. */
MSD_INLINE void multiply_step(TileSums sums, const TileCursor *at, int step, int rows,
                              int vectors) {
  vf columns[TILE_VECTORS];
  UNROLLED for (int v = 0; v < vectors; v++) {
    columns[v] = vf_load(at->panels[v / PANEL_VECTORS] + step * PANEL + v % PANEL_VECTORS * LANES);
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    const vf x = vf_splat(at->inputs[row][at->k + step]);
    UNROLLED for (int v = 0; v < vectors; v++) {
      /* A narrow tile has registers to spare, and gains from GCC folding its loads. */
      sums[row][v] = vectors >= TILE_VECTORS - 1 ? add_product(sums[row][v], x, columns[v])
                                                 : vf_fma(x, columns[v], sums[row][v]);
    }
  }
}

/* Three lines a step are more than the processor fetches into its first cache by itself. */
MSD_INLINE void fetch_near(const TileCursor *at, int step, int vectors) {
  if (panels_of(vectors) < 3) return;
  UNROLLED for (int panel = 0; panel < panels_of(vectors); panel++) {
    __builtin_prefetch(at->panels[panel] + (step + NEAR_ROWS) * PANEL);
  }
}

/* Into the second-level cache. The processor then brings the line's neighbour too. */
MSD_INLINE void fetch_far(const void *from, intptr_t bytes) {
  __builtin_prefetch((const void *)((intptr_t)from + bytes), 0, 2);
}

/* An unrolled step fetches two lines of each panel, `lead` bytes on. Panels often lie whole pages
 * apart, and the processor's own prefetcher stops at the end of a page. So each panel is fetched a
 * different part of a page further on, and memory is never idle for all of them at once. */
MSD_INLINE void fetch_ahead(const TileCursor *at, intptr_t lead, int step, int vectors) {
  const int panels = panels_of(vectors), stagger = PAGE_BYTES / CACHE_LINE / panels;
  /* A lone panel gets less help from the processor, so its lines are spread wider. */
  const int line = panels == 1 ? step : step / 2;
  UNROLLED for (int panel = step % 2; panel < panels; panel += 2) {
    fetch_far(at->panels[panel], lead + (panel * stagger + line) * CACHE_LINE);
  }
}

/* Unrolled steps over packed weights, which fetch the weights ahead, if there are any. */
MSD_INLINE void multiply_fetching_weights(TileSums sums, const GemmTile *tile, TileCursor *at,
                                          int rows, int vectors) {
  const uint32_t unrolled_bytes = UNROLL * CACHE_LINE;
  /* With nothing ahead, the tile asks for its own weights, which is cheaper than a branch. */
  intptr_t lead = tile->ahead ? (intptr_t)tile->ahead - (intptr_t)at->panels[0] : 0;
  const int64_t lag =
      tile->ahead ? unrolled_bytes - unrolled_bytes / (uint32_t)tile->ahead_pace : 0;
  const int64_t last = tile->depth - UNROLL;
  for (; at->k <= last; advance(at, UNROLL, PANEL, vectors), lead -= lag) {
    UNROLLED for (int step = 0; step < UNROLL; step++) {
      fetch_ahead(at, lead, step, vectors);
      fetch_near(at, step, vectors);
      multiply_step(sums, at, step, rows, vectors);
    }
  }
}

/* Unrolled steps over packed weights, which fetch the upcoming memory. */
MSD_INLINE void multiply_fetching_upcoming(TileSums sums, const GemmTile *tile, int64_t tap,
                                           TileCursor *at, int rows, int vectors) {
  const int64_t last = tile->depth - UNROLL;
  const int64_t bytes = tile->upcoming_step * UPCOMING_STEPS;
  const char *upcoming = tile->upcoming + tap * tile->depth * tile->upcoming_step;
  for (; at->k <= last; advance(at, UNROLL, PANEL, vectors)) {
    UNROLLED for (int step = 0; step < UNROLL; step++) {
      if (step % UPCOMING_STEPS == 0) {
        fetch_far(upcoming, 0);
        upcoming += bytes;
        OPAQUE(upcoming);
      }
      fetch_near(at, step, vectors);
      multiply_step(sums, at, step, rows, vectors);
    }
  }
}

/* Unrolled steps over packed weights that are in the cache. */
MSD_INLINE void multiply_unrolled(TileSums sums, const GemmTile *tile, TileCursor *at, int rows,
                                  int vectors) {
  const int64_t last = tile->depth - UNROLL;
  for (; at->k <= last; advance(at, UNROLL, PANEL, vectors)) {
    UNROLLED for (int step = 0; step < UNROLL; step++) {
      multiply_step(sums, at, step, rows, vectors);
    }
  }
}

MSD_INLINE void multiply_tap(TileSums sums, const GemmTile *tile, int64_t tap, int rows,
                             int vectors) {
  const int64_t depth = tile->depth, depth_stride = tile->depth_stride;
  const float *weights = tile->weights + tile->taps[tap].weight_row * depth_stride;
  TileCursor at = {.k = 0};
  UNROLLED for (int row = 0; row < rows; row++) {
    at.inputs[row] = tile->rows[tap * tile->rows_per_tap + row] + tile->taps[tap].input;
  }
  UNROLLED for (int panel = 0; panel < panels_of(vectors); panel++) {
    at.panels[panel] = weights + panel * tile->panel_stride;
  }
  /* Low tiles are the leftovers of a strip, and not worth the code. */
  const bool is_tall = 2 * rows > rows_for_vectors(vectors);
  const bool is_wide = vectors == TILE_VECTORS || (is_tall && panels_of(vectors) >= 3);
  if (depth_stride == PANEL) {
    if (is_tall && tile->upcoming) {
      multiply_fetching_upcoming(sums, tile, tap, &at, rows, vectors);
    } else if (is_wide) {
      multiply_fetching_weights(sums, tile, &at, rows, vectors);
    } else if (is_tall) {
      multiply_unrolled(sums, tile, &at, rows, vectors);
    }
  }
  for (; at.k < depth; advance(&at, 1, depth_stride, vectors)) {
    multiply_step(sums, &at, 0, rows, vectors);
  }
}

/* Has rows that the tile will write or add arrive while it multiplies. */
MSD_INLINE void fetch_rows(const float *first, int64_t stride, int rows, int vectors) {
  UNROLLED for (int row = 0; row < rows; row++, first += stride) {
    OPAQUE(first);
    UNROLLED for (int panel = 0; panel < panels_of(vectors); panel++) {
      fetch_far(first, panel * CACHE_LINE);
    }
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
    UNROLLED for (int v = 0; v < vectors; v++) {
      const vf bias = load_lanes(epilogue->bias + tile->first_column + v * LANES,
                                 lanes_of_vector(tile, v, vectors));
      UNROLLED for (int row = 0; row < rows; row++) sums[row][v] += bias;
    }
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
  if (tile->fetches_destination) {
    fetch_rows(tile->out, tile->out_stride, rows, vectors);
    if (tile->residual && tile->epilogue) {
      fetch_rows(tile->residual, tile->residual_stride, rows, vectors);
    }
  }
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

SHARED void run_tile(const GemmTile *tile) {
  static void (*const shapes[])(const GemmTile *) = {EACH_TILE(NAME_TILE)};
  shapes[(uint32_t)(tile->column_count - 1) / LANES * MAX_TILE_ROWS + tile->row_count - 1](tile);
  if (tile->epilogue && needs_activation_pass(tile->epilogue)) {
    activate_rows(tile->epilogue, tile->out, tile->out_stride, tile->row_count, tile->column_count);
  }
}

#endif
