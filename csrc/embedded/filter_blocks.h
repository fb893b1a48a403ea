/* The walk of a float32 convolution over its pixels and its filters. */
#ifndef MSD_EMBEDDED_FILTER_BLOCKS_H
#define MSD_EMBEDDED_FILTER_BLOCKS_H

#include <stddef.h>

#include "embedded/runs.h"

/* So many filters share each load of x. */
enum { FILTER_BLOCK = 4 };

/* Writes one pixel's results for `count` filters. The block's other filters repeat the first. */
typedef void FilterBlock(const Runs *runs, const float *x, const float *const *filters,
                         const float *bias, int32_t count, float *y);

static inline void for_each_filter_block(FilterBlock *apply, const Window *window, const Band *band,
                                         const float *x, const float *weights, const float *bias,
                                         float *y) {
  const int32_t terms = window->rows.kernel * window->columns.kernel * window->channels;
  const int32_t filters = window->filters, groups = window->groups;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++, y += groups * filters) {
    const Place place = place_of(window, band, pixel);
    const Runs runs = runs_at(window, &place);
    for (int32_t group = 0; group < groups; group++) {
      const float *from = x + group * window->channels;
      const int32_t end = (group + 1) * filters;
      for (int32_t i = group * filters; i < end; i += FILTER_BLOCK) {
        const int32_t count = end - i < FILTER_BLOCK ? end - i : FILTER_BLOCK;
        const float *first = weights + i * terms;
        const float *const block[FILTER_BLOCK] = {first, count > 1 ? first + terms : first,
                                                  count > 2 ? first + 2 * terms : first,
                                                  count > 3 ? first + 3 * terms : first};
        apply(&runs, from, block, bias ? bias + i : NULL, count, y + i);
      }
    }
  }
}

#endif
