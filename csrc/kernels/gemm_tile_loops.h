/* The register tile's code, for each of its shapes. Only gemm_tile.h includes this. */
#ifndef MSD_KERNELS_GEMM_TILE_LOOPS_H
#define MSD_KERNELS_GEMM_TILE_LOOPS_H

/* How many rows of weights ahead of their use they are fetched into the first cache. */
#define NEAR_ROWS 8
#define CACHE_LINE 64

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

/* sum + x * column. In an unrolled loop with few registers to spare, GCC interleaves the steps and
 * moves the sums about until they spill, unless the instruction is spelled out. */
MSD_INLINE vf accumulated(vf sum, vf x, vf column, int vectors) {
#if defined(MSD_AVX2) || defined(MSD_AVX512)
  if (vectors >= TILE_VECTORS - 1) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(column));
    return sum;
  }
#endif
  return vf_fma(x, column, sum);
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
      sums[row][v] = accumulated(sums[row][v], x, columns[v], vectors);
    }
  }
}

/* One turn of a loop over packed weights, of `steps` steps from step `k` on. */
MSD_INLINE void multiply_turn(TileSums sums, const float *const *inputs, int64_t k,
                              const float *weights, int64_t panel_stride, int steps, int rows,
                              int vectors) {
  UNROLLED for (int step = 0; step < steps; step++, weights += PANEL) {
    /* Three lines a step are more than the processor fetches into its first cache by itself. */
    if (vectors * LANES >= 3 * PANEL) {
      UNROLLED for (int panel = 0; panel < vectors / PANEL_VECTORS; panel++) {
        __builtin_prefetch(weights + panel * panel_stride + NEAR_ROWS * PANEL);
      }
    }
    multiply_step(sums, inputs, k + step, weights, panel_stride, rows, vectors);
  }
}

/* The loop of a wide tile, which may fetch weights ahead. Gives the steps that it took. */
MSD_INLINE int64_t multiply_fetching_weights(TileSums sums, const GemmTile *tile,
                                             const float *const *inputs, const float *weights,
                                             int rows, int vectors) {
  const int steps = LANES >= 8 ? 4 : 1;
  const uint32_t turn_bytes = steps * PANEL * sizeof(float);
  const int64_t panel_stride = tile->panel_stride;
  /* With nothing ahead, the tile asks for its own weights, which is cheaper than a branch. Asking
   * for every other line is enough, as the processor then brings its neighbour. */
  const char *ahead = (const char *)(tile->ahead ? tile->ahead : weights);
  /* In memory, as registers are short. */
  const volatile int64_t last = tile->depth - steps;
  const volatile int64_t bytes = tile->ahead ? turn_bytes / (uint32_t)tile->ahead_pace : turn_bytes;
  int64_t k = 0;
  for (; k <= last; k += steps, ahead += bytes, weights += steps * PANEL) {
    UNROLLED for (int panel = 0; panel < vectors / PANEL_VECTORS; panel++) {
      __builtin_prefetch(ahead + panel * panel_stride * (int64_t)sizeof(float), 0, 2);
    }
    /* A lone tile passes four lines a turn, and a lone panel gets less help from the processor. */
    if (LANES == 8) __builtin_prefetch(ahead + 2 * CACHE_LINE, 0, 2);
    multiply_turn(sums, inputs, k, weights, panel_stride, steps, rows, vectors);
  }
  return k;
}

/* The loop of a tile that fetches upcoming memory. Gives the steps that it took. */
MSD_INLINE int64_t multiply_fetching_upcoming(TileSums sums, const GemmTile *tile, int64_t tap,
                                              const float *const *inputs, const float *weights,
                                              int rows, int vectors) {
  /* A step of AVX2's tile is so short that the loop's own instructions would hold it back. */
  const int steps = LANES == 8 ? 4 : 1;
  const int64_t panel_stride = tile->panel_stride;
  /* In memory, as registers are short. */
  const volatile int64_t last = tile->depth - steps, bytes = tile->upcoming_step * steps;
  const char *upcoming = tile->upcoming + tap * tile->depth * tile->upcoming_step;
  int64_t k = 0;
  for (; k <= last; k += steps, upcoming += bytes) {
    __builtin_prefetch(upcoming, 0, 2);
    multiply_turn(sums, inputs, k, weights + k * PANEL, panel_stride, steps, rows, vectors);
  }
  return k;
}

MSD_INLINE void multiply_tap(TileSums sums, const GemmTile *tile, int64_t tap, int rows,
                             int vectors) {
  const float *weights = tile->weights + tile->taps[tap].weight_row * tile->depth_stride;
  const float *inputs[MAX_TILE_ROWS];
  UNROLLED for (int row = 0; row < rows; row++) {
    inputs[row] = tile->rows[tap * tile->rows_per_tap + row] + tile->taps[tap].input;
  }
  /* Low tiles are the leftovers of a strip, and not worth the code. */
  const bool may_fetch = 2 * rows > rows_for_vectors(vectors);
  const bool is_wide = vectors == TILE_VECTORS || (may_fetch && vectors * LANES >= 3 * PANEL);
  int64_t k = 0;
  if (may_fetch && tile->upcoming && tile->depth_stride == PANEL) {
    k = multiply_fetching_upcoming(sums, tile, tap, inputs, weights, rows, vectors);
  } else if (is_wide && tile->depth_stride == PANEL) {
    k = multiply_fetching_weights(sums, tile, inputs, weights, rows, vectors);
  }
  const int64_t depth = tile->depth, depth_stride = tile->depth_stride;
  const int64_t panel_stride = tile->panel_stride;
  for (weights += k * depth_stride; k < depth; k++, weights += depth_stride) {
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
