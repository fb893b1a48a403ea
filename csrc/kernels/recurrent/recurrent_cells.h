/* One step of an LSTM, GRU or RNN, for a block of the batch. */
#ifndef MSD_KERNELS_RECURRENT_CELLS_H
#define MSD_KERNELS_RECURRENT_CELLS_H

#include "kernels/linalg/gemm_product.h"
#include "kernels/recurrent/recurrent_integers.h"
#include "kernels/recurrent/recurrent_lifting.h"

typedef enum Cell {
  CELL_RNN,
  CELL_GRU,
  CELL_GRU_LINEAR_BEFORE_RESET,
  CELL_LSTM,
  CELL_LSTM_COUPLED, /* the forget gate is one minus the input gate */
} Cell;

#define CELL_ACTIVATIONS 3

/* A block of the batch, going through the steps in one direction. */
typedef struct Recurrence {
  Cell cell;
  int64_t rows, hidden;
  float clip;
  Epilogue activations[CELL_ACTIVATIONS];
  RightMatrix weights, candidate_weights;
  IntegerWeights integers; /* an LSTM may have these instead, and then has no bias */
  const float *bias, *peepholes;
  /* Dense rows of H floats: the state, and what a step makes of it. */
  float *h, *c, *next_h, *next_c;
  float *gates; /* rows of G * H floats */
  const float *projected;
  int64_t projected_stride, to_next_step;
  bool is_usual; /* as has_usual_gates says */
  bool is_odd_step;
} Recurrence;

/* Activation number `which`, in place, on `columns` floats of each row. */
static void activate_gates(const Recurrence *r, int which, float *gates, int64_t stride,
                           int64_t columns) {
  if (r->clip < INFINITY) {
    const Epilogue clip = {.activation = ACTIVATION_CLIP, .alpha = -r->clip, .beta = r->clip};
    activate_rows(&clip, gates, stride, r->rows, columns);
  }
  activate_rows(&r->activations[which], gates, stride, r->rows, columns);
}

/* out = left @ weights + bias + addend, where `left` has dense rows of H floats. */
static void multiply_state(const Recurrence *r, float *left, RightMatrix weights, int64_t columns,
                           float *out, int64_t out_stride, const float *bias, const float *addend) {
  const Epilogue epilogue = {.bias = bias};
  const Product product = {
      .rows = r->rows,
      .columns = columns,
      .depth = r->hidden,
      .left = left,
      .left_stride = r->hidden,
      .right = weights,
      .out = out,
      .out_stride = out_stride,
      .epilogue = &epilogue,
      .residual = addend,
      .residual_stride = r->projected_stride,
  };
  if (needs_lifting(left, r->rows * r->hidden)) {
    multiply_lifted(&product, left);
    return;
  }
  if (!r->is_odd_step || r->rows > tile_rows(TILE_COLUMNS)) {
    multiply(&product);
    return;
  }
  /* Every other step goes through the weights backwards, and so starts with those that are still
   * in cache. Where the weights overflow a cache, one order alone would never hit it. */
  for (int64_t first = (columns - 1) / ROW_COLUMNS * ROW_COLUMNS; first >= 0;
       first -= ROW_COLUMNS) {
    Product part = product;
    keep_columns(&part, first, min_i64(ROW_COLUMNS, columns - first));
    multiply(&part);
  }
}

/* sums += a * b */
static void add_products(float *sums, const float *a, const float *b, int64_t length) {
  for (int64_t i = 0; i < length; i += LANES) {
    const int count = lanes_left(i, length);
    const vf sum =
        vf_fma(load_lanes(a + i, count), load_lanes(b + i, count), load_lanes(sums + i, count));
    store_lanes(sums + i, sum, count);
  }
}

/* out = a * b */
static void store_products(float *out, const float *a, const float *b, int64_t length) {
  for (int64_t i = 0; i < length; i += LANES) {
    const int count = lanes_left(i, length);
    store_lanes(out + i, load_lanes(a + i, count) * load_lanes(b + i, count), count);
  }
}

