/* The arguments, geometry and last step of the integer convolutions.
 *
 * x is [image, group, row, column, channel] and y is [image, group, row, column, filter], with
 * channels and filters adjacent in memory and y's rows evenly spaced pixels. Kernels that read
 * panels also take an x with adjacent columns. A matrix product is a 1x1 convolution of a single
 * column. Work is cut into bands of output rows: the input under a band is staged in the
 * workspace, padded and converted, so the inner loops have no edges. */
#ifndef MSD_KERNELS_INTEGER_WINDOW_H
#define MSD_KERNELS_INTEGER_WINDOW_H

#include "kernels/quantized/integer_arithmetic.h"

/* Zero points of x and y have one element; the others after the weights are [group, filter].
 * y is int32 without a scale, and float32, with a float32 bias, without a zero point. */
enum {
  INTEGER_X,
  INTEGER_WEIGHTS,
  INTEGER_WEIGHT_SUMS,
  INTEGER_X_ZERO,
  INTEGER_WEIGHT_ZERO,
  INTEGER_SCALE,
  INTEGER_BIAS,
  INTEGER_Y_ZERO,
  INTEGER_SPILLS,       /* what was taken out of the panels to make them narrow; see `Spill` */
  INTEGER_SPILL_STARTS, /* int32: the first spill of each panel, and then their number */
  INTEGER_RESIDUAL      /* bytes of y's type and strides, which are added to the rounded result */
};

enum {
  INTEGER_KERNEL_ROWS,
  INTEGER_ROW_STRIDE,
  INTEGER_ROW_DILATION,
  INTEGER_PAD_TOP,
  INTEGER_KERNEL_COLUMNS,
  INTEGER_COLUMN_STRIDE,
  INTEGER_COLUMN_DILATION,
  INTEGER_PAD_LEFT,
  INTEGER_LOW,
  INTEGER_HIGH,
  INTEGER_NARROW_QUADS,
  /* These come with a residual. The scales are in steps of the sum. */
  INTEGER_RESIDUAL_ZERO,
  INTEGER_RESULT_SCALE,
  INTEGER_RESIDUAL_SCALE,
  INTEGER_SUM_ZERO,
  INTEGER_SUM_LOW,
  INTEGER_SUM_HIGH
};

enum { AXIS_IMAGE, AXIS_GROUP, AXIS_ROW, AXIS_COLUMN, AXIS_CHANNEL };

typedef struct Bands {
  int64_t rows;           /* output rows in a full band */
  int64_t count;          /* bands in an image */
  int64_t staged_columns; /* input pixels in a staged row, padding included */
  int64_t bytes;          /* of one thread's staging area */
} Bands;

MSD_INLINE int64_t staged_row_count(const int64_t *params, int64_t output_rows) {
  return (output_rows - 1) * params[INTEGER_ROW_STRIDE] +
         (params[INTEGER_KERNEL_ROWS] - 1) * params[INTEGER_ROW_DILATION] + 1;
}

/* Bands of about `budget` bytes, at least `least_count` to an image where it has the rows. */
static inline Bands plan_bands(const MsdCall *call, int64_t pixel_bytes, int64_t budget,
                               int64_t least_count) {
  const int64_t *params = call->params, *shape = call->outputs[0].shape;
  const int64_t height = max_i64(1, shape[AXIS_ROW]);
  const int64_t columns = (max_i64(1, shape[AXIS_COLUMN]) - 1) * params[INTEGER_COLUMN_STRIDE] +
                          (params[INTEGER_KERNEL_COLUMNS] - 1) * params[INTEGER_COLUMN_DILATION] +
                          1;
  const int64_t row_bytes = max_i64(1, columns * pixel_bytes);
  const int64_t fitting = max_i64(2, budget / (row_bytes * params[INTEGER_ROW_STRIDE]));
  int64_t rows = ceil_div(height, max_i64(least_count, ceil_div(height, fitting)));
  /* The rows of a matrix are multiplied eight at a time. */
  if (shape[AXIS_COLUMN] == 1) rows = min_i64(height, round_up(rows, 8));
  /* The last load of a band may run a vector past its end. */
  const int64_t bytes = round_up(staged_row_count(params, rows) * row_bytes, 64) + 64;
  return (Bands){rows, ceil_div(height, rows), columns, bytes};
}

/* Which pixels of a staged row come from x: `count` of them, after `before` pixels of padding. */
typedef struct RowSpan {
  const uint8_t *from;
  int64_t before, count;
} RowSpan;

MSD_INLINE RowSpan row_span(const MsdCall *call, const Bands *bands, const uint8_t *image,
                            int64_t row) {
  const MsdTensor *x = &call->inputs[INTEGER_X];
  if (row < 0 || row >= x->shape[AXIS_ROW]) return (RowSpan){image, 0, 0};
  const int64_t before = min_i64(call->params[INTEGER_PAD_LEFT], bands->staged_columns);
  return (RowSpan){image + row * x->strides[AXIS_ROW], before,
                   min_i64(x->shape[AXIS_COLUMN], bands->staged_columns - before)};
}

/* The zero point of x, made unsigned. */
MSD_INLINE uint8_t unsigned_x_zero(const MsdCall *call) {
  return (uint8_t)first_byte(optional_input(call, INTEGER_X_ZERO)) ^
         sign_flip(&call->inputs[INTEGER_X]);
}

