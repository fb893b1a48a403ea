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

#endif
