/* One direction of ONNX's RNN, GRU or LSTM. x is [step, batch, feature], and the states h and c
 * are [batch, hidden]. `bias`, `peepholes` and `lengths` may be NULL, as is c but for an LSTM.
 * Weights without scales are floats. Without w, x holds its products already. */
#include <math.h>

#include "embedded/dot_f32.h"
#include "embedded/packed_rows.h"

typedef enum { CELL_RNN = 1, CELL_GRU = 3, CELL_LSTM = 4 } Cell; /* the number of gates */
typedef enum { APPLY_SIGMOID, APPLY_TANH, APPLY_RELU } CellActivation;

typedef struct Recurrence {
  Cell cell;
  int32_t steps, batch, features, hidden, y_step;
  int32_t backwards, linear_before_reset, input_forget;
  int32_t rounds_state; /* whether h is quantised to 8 bits for its product, by its range */
  float clip;
  CellActivation gate, candidate, exit;
  Packing w, r;
} Recurrence;

static float apply_activation(CellActivation activation, float x) {
  if (activation == APPLY_SIGMOID) return 1 / (1 + expf(-x));
  return activation == APPLY_TANH ? tanhf(x) : x < 0 ? 0 : x;
}

static float gated(const Recurrence *layer, CellActivation activation, float x) {
  return apply_activation(activation, x < -layer->clip  ? -layer->clip
                                      : x > layer->clip ? layer->clip
                                                        : x);
}

/* sums[i] = weights[i] . x + bias[i], for i from `first` to `end`. */
static void project_rows(const PackedRows *weights, const float *bias, const float *x, int32_t size,
                         int32_t first, int32_t end, float *sums) {
  for (int32_t i = first; i < end; i++) {
    const float sum = weights->scales ? dot_packed(weights, i, x)
                                      : dot_f32((const float *)weights->codes + i * size, x, size);
    sums[i] = sum + (bias ? bias[i] : 0);
  }
}

/* The gates lie in the order update, reset, candidate. */
static void step_gru(const Recurrence *layer, const PackedRows *r, const float *r_bias,
                     float *from_x, float *from_h, float *h) {
  const int32_t n = layer->hidden;
  float *const update = from_x, *const reset = from_x + n;
  for (int32_t i = 0; i < 2 * n; i++) from_x[i] = gated(layer, layer->gate, from_x[i] + from_h[i]);
  if (layer->linear_before_reset) {
    project_rows(r, r_bias, h, n, 2 * n, 3 * n, from_h);
    for (int32_t i = 0; i < n; i++) from_h[2 * n + i] *= reset[i];
  } else {
    for (int32_t i = 0; i < n; i++) reset[i] *= h[i];
    project_rows(r, r_bias, reset, n, 2 * n, 3 * n, from_h);
  }
  for (int32_t i = 0; i < n; i++) {
    const float candidate = gated(layer, layer->candidate, from_x[2 * n + i] + from_h[2 * n + i]);
    h[i] = (1 - update[i]) * candidate + update[i] * h[i];
  }
}

/* The gates lie in the order entry, exit, forget, candidate, and the peepholes likewise. */
static void step_lstm(const Recurrence *layer, const float *peepholes, const float *sums, float *h,
                      float *c) {
  const int32_t n = layer->hidden;
  for (int32_t i = 0; i < n; i++) {
    const float entry = gated(layer, layer->gate, sums[i] + (peepholes ? peepholes[i] * c[i] : 0));
    const float forget_sum = sums[2 * n + i] + (peepholes ? peepholes[2 * n + i] * c[i] : 0);
    const float forget = layer->input_forget ? 1 - entry : gated(layer, layer->gate, forget_sum);
    c[i] = forget * c[i] + entry * gated(layer, layer->candidate, sums[3 * n + i]);
    const float exit_sum = sums[n + i] + (peepholes ? peepholes[n + i] * c[i] : 0);
    h[i] = gated(layer, layer->gate, exit_sum) * apply_activation(layer->exit, c[i]);
  }
}

typedef struct StateRange {
  float scale, zero;
} StateRange;

static StateRange range_of_state(const float *h, int32_t size) {
  float least = 0, most = 0;
  for (int32_t i = 0; i < size; i++) least = fminf(least, h[i]), most = fmaxf(most, h[i]);
  StateRange range;
  range.scale = most == least ? 1 : (most - least) / 255;
  range.zero = rintf(-least / range.scale);
  return range;
}

static void round_state(StateRange range, const float *h, int32_t size, float *rounded) {
  for (int32_t i = 0; i < size; i++) {
    const float steps = fminf(fmaxf(rintf(h[i] / range.scale), -range.zero), 255 - range.zero);
    rounded[i] = steps * range.scale;
  }
}

static void recurrent_f32(const Recurrence *layer, const float *x, const void *w_codes,
                          const float *w_scales, const int8_t *w_zeros, const void *r_codes,
                          const float *r_scales, const int8_t *r_zeros, const float *bias,
                          const float *peepholes, const int32_t *lengths, float *y, float *all_h,
                          float *all_c, float *scratch) {
  const PackedRows w = {&layer->w, w_codes, w_scales, w_zeros};
  const PackedRows r = {&layer->r, r_codes, r_scales, r_zeros};
  const int32_t n = layer->hidden, width = (int32_t)layer->cell * n;
  const float *r_bias = bias ? bias + width : bias;
  float *const from_x = scratch, *const from_h = scratch + width;
  for (int32_t count = 0; count < layer->steps; count++) {
    const int32_t step = layer->backwards ? layer->steps - 1 - count : count;
    const StateRange range = range_of_state(all_h, layer->rounds_state ? layer->batch * n : 0);
    for (int32_t item = 0; item < layer->batch; item++) {
      const int32_t length = lengths ? lengths[item] : layer->steps;
      float *h = all_h + item * n, *c = all_c ? all_c + item * n : all_c;
      if (step < length) {
        const float *features = x + (step * layer->batch + item) * layer->features;
        float *remembered = layer->rounds_state ? from_h + width : h;
        if (layer->rounds_state) round_state(range, h, n, remembered);
        for (int32_t i = 0; !w_codes && i < width; i++) from_x[i] = features[i];
        if (w_codes) project_rows(&w, bias, features, layer->features, 0, width, from_x);
        project_rows(&r, r_bias, remembered, n, 0, layer->cell == CELL_GRU ? 2 * n : width, from_h);
        if (layer->cell == CELL_GRU) {
          step_gru(layer, &r, r_bias, from_x, from_h, h);
        } else {
          for (int32_t i = 0; i < width; i++) from_x[i] += from_h[i];
          if (c) step_lstm(layer, peepholes, from_x, h, c);
          for (int32_t i = 0; !c && i < n; i++) h[i] = gated(layer, layer->gate, from_x[i]);
        }
      }
      for (int32_t i = 0; i < n; i++)
        y[step * layer->y_step + item * n + i] = step < length ? h[i] : 0;
    }
  }
  for (int32_t i = 0; i < layer->batch * n; i++) {
    if ((lengths ? lengths[i / n] : layer->steps) > 0) continue;
    all_h[i] = 0;
    if (all_c) all_c[i] = 0;
  }
}
