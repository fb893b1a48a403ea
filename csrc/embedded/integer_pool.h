/* What the 8-bit pools share. */
#ifndef MSD_EMBEDDED_INTEGER_POOL_H
#define MSD_EMBEDDED_INTEGER_POOL_H

#include "embedded/pool_layer.h"
#include "embedded/rescale.h"

typedef struct IntegerPool {
  Pool pool;
  int32_t x_flip, x_zero;
  int32_t multiplier, shifts; /* these apply to a value with 12 bits after the point */
  Range y_range;
} IntegerPool;

/* The result for a window's sum or maximum, less the zero point. */
static inline uint8_t pooled_byte(const IntegerPool *layer, int32_t total, int32_t divisor) {
  const int32_t pooled =
      layer->pool.averages ? (int32_t)((int64_t)total * 4096 / divisor) : total * 4096;
  return to_range(scaled(pooled, layer->multiplier, layer->shifts), layer->y_range);
}

#endif
