/* The sum or the product of two runs of bytes, each with its own zero point and scale. */
#ifndef MSD_KERNELS_INTEGER_ARITHMETIC_H
#define MSD_KERNELS_INTEGER_ARITHMETIC_H

#include "kernels/quantized/integer.h"

/* Reads a tensor's bytes as distances from their zero point. */
typedef struct Centring {
  int32_t flip, zero;
} Centring;

MSD_INLINE Centring make_centring(const MsdTensor *tensor, int64_t zero) {
  return (Centring){sign_flip(tensor), (int32_t)zero + sign_flip(tensor)};
}

/* As floats. A byte in the low bits of 2^23 is that much above it, which spares a conversion. */
MSD_INLINE vf centred_floats(Centring centring, vi bytes) {
  return (vf)(bytes ^ (0x4B000000 | centring.flip)) - (8388608.0f + (float)centring.zero);
}

/* An operand along a row. `step` is 1, or 0 where it is the same all along. */
typedef struct Operand {
  const uint8_t *row;
  int64_t step;
  Centring centring;
  float scale;
} Operand;

MSD_INLINE vf operand_steps(Operand x, int64_t index, int count) {
  const vi bytes = x.step ? load_bytes(x.row + index, count) : splat_i32(*x.row);
  return centred_floats(x.centring, bytes) * x.scale;
}

MSD_INLINE vf combined_steps(bool multiplies, Operand a, Operand b, int64_t index, int count) {
  const vf left = operand_steps(a, index, count), right = operand_steps(b, index, count);
  return multiplies ? left * right : left + right;
}

MSD_INLINE void combine_run(bool multiplies, const Quantizer *quantizer, Operand a, Operand b,
                            int64_t i, int64_t end, uint8_t *to) {
  if (a.step && b.step) {
    for (; i + 4 * LANES <= end; i += 4 * LANES) {
      vf steps[4];
      UNROLLED for (int v = 0; v < 4; v++) {
        steps[v] = combined_steps(multiplies, a, b, i + v * LANES, LANES);
      }
      *(vb *)(to + i) = quantize_four(quantizer, steps);
    }
  }
  for (; i < end; i += LANES) {
    const int count = lanes_left(i, end);
    store_bytes(to + i, quantize_steps(quantizer, combined_steps(multiplies, a, b, i, count)),
                count);
  }
}

#endif
