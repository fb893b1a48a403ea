/* The product of a state, quantised afresh by its range, and 8-bit weights in panels. */
#ifndef MSD_KERNELS_RECURRENT_INTEGERS_H
#define MSD_KERNELS_RECURRENT_INTEGERS_H

#include "kernels/quantized/integer_window.h"
#include "kernels/quantized/quantize_runs.h"
#include "kernels/recurrent/recurrent_rows.h"

/* What turns the sums of a vector of columns into results. The first two are bits of integers. */
typedef struct ColumnTerms {
  vf_unaligned sums, zeros, scales;
} ColumnTerms;

/* The tensors are those of all directions, with the columns as their filters. */
typedef struct IntegerWeights {
  const MsdTensor *panels; /* NULL where the weights are floats */
  const MsdTensor *sums, *scales, *zeros;
  int64_t direction;
  const ColumnTerms *terms;
  void *scratch;
} IntegerWeights;

/* The same on every ISA level, as a panel is whole vectors. */
MSD_INLINE int64_t column_terms_bytes(int64_t columns) {
  return round_up(columns, PANEL_FILTERS) / LANES * (int64_t)sizeof(ColumnTerms);
}

/* Lays the terms out at the front of the scratch, once for all steps. */
static inline void gather_column_terms(IntegerWeights *weights, int64_t columns) {
  const MsdTensor sums = *weights->sums, scales = *weights->scales;
  const int64_t direction = weights->direction;
  ColumnTerms *terms = weights->scratch;
  weights->terms = terms;
  weights->scratch = (char *)terms + column_terms_bytes(columns);
  for (int64_t at = 0; at < columns; at += LANES, terms++) {
    const int lanes = lanes_left(at, columns);
    terms->sums = load_per_filter(&sums, direction, at, lanes);
    terms->scales = load_per_filter(&scales, direction, at, lanes);
    if (weights->zeros)
      terms->zeros = (vf)signed_weight_zeros(weights->zeros, direction, at, lanes);
  }
}

/* A product in the making. Its result has dense rows. */
typedef struct StateProduct {
  const IntegerWeights *weights;
  const StateRow *state;
  float scale; /* of the state */
  int64_t rows, quads, columns;
  float *out;
} StateProduct;

/* The records of the rows, whose pointers take at most 8 bytes on any target. */
MSD_INLINE int64_t state_table_bytes(int64_t rows) {
  enum { RECORD_BYTES = 64 };
  _Static_assert(sizeof(StateRow) <= RECORD_BYTES, "a row's record must fit");
  return rows * RECORD_BYTES;
}

MSD_INLINE int64_t quantized_state_bytes(int64_t rows, int64_t hidden) {
  return column_terms_bytes(4 * hidden) + state_table_bytes(rows) + rows * staged_row_bytes(hidden);
}

/* Fills the scratch with the rows of `h`, and gives their scale. */
static inline float quantize_state(const float *h, int64_t rows, int64_t hidden,
                                   const IntegerWeights *weights) {
  const DynamicSteps steps = choose_steps(h, rows * hidden);
  StateRow *row = weights->scratch;
  uint8_t *terms = (uint8_t *)weights->scratch + state_table_bytes(rows);
  for (; rows > 0; rows--, row++, h += hidden, terms += staged_row_bytes(hidden)) {
    uint8_t *levels = terms + padded_levels(hidden);
    quantize_run(h, hidden, steps.scale, steps.zero, 0, levels);
    uint32_t sum = 0 - (uint32_t)hidden * (uint32_t)steps.zero;
    for (int64_t i = 0; weights->zeros && i < hidden; i++) sum += levels[i];
    *row = (StateRow){.terms = terms, .levels = levels, .zero = (uint32_t)steps.zero, .sum = sum};
    stage_levels(row, hidden);
  }
  return steps.scale;
}

MSD_INLINE Panels state_panels(const StateProduct *product, int64_t column) {
  const MsdTensor *panels = product->weights->panels;
  const int64_t bytes = product->quads * QUAD_BYTES;
  const int64_t at = product->weights->direction * panels->strides[0];
  return (Panels){(const int8_t *)panels->data + at + column / PANEL_FILTERS * bytes, bytes, 0};
}

