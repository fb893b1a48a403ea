/* The 8-bit layers without weights: arithmetic, table look-up, pooling and softmax. */
#include "kernels/quantized/integer.h"

/* Every kernel here that rounds starts its params with these. */
enum { LAYER_Y_ZERO, LAYER_LOW, LAYER_HIGH, LAYER_OWN_PARAMS };

MSD_INLINE Quantizer layer_quantizer(const MsdCall *call) {
  const int64_t *params = call->params;
  return make_quantizer((int32_t)params[LAYER_Y_ZERO], (double)params[LAYER_LOW],
                        (double)params[LAYER_HIGH]);
}

/* Reads a tensor's bytes as distances from their zero point. */
typedef struct Centring {
  int32_t flip, zero;
} Centring;

MSD_INLINE Centring make_centring(const MsdTensor *tensor, int64_t zero) {
  return (Centring){sign_flip(tensor), (int32_t)zero + sign_flip(tensor)};
}

/* `step` is 1, or 0 for an operand that is the same along the row. */
MSD_INLINE vi load_centred(Centring centring, const uint8_t *row, int64_t index, int64_t step,
                           int count) {
  const vi bytes = step ? load_bytes(row + index, count) : splat_i32(*row);
  return (bytes ^ centring.flip) - centring.zero;
}

enum { PAIR_MULTIPLIES = LAYER_OWN_PARAMS, PAIR_A_ZERO, PAIR_B_ZERO, PAIR_A_SCALE, PAIR_B_SCALE };

/* The sum or product of two scaled operands. All are [outer, row, column], and y is dense. */
static inline int integer_arithmetic(void *state, MsdCall *call) {
  (void)state;
  const MsdTensor *a = &call->inputs[0], *b = &call->inputs[1], *y = &call->outputs[0];
  const Quantizer quantizer = layer_quantizer(call);
  const Centring a_centring = make_centring(a, call->params[PAIR_A_ZERO]);
  const Centring b_centring = make_centring(b, call->params[PAIR_B_ZERO]);
  const float a_scale = (float)real_param(call, PAIR_A_SCALE);
  const float b_scale = (float)real_param(call, PAIR_B_SCALE);
  const int multiplies = call->params[PAIR_MULTIPLIES] != 0;
  const int64_t columns = y->shape[2], a_step = a->strides[2], b_step = b->strides[2];
  uint8_t *to = y->data;
  for (int64_t outer = 0; outer < y->shape[0]; outer++) {
    for (int64_t row = 0; row < y->shape[1]; row++, to += columns) {
      const uint8_t *a_row = (const uint8_t *)a->data + outer * a->strides[0] + row * a->strides[1];
      const uint8_t *b_row = (const uint8_t *)b->data + outer * b->strides[0] + row * b->strides[1];
      for (int64_t i = 0; i < columns; i += LANES) {
        const int count = lanes_left(i, columns);
        const vf left = to_floats(load_centred(a_centring, a_row, i, a_step, count)) * a_scale;
        const vf right = to_floats(load_centred(b_centring, b_row, i, b_step, count)) * b_scale;
        const vf steps = multiplies ? left * right : left + right;
        store_bytes(to + i, quantize_steps(&quantizer, steps), count);
      }
    }
  }
  return MSD_OK;
}

/* y[i] = table[x[i]] over dense tensors; the table has an entry for each bit pattern. */
static inline int integer_lookup(void *state, MsdCall *call) {
  (void)state;
  const uint8_t *x = call->inputs[0].data, *table = call->inputs[1].data;
  uint8_t *y = call->outputs[0].data;
  const int64_t size = element_count(&call->inputs[0]);
  for (int64_t i = 0; i < size; i++) y[i] = table[x[i]];
  return MSD_OK;
}

enum { POOLING_AVERAGES = LAYER_OWN_PARAMS, POOLING_X_ZERO, POOLING_SCALE, POOLING_COUNTS_PADDING };
/* Then these, once for the rows and once for the columns. */
enum { POOLING_KERNEL, POOLING_STRIDE, POOLING_PAD_BEFORE, POOLING_PAD_AFTER, POOLING_AXIS_PARAMS };

/* The part of a window that lies on the input, and how many positions an average divides by. */
typedef struct PoolingSpan {
  int64_t start, end, divisor;
} PoolingSpan;

