/* The code of a sweep. `rows` and `vectors` are compile-time constants, so sums live in registers.
 */
#ifndef MSD_KERNELS_CONV_SWEEP_LOOPS_H
#define MSD_KERNELS_CONV_SWEEP_LOOPS_H

#include "kernels/conv_sweep.h"

#define MOST_SWEPT_ROWS 8
#define TURN_STEPS 8

typedef vf SweptSums[MOST_SWEPT_ROWS][TILE_VECTORS];

#define EACH_SUM(row, v) \
  UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < vectors; v++)

/* Sums that are not scaled start at their biases. */
typedef struct SweptColumns {
  vf starts[TILE_VECTORS], scales[TILE_VECTORS], biases[TILE_VECTORS];
} SweptColumns;

/* Where a tile lies, and how many of its rows exist. */
typedef struct SweptTile {
  const float *weights;
  float *out;
  int64_t shift, first, count;
} SweptTile;

MSD_INLINE int swept_lanes(const Sweep *sweep, int vector, int vectors) {
  return vector < vectors - 1 ? LANES : (int)sweep->columns - vector * LANES;
}

MSD_INLINE void sweep_step(SweptSums sums, const float *const *inputs, int64_t offset,
                           const float *weights, int64_t panel_stride, int rows, int vectors) {
  vf columns[TILE_VECTORS];
  UNROLLED for (int v = 0; v < vectors; v++) {
    columns[v] = load_panel_vector(weights, panel_stride, v);
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    const vf x = vf_splat(inputs[row][offset]);
    UNROLLED for (int v = 0; v < vectors; v++) {
      sums[row][v] = add_product(sums[row][v], x, columns[v]);
    }
  }
}

/* A tile of one vector is bound by its number of instructions. AVX-512 can broadcast an input in
 * the one that multiplies it, but only from a constant distance to a pointer. */
MSD_INLINE void sweep_in_turns(SweptSums sums, const Sweep *sweep, const float **inputs,
                               const float *weights, const char *upcoming, int rows) {
  const int64_t *offset = sweep->offsets, *const end = offset + sweep->depth;
  const int64_t bytes = sweep->fetches->step * TURN_STEPS / 4;
  for (int64_t reached = 0; offset != end; reached = *offset, offset += TURN_STEPS) {
    UNROLLED for (int row = 0; row < rows; row++) {
      inputs[row] += *offset - reached;
      HIDE_FROM_OPTIMIZER(inputs[row]);
    }
    UNROLLED for (int i = 0; upcoming && i < 4; i++, upcoming += bytes) {
      __builtin_prefetch(upcoming, 0, 2);
    }
    UNROLLED for (int step = 0; step < TURN_STEPS; step++, weights += PANEL) {
      const vf column = vf_load(weights);
      UNROLLED for (int row = 0; row < rows; row++) {
        sums[row][0] = vf_fma(vf_splat(inputs[row][step]), column, sums[row][0]);
      }
    }
  }
}

MSD_INLINE void multiply_swept(SweptSums sums, const Sweep *sweep, SweptTile tile, const vf *starts,
                               int rows, int vectors) {
  const float *inputs[MOST_SWEPT_ROWS], *weights = tile.weights;
  UNROLLED for (int row = 0; row < rows; row++) {
    inputs[row] = sweep->origins[tile.first + min_i64(row, tile.count - 1)] + tile.shift;
    HIDE_FROM_OPTIMIZER(inputs[row]);
    UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = starts[v];
  }
  const char *upcoming = take_fetches(sweep->fetches, sweep->depth);
  if (LANES == 16 && vectors == 1 && sweep->run % TURN_STEPS == 0) {
    sweep_in_turns(sums, sweep, inputs, weights, upcoming, rows);
    return;
  }
  const int64_t *offset = sweep->offsets, panel_stride = sweep->depth * PANEL;
  const int64_t *const end = offset + sweep->depth;
  if (sweep->depth & 1) {
    sweep_step(sums, inputs, *offset++, weights, panel_stride, rows, vectors);
    weights += PANEL;
  }
  if (upcoming) {
    const volatile int64_t bytes = 2 * sweep->fetches->step; /* in memory, as registers are short */
    for (; offset != end; offset += 2, weights += 2 * PANEL, upcoming += bytes) {
      __builtin_prefetch(upcoming, 0, 2);
      sweep_step(sums, inputs, offset[0], weights, panel_stride, rows, vectors);
      sweep_step(sums, inputs, offset[1], weights + PANEL, panel_stride, rows, vectors);
    }
  }
  for (; offset != end; offset += 2, weights += 2 * PANEL) {
    sweep_step(sums, inputs, offset[0], weights, panel_stride, rows, vectors);
    sweep_step(sums, inputs, offset[1], weights + PANEL, panel_stride, rows, vectors);
  }
}

MSD_INLINE bool sweeps_activation(const Epilogue *epilogue) {
  return !needs_activation_pass(epilogue) ||
         (epilogue->activation == ACTIVATION_HARD_SWISH && !epilogue->rescales);
}

