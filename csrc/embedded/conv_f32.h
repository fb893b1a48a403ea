/* float32 convolution. The weights are [row, column, channel, filter]; `bias` may be NULL. */
#ifndef MSD_EMBEDDED_CONV_F32_H
#define MSD_EMBEDDED_CONV_F32_H

#include <stddef.h>

#include "embedded/runs.h"

/* One pixel's work for one group. Its filters lie `step` apart from one term to the next. */
typedef struct FilterGroup {
  Runs runs;
  const float *x, *weights, *bias;
  float *y;
  int32_t filters, step;
} FilterGroup;

/* The results of `count` filters, 1 or 4, which share each load of x. */
static inline void apply_filter_block(const int count, const FilterGroup *group, int32_t first) {
  const Runs *runs = &group->runs;
  const int32_t step = group->step;
  float sums[4] = {0, 0, 0, 0};
  for (int32_t row = 0; row < runs->rows; row++) {
    for (int32_t column = 0; column < runs->columns; column++) {
      const float *x = group->x + run_index(runs, row, column), *const end = x + runs->length;
      const float *w = group->weights + run_term(runs, row, column) * step + first;
      for (; x != end; x++, w += step) {
        sums[0] += *x * w[0];
        if (count == 1) continue;
        sums[1] += *x * w[1];
        sums[2] += *x * w[2];
        sums[3] += *x * w[3];
      }
    }
  }
  const float *bias = group->bias;
  for (int i = 0; i < count; i++) group->y[first + i] = bias ? sums[i] + bias[first + i] : sums[i];
}

static inline void apply_float_filters(const FilterGroup *group) {
  int32_t first = 0;
  for (; first + 4 <= group->filters; first += 4) apply_filter_block(4, group, first);
  for (; first < group->filters; first++) apply_filter_block(1, group, first);
}

static inline void for_each_filter_group(void (*apply)(const FilterGroup *), const Window *window,
                                         const Band *band, const float *x, const float *weights,
                                         const float *bias, float *y) {
  FilterGroup group;
  group.filters = window->filters;
  group.step = window->groups * window->filters;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
    group.runs = runs_at(window, &place);
    for (int32_t at = 0; at < window->groups; at++, y += group.filters) {
      group.x = x + at * window->channels;
      group.weights = weights + at * group.filters;
      group.bias = bias ? bias + at * group.filters : NULL;
      group.y = y;
      apply(&group);
    }
  }
}

static inline void conv_f32(const Window *window, const Band *band, const float *x,
                            const float *weights, const float *bias, float *y) {
  for_each_filter_group(apply_float_filters, window, band, x, weights, bias, y);
}

#endif
