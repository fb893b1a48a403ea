/* What a matrix product or a convolution does to its sums before they leave the cache:
 *
 *   y = activation(sum * scale[column] + bias[column] + residual) * gain + offset
 *
 * A column is an output channel. ms_dispatch/lowering/epilogue.py is the Python side. */
#ifndef MSD_KERNELS_EPILOGUE_H
#define MSD_KERNELS_EPILOGUE_H

#include <stdbool.h>

#include "kernels/common/common.h"
#include "kernels/common/gemm_shared.h"
#include "kernels/common/lanes.h"
#include "simd/math.h"
#include "simd/vector.h"

typedef enum Activation {
  ACTIVATION_NONE,
  ACTIVATION_CLIP,       /* to [alpha, beta]; Relu is [0, infinity] */
  ACTIVATION_LEAKY_RELU, /* alpha is the slope */
  ACTIVATION_SIGMOID,
  ACTIVATION_TANH,
  ACTIVATION_GELU,
  ACTIVATION_GELU_TANH,
  ACTIVATION_SILU,         /* x * sigmoid(alpha * x) */
  ACTIVATION_HARD_SIGMOID, /* clip(alpha * x + beta, 0, 1) */
  ACTIVATION_HARD_SWISH,   /* x * clip(alpha * x + beta, 0, 1) */
} Activation;

/* An epilogue's arguments, counted from where a kernel's own end. */
enum { EPILOGUE_SCALE, EPILOGUE_BIAS, EPILOGUE_RESIDUAL, EPILOGUE_INPUTS };
enum {
  EPILOGUE_ACTIVATION,
  EPILOGUE_ALPHA,
  EPILOGUE_BETA,
  EPILOGUE_GAIN,
  EPILOGUE_OFFSET,
  EPILOGUE_PARAMS
};

/* All zeros is the epilogue that changes nothing. */
typedef struct Epilogue {
  const float *scale; /* one per column, or NULL */
  const float *bias;  /* one per column, or NULL */
  Activation activation;
  float alpha, beta;
  bool rescales; /* whether gain and offset apply */
  float gain, offset;
} Epilogue;

/* An epilogue without scale and bias. */
MSD_INLINE Epilogue read_activation(const MsdCall *call, int32_t first_param) {
  const float gain = (float)real_param(call, first_param + EPILOGUE_GAIN);
  const float offset = (float)real_param(call, first_param + EPILOGUE_OFFSET);
  return (Epilogue){
      .activation = (Activation)call->params[first_param + EPILOGUE_ACTIVATION],
      .alpha = (float)real_param(call, first_param + EPILOGUE_ALPHA),
      .beta = (float)real_param(call, first_param + EPILOGUE_BETA),
      .rescales = gain != 1.0f || offset != 0.0f,
      .gain = gain,
      .offset = offset,
  };
}

/* The residual is left to the kernel, which alone knows where its rows lie. */
MSD_INLINE Epilogue read_epilogue(const MsdCall *call, int32_t first_input, int32_t first_param) {
  Epilogue epilogue = read_activation(call, first_param);
  epilogue.scale = optional_floats(call, first_input + EPILOGUE_SCALE);
  epilogue.bias = optional_floats(call, first_input + EPILOGUE_BIAS);
  return epilogue;
}

MSD_INLINE vf clip_vector(vf x, vf low, vf high) { return vf_at_most(vf_at_least(x, low), high); }

MSD_INLINE vf activate_vector(Activation activation, vf x, vf alpha, vf beta) {
  const vf one = vf_splat(1.0f);
  switch (activation) {
    case ACTIVATION_CLIP:
      return clip_vector(x, alpha, beta);
    case ACTIVATION_LEAKY_RELU:
      return vf_select(x < vf_zero(), x * alpha, x);
    case ACTIVATION_SIGMOID:
      return vf_sigmoid(x);
    case ACTIVATION_TANH:
      return vf_tanh(x);
    case ACTIVATION_GELU:
      return vf_gelu(x);
    case ACTIVATION_GELU_TANH:
      return vf_gelu_tanh(x);
    case ACTIVATION_SILU:
      return x / (1.0f + vf_exp2_in_range(vf_clamp(x * (alpha * -1.44269504f), -30.0f, 128.25f)));
    case ACTIVATION_HARD_SIGMOID:
      return clip_vector(vf_fma(x, alpha, beta), vf_zero(), one);
    case ACTIVATION_HARD_SWISH:
      return x * clip_vector(vf_fma(x, alpha, beta), vf_zero(), one);
    default:
      return x;
  }
}

/* Whether stored values still need `activate_rows`. A clip is cheap enough for registers. */
MSD_INLINE bool needs_activation_pass(const Epilogue *epilogue) {
  return epilogue->activation > ACTIVATION_CLIP || epilogue->rescales;
}

/* The part of the epilogue that runs in registers, for `count` sums from `column` on.
 * `residual` points at their own addends, or is NULL. */
MSD_INLINE vf finish_vector(const Epilogue *epilogue, vf sum, int64_t column, int count,
                            const float *residual) {
  if (epilogue->scale) sum *= load_lanes(epilogue->scale + column, count);
  if (epilogue->bias) sum += load_lanes(epilogue->bias + column, count);
  if (residual) sum += load_lanes(residual, count);
  if (epilogue->activation != ACTIVATION_CLIP) return sum;
  return clip_vector(sum, vf_splat(epilogue->alpha), vf_splat(epilogue->beta));
}