MSD_INLINE void finish_swept(SweptSums sums, const Sweep *sweep, SweptTile tile,
                             const SweptColumns *columns, int rows, int vectors) {
  const Epilogue *epilogue = sweep->epilogue;
  if (epilogue->scale) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      UNROLLED for (int row = 0; row < rows; row++) {
        sums[row][v] = vf_fma(sums[row][v], columns->scales[v], columns->biases[v]);
      }
    }
  }
  if (sweep->residual) {
    const float *residual = sweep->residual + tile.first * sweep->residual_stride;
    UNROLLED for (int row = 0; row < rows; row++, residual += sweep->residual_stride) {
      UNROLLED for (int v = 0; v < vectors; v++) {
        if (row >= tile.count) break;
        sums[row][v] += load_lanes(residual + v * LANES, swept_lanes(sweep, v, vectors));
      }
      HIDE_FROM_OPTIMIZER(residual);
    }
  }
  if (epilogue->activation == ACTIVATION_CLIP) {
    const vf low = vf_splat(epilogue->alpha), high = vf_splat(epilogue->beta);
    EACH_SUM(row, v) sums[row][v] = vf_at_least(sums[row][v], low);
    if (epilogue->beta == INFINITY) return;
    EACH_SUM(row, v) sums[row][v] = vf_at_most(sums[row][v], high);
  } else if (epilogue->activation == ACTIVATION_HARD_SWISH && !epilogue->rescales) {
    const vf alpha = vf_splat(epilogue->alpha), beta = vf_splat(epilogue->beta);
    EACH_SUM(row, v)
    sums[row][v] = activate_vector(ACTIVATION_HARD_SWISH, sums[row][v], alpha, beta);
  }
}

MSD_INLINE void sweep_tile(const Sweep *sweep, SweptTile tile, const SweptColumns *columns,
                           int rows, int vectors) {
  SweptSums sums;
  multiply_swept(sums, sweep, tile, columns->starts, rows, vectors);
  if (sweep->epilogue) finish_swept(sums, sweep, tile, columns, rows, vectors);
  const int64_t stride = sweep->out_stride;
  const int last_lanes = swept_lanes(sweep, vectors - 1, vectors);
  float *out = tile.out + tile.first * stride;
  UNROLLED for (int row = 0; row < rows; row++, out += stride) {
    if (row >= tile.count) break;
    UNROLLED for (int v = 0; v < vectors; v++) {
      store_lanes(out + v * LANES, sums[row][v], v < vectors - 1 ? LANES : last_lanes);
    }
    HIDE_FROM_OPTIMIZER(out);
  }
}

MSD_INLINE void sweep_of_width(const Sweep *sweep, int vectors) {
  if (vectors > TILE_VECTORS) return;
  const Epilogue *epilogue = sweep->epilogue;
  SweptColumns columns;
  UNROLLED for (int v = 0; v < vectors; v++) {
    const int64_t column = sweep->first_column + v * LANES;
    const int lanes = swept_lanes(sweep, v, vectors);
    const bool has_scale = epilogue && epilogue->scale, has_bias = epilogue && epilogue->bias;
    columns.scales[v] = has_scale ? load_lanes(epilogue->scale + column, lanes) : vf_splat(1.0f);
    columns.biases[v] = has_bias ? load_lanes(epilogue->bias + column, lanes) : vf_zero();
    columns.starts[v] = has_scale ? vf_zero() : columns.biases[v];
  }
  const int rows = swept_rows(vectors), low_rows = (rows + 1) / 2;
  SweptTile tile = {.shift = sweep->shift, .weights = sweep->weights, .out = sweep->out};
  for (int64_t product = 0; product <= sweep->repeats; product++) {
    tile.count = rows;
    for (tile.first = 0; tile.first + rows <= sweep->pixels; tile.first += rows) {
      sweep_tile(sweep, tile, &columns, rows, vectors);
    }
    for (; tile.first < sweep->pixels; tile.first += low_rows) {
      tile.count = sweep->pixels - tile.first;
      sweep_tile(sweep, tile, &columns, low_rows, vectors);
    }
    tile.shift += sweep->shift_step;
    tile.weights += sweep->weights_step;
    tile.out += sweep->out_step;
  }
}

static void sweep_of_1(const Sweep *sweep) { sweep_of_width(sweep, 1); }
static void sweep_of_2(const Sweep *sweep) { sweep_of_width(sweep, 2); }
static void sweep_of_3(const Sweep *sweep) { sweep_of_width(sweep, 3); }
static void sweep_of_4(const Sweep *sweep) { sweep_of_width(sweep, 4); }

#ifdef MSD_TABLE
__attribute__((weak))
#endif
SHARED void run_sweep(const Sweep *sweep) {
  static void (*const widths[])(const Sweep *) = {sweep_of_1, sweep_of_2, sweep_of_3, sweep_of_4};
  widths[(uint64_t)(sweep->columns - 1) / LANES](sweep);
  if (sweep->epilogue && !sweeps_activation(sweep->epilogue)) {
    activate_rows(sweep->epilogue, sweep->out, sweep->out_stride, sweep->pixels, sweep->columns);
  }
}

#endif