MSD_INLINE void store_row(const StateProduct *product, int64_t row, int64_t first, int64_t count,
                          const vu *sums) {
  const uint32_t zero = product->state[row].zero, sum = product->state[row].sum;
  const bool has_zeros = product->weights->zeros;
  const ColumnTerms *terms = product->weights->terms + first / LANES;
  const float scale = product->scale;
  float *out = product->out + row * product->columns + first;
  for (int64_t at = 0; at < count; at += LANES, terms++, sums++) {
    vu centred = *sums - (vu)terms->sums * zero;
    if (has_zeros) centred -= (vu)terms->zeros * sum;
    store_lanes(out + at, to_floats((vi)centred) * (terms->scales * scale), lanes_left(at, count));
  }
}

/* Where one instruction sums the products of bytes, tiles save loads. Where it takes three, they
 * save nothing. This does the rows that make whole tiles, and gives the first that it leaves. */
MSD_INLINE int64_t multiply_state_tiles(const StateProduct *product, int64_t first, int64_t count) {
  int64_t row = 0;
#if !defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  const TileShape shape = {INTEGER_TILE_ROWS, INTEGER_TILE_VECTORS, STATE_FACTORS};
  if (round_up(count, PANEL_FILTERS) % INTEGER_TILE_FILTERS) return 0;
  for (; row + shape.rows <= product->rows; row += shape.rows) {
    const uint8_t *rows[INTEGER_TILE_ROWS];
    UNROLLED for (int i = 0; i < shape.rows; i++) rows[i] = product->state[row + i].terms;
    for (int64_t at = 0; at < count; at += INTEGER_TILE_FILTERS) {
      Panels panels = state_panels(product, first + at);
      IntegerSums in_registers = {{{0}}}, sums;
      add_run(shape, in_registers, rows, 0, product->quads, &panels);
      copy_sums(shape, sums, in_registers);
      for (int i = 0; i < shape.rows; i++) {
        store_row(product, row + i, first + at, min_i64(INTEGER_TILE_FILTERS, count - at), sums[i]);
      }
    }
  }
#else
  (void)product, (void)first, (void)count;
#endif
  return row;
}

/* All rows of the product, for up to WIDE_COLUMNS columns. */
MSD_INLINE void multiply_state_block(const StateProduct *product, int64_t first, int64_t count) {
  int64_t row = multiply_state_tiles(product, first, count);
  for (; row < product->rows; row++) {
    const StateRow *state = &product->state[row];
    vu sums[WIDE_VECTORS];
    if (count == WIDE_COLUMNS) {
      sum_row(WIDE_VECTORS, state, product->quads, state_panels(product, first), sums);
    } else {
      for (int64_t at = 0; at < count; at += PANEL_FILTERS) {
        const Panels panel = state_panels(product, first + at);
        sum_row(PANEL_FILTERS / LANES, state, product->quads, panel, sums + at / LANES);
      }
    }
    store_row(product, row, first, count, sums);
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
  if (is_all_zero(h, rows * hidden)) {
    memset(out, 0, (size_t)(rows * columns) * sizeof *out);
    return;
  }
  const StateProduct product = {.weights = weights,
                                .state = weights->scratch,
                                .scale = quantize_state(h, rows, hidden, weights),
                                .rows = rows,
                                .quads = ceil_div(hidden, 4),
                                .columns = columns,
                                .out = out};
  const int64_t blocks = ceil_div(columns, WIDE_COLUMNS);
  for (int64_t done = 0; done < blocks; done++) {
    const int64_t first = (backwards ? blocks - 1 - done : done) * WIDE_COLUMNS;
    if (first + WIDE_COLUMNS <= columns) {
      multiply_state_block(&product, first, WIDE_COLUMNS);
    } else {
      multiply_state_block(&product, first, columns - first);
    }
  }
}

#endif