static void step_rnn(const Recurrence *r) {
  multiply_state(r, r->h, r->weights, r->hidden, r->next_h, r->hidden, r->bias, r->projected);
  activate_gates(r, 0, r->next_h, r->hidden, r->hidden);
}

/* The gates are update, reset and candidate. The candidate is built in `next_h`. */
static void step_gru(const Recurrence *r) {
  const int64_t hidden = r->hidden, stride = 2 * hidden;
  const float *projected_candidate = r->projected + 2 * hidden;
  const float *candidate_bias = r->bias ? r->bias + 2 * hidden : NULL;
  multiply_state(r, r->h, r->weights, stride, r->gates, stride, r->bias, r->projected);
  activate_gates(r, 0, r->gates, stride, stride);
  if (r->cell == CELL_GRU_LINEAR_BEFORE_RESET) {
    multiply_state(r, r->h, r->candidate_weights, hidden, r->next_c, hidden, candidate_bias, NULL);
    for (int64_t row = 0; row < r->rows; row++) {
      float *candidate = r->next_h + row * hidden;
      memcpy(candidate, projected_candidate + row * r->projected_stride, hidden * sizeof(float));
      add_products(candidate, r->gates + row * stride + hidden, r->next_c + row * hidden, hidden);
    }
  } else {
    for (int64_t row = 0; row < r->rows; row++) {
      store_products(r->next_c + row * hidden, r->gates + row * stride + hidden,
                     r->h + row * hidden, hidden);
    }
    multiply_state(r, r->next_c, r->candidate_weights, hidden, r->next_h, hidden, candidate_bias,
                   projected_candidate);
  }
  activate_gates(r, 1, r->next_h, hidden, hidden);
  for (int64_t row = 0; row < r->rows; row++) {
    for (int64_t i = 0; i < hidden; i += LANES) {
      const int count = lanes_left(i, hidden);
      const int64_t at = row * hidden + i;
      const vf update = load_lanes(r->gates + row * stride + i, count);
      const vf fresh = (1.0f - update) * load_lanes(r->next_h + at, count);
      store_lanes(r->next_h + at, vf_fma(update, load_lanes(r->h + at, count), fresh), count);
    }
  }
}

static void update_lstm_cells(const Recurrence *r) {
  const int64_t hidden = r->hidden;
  const bool is_coupled = r->cell == CELL_LSTM_COUPLED;
  for (int64_t row = 0; row < r->rows; row++) {
    const float *gates = r->gates + row * 4 * hidden, *c = r->c + row * hidden;
    float *next_c = r->next_c + row * hidden, *next_h = r->next_h + row * hidden;
    for (int64_t i = 0; i < hidden; i += LANES) {
      const int count = lanes_left(i, hidden);
      const vf input = load_lanes(gates + i, count);
      const vf forget = is_coupled ? 1.0f - input : load_lanes(gates + 2 * hidden + i, count);
      const vf fresh = input * load_lanes(gates + 3 * hidden + i, count);
      const vf cell = vf_fma(forget, load_lanes(c + i, count), fresh);
      store_lanes(next_c + i, cell, count);
      store_lanes(next_h + i, cell, count);
    }
  }
}

/* As `multiply_state`, into the gates, for weights of either type. */
static void multiply_lstm_state(const Recurrence *r, const float *bias, const float *addend) {
  const int64_t columns = 4 * r->hidden;
  if (!r->integers.panels) {
    multiply_state(r, r->h, r->weights, columns, r->gates, columns, bias, addend);
    return;
  }
  multiply_quantized_state(&r->integers, r->h, r->rows, r->hidden, columns, r->is_odd_step,
                           r->gates);
  for (int64_t row = 0; addend && row < r->rows; row++) {
    for (int64_t i = 0; i < columns; i++) {
      r->gates[row * columns + i] += addend[row * r->projected_stride + i];
    }
  }
}

