/* The geometry of a convolution or a pool over dense [image, row, column, channel] tensors. */
#ifndef MSD_EMBEDDED_WINDOW_H
#define MSD_EMBEDDED_WINDOW_H

#include <stdint.h>

typedef struct Axis {
  int32_t in, out, kernel, stride, dilation, pad;
} Axis;

typedef struct Window {
  int32_t images, groups;
  int32_t channels, filters; /* in one group */
  Axis rows, columns;
} Window;

/* Taps `first` to `end` of a window lie on the input, tap t at `origin + t * dilation`. */
typedef struct Taps {
  int32_t origin, first, end;
} Taps;

static inline Taps taps_at(const Axis *axis, int32_t index) {
  Taps taps;
  taps.origin = index * axis->stride - axis->pad;
  taps.first = 0;
  taps.end = axis->kernel;
  while (taps.first < taps.end && taps.origin + taps.first * axis->dilation < 0) taps.first++;
  while (taps.end > taps.first && taps.origin + (taps.end - 1) * axis->dilation >= axis->in) {
    taps.end--;
  }
  return taps;
}

/* The rows that one call makes, counted through all the images. y points at the first of them, and
 * x at row `x_row` of the input. */
typedef struct Band {
  int32_t first, count, x_row;
} Band;

/* One output pixel, and where its window lies. */
typedef struct Place {
  int32_t top; /* the row of x under its first tap */
  Taps rows, columns;
} Place;

static inline int32_t pixels_in(const Window *window, const Band *band) {
  return band->count * window->columns.out;
}

static inline Place place_of(const Window *window, const Band *band, int32_t pixel) {
  const int32_t line = band->first + pixel / window->columns.out;
  Place place;
  place.rows = taps_at(&window->rows, line % window->rows.out);
  place.columns = taps_at(&window->columns, pixel % window->columns.out);
  place.top = line / window->rows.out * window->rows.in + place.rows.origin - band->x_row;
  return place;
}

static inline int is_inside(const Place *place, int32_t row, int32_t column) {
  return row >= place->rows.first && row < place->rows.end && column >= place->columns.first &&
         column < place->columns.end;
}

/* The index of the first element under a tap. */
static inline int32_t tap_index(const Window *window, const Place *place, int32_t row,
                                int32_t column) {
  const int32_t line = place->top + row * window->rows.dilation;
  const int32_t pixel =
      line * window->columns.in + place->columns.origin + column * window->columns.dilation;
  return pixel * window->groups * window->channels;
}

#endif
