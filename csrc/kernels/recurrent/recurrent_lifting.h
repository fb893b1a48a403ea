/* Keeps a faded state from slowing its products.
 *
 * With no input and no bias, a state decays until it is subnormal, and often stays there. An x86
 * core may take a hundred times as long to multiply such a number, and each meets a whole row of
 * weights. So the state is scaled up by a power of two for its product, which loses nothing. */
#ifndef MSD_KERNELS_RECURRENT_LIFTING_H
#define MSD_KERNELS_RECURRENT_LIFTING_H

#include "kernels/linalg/gemm_product.h"
#include "simd/half.h"

/* Below this, a number's product with an ordinary weight may be subnormal. */
#define FADED_STATE 0x1p-100f
#define STATE_LIFT 0x1p64f
#define MAX_LIFTED_STATE 0x1p32f

/* Whether any float is faded but not zero, and all can be lifted. This compares bits, as that is
 * quick on any number. */
MSD_INLINE bool needs_lifting(const float *state, int64_t length) {
  const int32_t faded = (int32_t)bits_of_float(FADED_STATE);
  const int32_t large = (int32_t)bits_of_float(MAX_LIFTED_STATE);
  vi is_faded = {0}, is_large = {0};
  for (int64_t at = 0; at < length; at += LANES) {
    const vi size = (vi)vf_abs(load_lanes(state + at, lanes_left(at, length)));
    is_faded |= (size > 0) & (size < faded);
    is_large |= size > large;
  }
  return vi_any(is_faded) && !vi_any(is_large);
}

/* Tells whether all the results are finite. */
static bool scale_floats(float *x, int64_t length, float factor) {
  vi is_not_finite = {0};
  for (int64_t at = 0; at < length; at += LANES) {
    const int count = lanes_left(at, length);
    const vf scaled = load_lanes(x + at, count) * factor;
    store_lanes(x + at, scaled, count);
    is_not_finite |= (vi)vf_abs(scaled) >= (int32_t)bits_of_float(INFINITY);
  }
  return !vi_any(is_not_finite);
}

/* As `multiply`, for a left operand that is the dense `state`, which ends up as it was. */
static void multiply_lifted(const Product *product, float *state) {
  static const Epilogue unchanged = {0};
  Product lifted = *product;
  lifted.epilogue = &unchanged;
  lifted.residual = NULL;
  scale_floats(state, product->rows * product->depth, STATE_LIFT);
  multiply(&lifted);
  scale_floats(state, product->rows * product->depth, 1 / STATE_LIFT);
  for (int64_t row = 0; row < product->rows; row++) {
    if (!scale_floats(product->out + row * product->out_stride, product->columns, 1 / STATE_LIFT)) {
      multiply(product); /* Huge weights may overflow only because of the lift. */
      return;
    }
  }
  finish_rows(product->epilogue, product->out, product->out_stride, product->rows, 0,
              product->columns, product->residual, product->residual_stride);
}

#endif
