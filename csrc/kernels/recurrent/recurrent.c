/* The loop of LSTM, GRU and RNN. One matrix product has projected every step's input already. */
#include "kernels/common/stopping.h"
#include "kernels/recurrent/recurrent_cells.h"

/* H is the hidden size, and G the number of gates. Every tensor has contiguous rows. */
enum {
  RECURRENT_PROJECTED, /* [steps, batch, directions, G * H] */
  RECURRENT_WEIGHTS,   /* panels of [directions, H, G * H]; of GRU's first two gates alone */
  RECURRENT_LENGTHS,   /* int32 [batch]; this and the rest are optional */
  RECURRENT_BIAS,      /* [directions, G * H], added to the products with the weights */
  RECURRENT_INITIAL_H, /* [directions, batch, H] */
  RECURRENT_INITIAL_C, /* likewise */
  RECURRENT_PEEPHOLES, /* [directions, 3 * H] */
  RECURRENT_CANDIDATE_WEIGHTS, /* panels of [directions, H, H], for GRU's last gate */
  /* An LSTM's weights may be int8 panels. These [directions, G * H] then come with them, and the
   * state of the whole batch is quantised by its range for each product. */
  RECURRENT_WEIGHT_SUMS,
  RECURRENT_WEIGHT_SCALES,
  RECURRENT_WEIGHT_ZEROS,
};

enum {
  RECURRENT_SEQUENCE, /* [steps, directions, batch, H] */
  RECURRENT_LAST_H,   /* [directions, batch, H] */
  RECURRENT_LAST_C,   /* likewise, for LSTM alone */
};

enum {
  RECURRENT_CELL,
  RECURRENT_FIRST_REVERSED, /* the directions from this one on run backwards */
  RECURRENT_CLIP,           /* infinity for none */
  RECURRENT_ACTIVATIONS,    /* an epilogue's params for each activation of each direction */
};

/* The rows that step together: their gates stay in cache, and amortise a read of the weights. */
#define RECURRENT_BLOCK_ROWS 48

typedef struct RecurrentJob {
  const MsdCall *call;
  int64_t parts, part_size; /* of the batch */
} RecurrentJob;

MSD_INLINE bool has_integer_weights(const MsdCall *call) {
  return optional_input(call, RECURRENT_WEIGHT_SCALES) != NULL;
}

MSD_INLINE int64_t recurrent_scratch_floats(const MsdCall *call) {
  const int64_t *shape = call->outputs[RECURRENT_LAST_H].shape;
  if (!has_integer_weights(call)) {
    return 8 * round_up(min_i64(shape[1], RECURRENT_BLOCK_ROWS) * shape[2], PANEL);
  }
  const int64_t quantized = quantized_state_bytes(shape[1], shape[2]) / (int64_t)sizeof(float);
  return 8 * round_up(shape[1] * shape[2], PANEL) + round_up(quantized, PANEL);
}

MSD_INLINE const float *of_direction(const MsdCall *call, int32_t input, int64_t direction) {
  const MsdTensor *tensor = optional_input(call, input);
  return tensor ? (const float *)tensor->data + direction * tensor->strides[0] : NULL;
}

MSD_INLINE float *state_row(const MsdTensor *state, int64_t direction, int64_t row) {
  return (float *)state->data + direction * state->strides[0] + row * state->strides[1];
}

MSD_INLINE void copy_or_zero(float *to, const float *from, int64_t length) {
  for (int64_t i = 0; i < length; i += LANES) {
    const int count = lanes_left(i, length);
    store_lanes(to + i, from ? load_lanes(from + i, count) : vf_zero(), count);
  }
}

MSD_INLINE int64_t sequence_length(const MsdCall *call, int64_t row) {
  const MsdTensor *lengths = optional_input(call, RECURRENT_LENGTHS);
  if (!lengths) return call->inputs[RECURRENT_PROJECTED].shape[0];
  return ((const int32_t *)lengths->data)[row * lengths->strides[0]];
}

static Recurrence start_recurrence(const MsdCall *call, int64_t direction, int64_t first,
                                   int64_t rows, float *scratch) {
  const int64_t hidden = call->outputs[RECURRENT_LAST_H].shape[2];
  const int64_t state_floats = round_up(rows * hidden, PANEL);
  Recurrence r = {
      .cell = (Cell)call->params[RECURRENT_CELL],
      .rows = rows,
      .hidden = hidden,
      .clip = (float)real_param(call, RECURRENT_CLIP),
      .candidate_weights =
          packed_matrix(of_direction(call, RECURRENT_CANDIDATE_WEIGHTS, direction), hidden),
      .peepholes = of_direction(call, RECURRENT_PEEPHOLES, direction),
      .bias = of_direction(call, RECURRENT_BIAS, direction),
      .h = scratch,
      .c = scratch + state_floats,
      .next_h = scratch + 2 * state_floats,
      .next_c = scratch + 3 * state_floats,
      .gates = scratch + 4 * state_floats,
      .projected_stride = call->inputs[RECURRENT_PROJECTED].strides[1],
  };
  if (has_integer_weights(call)) {
    r.integers = (IntegerWeights){
        .panels = &call->inputs[RECURRENT_WEIGHTS],
        .sums = &call->inputs[RECURRENT_WEIGHT_SUMS],
        .scales = &call->inputs[RECURRENT_WEIGHT_SCALES],
        .zeros = optional_input(call, RECURRENT_WEIGHT_ZEROS),
        .direction = direction,
        .scratch = scratch + 8 * state_floats,
    };
    gather_column_terms(&r.integers, 4 * hidden);
  } else {
    r.weights = packed_matrix(of_direction(call, RECURRENT_WEIGHTS, direction), hidden);
  }
  for (int which = 0; which < CELL_ACTIVATIONS; which++) {
    const int64_t index = direction * CELL_ACTIVATIONS + which;
    r.activations[which] = read_activation(call, RECURRENT_ACTIVATIONS + index * EPILOGUE_PARAMS);
  }
  r.is_usual = has_usual_gates(&r);
  const MsdTensor *h = optional_input(call, RECURRENT_INITIAL_H);
  const MsdTensor *c = optional_input(call, RECURRENT_INITIAL_C);
  for (int64_t row = 0; row < rows; row++) {
    copy_or_zero(r.h + row * hidden, h ? state_row(h, direction, first + row) : NULL, hidden);
    copy_or_zero(r.c + row * hidden, c ? state_row(c, direction, first + row) : NULL, hidden);
  }
  return r;
}