typedef enum { RESULT_SUMS, RESULT_FLOATS, RESULT_BYTES } ResultKind;

/* How the sums of one vector of filters become results. */
typedef struct Rescaler {
  ResultKind kind;
  int count; /* lanes in use */
  vu offset; /* unsigned, since sums wrap round */
  vf scale, bias;
  Quantizer bounds;
} Rescaler;

MSD_INLINE vf load_per_filter(const MsdTensor *tensor, int64_t group, int64_t filter, int count) {
  const int32_t *from = (const int32_t *)tensor->data + group * tensor->strides[0];
  if (tensor->strides[1] != 0) return load_lanes(from + filter, count);
  int32_t bits;
  memcpy(&bits, from, sizeof bits);
  return (vf)splat_i32(bits);
}

/* uint8 weights were lowered by 128 when they were packed. */
MSD_INLINE vu signed_weight_zeros(const MsdTensor *zeros, int64_t group, int64_t filter,
                                  int count) {
  const uint8_t *from = (const uint8_t *)zeros->data + group * zeros->strides[0];
  const vi bytes = zeros->strides[1] ? load_bytes(from + filter, count) : splat_i32(*from);
  return (vu)((bytes ^ sign_flip(zeros)) - 128);
}

MSD_INLINE Rescaler make_rescaler(const MsdCall *call, int64_t group, int64_t filter) {
  const MsdTensor *y = &call->outputs[0];
  const MsdTensor *scale = optional_input(call, INTEGER_SCALE);
  const MsdTensor *bias = optional_input(call, INTEGER_BIAS);
  /* Each field is set, as clearing the whole would take longer than all the rest. */
  Rescaler rescaler;
  rescaler.kind = !scale ? RESULT_SUMS : y->dtype.code == MSD_FLOAT ? RESULT_FLOATS : RESULT_BYTES;
  rescaler.count = lanes_left(filter, y->shape[AXIS_CHANNEL]);
  rescaler.offset = (vu){0};
  rescaler.bias = vf_zero();
  rescaler.scale = scale ? load_per_filter(scale, group, filter, rescaler.count) : vf_zero();
  rescaler.bounds = make_quantizer(first_byte(optional_input(call, INTEGER_Y_ZERO)),
                                   real_param(call, INTEGER_LOW), real_param(call, INTEGER_HIGH));
  if (bias && bias->dtype.code == MSD_FLOAT) {
    rescaler.bias = load_per_filter(bias, group, filter, rescaler.count);
  } else if (bias) {
    rescaler.offset = (vu)load_per_filter(bias, group, filter, rescaler.count);
  }
  return rescaler;
}

MSD_INLINE vf scaled_sums(const Rescaler *rescaler, vu sums) {
  return to_floats((vi)(sums + rescaler->offset)) * rescaler->scale;
}

MSD_INLINE void store_results(const Rescaler *rescaler, vu sums, uint8_t *to) {
  const vf scaled = scaled_sums(rescaler, sums);
  if (rescaler->kind == RESULT_BYTES) {
    store_bytes(to, quantize_steps(&rescaler->bounds, scaled), rescaler->count);
  } else if (rescaler->kind == RESULT_FLOATS) {
    const vf raised = vf_at_least(scaled + rescaler->bias, rescaler->bounds.low);
    store_lanes(to, vf_at_most(raised, rescaler->bounds.high), rescaler->count);
  } else {
    store_lanes(to, (vf)(sums + rescaler->offset), rescaler->count);
  }
}

/* Adds the residual, if there is one, to `filters` results of each of `pixels` pixels, from `to`
 * on. They have just been stored, and so are in cache. */
static inline void add_residual(const MsdCall *call, uint8_t *to, int64_t pixels, int64_t filters) {
  const MsdTensor *residual = optional_input(call, INTEGER_RESIDUAL), *y = &call->outputs[0];
  if (!residual) return;
  const int64_t *params = call->params, stride = y->strides[AXIS_COLUMN];
  const Quantizer quantizer =
      make_quantizer((int32_t)params[INTEGER_SUM_ZERO], (double)params[INTEGER_SUM_LOW],
                     (double)params[INTEGER_SUM_HIGH]);
  Operand own = {to, 1, make_centring(y, first_byte(&call->inputs[INTEGER_Y_ZERO])),
                 (float)real_param(call, INTEGER_RESULT_SCALE)};
  Operand other = {(const uint8_t *)residual->data + (to - (uint8_t *)y->data), 1,
                   make_centring(residual, params[INTEGER_RESIDUAL_ZERO]),
                   (float)real_param(call, INTEGER_RESIDUAL_SCALE)};
  const int64_t joined = filters == stride ? pixels : 1;
  for (int64_t pixel = 0; pixel < pixels; pixel += joined) {
    combine_run(false, &quantizer, own, other, pixel * stride, pixel * stride + joined * filters,
                to);
  }
}

MSD_INLINE uint8_t *address_of_row(const MsdTensor *tensor, int64_t image, int64_t group,
                                   int64_t row) {
  const int64_t *strides = tensor->strides;
  const int64_t index =
      image * strides[AXIS_IMAGE] + group * strides[AXIS_GROUP] + row * strides[AXIS_ROW];
  return (uint8_t *)tensor->data + index * item_size(tensor);
}

#endif