MSD_INLINE PoolingSpan pooling_span(const MsdCall *call, int axis, int64_t index) {
  const int64_t *params = call->params + POOLING_COUNTS_PADDING + 1 + axis * POOLING_AXIS_PARAMS;
  const int64_t size = call->inputs[0].shape[1 + axis];
  const int64_t start = index * params[POOLING_STRIDE] - params[POOLING_PAD_BEFORE];
  const int64_t end = min_i64(start + params[POOLING_KERNEL], size + params[POOLING_PAD_AFTER]);
  PoolingSpan span = {max_i64(start, 0), min_i64(end, size), end - start};
  if (!call->params[POOLING_COUNTS_PADDING]) span.divisor = span.end - span.start;
  return span;
}

/* Average or maximum. x and y are dense [image, row, column, channel]. */
static inline int integer_pool(void *state, MsdCall *call) {
  (void)state;
  const MsdTensor *x = &call->inputs[0], *y = &call->outputs[0];
  const Quantizer quantizer = layer_quantizer(call);
  const Centring centring = make_centring(x, call->params[POOLING_X_ZERO]);
  const int averages = call->params[POOLING_AVERAGES] != 0;
  const float scale = (float)real_param(call, POOLING_SCALE);
  const int64_t channels = x->shape[3], row_bytes = x->shape[2] * channels;
  uint8_t *to = y->data;
  for (int64_t line = 0; line < y->shape[0] * y->shape[1]; line++) {
    const uint8_t *image = (const uint8_t *)x->data + line / y->shape[1] * x->shape[1] * row_bytes;
    const PoolingSpan rows = pooling_span(call, 0, line % y->shape[1]);
    for (int64_t pixel = 0; pixel < y->shape[2]; pixel++, to += channels) {
      const PoolingSpan columns = pooling_span(call, 1, pixel);
      const float divisor = (float)max_i64(1, rows.divisor * columns.divisor);
      for (int64_t channel = 0; channel < channels; channel += LANES) {
        const int count = lanes_left(channel, channels);
        vi sum = {0}, most = splat_i32(-centring.zero);
        for (int64_t row = rows.start; row < rows.end; row++) {
          for (int64_t column = columns.start; column < columns.end; column++) {
            const int64_t at = row * row_bytes + column * channels + channel;
            const vi values = load_centred(centring, image, at, 1, count);
            sum += values;
            most = (vi)vf_select(values > most, (vf)values, (vf)most);
          }
        }
        const vf pooled = averages ? to_floats(sum) / divisor : to_floats(most);
        store_bytes(to + channel, quantize_steps(&quantizer, pooled * scale), count);
      }
    }
  }
  return MSD_OK;
}

enum { SOFTMAX_STEPS_IN_ONE = LAYER_OWN_PARAMS };

/* x and y are dense [row, column]. The second input holds exp(-d * scale) for d from 0 to 255. */
static inline int integer_softmax(void *state, MsdCall *call) {
  (void)state;
  const MsdTensor *x = &call->inputs[0];
  const float *powers = call->inputs[1].data;
  const Quantizer quantizer = layer_quantizer(call);
  const uint8_t flip = sign_flip(x);
  const int64_t columns = x->shape[1];
  for (int64_t row = 0; row < x->shape[0]; row++) {
    const uint8_t *from = (const uint8_t *)x->data + row * columns;
    uint8_t *to = (uint8_t *)call->outputs[0].data + row * columns;
    uint8_t most = 0;
    double total = 0;
    for (int64_t i = 0; i < columns; i++) most = (from[i] ^ flip) > most ? from[i] ^ flip : most;
    for (int64_t i = 0; i < columns; i++) total += powers[most - (from[i] ^ flip)];
    const float factor = (float)(real_param(call, SOFTMAX_STEPS_IN_ONE) / total);
    for (int64_t i = 0; i < columns; i += LANES) {
      const int count = lanes_left(i, columns);
      vf shares = vf_zero();
      for (int lane = 0; lane < count; lane++)
        shares[lane] = powers[most - (from[i + lane] ^ flip)];
      store_bytes(to + i, quantize_steps(&quantizer, shares * factor), count);
    }
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(integer_arithmetic, NULL), MSD_KERNEL(integer_lookup, NULL),
            MSD_KERNEL(integer_pool, NULL), MSD_KERNEL(integer_softmax, NULL))
