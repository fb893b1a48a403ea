/* float32 convolution. The weights are [filter, row, column, channel]; `bias` may be NULL. */
#ifndef MSD_EMBEDDED_CONV_F32_H
#define MSD_EMBEDDED_CONV_F32_H

#include "embedded/filter_blocks.h"

static inline void add_run(const float *x, const float *const *filters, int32_t first,
                           int32_t count, float *sums) {
  const float *a = filters[0] + first, *b = filters[1] + first;
  const float *c = filters[2] + first, *d = filters[3] + first;
  for (const float *const end = x + count; x != end; x++) {
    sums[0] += *x * *a++;
    sums[1] += *x * *b++;
    sums[2] += *x * *c++;
    sums[3] += *x * *d++;
  }
}

static inline void apply_filter_block(const Runs *runs, const float *x, const float *const *filters,
                                      const float *bias, int32_t count, float *y) {
  float sums[FILTER_BLOCK] = {0};
  for (int32_t row = 0; row < runs->rows; row++) {
    for (int32_t column = 0; column < runs->columns; column++) {
      const float *from = x + run_index(runs, row, column);
      add_run(from, filters, run_term(runs, row, column), runs->length, sums);
    }
  }
  for (int32_t i = 0; i < count; i++) y[i] = bias ? sums[i] + bias[i] : sums[i];
}

static inline void conv_f32(const Window *window, const Band *band, const float *x,
                            const float *weights, const float *bias, float *y) {
  for_each_filter_block(apply_filter_block, window, band, x, weights, bias, y);
}

#endif
