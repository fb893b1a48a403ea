/* The sum or product of two 8-bit tensors, which are walked as [outer, row, column]. */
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

static void arithmetic_int8(const ArithmeticLayer *layer, const void *a, const void *b, void *y) {
  const ArithmeticLayer local = *layer; /* a store of a byte could change *layer, but not this */
  uint8_t *to = y;
  for (int32_t outer = 0; outer < local.outer; outer++) {
    for (int32_t row = 0; row < local.rows; row++) {
      const uint8_t *left =
          (const uint8_t *)a + outer * local.a.outer_step + row * local.a.row_step;
      const uint8_t *right =
          (const uint8_t *)b + outer * local.b.outer_step + row * local.b.row_step;
      for (int32_t i = 0; i < local.columns; i++) {
        const int32_t p = (left[i * local.a.column_step] ^ local.a.flip) - local.a.zero;
        const int32_t q = (right[i * local.b.column_step] ^ local.b.flip) - local.b.zero;
        const int32_t total = local.multiplies ? p * q : p * local.a.weight + q * local.b.weight;
        *to++ = to_range(scaled(total, local.multiplier, local.shifts), local.y_range);
      }
    }
  }
}
