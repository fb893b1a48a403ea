/* The 8-bit layers without weights: arithmetic, table look-up, pooling and softmax. */
#include "kernels/common/transpose_narrow.h"
#include "kernels/quantized/byte_table.h"
#include "kernels/quantized/integer_arithmetic.h"
#include "simd/math.h"

/* Every kernel here that rounds starts its params with these. */
enum { LAYER_Y_ZERO, LAYER_LOW, LAYER_HIGH, LAYER_OWN_PARAMS };

MSD_INLINE Quantizer layer_quantizer(const MsdCall *call) {
  const int64_t *params = call->params;
  return make_quantizer((int32_t)params[LAYER_Y_ZERO], (double)params[LAYER_LOW],
                        (double)params[LAYER_HIGH]);
}

MSD_INLINE vb greater_bytes(vb a, vb b) {
#if defined(MSD_AVX2)
  return (vb)_mm256_max_epu8((__m256i)a, (__m256i)b);
#else
  const vb is_greater = (vb)(a > b);
  return (a & is_greater) | (b & ~is_greater);
#endif
}

enum { PAIR_MULTIPLIES = LAYER_OWN_PARAMS, PAIR_A_ZERO, PAIR_B_ZERO, PAIR_A_SCALE, PAIR_B_SCALE };

/* A thread takes about this many elements at a time. */
#define LAYER_ITEM_SIZE 32768

MSD_INLINE Operand pair_operand(const MsdCall *call, int which) {
  const MsdTensor *x = &call->inputs[which];
  return (Operand){x->data, x->strides[2], make_centring(x, call->params[PAIR_A_ZERO + which]),
                   (float)real_param(call, PAIR_A_SCALE + which)};
}

static void combine_item(void *context, int64_t item, int32_t thread) {
  const MsdCall *call = context;
  const MsdTensor *y = &call->outputs[0];
  const Quantizer quantizer = layer_quantizer(call);
  const int64_t *a_strides = call->inputs[0].strides, *b_strides = call->inputs[1].strides;
  const int64_t columns = y->shape[2], first = item * LAYER_ITEM_SIZE;
  const int64_t end = min_i64(element_count(y), first + LAYER_ITEM_SIZE);
  const Operand whole_a = pair_operand(call, 0), whole_b = pair_operand(call, 1);
  int64_t outer = first / columns / y->shape[1], row = first / columns % y->shape[1];
  for (int64_t start = first - first % columns; start < end; start += columns) {
    Operand a = whole_a, b = whole_b;
    a.row += outer * a_strides[0] + row * a_strides[1];
    b.row += outer * b_strides[0] + row * b_strides[1];
    const int64_t from = max_i64(0, first - start), until = min_i64(columns, end - start);
    if (call->params[PAIR_MULTIPLIES]) {
      combine_run(true, &quantizer, a, b, from, until, (uint8_t *)y->data + start);
    } else {
      combine_run(false, &quantizer, a, b, from, until, (uint8_t *)y->data + start);
    }
    if (++row == y->shape[1]) {
      row = 0;
      outer++;
    }
  }
}

/* The sum or product of two scaled operands. All are [outer, row, column], and y is dense. */
static inline int integer_arithmetic(void *state, MsdCall *call) {
  const int64_t size = element_count(&call->outputs[0]);
  for_each_item(call, ceil_div(size, LAYER_ITEM_SIZE), 2 * size, combine_item, call);
  return MSD_OK;
}

static void look_up_item(void *context, int64_t item, int32_t thread) {
  const MsdCall *call = context;
  const uint8_t *x = call->inputs[0].data;
  uint8_t *y = call->outputs[0].data;
  const int64_t first = item * LAYER_ITEM_SIZE, size = element_count(&call->outputs[0]);
  look_up_run(call->inputs[1].data, x + first, y + first, min_i64(LAYER_ITEM_SIZE, size - first));
}

