/* Integer convolution with 64-bit sums. The weights are packed as [filter, row, column, channel],
 * in one block each. A matrix product is a 1x1 convolution. */
#include "embedded/packed_rows.h"
#include "embedded/steps.h"
#include "embedded/window.h"

typedef struct SteppedLayer {
  Window window;
  Packing packing;
  Steps x, y;
} SteppedLayer;

/* Each filter's words. `sum * multiplier >> shift` and the bias have FRACTION_BITS after the point.
 * The last word has the shift in its lowest byte, and above that the weights' zero point. */
enum { STEPPED_BIAS, STEPPED_MULTIPLIER, STEPPED_SHIFT, STEPPED_WORDS };
enum { FRACTION_BITS = 8 };

/* Copies one group's window, less the zero point, and returns the sum of what it wrote. */
static int64_t gather_steps(const SteppedLayer *layer, const Place *place, const void *x,
                            int32_t first, int32_t *patch) {
  const Window *window = &layer->window;
  int64_t sum = 0;
  for (int32_t row = 0; row < window->rows.kernel; row++) {
    for (int32_t column = 0; column < window->columns.kernel; column++) {
      const int inside = is_inside(place, row, column);
      const int32_t tap = first + tap_index(window, place, row, column);
      for (int32_t i = 0; i < window->channels; i++) {
        *patch = inside ? read_steps(&layer->x, x, tap + i) : 0;
        sum += *patch++;
      }
    }
  }
  return sum;
}

/* The sum of products with the codes as they are stored. */
static int64_t dot_stored(const Packing *packing, const void *row, const int32_t *patch) {
  const int32_t depth = packing->depth;
  int64_t sum = 0;
  if (packing->bits == 4) {
    const uint8_t *pair = row;
    for (int32_t k = 1; k < depth; k += 2, pair++) {
      sum += patch[k - 1] * (*pair & 15) + patch[k] * (*pair >> 4);
    }
    if (depth % 2) sum += patch[depth - 1] * (*pair & 15);
  } else if (packing->bits == 8) {
    for (int32_t k = 0; k < depth; k++) sum += (int64_t)patch[k] * ((const int8_t *)row)[k];
  } else {
    for (int32_t k = 0; k < depth; k++) sum += (int64_t)patch[k] * ((const int16_t *)row)[k];
  }
  return sum;
}

static void conv_steps(const SteppedLayer *layer, const Band *band, const void *x,
                       const void *codes, const int32_t *filters, void *y, int32_t *patch) {
  const Window *window = &layer->window;
  const Packing *packing = &layer->packing;
  int32_t written = 0;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++) {
    const Place place = place_of(window, band, pixel);
    for (int32_t group = 0, filter = 0; group < window->groups; group++) {
      const int64_t patch_sum = gather_steps(layer, &place, x, group * window->channels, patch);
      for (int32_t i = 0; i < window->filters; i++, filter++) {
        const int32_t *words = filters + filter * STEPPED_WORDS;
        const int64_t sum = dot_stored(packing, row_codes(packing, codes, filter), patch) -
                            patch_sum * (words[STEPPED_SHIFT] >> 8);
        const int64_t fine = sum * words[STEPPED_MULTIPLIER] >> (words[STEPPED_SHIFT] & 0xFF);
        write_steps(&layer->y, y, written++,
                    shifted_steps(fine + words[STEPPED_BIAS], FRACTION_BITS));
      }
    }
  }
}
