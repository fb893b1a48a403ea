/* The sum or product of two 8-bit tensors, on Helium where the compiler has it. */
#include "embedded/arithmetic_int8.h"
#include "embedded/helium.h"

#if HAS_HELIUM
#include "embedded/rescale_helium.h"

/* The first `count` of four elements from column `i` on, less their zero point. */
DSP_INLINE int32x4_t centred_lanes(const Operand *operand, const uint8_t *row, int32_t i,
                                   int32_t count) {
  uint32x4_t bytes;
  if (!operand->column_step) {
    bytes = vdupq_n_u32(*row);
  } else {
    bytes = count >= 4 ? vldrbq_u32(row + i) : vldrbq_z_u32(row + i, vctp32q((uint32_t)count));
  }
  bytes = veorq_u32(bytes, vdupq_n_u32((uint32_t)operand->flip));
  return vsubq_n_s32(vreinterpretq_s32_u32(bytes), operand->zero);
}

DSP_INLINE void arithmetic_lanes(const ArithmeticLayer *layer, const uint8_t *a, const uint8_t *b,
                                 uint8_t *y, int32_t i, int32_t count) {
  const int32x4_t p = centred_lanes(&layer->a, a, i, count);
  const int32x4_t q = centred_lanes(&layer->b, b, i, count);
  const int32x4_t total = layer->multiplies
                              ? vmulq_s32(p, q)
                              : vmlaq_n_s32(vmulq_n_s32(p, layer->a.weight), q, layer->b.weight);
  const int32x4_t steps =
      scaled_lanes(total, vdupq_n_s32(layer->multiplier), vdupq_n_s32(layer->shifts));
  store_in_range(y + i, steps, layer->y_range, count);
}

DSP_OUTLINE void arithmetic_cortex_m(const ArithmeticLayer *layer, const void *a, const void *b,
                                     void *y) {
  uint8_t *to = y;
  for (int32_t outer = 0; outer < layer->outer; outer++) {
    for (int32_t row = 0; row < layer->rows; row++, to += layer->columns) {
      const uint8_t *left = row_of(&layer->a, a, outer, row);
      const uint8_t *right = row_of(&layer->b, b, outer, row);
      int32_t i = 0;
      for (; i + 4 <= layer->columns; i += 4) arithmetic_lanes(layer, left, right, to, i, 4);
      if (i < layer->columns) arithmetic_lanes(layer, left, right, to, i, layer->columns - i);
    }
  }
}
#else
#define arithmetic_cortex_m arithmetic_int8
#endif
