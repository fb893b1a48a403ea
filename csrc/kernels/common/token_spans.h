/* Which positions of a padded batch are worked on. The executor counts them before a run, and a
 * kernel lists them, so both follow this one rule. ms_dispatch/program/padding.py states it. */
#ifndef MSD_KERNELS_TOKEN_SPANS_H
#define MSD_KERNELS_TOKEN_SPANS_H

#include <stdbool.h>
#include <stdint.h>

#include "ms_dispatch/kernel.h"

enum { PADDING_IS_BINARY = 1, PADDING_IS_ANCHORED = 2 };

/* A row of a tensor of spans. `offset` is where its tokens start among those of the batch. */
typedef struct TokenSpan {
  int64_t start, length, offset;
} TokenSpan;

/* Of a bool, an int32, an int64 or a float32. Of floats, only 0 and 1 are told apart. The negative
 * zero is neither. */
static inline int64_t token_mark(MsdDType dtype, const void *mask, int64_t at) {
  if (dtype.bits == 64) return ((const int64_t *)mask)[at];
  if (dtype.code == MSD_BOOL) return ((const uint8_t *)mask)[at] != 0;
  const int32_t bits = ((const int32_t *)mask)[at], float_one = 0x3f800000;
  if (dtype.code == MSD_FLOAT) return bits == 0 ? 0 : bits == float_one ? 1 : -1;
  return bits;
}

/* The span of one row of a dense mask, but for its offset. */
static inline TokenSpan token_span(MsdDType dtype, const void *mask, int64_t row, int64_t width,
                                   int64_t padding, int64_t flags) {
  const TokenSpan whole = {0, width, 0};
  int64_t start = 0, end = width;
  while (end > 0 && token_mark(dtype, mask, row * width + end - 1) == padding) end--;
  while (start < end && token_mark(dtype, mask, row * width + start) == padding) start++;
  if (end == 0 || (start > 0 && (flags & PADDING_IS_ANCHORED))) return whole;
  for (int64_t at = start; at < end; at++) {
    const int64_t mark = token_mark(dtype, mask, row * width + at);
    if (flags & PADDING_IS_BINARY ? mark != 1 - padding : mark == padding) return whole;
  }
  const TokenSpan trimmed = {start, end - start, 0};
  return trimmed;
}

/* Whether the spans lie in rows of `width`, and follow each other to make up `count` tokens. */
static inline bool spans_fit(const MsdTensor *spans, int64_t width, int64_t count) {
  int64_t total = 0;
  for (int64_t row = 0; row < spans->shape[0]; row++) {
    const TokenSpan span = ((const TokenSpan *)spans->data)[row];
    if (span.start < 0 || span.length < 0 || span.length > width - span.start) return false;
    if (span.offset != total) return false;
    total += span.length;
  }
  return total == count;
}

#define SPANS_DO_NOT_FIT "the spans do not fit the tokens"

#endif
