/* The code of a sweep, for each shape of its tiles. */
#ifndef MSD_KERNELS_CONV_SWEEP_LOOPS_H
#define MSD_KERNELS_CONV_SWEEP_LOOPS_H

#include "kernels/conv/conv_sweep.h"

#define MOST_SWEPT_ROWS 8
#define SWEPT_TURN 8 /* steps */

typedef vf SweptSums[MOST_SWEPT_ROWS][TILE_VECTORS];

#define EACH_SUM(row, v, shape)                       \
  UNROLLED for (int row = 0; row < shape.rows; row++) \
      UNROLLED for (int v = 0; v < shape.vectors; v++)

/* Compile-time constants, so that sums live in registers. */
typedef struct SweptShape {
  int rows, vectors;
  bool in_turns; /* see `multiply_in_turns` */
} SweptShape;

/* Sums that are not scaled start at their biases. */
typedef struct SweptColumns {
  vf starts[TILE_VECTORS], scales[TILE_VECTORS], biases[TILE_VECTORS];
  int last_lanes;
} SweptColumns;

/* Where a tile lies, and how many of its rows exist. */
typedef struct SweptTile {
  const float *weights;
  float *out;
  int64_t shift, first, count;
} SweptTile;

MSD_INLINE void sweep_step(SweptSums sums, const float *const *inputs, int64_t offset,
                           const float *weights, int64_t panel_stride, SweptShape shape) {
  vf columns[TILE_VECTORS];
  UNROLLED for (int v = 0; v < shape.vectors; v++) {
    columns[v] = load_panel_vector(weights, panel_stride, v);
  }
  EACH_SUM(row, v, shape) {
    const vf x = vf_splat(inputs[row][offset]);
    sums[row][v] = shape.in_turns ? vf_fma(x, columns[v], sums[row][v])
                                  : add_product(sums[row][v], x, columns[v]);
  }
}

MSD_INLINE void multiply_in_steps(SweptSums sums, const Sweep *sweep, const float *const *inputs,
                                  const float *weights, const char *upcoming, SweptShape shape) {
  const int64_t *offset = sweep->offsets, panel_stride = sweep->depth * PANEL;
  const int64_t *const end = offset + sweep->depth;
  if (sweep->depth & 1) {
    sweep_step(sums, inputs, *offset++, weights, panel_stride, shape);
    weights += PANEL;
  }
  if (upcoming) {
    const volatile int64_t bytes = 2 * sweep->fetches->step; /* in memory, as registers are short */
    for (; offset != end; offset += 2, weights += 2 * PANEL, upcoming += bytes) {
      __builtin_prefetch(upcoming, 0, 2);
      sweep_step(sums, inputs, offset[0], weights, panel_stride, shape);
      sweep_step(sums, inputs, offset[1], weights + PANEL, panel_stride, shape);
    }
  }
  for (; offset != end; offset += 2, weights += 2 * PANEL) {
    sweep_step(sums, inputs, offset[0], weights, panel_stride, shape);
    sweep_step(sums, inputs, offset[1], weights + PANEL, panel_stride, shape);
  }
}

/* A tile of one vector is bound by its number of instructions. AVX-512 can broadcast an input in
 * the one that multiplies it, but only from a constant distance to a pointer. So here the pointers
 * move, once for each turn of consecutive inputs. */
MSD_INLINE void multiply_in_turns(SweptSums sums, const Sweep *sweep, const float **inputs,
                                  const float *weights, const char *upcoming, SweptShape shape) {
  const int64_t *offset = sweep->offsets, *const last = offset + sweep->depth - SWEPT_TURN;
  const volatile int64_t bytes = 2 * sweep->fetches->step;
  for (;; offset += SWEPT_TURN) {
    UNROLLED for (int step = 0; step < SWEPT_TURN; step++, weights += PANEL) {
      sweep_step(sums, inputs, step, weights, 0, shape);
    }
    if (upcoming) {
      UNROLLED for (int step = 0; step < SWEPT_TURN; step += 2, upcoming += bytes) {
        __builtin_prefetch(upcoming, 0, 2);
      }
    }
    if (offset == last) return;
    const int64_t distance = offset[SWEPT_TURN] - offset[0];
    UNROLLED for (int row = 0; row < shape.rows; row++) inputs[row] += distance;
  }
}

MSD_INLINE bool sweeps_activation(const Epilogue *epilogue) {
  return !needs_activation_pass(epilogue) ||
         (epilogue->activation == ACTIVATION_HARD_SWISH && !epilogue->rescales);
}

MSD_INLINE void finish_swept(SweptSums sums, const Sweep *sweep, SweptTile tile,
                             const SweptColumns *columns, SweptShape shape) {
  const Epilogue *epilogue = sweep->epilogue;
  if (epilogue->scale) {
    EACH_SUM(row, v, shape) {
      sums[row][v] = vf_fma(sums[row][v], columns->scales[v], columns->biases[v]);
    }
  }
  if (sweep->residual) {
    const float *residual = sweep->residual + tile.first * sweep->residual_stride;
    UNROLLED for (int row = 0; row < shape.rows; row++, residual += sweep->residual_stride) {
      if (row >= tile.count) break;
      UNROLLED for (int v = 0; v < shape.vectors; v++) {
        sums[row][v] +=
            load_lanes(residual + v * LANES, v < shape.vectors - 1 ? LANES : columns->last_lanes);
      }
      OPAQUE(residual);
    }
  }
  const vf alpha = vf_splat(epilogue->alpha), beta = vf_splat(epilogue->beta);
  if (epilogue->activation == ACTIVATION_CLIP) {
    EACH_SUM(row, v, shape) sums[row][v] = vf_at_least(sums[row][v], alpha);
    if (epilogue->beta == INFINITY) return;
    EACH_SUM(row, v, shape) sums[row][v] = vf_at_most(sums[row][v], beta);
  } else if (epilogue->activation == ACTIVATION_HARD_SWISH && !epilogue->rescales) {
    EACH_SUM(row, v, shape) {
      sums[row][v] = activate_vector(ACTIVATION_HARD_SWISH, sums[row][v], alpha, beta);
    }
  }
}