/* Applies the activation, gain and offset in place, to rows that lie `stride` floats apart. */
SHARED void activate_rows(const Epilogue *epilogue, float *out, int64_t stride, int64_t rows,
                          int64_t columns) SHARED_AS(activate_rows);

/* The whole epilogue, in place, on sums that are already in memory. `out` and `residual` (which
 * may be NULL) point at column `first_column` of their first row. */
SHARED void finish_rows(const Epilogue *epilogue, float *out, int64_t stride, int64_t rows,
                        int64_t first_column, int64_t columns, const float *residual,
                        int64_t residual_stride) SHARED_AS(finish_rows);

#ifdef DEFINES_SHARED_FUNCTIONS

/* An activation is a long chain of dependent steps, so several vectors go through it abreast. */
#define ACTIVATED_ABREAST (LANES == 4 ? 2 : 4)

MSD_INLINE void activate_vectors(Activation activation, const Epilogue *epilogue, vf *y,
                                 int vectors) {
#if defined(MSD_AVX2)
  if (activation == ACTIVATION_GELU) {
    vf_gelu_abreast(y, vectors);
    return;
  }
#endif
  const vf alpha = vf_splat(epilogue->alpha), beta = vf_splat(epilogue->beta);
  UNROLLED for (int v = 0; v < vectors; v++) y[v] = activate_vector(activation, y[v], alpha, beta);
}

/* Activates `vectors` vectors of `count` lanes, which lie `step` floats apart. */
MSD_INLINE void activate_abreast(Activation activation, const Epilogue *epilogue, float *first,
                                 int64_t step, int vectors, int count) {
  vf y[ACTIVATED_ABREAST];
  UNROLLED for (int v = 0; v < vectors; v++) y[v] = load_lanes(first + v * step, count);
  activate_vectors(activation, epilogue, y, vectors);
  if (__builtin_expect(epilogue->rescales, 0)) {
    const vf gain = vf_splat(epilogue->gain), offset = vf_splat(epilogue->offset);
    for (int v = 0; v < vectors; v++) y[v] = vf_fma(y[v], gain, offset);
  }
  for (int v = 0; v < vectors; v++) store_lanes(first + v * step, y[v], count);
}

/* Vectors go abreast along the rows, and down them in the columns that this leaves over. */
MSD_INLINE void activate_rows_as(Activation activation, const Epilogue *shared, float *out,
                                 int64_t stride, int64_t rows, int64_t columns) {
  const Epilogue epilogue = *shared; /* stores to `out` cannot alias a copy */
  const int64_t run = ACTIVATED_ABREAST * LANES, in_runs = columns / run * run;
  for (int64_t row = 0; in_runs && row < rows; row++) {
    for (int64_t column = 0; column < in_runs; column += run) {
      activate_abreast(activation, &epilogue, out + row * stride + column, LANES, ACTIVATED_ABREAST,
                       LANES);
    }
  }
  for (int64_t column = in_runs; column < columns; column += LANES) {
    const int count = lanes_left(column, columns);
    int64_t row = 0;
    for (; row + ACTIVATED_ABREAST <= rows; row += ACTIVATED_ABREAST) {
      activate_abreast(activation, &epilogue, out + row * stride + column, stride,
                       ACTIVATED_ABREAST, count);
    }
    for (; row < rows; row++) {
      activate_abreast(activation, &epilogue, out + row * stride + column, 0, 1, count);
    }
  }
}

SHARED void activate_rows(const Epilogue *epilogue, float *out, int64_t stride, int64_t rows,
                          int64_t columns) {
  if (stride == columns) {
    columns *= rows;
    rows = 1;
  }
  switch (epilogue->activation) {
#define ACTIVATE_AS(activation)                                         \
  case activation:                                                      \
    activate_rows_as(activation, epilogue, out, stride, rows, columns); \
    break
    ACTIVATE_AS(ACTIVATION_NONE);
    ACTIVATE_AS(ACTIVATION_CLIP);
    ACTIVATE_AS(ACTIVATION_LEAKY_RELU);
    ACTIVATE_AS(ACTIVATION_SIGMOID);
    ACTIVATE_AS(ACTIVATION_TANH);
    ACTIVATE_AS(ACTIVATION_GELU);
    ACTIVATE_AS(ACTIVATION_GELU_TANH);
    ACTIVATE_AS(ACTIVATION_SILU);
    ACTIVATE_AS(ACTIVATION_HARD_SIGMOID);
    ACTIVATE_AS(ACTIVATION_HARD_SWISH);
#undef ACTIVATE_AS
  }
}

SHARED void finish_rows(const Epilogue *epilogue, float *out, int64_t stride, int64_t rows,
                        int64_t first_column, int64_t columns, const float *residual,
                        int64_t residual_stride) {
  const Epilogue local = *epilogue; /* stores to `out` cannot alias a copy */
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t column = 0; column < columns; column += LANES) {
      const int count = (int)min_i64(LANES, columns - column);
      float *at = out + row * stride + column;
      const float *addend = residual ? residual + row * residual_stride + column : NULL;
      const vf sum = load_lanes(at, count);
      store_lanes(at, finish_vector(&local, sum, first_column + column, count, addend), count);
    }
  }
  if (needs_activation_pass(epilogue)) activate_rows(epilogue, out, stride, rows, columns);
}

#endif
#endif
