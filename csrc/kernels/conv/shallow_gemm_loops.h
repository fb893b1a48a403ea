/* The code of a shallow GEMM, for each shape of its tiles. */
#ifndef MSD_KERNELS_SHALLOW_GEMM_LOOPS_H
#define MSD_KERNELS_SHALLOW_GEMM_LOOPS_H

#include "kernels/conv/shallow_gemm_interface.h"

#define MAX_SHALLOW_ROWS 8
#define SHALLOW_UNROLL 8 /* steps */

typedef vf ShallowSums[MAX_SHALLOW_ROWS][SHALLOW_VECTORS];

#define EACH_SUM(row, v, shape)                       \
  UNROLLED for (int row = 0; row < shape.rows; row++) \
      UNROLLED for (int v = 0; v < shape.vectors; v++)

/* Compile-time constants, so that sums live in registers. */
typedef struct ShallowShape {
  int rows, vectors;
  bool is_unrolled; /* see `multiply_shallow_unrolled` */
} ShallowShape;

/* Sums that are not scaled start at their biases. */
typedef struct ShallowColumns {
  vf starts[SHALLOW_VECTORS], scales[SHALLOW_VECTORS], biases[SHALLOW_VECTORS];
  int last_lanes;
} ShallowColumns;

/* Where a tile lies, and how many of its rows exist. */
typedef struct ShallowTile {
  const float *weights;
  float *out;
  int64_t shift, first, count;
} ShallowTile;

MSD_INLINE void shallow_step(ShallowSums sums, const float *const *inputs, int64_t offset,
                             const float *weights, int64_t panel_stride, ShallowShape shape) {
  vf columns[SHALLOW_VECTORS];
  UNROLLED for (int v = 0; v < shape.vectors; v++) {
    columns[v] = load_panel_vector(weights, panel_stride, v);
  }
  EACH_SUM(row, v, shape) {
    const vf x = vf_splat(inputs[row][offset]);
    sums[row][v] = shape.is_unrolled ? vf_fma(x, columns[v], sums[row][v])
                                     : add_product(sums[row][v], x, columns[v]);
  }
}

MSD_INLINE void multiply_in_steps(ShallowSums sums, const ShallowGemm *shallow,
                                  const float *const *inputs, const float *weights,
                                  const char *upcoming, ShallowShape shape) {
  const int64_t *offset = shallow->offsets, panel_stride = shallow->depth * PANEL;
  const int64_t *const end = offset + shallow->depth;
  if (shallow->depth & 1) {
    shallow_step(sums, inputs, *offset++, weights, panel_stride, shape);
    weights += PANEL;
  }
  if (upcoming) {
    const volatile int64_t bytes =
        2 * shallow->fetches->step; /* in memory, as registers are short */
    for (; offset != end; offset += 2, weights += 2 * PANEL, upcoming += bytes) {
      __builtin_prefetch(upcoming, 0, 2);
      shallow_step(sums, inputs, offset[0], weights, panel_stride, shape);
      shallow_step(sums, inputs, offset[1], weights + PANEL, panel_stride, shape);
    }
  }
  for (; offset != end; offset += 2, weights += 2 * PANEL) {
    shallow_step(sums, inputs, offset[0], weights, panel_stride, shape);
    shallow_step(sums, inputs, offset[1], weights + PANEL, panel_stride, shape);
  }
}

/* A tile of one vector is bound by its number of instructions. AVX-512 can broadcast an input in
 * the one that multiplies it, but only from a constant distance to a pointer. So here the pointers
 * move, once for each unrolled step of consecutive inputs. */
MSD_INLINE void multiply_shallow_unrolled(ShallowSums sums, const ShallowGemm *shallow,
                                          const float **inputs, const float *weights,
                                          const char *upcoming, ShallowShape shape) {
  const int64_t *offset = shallow->offsets, *const last = offset + shallow->depth - SHALLOW_UNROLL;
  const volatile int64_t bytes = 2 * shallow->fetches->step;
  for (;; offset += SHALLOW_UNROLL) {
    UNROLLED for (int step = 0; step < SHALLOW_UNROLL; step++, weights += PANEL) {
      shallow_step(sums, inputs, step, weights, 0, shape);
    }
    if (upcoming) {
      UNROLLED for (int step = 0; step < SHALLOW_UNROLL; step += 2, upcoming += bytes) {
        __builtin_prefetch(upcoming, 0, 2);
      }
    }
    if (offset == last) return;
    const int64_t distance = offset[SHALLOW_UNROLL] - offset[0];
    UNROLLED for (int row = 0; row < shape.rows; row++) inputs[row] += distance;
  }
}

MSD_INLINE bool shallow_applies_activation(const Epilogue *epilogue) {
  return !needs_activation_pass(epilogue) ||
         (epilogue->activation == ACTIVATION_HARD_SWISH && !epilogue->rescales);
}

