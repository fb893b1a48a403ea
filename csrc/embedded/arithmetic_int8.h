/* The sum or product of two 8-bit tensors, which are walked as [outer, row, column]. */
#ifndef MSD_EMBEDDED_ARITHMETIC_INT8_H
#define MSD_EMBEDDED_ARITHMETIC_INT8_H

#include "embedded/rescale.h"

typedef struct Operand {
  int32_t flip, zero;
  int32_t weight; /* its scale, as a fraction of 2^21 of the larger one; 1 in a product */
  int32_t outer_step, row_step, column_step;
} Operand;

typedef struct ArithmeticLayer {
  int32_t outer, rows, columns, multiplies;
  Operand a, b;
  int32_t multiplier, shifts;
  Range y_range;
} ArithmeticLayer;

static inline const uint8_t *row_of(const Operand *operand, const void *x, int32_t outer,
                                    int32_t row) {
  return (const uint8_t *)x + outer * operand->outer_step + row * operand->row_step;
}

static inline void arithmetic_int8(const ArithmeticLayer *layer, const void *a, const void *b,
                                   void *y) {
  const ArithmeticLayer local = *layer; /* a store of a byte could change *layer, but not this */
  uint8_t *to = y;
  for (int32_t outer = 0; outer < local.outer; outer++) {
    for (int32_t row = 0; row < local.rows; row++) {
      const uint8_t *left = row_of(&local.a, a, outer, row);
      const uint8_t *right = row_of(&local.b, b, outer, row);
      for (int32_t i = 0; i < local.columns; i++) {
        const int32_t p = (left[i * local.a.column_step] ^ local.a.flip) - local.a.zero;
        const int32_t q = (right[i * local.b.column_step] ^ local.b.flip) - local.b.zero;
        const int32_t total = local.multiplies ? p * q : p * local.a.weight + q * local.b.weight;
        *to++ = to_range(scaled(total, local.multiplier, local.shifts), local.y_range);
      }
    }
  }
}

#endif
