/* Elements of any real type, for kernels whose time does not go into their arithmetic. */
#ifndef MSD_KERNELS_ELEMENTS_H
#define MSD_KERNELS_ELEMENTS_H

#include "kernels/common/common.h"

/* An element of a boolean or integer tensor. A uint64 keeps its bits. */
MSD_INLINE int64_t load_integer(MsdDType dtype, const void *data, int64_t at) {
  if (dtype.bits == 64) return ((const int64_t *)data)[at];
  if (dtype.code == MSD_INT) {
    if (dtype.bits == 32) return ((const int32_t *)data)[at];
    return dtype.bits == 16 ? ((const int16_t *)data)[at] : ((const int8_t *)data)[at];
  }
  if (dtype.bits == 32) return ((const uint32_t *)data)[at];
  return dtype.bits == 16 ? ((const uint16_t *)data)[at] : ((const uint8_t *)data)[at];
}

/* Keeps the low bits, as NumPy's integers do on overflow. */
MSD_INLINE void store_integer(MsdDType dtype, void *data, int64_t at, int64_t value) {
  if (dtype.bits == 64) {
    ((int64_t *)data)[at] = value;
  } else if (dtype.bits == 32) {
    ((uint32_t *)data)[at] = (uint32_t)value;
  } else if (dtype.bits == 16) {
    ((uint16_t *)data)[at] = (uint16_t)value;
  } else {
    ((uint8_t *)data)[at] = (uint8_t)value;
  }
}

/* An element of a float32 or float64 tensor. */
MSD_INLINE double load_real(MsdDType dtype, const void *data, int64_t at) {
  return dtype.bits == 32 ? ((const float *)data)[at] : ((const double *)data)[at];
}

MSD_INLINE void store_real(MsdDType dtype, void *data, int64_t at, double value) {
  if (dtype.bits == 32) {
    ((float *)data)[at] = (float)value;
  } else {
    ((double *)data)[at] = value;
  }
}

/* The key of every NaN. */
#define NAN_ORDER_KEY INT64_MAX

/* An integer that orders as the element does. The two zeros are equal, and NaN is the greatest. */
MSD_INLINE int64_t order_key(MsdDType dtype, const void *data, int64_t at) {
  if (dtype.code != MSD_FLOAT) {
    const int64_t value = load_integer(dtype, data, at);
    return dtype.code == MSD_UINT && dtype.bits == 64 ? value ^ INT64_MIN : value;
  }
  const double value = load_real(dtype, data, at);
  if (value != value) return NAN_ORDER_KEY;
  int64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits < 0 ? -(bits & INT64_MAX) : bits;
}

/* Copies one element of `size` bytes. The common sizes compile to a single move. */
MSD_INLINE void copy_element(void *to, const void *from, int64_t size) {
  if (size == 4) {
    memcpy(to, from, 4);
  } else if (size == 8) {
    memcpy(to, from, 8);
  } else {
    memcpy(to, from, (size_t)size);
  }
}

#endif