MSD_INLINE void finish_shallow(ShallowSums sums, const ShallowGemm *shallow, ShallowTile tile,
                               const ShallowColumns *columns, ShallowShape shape) {
  const Epilogue *epilogue = shallow->epilogue;
  if (epilogue->scale) {
    EACH_SUM(row, v, shape) {
      sums[row][v] = vf_fma(sums[row][v], columns->scales[v], columns->biases[v]);
    }
  }
  if (shallow->residual) {
    const float *residual = shallow->residual + tile.first * shallow->residual_stride;
    UNROLLED for (int row = 0; row < shape.rows; row++, residual += shallow->residual_stride) {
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

MSD_INLINE void shallow_tile(const ShallowGemm *shallow, ShallowTile tile,
                             const ShallowColumns *columns, ShallowShape shape) {
  const char *upcoming = take_fetches(shallow->fetches, shallow->depth);
  const float *inputs[MAX_SHALLOW_ROWS];
  UNROLLED for (int row = 0; row < shape.rows; row++) {
    const float *input = shallow->origins[tile.first + min_i64(row, tile.count - 1)] + tile.shift;
    OPAQUE(input);
    inputs[row] = input;
  }
  ShallowSums sums;
  EACH_SUM(row, v, shape) sums[row][v] = columns->starts[v];
  if (shape.is_unrolled) {
    multiply_shallow_unrolled(sums, shallow, inputs, tile.weights, upcoming, shape);
  } else {
    multiply_in_steps(sums, shallow, inputs, tile.weights, upcoming, shape);
  }
  if (shallow->epilogue) finish_shallow(sums, shallow, tile, columns, shape);
  const int64_t stride = shallow->out_stride;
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

MSD_INLINE ShallowColumns read_columns(const ShallowGemm *shallow, int vectors) {
  const Epilogue *epilogue = shallow->epilogue;
  const bool has_scale = epilogue && epilogue->scale, has_bias = epilogue && epilogue->bias;
  ShallowColumns columns;
  columns.last_lanes = (int)shallow->columns - (vectors - 1) * LANES;
  UNROLLED for (int v = 0; v < vectors; v++) {
    const int64_t column = shallow->first_column + v * LANES;
    const int lanes = v < vectors - 1 ? LANES : columns.last_lanes;
    columns.scales[v] = has_scale ? load_lanes(epilogue->scale + column, lanes) : vf_splat(1.0f);
    columns.biases[v] = has_bias ? load_lanes(epilogue->bias + column, lanes) : vf_zero();
    columns.starts[v] = has_scale ? vf_zero() : columns.biases[v];
  }
  return columns;
}

MSD_INLINE void shallow_as(const ShallowGemm *shallow, int vectors, bool is_unrolled) {
  if (vectors > SHALLOW_VECTORS) return;
  const ShallowColumns columns = read_columns(shallow, vectors);
  const ShallowShape whole = {shallow_rows(vectors), vectors, is_unrolled};
  const ShallowShape low = {(whole.rows + 1) / 2, vectors, is_unrolled};
  ShallowTile tile = {.shift = shallow->shift, .weights = shallow->weights, .out = shallow->out};
  for (int64_t product = 0; product <= shallow->repeats; product++) {
    tile.count = whole.rows;
    for (tile.first = 0; tile.first + whole.rows <= shallow->pixels; tile.first += whole.rows) {
      shallow_tile(shallow, tile, &columns, whole);
    }
    for (; tile.first < shallow->pixels; tile.first += low.rows) {
      tile.count = shallow->pixels - tile.first;
      shallow_tile(shallow, tile, &columns, low);
    }
    tile.shift += shallow->shift_step;
    tile.weights += shallow->weights_step;
    tile.out += shallow->out_step;
  }
}

static void shallow_of_1(const ShallowGemm *shallow) { shallow_as(shallow, 1, false); }
static void shallow_of_2(const ShallowGemm *shallow) { shallow_as(shallow, 2, false); }
static void shallow_of_3(const ShallowGemm *shallow) { shallow_as(shallow, 3, false); }
static void shallow_of_4(const ShallowGemm *shallow) { shallow_as(shallow, 4, false); }
static __attribute__((noinline, unused)) void shallow_unrolled(const ShallowGemm *shallow) {
  shallow_as(shallow, 1, true);
}

#ifdef MSD_TABLE
__attribute__((weak))
#endif
SHARED void run_shallow_gemm(const ShallowGemm *shallow) {
  static void (*const widths[])(const ShallowGemm *) = {shallow_of_1, shallow_of_2, shallow_of_3,
                                                        shallow_of_4};
  if (LANES == 16 && shallow->columns <= LANES && shallow->depth &&
      shallow->run % SHALLOW_UNROLL == 0) {
    shallow_unrolled(shallow);
  } else {
    widths[(uint64_t)(shallow->columns - 1) / LANES](shallow);
  }
  if (shallow->epilogue && !shallow_applies_activation(shallow->epilogue)) {
    activate_rows(shallow->epilogue, shallow->out, shallow->out_stride, shallow->pixels,
                  shallow->columns);
  }
}

#endif