/* Makes a step's results the state, but for the rows whose sequence does not reach that step. */
static void commit_step(Recurrence *r, const MsdCall *call, int64_t direction, int64_t first,
                        int64_t step) {
  const MsdTensor *sequence = &call->outputs[RECURRENT_SEQUENCE];
  for (int64_t row = 0; row < r->rows; row++) {
    const int64_t at = row * r->hidden;
    const bool is_live = step < sequence_length(call, first + row);
    if (!is_live) {
      copy_or_zero(r->next_h + at, r->h + at, r->hidden);
      copy_or_zero(r->next_c + at, r->c + at, r->hidden);
    }
    const int64_t *strides = sequence->strides;
    const int64_t offset = step * strides[0] + direction * strides[1] + (first + row) * strides[2];
    copy_or_zero((float *)sequence->data + offset, is_live ? r->next_h + at : NULL, r->hidden);
  }
  float *h = r->h, *c = r->c;
  r->h = r->next_h;
  r->c = r->next_c;
  r->next_h = h;
  r->next_c = c;
  r->is_odd_step = !r->is_odd_step;
}

static void run_recurrence(void *context, int64_t item, int32_t thread) {
  const RecurrentJob *job = context;
  const MsdCall *call = job->call;
  const MsdTensor *projected = &call->inputs[RECURRENT_PROJECTED];
  const int64_t direction = item / job->parts, first = item % job->parts * job->part_size;
  const int64_t steps = projected->shape[0];
  const int64_t rows = min_i64(job->part_size, projected->shape[1] - first);
  const bool is_reversed = direction >= call->params[RECURRENT_FIRST_REVERSED];
  float *scratch = (float *)call->workspace + thread * recurrent_scratch_floats(call);
  const float *inputs = (const float *)projected->data + first * projected->strides[1] +
                        direction * projected->strides[2];
  Recurrence r = start_recurrence(call, direction, first, rows, scratch);
  r.to_next_step = is_reversed ? -projected->strides[0] : projected->strides[0];
  for (int64_t taken = 0; taken < steps; taken++) {
    const int64_t step = is_reversed ? steps - 1 - taken : taken;
    r.projected = inputs + step * projected->strides[0];
    if (taken + 1 == steps) r.to_next_step = 0;
    take_step(&r);
    commit_step(&r, call, direction, first, step);
    if (taken % 16 == 15) allow_stop(call);
  }
  for (int64_t row = 0; row < rows; row++) {
    /* As in onnxruntime, an empty sequence ends in zeros, whatever its initial state. */
    const bool is_empty = sequence_length(call, first + row) == 0;
    copy_or_zero(state_row(&call->outputs[RECURRENT_LAST_H], direction, first + row),
                 is_empty ? NULL : r.h + row * r.hidden, r.hidden);
    if (r.cell < CELL_LSTM) continue;
    copy_or_zero(state_row(&call->outputs[RECURRENT_LAST_C], direction, first + row),
                 is_empty ? NULL : r.c + row * r.hidden, r.hidden);
  }
}

static int recurrent_f32(void *state, MsdCall *call) {
  const MsdTensor *projected = &call->inputs[RECURRENT_PROJECTED];
  const int64_t steps = projected->shape[0], batch = projected->shape[1];
  const int64_t directions = projected->shape[2];
  for (int64_t row = 0; row < batch; row++) {
    const int64_t length = sequence_length(call, row);
    if (length < 0 || length > steps) {
      return fail(call, "sequence_lens must lie between 0 and the number of steps");
    }
  }
  const int64_t work = element_count(projected) * call->outputs[RECURRENT_LAST_H].shape[2];
  const int64_t shares = ceil_div(useful_threads(call, work), directions);
  const int64_t blocks = round_up(ceil_div(batch, RECURRENT_BLOCK_ROWS), shares);
  const int64_t parts = has_integer_weights(call) ? 1 : blocks;
  RecurrentJob job = {.call = call, .part_size = ceil_div(batch, parts)};
  job.parts = ceil_div(batch, job.part_size);
  for_each_item(call, directions * job.parts, work, run_recurrence, &job);
  return MSD_OK;
}

static int64_t recurrent_f32_workspace(void *state, const MsdCall *call) {
  return call->threads->count * recurrent_scratch_floats(call) * (int64_t)sizeof(float);
}

#define MSD_EXTENSIONS "vnni dotprod"

MSD_KERNELS(MSD_KERNEL(recurrent_f32, recurrent_f32_workspace))
