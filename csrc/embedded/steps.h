/* Quantised data of 8 or 16 bits, signed or not, and results in integer arithmetic alone. */
#ifndef MSD_EMBEDDED_STEPS_H
#define MSD_EMBEDDED_STEPS_H

#include <stdint.h>

typedef enum { STEPS_INT8, STEPS_UINT8, STEPS_INT16, STEPS_UINT16 } StepType;

typedef struct Steps {
  StepType type;
  int32_t zero, low, high;
} Steps;

/* An element, less the zero point. */
static inline int32_t read_steps(const Steps *steps, const void *x, int32_t at) {
  const int32_t code = steps->type == STEPS_INT16    ? ((const int16_t *)x)[at]
                       : steps->type == STEPS_UINT16 ? ((const uint16_t *)x)[at]
                       : steps->type == STEPS_INT8   ? ((const int8_t *)x)[at]
                                                     : ((const uint8_t *)x)[at];
  return code - steps->zero;
}

/* value / 2^shift to the nearest integer, and a tie to the even one. `shift` is at least 1. */
static inline int64_t shifted_steps(int64_t value, int32_t shift) {
  return (value + ((int64_t)1 << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

static inline int32_t within(int64_t value, int32_t low, int32_t high) {
  return value < low ? low : value > high ? high : (int32_t)value;
}

static inline void write_steps(const Steps *steps, void *y, int32_t at, int64_t value) {
  const int32_t code = within(value + steps->zero, steps->low, steps->high);
  if (steps->type >= STEPS_INT16) {
    ((uint16_t *)y)[at] = (uint16_t)code;
  } else {
    ((uint8_t *)y)[at] = (uint8_t)code;
  }
}

#endif
