/* 8-bit softmax over the rows of a matrix. `powers[d]` is exp(-d * scale) * 2^30. */
#include "embedded/rescale.h"

typedef struct IntegerSoftmax {
  int32_t rows, columns, x_flip;
  int32_t multiplier, shifts; /* these apply to a share with 24 bits after the point */
  Range y_range;
} IntegerSoftmax;

static void softmax_int8(const IntegerSoftmax *layer, const void *x, const int32_t *powers,
                         void *y) {
  const int32_t flip = layer->x_flip;
  for (int32_t row = 0; row < layer->rows; row++) {
    const uint8_t *from = (const uint8_t *)x + row * layer->columns;
    uint8_t *to = (uint8_t *)y + row * layer->columns;
    int32_t most = 0;
    int64_t total = 0;
    for (int32_t i = 0; i < layer->columns; i++) {
      if ((from[i] ^ flip) > most) most = from[i] ^ flip;
    }
    for (int32_t i = 0; i < layer->columns; i++) total += powers[most - (from[i] ^ flip)];
    const int64_t reciprocal = ((int64_t)1 << 62) / total;
    for (int32_t i = 0; i < layer->columns; i++) {
      const int32_t share = (int32_t)(powers[most - (from[i] ^ flip)] * reciprocal >> 38);
      to[i] = to_range(scaled(share, layer->multiplier, layer->shifts), layer->y_range);
    }
  }
}
