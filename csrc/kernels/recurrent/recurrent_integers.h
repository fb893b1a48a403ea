/* The product of a state, quantised afresh by its range, and 8-bit weights in panels. */
#ifndef MSD_KERNELS_RECURRENT_INTEGERS_H
#define MSD_KERNELS_RECURRENT_INTEGERS_H

#include "kernels/quantized/integer_tile.h"
#include "kernels/quantized/integer_window.h"
#include "kernels/quantized/quantize_runs.h"

/* Where byte products can saturate, a row is staged as two: its high nibbles and its low ones.
 * That spares widening the weights, which a single row would not repay. */
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
#define STATE_PARTS 2
#define STATE_FACTORS BYTES_BY_FOUR_QUADS
#else
#define STATE_PARTS 1
#define STATE_FACTORS factors_for(0)
#endif

/* The tensors are those of all directions, with the columns as their filters. */
typedef struct IntegerWeights {
  const MsdTensor *panels; /* NULL where the weights are floats */
  const MsdTensor *sums, *scales, *zeros;
  int64_t direction;
  void *scratch;
} IntegerWeights;

typedef struct QuantizedState {
  float scale;
  uint32_t zero;
  int64_t quads;
  uint32_t *term_sums; /* of each row, less the zero point */
  uint8_t *rows;       /* each takes 8 bytes a quad: as words, or as one or two parts of bytes */
} QuantizedState;

MSD_INLINE int64_t quantized_state_bytes(int64_t rows, int64_t hidden) {
  return rows * (8 * ceil_div(hidden, 4) + (int64_t)sizeof(uint32_t));
}

static inline QuantizedState quantize_state(const float *h, int64_t rows, int64_t hidden,
                                            void *scratch) {
  QuantizedState state = {.quads = ceil_div(hidden, 4), .term_sums = scratch};
  state.rows = (uint8_t *)(state.term_sums + rows);
  const DynamicSteps steps = choose_steps(h, rows * hidden);
  state.scale = steps.scale;
  state.zero = (uint32_t)steps.zero;
  for (int64_t row = 0; row < rows; row++, h += hidden) {
    uint8_t *first = state.rows + row * 8 * state.quads, *second = first + 4 * state.quads;
    quantize_run(h, hidden, state.scale, (int32_t)state.zero, 0, second);
    uint32_t sum = 0;
    for (int64_t i = 0; i < hidden; i++) {
      const uint8_t level = second[i];
      sum += level;
      if (STATE_PARTS == 2) {
        first[i] = level >> 4;
        second[i] = level & 15;
      } else if (stages_bytes(STATE_FACTORS)) {
        first[i] = level ^ STAGED_FLIP;
      } else {
        ((uint16_t *)first)[i] = level; /* which never passes the byte that is read next */
      }
    }
    state.term_sums[row] = sum - (uint32_t)hidden * state.zero;
  }
  return state;
}

/* The sums of `rows` rows of the state, from `first` on, and a tile of columns. */
MSD_INLINE void multiply_state_tile(int rows, int vectors, const QuantizedState *state,
                                    int64_t first, Panels panels, IntegerSums sums) {
  const TileShape shape = {rows * STATE_PARTS, vectors, STATE_FACTORS};
  const uint8_t *parts[INTEGER_TILE_ROWS];
  UNROLLED for (int i = 0; i < shape.rows; i++) {
    parts[i] = state->rows + (2 * (first + i / STATE_PARTS) + i % STATE_PARTS) * 4 * state->quads;
  }
  IntegerSums found = {{{0}}};
  const int64_t rest = state->quads % quads_at_once(shape.factors), whole = state->quads - rest;
  add_run(shape, found, parts, 0, whole, &panels);
  add_run((TileShape){shape.rows, vectors, BYTES_BY_BYTES}, found, parts, 4 * whole, rest, &panels);
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      sums[row][v] =
          STATE_PARTS == 2 ? 16 * found[2 * row][v] + found[2 * row + 1][v] : found[row][v];
    }
  }
}

/* A product in the making. Its result has dense rows. */
typedef struct StateProduct {
  const IntegerWeights *weights;
  QuantizedState state;
  int64_t rows, columns;
  float *out;
} StateProduct;

MSD_INLINE Panels state_panels(const StateProduct *product, int64_t column) {
  const MsdTensor *panels = product->weights->panels;
  const int64_t bytes = product->state.quads * QUAD_BYTES;
  const int64_t at = product->weights->direction * panels->strides[0];
  return (Panels){(const int8_t *)panels->data + at + column / PANEL_FILTERS * bytes, bytes, 0};
}

/* Stores a vector of one row's results. */
MSD_INLINE void finish_state_sums(const StateProduct *product, int64_t row, int64_t column,
                                  int count, vu sums) {
  const IntegerWeights *weights = product->weights;
  const QuantizedState *state = &product->state;
  const int64_t direction = weights->direction;
  const uint32_t zero = state->zero - (stages_bytes(STATE_FACTORS) ? STAGED_FLIP : 0);
  sums -= (vu)load_per_filter(weights->sums, direction, column, count) * zero;
  if (weights->zeros) {
    sums -= signed_weight_zeros(weights->zeros, direction, column, count) * state->term_sums[row];
  }
  const vf scale = load_per_filter(weights->scales, direction, column, count) * state->scale;
  store_lanes(product->out + row * product->columns + column, to_floats((vi)sums) * scale, count);
}