MSD_INLINE void sweep_tile(const Sweep *sweep, SweptTile tile, const SweptColumns *columns,
                           SweptShape shape) {
  const char *upcoming = take_fetches(sweep->fetches, sweep->depth);
  const float *inputs[MOST_SWEPT_ROWS];
  UNROLLED for (int row = 0; row < shape.rows; row++) {
    const float *input = sweep->origins[tile.first + min_i64(row, tile.count - 1)] + tile.shift;
    OPAQUE(input);
    inputs[row] = input;
  }
  SweptSums sums;
  EACH_SUM(row, v, shape) sums[row][v] = columns->starts[v];
  if (shape.in_turns) {
    multiply_in_turns(sums, sweep, inputs, tile.weights, upcoming, shape);
  } else {
    multiply_in_steps(sums, sweep, inputs, tile.weights, upcoming, shape);
  }
  if (sweep->epilogue) finish_swept(sums, sweep, tile, columns, shape);
  const int64_t stride = sweep->out_stride;
  float *out = tile.out + tile.first * stride;
  UNROLLED for (int row = 0; row < shape.rows; row++, out += stride) {
    if (row >= tile.count) break;
    UNROLLED for (int v = 0; v < shape.vectors; v++) {
      store_lanes(out + v * LANES, sums[row][v],
                  v < shape.vectors - 1 ? LANES : columns->last_lanes);
    }
    OPAQUE(out);
  }
}

MSD_INLINE SweptColumns read_columns(const Sweep *sweep, int vectors) {
  const Epilogue *epilogue = sweep->epilogue;
  const bool has_scale = epilogue && epilogue->scale, has_bias = epilogue && epilogue->bias;
  SweptColumns columns;
  columns.last_lanes = (int)sweep->columns - (vectors - 1) * LANES;
  UNROLLED for (int v = 0; v < vectors; v++) {
    const int64_t column = sweep->first_column + v * LANES;
    const int lanes = v < vectors - 1 ? LANES : columns.last_lanes;
    columns.scales[v] = has_scale ? load_lanes(epilogue->scale + column, lanes) : vf_splat(1.0f);
    columns.biases[v] = has_bias ? load_lanes(epilogue->bias + column, lanes) : vf_zero();
    columns.starts[v] = has_scale ? vf_zero() : columns.biases[v];
  }
  return columns;
}

MSD_INLINE void sweep_as(const Sweep *sweep, int vectors, bool in_turns) {
  if (vectors > TILE_VECTORS) return;
  const SweptColumns columns = read_columns(sweep, vectors);
  const SweptShape whole = {swept_rows(vectors), vectors, in_turns};
  const SweptShape low = {(whole.rows + 1) / 2, vectors, in_turns};
  SweptTile tile = {.shift = sweep->shift, .weights = sweep->weights, .out = sweep->out};
  for (int64_t product = 0; product <= sweep->repeats; product++) {
    tile.count = whole.rows;
    for (tile.first = 0; tile.first + whole.rows <= sweep->pixels; tile.first += whole.rows) {
      sweep_tile(sweep, tile, &columns, whole);
    }
    for (; tile.first < sweep->pixels; tile.first += low.rows) {
      tile.count = sweep->pixels - tile.first;
      sweep_tile(sweep, tile, &columns, low);
    }
    tile.shift += sweep->shift_step;
    tile.weights += sweep->weights_step;
    tile.out += sweep->out_step;
  }
}

static void sweep_of_1(const Sweep *sweep) { sweep_as(sweep, 1, false); }
static void sweep_of_2(const Sweep *sweep) { sweep_as(sweep, 2, false); }
static void sweep_of_3(const Sweep *sweep) { sweep_as(sweep, 3, false); }
static void sweep_of_4(const Sweep *sweep) { sweep_as(sweep, 4, false); }
static __attribute__((noinline, unused)) void sweep_in_turns(const Sweep *sweep) {
  sweep_as(sweep, 1, true);
}

#ifdef MSD_TABLE
__attribute__((weak))
#endif
SHARED void run_sweep(const Sweep *sweep) {
  static void (*const widths[])(const Sweep *) = {sweep_of_1, sweep_of_2, sweep_of_3, sweep_of_4};
  if (LANES == 16 && sweep->columns <= LANES && sweep->depth && sweep->run % SWEPT_TURN == 0) {
    sweep_in_turns(sweep);
  } else {
    widths[(uint64_t)(sweep->columns - 1) / LANES](sweep);
  }
  if (sweep->epilogue && !sweeps_activation(sweep->epilogue)) {
    activate_rows(sweep->epilogue, sweep->out, sweep->out_stride, sweep->pixels, sweep->columns);
  }
}

#endif