/* The gates are input, output, forget and candidate; so are the peepholes, less the last. */
static void step_lstm(const Recurrence *r) {
  const int64_t hidden = r->hidden, stride = 4 * hidden;
  float *output_gates = r->gates + hidden, *forget_gates = r->gates + 2 * hidden;
  multiply_lstm_state(r, r->bias, r->projected);
  if (r->peepholes) {
    for (int64_t row = 0; row < r->rows; row++) {
      const float *c = r->c + row * hidden;
      add_products(r->gates + row * stride, r->peepholes, c, hidden);
      add_products(forget_gates + row * stride, r->peepholes + 2 * hidden, c, hidden);
    }
    activate_gates(r, 0, r->gates, stride, hidden);
    activate_gates(r, 0, forget_gates, stride, hidden);
  } else {
    activate_gates(r, 0, r->gates, stride, 3 * hidden);
  }
  activate_gates(r, 1, r->gates + 3 * hidden, stride, hidden);
  update_lstm_cells(r);
  if (r->peepholes) {
    for (int64_t row = 0; row < r->rows; row++) {
      add_products(output_gates + row * stride, r->peepholes + hidden, r->next_c + row * hidden,
                   hidden);
    }
    activate_gates(r, 0, output_gates, stride, hidden);
  }
  activate_rows(&r->activations[2], r->next_h, hidden, r->rows, hidden);
  for (int64_t row = 0; row < r->rows; row++) {
    float *next_h = r->next_h + row * hidden;
    store_products(next_h, next_h, output_gates + row * stride, hidden);
  }
}

MSD_INLINE bool is_just(const Epilogue *epilogue, Activation activation) {
  return epilogue->activation == activation && !epilogue->rescales;
}

/* Whether the cell is as PyTorch and Keras make it. Then one pass does all but its products. */
static bool has_usual_gates(const Recurrence *r) {
  const bool is_lstm =
      r->cell == CELL_LSTM && !r->peepholes && is_just(&r->activations[2], ACTIVATION_TANH);
  return (is_lstm || r->cell == CELL_GRU_LINEAR_BEFORE_RESET) && r->clip == INFINITY &&
         is_just(&r->activations[0], ACTIVATION_SIGMOID) &&
         is_just(&r->activations[1], ACTIVATION_TANH);
}

/* Loads projected inputs, and fetches the next step's while the arithmetic leaves memory idle. */
MSD_INLINE vf take_projected(const Recurrence *r, const float *from, int count) {
  __builtin_prefetch(from + r->to_next_step, 0, 2);
  return load_lanes(from, count);
}

/* Gives `count` units of a row, from unit `at` on, their next cell from their gates' products.
 * The sum of the output gate waits in `next_h`. */
MSD_INLINE void finish_lstm_units(const Recurrence *r, int64_t row, int64_t at, int count,
                                  vf gates[4]) {
  const float *projected = r->projected + row * r->projected_stride + at;
  UNROLLED for (int gate = 0; gate < 4; gate++) {
    gates[gate] += take_projected(r, projected + gate * r->hidden, count);
    if (r->bias) gates[gate] += load_lanes(r->bias + gate * r->hidden + at, count);
  }
  at += row * r->hidden;
  const vf fresh = vf_sigmoid(gates[0]) * vf_tanh(gates[3]);
  store_lanes(r->next_c + at, vf_fma(vf_sigmoid(gates[2]), load_lanes(r->c + at, count), fresh),
              count);
  store_lanes(r->next_h + at, gates[1], count);
}

/* With one row, a panel of each gate is summed in registers, and finished from there. */
MSD_INLINE void step_lstm_panel(const Recurrence *r, const float *h, int64_t first) {
  /* Enough sums in flight to hide the latency of a multiply-add. */
  enum { PHASES = PANEL_VECTORS == 1 ? 2 : 1 };
  const int64_t hidden = r->hidden, gate_stride = hidden * hidden;
  const float *weights = matrix_from(r->weights, 0, first).data;
  vf sums[PHASES][PANEL_VECTORS][4] = {0};
  for (int64_t k = 0; k < hidden; k += PHASES) {
    UNROLLED for (int phase = 0; phase < PHASES; phase++) {
      const vf factor = vf_splat(h[k + phase]);
      UNROLLED for (int gate = 0; gate < 4; gate++) {
        const float *row = weights + gate * gate_stride + (k + phase) * PANEL;
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
          sums[phase][v][gate] = vf_fma(factor, vf_load(row + v * LANES), sums[phase][v][gate]);
        }
      }
    }
  }
  UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
    UNROLLED for (int gate = 0; gate < 4 && PHASES == 2; gate++) {
      sums[0][v][gate] += sums[PHASES - 1][v][gate];
    }
    finish_lstm_units(r, 0, first + v * LANES, LANES, sums[0][v]);
  }
}