/* All rows of the product, for the tile of columns that starts at `column`. */
MSD_INLINE void multiply_state_columns(int vectors, const StateProduct *product, int64_t column) {
  enum { MOST_ROWS = INTEGER_TILE_ROWS / STATE_PARTS };
  const Panels panels = state_panels(product, column);
  for (int64_t first = 0; first < product->rows;) {
    const int taken = product->rows - first >= MOST_ROWS ? MOST_ROWS : 1;
    IntegerSums sums;
    if (taken == 1) {
      multiply_state_tile(1, vectors, &product->state, first, panels, sums);
    } else {
      multiply_state_tile(MOST_ROWS, vectors, &product->state, first, panels, sums);
    }
    for (int row = 0; row < taken; row++, first++) {
      for (int v = 0; v < vectors && column + v * LANES < product->columns; v++) {
        const int64_t at = column + v * LANES;
        finish_state_sums(product, first, at, lanes_left(at, product->columns), sums[row][v]);
      }
    }
  }
}

/* A single row is bound by its loads, so it takes this many columns at once. */
#define WIDE_VECTORS 4
#define WIDE_COLUMNS (WIDE_VECTORS * LANES)

#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
/* The products of nibbles with so many quads fit a word. */
#define NIBBLE_QUADS 8

MSD_INLINE void add_wide_quads(int quads, const uint8_t *high, const uint8_t *low, Panels panels,
                               vu sums[WIDE_VECTORS]) {
  vw words[2][WIDE_VECTORS];
  UNROLLED for (int quad = 0; quad < quads; quad++) {
    const vi parts[2] = {splat_four_bytes(high + 4 * quad), splat_four_bytes(low + 4 * quad)};
    UNROLLED for (int v = 0; v < WIDE_VECTORS; v++) {
      vi weights = load_quad_vector(panels.first + quad * QUAD_BYTES, panels.bytes, v);
      __asm__ volatile("" : "+v"(weights)); /* or it is loaded for each part */
      UNROLLED for (int part = 0; part < 2; part++) {
        const vw products = dot_bytes(parts[part], weights);
        words[part][v] = quad ? added_words(words[part][v], products) : products;
      }
    }
  }
  UNROLLED for (int v = 0; v < WIDE_VECTORS; v++) {
    sums[v] += add_word_pairs(dot_words((vi)words[0][v], splat_i32(0x00100010)), words[1][v]);
  }
}

static __attribute__((noinline)) void add_wide_row(const QuantizedState *state, Panels panels,
                                                   vu sums[WIDE_VECTORS]) {
  const uint8_t *high = state->rows, *low = high + 4 * state->quads, *const end = low;
  for (; end - high >= 4 * NIBBLE_QUADS; high += 4 * NIBBLE_QUADS, low += 4 * NIBBLE_QUADS) {
    add_wide_quads(NIBBLE_QUADS, high, low, panels, sums);
    panels.first += NIBBLE_QUADS * QUAD_BYTES;
  }
  for (; high < end; high += 4, low += 4, panels.first += QUAD_BYTES) {
    add_wide_quads(1, high, low, panels, sums);
  }
}
#else
MSD_INLINE void add_wide_row(const QuantizedState *state, Panels panels, vu sums[WIDE_VECTORS]) {
  for (int64_t quad = 0; quad < state->quads; quad++, panels.first += QUAD_BYTES) {
    const uint8_t *terms = state->rows + quad * staged_quad_bytes(STATE_FACTORS);
    UNROLLED for (int v = 0; v < WIDE_VECTORS; v++) {
      vi weights[2] = {load_quad_vector(panels.first, panels.bytes, v)};
      if (stages_bytes(STATE_FACTORS)) {
        sums[v] = add_byte_products(sums[v], splat_four_bytes(terms), weights[0]);
      } else {
        widen_weights(weights[0], weights);
        sums[v] += dot_words(splat_four_bytes(terms), weights[0]) +
                   dot_words(splat_four_bytes(terms + 4), weights[1]);
      }
    }
  }
}
#endif

MSD_INLINE void multiply_wide_row(const StateProduct *product, int64_t column) {
  vu sums[WIDE_VECTORS] = {{0}};
  add_wide_row(&product->state, state_panels(product, column), sums);
  UNROLLED for (int v = 0; v < WIDE_VECTORS; v++) {
    finish_state_sums(product, 0, column + v * LANES, LANES, sums[v]);
  }
}

/* As a first state usually is. */
MSD_INLINE bool is_all_zero(const float *h, int64_t length) {
  for (int64_t i = 0; i < length; i++) {
    if (h[i] != 0) return false;
  }
  return true;
}

/* out = quantised h @ weights, with dense rows. Going `backwards` through the weights every other
 * step starts with those that are still in cache. */
static __attribute__((noinline)) void multiply_quantized_state(const IntegerWeights *weights,
                                                               const float *h, int64_t rows,
                                                               int64_t hidden, int64_t columns,
                                                               bool backwards, float *out) {
  const StateProduct product = {weights, quantize_state(h, rows, hidden, weights->scratch), rows,
                                columns, out};
  if (is_all_zero(h, rows * hidden)) {
    memset(out, 0, (size_t)(rows * columns) * sizeof *out);
    return;
  }
  const int64_t blocks = ceil_div(columns, WIDE_COLUMNS);
  for (int64_t done = 0; done < blocks; done++) {
    const int64_t first = (backwards ? blocks - 1 - done : done) * WIDE_COLUMNS;
    const int64_t end = min_i64(columns, first + WIDE_COLUMNS);
    if (rows == 1 && end - first == WIDE_COLUMNS) {
      multiply_wide_row(&product, first);
      continue;
    }
    for (int64_t column = first; column < end; column += INTEGER_TILE_FILTERS) {
      if (fits_one_vector(columns - column)) {
        multiply_state_columns(1, &product, column);
      } else {
        multiply_state_columns(INTEGER_TILE_VECTORS, &product, column);
      }
    }
  }
}

#endif