/* y[i] = table[x[i]] over dense tensors; the table has an entry for each bit pattern. */
static inline int integer_lookup(void *state, MsdCall *call) {
  const int64_t size = element_count(&call->outputs[0]);
  for_each_item(call, ceil_div(size, LAYER_ITEM_SIZE), 2 * size, look_up_item, call);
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

/* The maxima of a window for whole vectors of channels, as bytes. Gives the first that it leaves.
 */
MSD_INLINE int64_t pool_greatest_bytes(const MsdTensor *x, const uint8_t *image, PoolingSpan rows,
                                       PoolingSpan columns, uint8_t *to) {
  const int64_t channels = x->shape[3], row_bytes = x->shape[2] * channels;
  const vb flip = (vb){0} + sign_flip(x);
  int64_t channel = 0;
  for (; channel + VECTOR_BYTES <= channels; channel += VECTOR_BYTES) {
    vb most = {0};
    for (int64_t row = rows.start; row < rows.end; row++) {
      for (int64_t column = columns.start; column < columns.end; column++) {
        const uint8_t *from = image + row * row_bytes + column * channels + channel;
        most = greater_bytes(most, *(const vb *)from ^ flip);
      }
    }
    *(vb *)(to + channel) = most ^ flip;
  }
  return channel;
}

/* Average or maximum. x and y are dense [image, row, column, channel]. */
static inline int integer_pool(void *state, MsdCall *call) {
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
      int64_t channel = averages ? 0 : pool_greatest_bytes(x, image, rows, columns, to);
      for (; channel < channels; channel += LANES) {
        const int count = lanes_left(channel, channels);
        vi sum = {0}, most = splat_i32(-centring.zero);
        for (int64_t row = rows.start; row < rows.end; row++) {
          for (int64_t column = columns.start; column < columns.end; column++) {
            const int64_t at = row * row_bytes + column * channels + channel;
            const vi values = (load_bytes(image + at, count) ^ centring.flip) - centring.zero;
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

enum { SOFTMAX_STEPS_IN_ONE = LAYER_OWN_PARAMS, SOFTMAX_X_SCALE };

/* Rows up to this long go through the softmax side by side, each in a lane. */
#define SHORT_ROW 32

typedef struct IntegerSoftmax {
  Quantizer quantizer;
  int64_t columns;
  float x_scale, steps_in_one;
  uint8_t flip;
} IntegerSoftmax;

/* The exponential of unsigned bytes, over that of `most`. The bound keeps clear of subnormals. */
MSD_INLINE vf softmax_powers(const IntegerSoftmax *softmax, vi bytes, vi most) {
  return vf_exp_bounded(vf_at_least(to_floats(bytes - most) * softmax->x_scale, vf_splat(-60.0f)));
}

/* The rows that are turned into columns at once, and the fewest for which that is worth it. */
#define TURNED_ROWS 256
#define MIN_TURNED_ROWS ZIPPED_BYTES

typedef uint8_t TurnedRows[SHORT_ROW][TURNED_ROWS];

/* In place, for the vector of rows from `first` on. */
MSD_INLINE void softmax_lanes(const IntegerSoftmax *softmax, TurnedRows across, int64_t first) {
  const int64_t columns = softmax->columns;
  vb greatest = {0};
  for (int64_t column = 0; column < columns; column++) {
    *(vb *)&across[column][first] ^= softmax->flip;
    greatest = greater_bytes(greatest, *(vb *)&across[column][first]);
  }
  const uint8_t *most = (const uint8_t *)&greatest;
  vf powers[SHORT_ROW][4], factors[4] = {{0}};
  for (int64_t column = 0; column < columns; column++) {
    UNROLLED for (int v = 0; v < 4; v++) {
      const vi bytes = load_bytes(&across[column][first + v * LANES], LANES);
      powers[column][v] = softmax_powers(softmax, bytes, load_bytes(most + v * LANES, LANES));
      factors[v] += powers[column][v];
    }
  }
  UNROLLED for (int v = 0; v < 4; v++) factors[v] = softmax->steps_in_one / factors[v];
  for (int64_t column = 0; column < columns; column++) {
    UNROLLED for (int v = 0; v < 4; v++) powers[column][v] *= factors[v];
    *(vb *)&across[column][first] = quantize_four(&softmax->quantizer, powers[column]);
  }
}

static __attribute__((noinline)) void transpose_bytes(void *to, const void *from, Transposition t) {
  transpose_narrow(to, from, t, 1);
}

/* From MIN_TURNED_ROWS to TURNED_ROWS rows. */
MSD_INLINE void softmax_short_rows(const IntegerSoftmax *softmax, const uint8_t *from, int64_t rows,
                                   uint8_t *to) {
  const int64_t columns = softmax->columns;
  TurnedRows across;
  for (int64_t column = 0; column < columns; column++) {
    *(vb *)&across[column][round_up(rows, VECTOR_BYTES) - VECTOR_BYTES] = (vb){0};
  }
  transpose_bytes(across, from, (Transposition){columns, rows, TURNED_ROWS, columns});
  for (int64_t first = 0; first < rows; first += VECTOR_BYTES) {
    softmax_lanes(softmax, across, first);
  }
  transpose_bytes(to, across, (Transposition){rows, columns, columns, TURNED_ROWS});
}

MSD_INLINE void softmax_row(const IntegerSoftmax *softmax, const uint8_t *from, uint8_t *to) {
  const int64_t columns = softmax->columns;
  const uint8_t flip = softmax->flip;
  uint8_t greatest = 0;
  for (int64_t i = 0; i < columns; i++) {
    const uint8_t value = from[i] ^ flip;
    greatest = value > greatest ? value : greatest;
  }
  const vi most = splat_i32(greatest);
  vf totals = vf_zero();
  for (int64_t i = 0; i < columns; i += LANES) {
    const int count = lanes_left(i, columns);
    const vf powers = softmax_powers(softmax, load_bytes(from + i, count) ^ flip, most);
    totals += vf_select(vi_first_lanes(count), powers, vf_zero());
  }
  const float factor = softmax->steps_in_one / vf_sum_lanes(totals);
  for (int64_t i = 0; i < columns; i += LANES) {
    const int count = lanes_left(i, columns);
    const vf powers = softmax_powers(softmax, load_bytes(from + i, count) ^ flip, most);
    store_bytes(to + i, quantize_steps(&softmax->quantizer, powers * factor), count);
  }
}

MSD_INLINE int64_t softmax_item_rows(const MsdTensor *x) {
  const int64_t rows = ceil_div(LAYER_ITEM_SIZE / 4, max_i64(1, x->shape[1]));
  return x->shape[1] <= SHORT_ROW ? round_up(rows, TURNED_ROWS) : rows;
}

static void softmax_item(void *context, int64_t item, int32_t thread) {
  const MsdCall *call = context;
  const MsdTensor *x = &call->inputs[0];
  const int64_t columns = x->shape[1], most_rows = softmax_item_rows(x);
  const IntegerSoftmax softmax = {layer_quantizer(call), columns,
                                  (float)real_param(call, SOFTMAX_X_SCALE),
                                  (float)real_param(call, SOFTMAX_STEPS_IN_ONE), sign_flip(x)};
  const int64_t end = min_i64(x->shape[0], (item + 1) * most_rows);
  for (int64_t row = item * most_rows; row < end;) {
    const uint8_t *from = (const uint8_t *)x->data + row * columns;
    uint8_t *to = (uint8_t *)call->outputs[0].data + row * columns;
    const bool turns = columns <= SHORT_ROW && end - row >= MIN_TURNED_ROWS;
    const int64_t rows = turns ? min_i64(TURNED_ROWS, end - row) : 1;
    if (turns) {
      softmax_short_rows(&softmax, from, rows, to);
    } else {
      softmax_row(&softmax, from, to);
    }
    row += rows;
  }
}

/* x and y are dense [row, column]. */
static inline int integer_softmax(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0];
  const int64_t items = ceil_div(x->shape[0], softmax_item_rows(x));
  for_each_item(call, items, 16 * element_count(x), softmax_item, call);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(integer_arithmetic, NULL), MSD_KERNEL(integer_lookup, NULL),
            MSD_KERNEL(integer_pool, NULL), MSD_KERNEL(integer_softmax, NULL))