static void step_usual_lstm(const Recurrence *shared) {
  const Recurrence local = *shared, *r = &local; /* stores cannot alias a copy */
  const int64_t hidden = r->hidden, stride = 4 * hidden;
  const bool sums_fit_registers = 4 * PANEL_VECTORS <= ROW_VECTORS;
  if (r->rows == 1 && hidden % PANEL == 0 && sums_fit_registers && !r->integers.panels &&
      !needs_lifting(r->h, hidden)) {
    for (int64_t done = 0; done < hidden; done += PANEL) {
      step_lstm_panel(r, r->h, r->is_odd_step ? hidden - PANEL - done : done);
    }
  } else {
    multiply_lstm_state(shared, NULL, NULL);
    for (int64_t row = 0; row < r->rows; row++) {
      for (int64_t at = 0; at < hidden; at += LANES) {
        const int count = lanes_left(at, hidden);
        vf gates[4];
        UNROLLED for (int gate = 0; gate < 4; gate++) {
          gates[gate] = load_lanes(r->gates + row * stride + gate * hidden + at, count);
        }
        finish_lstm_units(r, row, at, count, gates);
      }
    }
  }
  for (int64_t at = 0; at < r->rows * hidden; at += LANES) {
    const int count = lanes_left(at, r->rows * hidden);
    const vf output = vf_sigmoid(load_lanes(r->next_h + at, count));
    store_lanes(r->next_h + at, output * vf_tanh(load_lanes(r->next_c + at, count)), count);
  }
}

static void step_usual_gru(const Recurrence *shared) {
  const Recurrence local = *shared, *r = &local;
  const int64_t hidden = r->hidden, stride = 2 * hidden;
  /* The weights that the last step ended with come first, as in multiply_state. */
  for (int turn = 0; turn < 2; turn++) {
    if (turn == r->is_odd_step) {
      multiply_state(shared, r->h, r->weights, stride, r->gates, stride, r->bias, NULL);
    } else {
      multiply_state(shared, r->h, r->candidate_weights, hidden, r->next_h, hidden,
                     r->bias ? r->bias + stride : NULL, NULL);
    }
  }
  for (int64_t row = 0; row < r->rows; row++) {
    const float *projected = r->projected + row * r->projected_stride, *h = r->h + row * hidden;
    float *updates = r->gates + row * stride, *next_h = r->next_h + row * hidden;
    for (int64_t at = 0; at < stride; at += LANES) {
      const int count = lanes_left(at, stride);
      const vf sum = load_lanes(updates + at, count) + take_projected(r, projected + at, count);
      store_lanes(updates + at, vf_sigmoid(sum), count);
    }
    for (int64_t at = 0; at < hidden; at += LANES) {
      const int count = lanes_left(at, hidden);
      const vf update = load_lanes(updates + at, count);
      const vf sum =
          vf_fma(load_lanes(updates + hidden + at, count), load_lanes(next_h + at, count),
                 take_projected(r, projected + stride + at, count));
      const vf fresh = (1.0f - update) * vf_tanh(sum);
      store_lanes(next_h + at, vf_fma(update, load_lanes(h + at, count), fresh), count);
    }
  }
}

static void take_step(const Recurrence *r) {
  if (r->cell == CELL_RNN) {
    step_rnn(r);
  } else if (r->cell < CELL_LSTM) {
    (r->is_usual ? step_usual_gru : step_gru)(r);
  } else {
    (r->is_usual ? step_usual_lstm : step_lstm)(r);
  }
}

#endif
