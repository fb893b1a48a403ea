/* From 32-bit sums to 8-bit results, in integer arithmetic alone.
 *
 * One kernel serves int8 and uint8: XOR with a `flip` of 0x80 makes an int8 unsigned, and zero
 * points of inputs are given in that form. */
#ifndef MSD_EMBEDDED_RESCALE_H
#define MSD_EMBEDDED_RESCALE_H

#include <stdint.h>

/* A result's zero point and bounds, as values of its own type. */
typedef struct Range {
  int32_t zero, low, high;
} Range;

/* Each filter has these words. The last packs a right shift, a left shift, and the zero point of
 * the filter's weights, from the lowest byte up. */
enum { FILTER_BIAS, FILTER_MULTIPLIER, FILTER_SHIFTS, FILTER_WORDS };

static inline int32_t weight_zero_of(const int32_t *filter) { return filter[FILTER_SHIFTS] >> 16; }

static inline uint8_t to_range(int32_t steps, Range range) {
  const int32_t value = steps + range.zero;
  return (uint8_t)(value < range.low ? range.low : value > range.high ? range.high : value);
}

/* value * multiplier * 2^(left - right - 33), to the nearest integer. */
static inline int32_t scaled(int32_t value, int32_t multiplier, int32_t shifts) {
  const int32_t lifted = (int32_t)((uint32_t)value << (shifts >> 8 & 0xFF));
  const int32_t high = (int32_t)((int64_t)lifted * multiplier >> 32);
  return ((high >> (shifts & 0xFF)) + 1) >> 1;
}

static inline uint8_t rescale(int32_t sum, const int32_t *filter, Range range) {
  const int32_t total = (int32_t)((uint32_t)sum + (uint32_t)filter[FILTER_BIAS]);
  return to_range(scaled(total, filter[FILTER_MULTIPLIER], filter[FILTER_SHIFTS]), range);
}

#endif
