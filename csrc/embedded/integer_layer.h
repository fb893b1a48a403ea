/* The description of an 8-bit convolution. A matrix product is a 1x1 convolution. */
#ifndef MSD_EMBEDDED_INTEGER_LAYER_H
#define MSD_EMBEDDED_INTEGER_LAYER_H

#include "embedded/rescale.h"
#include "embedded/window.h"

typedef struct IntegerLayer {
  Window window;
  int32_t x_flip;
  int32_t is_pointwise;      /* whether each output pixel reads just the input pixel of its index */
  int32_t weights_have_zero; /* whether any filter's zero point is not 0 */
  int32_t keeps_sums;        /* whether y is the int32 sums, and not bytes in `y_range` */
  Range y_range;
} IntegerLayer;

/* The input's zero point, once that input has been made int8. */
static inline int32_t signed_zero(const IntegerLayer *layer, const void *x_zero) {
  return (*(const uint8_t *)x_zero ^ layer->x_flip) - 128;
}

/* The index of the input pixel that a pixel of a pointwise layer reads. */
static inline int32_t pointwise_index(const Window *window, const Band *band, int32_t pixel) {
  const int32_t skipped = (band->first - band->x_row) * window->columns.in;
  return (skipped + pixel) * window->groups * window->channels;
}

#endif
