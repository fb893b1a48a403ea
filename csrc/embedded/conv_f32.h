/* float32 convolution. The weights are [filter, row, column, channel]; `bias` may be NULL. */
#include "embedded/window.h"

/* So many filters share each load of x. */
enum { FILTER_BLOCK = 4 };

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

/* Writes one pixel's sums for `count` filters, which are at most a block. */
static void apply_filter_block(const Window *window, const Place *place, const float *x,
                               const float *weights, int32_t count, float *y) {
  const int32_t channels = window->channels, first = place->columns.first;
  const int32_t terms = window->rows.kernel * window->columns.kernel * channels;
  const int32_t columns = place->columns.end - first;
  /* The taps of a row are one run of memory, unless there are gaps between them. */
  const int32_t joined = window->groups == 1 && window->columns.dilation == 1 ? columns : 1;
  const float *filters[FILTER_BLOCK];
  float sums[FILTER_BLOCK] = {0};
  for (int32_t i = 0; i < FILTER_BLOCK; i++) filters[i] = weights + (i < count ? i * terms : 0);
  for (int32_t row = place->rows.first; row < place->rows.end; row++) {
    for (int32_t column = first; column < first + columns; column += joined) {
      const int32_t term = (row * window->columns.kernel + column) * channels;
      add_run(x + tap_index(window, place, row, column), filters, term, joined * channels, sums);
    }
  }
  for (int32_t i = 0; i < count; i++) y[i] = sums[i];
}

static void conv_f32(const Window *window, const float *x, const float *weights, const float *bias,
                     float *y) {
  const int32_t terms = window->rows.kernel * window->columns.kernel * window->channels;
  const int32_t filters = window->filters, all_filters = window->groups * filters;
  for (int32_t pixel = 0; pixel < output_pixels(window); pixel++, y += all_filters) {
    const Place place = place_of(window, pixel);
    for (int32_t group = 0; group < window->groups; group++) {
      for (int32_t i = 0; i < filters; i += FILTER_BLOCK) {
        const int32_t filter = group * filters + i;
        const int32_t count = filters - i < FILTER_BLOCK ? filters - i : FILTER_BLOCK;
        apply_filter_block(window, &place, x + group * window->channels, weights + filter * terms,
                           count, y + filter);
      }
    }
    for (int32_t i = 0; bias && i < all_filters; i++) y[i] += bias[i];
  }
}
