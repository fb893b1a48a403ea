/* Turns the sums of a strip, which is some pixels of a band by a tile of filters, into results. */
#ifndef MSD_KERNELS_INTEGER_STRIP_H
#define MSD_KERNELS_INTEGER_STRIP_H

#include "kernels/quantized/integer_band.h"

#define STRIP_PIXELS 64

typedef vu PixelSums[INTEGER_TILE_VECTORS];

/* What all the strips of a band share for one tile of filters. */
typedef struct FilterTile {
  int64_t first, count;
  int vectors;
  Rescaler rescalers[INTEGER_TILE_VECTORS];
  vu weight_zeros[INTEGER_TILE_VECTORS];
} FilterTile;

static inline void prepare_filters(const IntegerConv *conv, int64_t group, int64_t tile,
                                   FilterTile *filters) {
  const MsdCall *call = conv->call;
  const MsdTensor *weight_zero = optional_input(call, INTEGER_WEIGHT_ZERO);
  const uint32_t staged_zero = (uint32_t)(conv->zero - (conv->bytes ? STAGED_FLIP : 0));
  filters->first = tile * INTEGER_TILE_FILTERS;
  filters->count =
      min_i64(INTEGER_TILE_FILTERS, call->outputs[0].shape[AXIS_CHANNEL] - filters->first);
  filters->vectors = (int)ceil_div(filters->count, LANES);
  for (int v = 0; v < filters->vectors; v++) {
    const int64_t first = filters->first + v * LANES;
    filters->rescalers[v] = make_rescaler(call, group, first);
    const int lanes = filters->rescalers[v].count;
    const vu sums = (vu)load_per_filter(&call->inputs[INTEGER_WEIGHT_SUMS], group, first, lanes);
    filters->rescalers[v].offset -= sums * staged_zero;
    if (weight_zero)
      filters->weight_zeros[v] = signed_weight_zeros(weight_zero, group, first, lanes);
  }
}

/* Stores whole tiles of bytes, four vectors at a time. Gives the first pixel that it leaves. */
MSD_INLINE int store_packed_pixels(const FilterTile *filters, PixelSums *sums, int pixels,
                                   uint8_t *to, int64_t stride) {
  enum { VECTORS = INTEGER_TILE_VECTORS, TOGETHER = 4 / VECTORS };
  Rescaler rescalers[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) rescalers[v] = filters->rescalers[v];
  int pixel = 0;
  for (; pixel + TOGETHER <= pixels; pixel += TOGETHER) {
    vf steps[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      steps[i] = scaled_sums(&rescalers[i % VECTORS], sums[pixel + i / VECTORS][i % VECTORS]);
    }
    const vb bytes = quantize_four(&rescalers[0].bounds, steps);
    UNROLLED for (int i = 0; i < TOGETHER; i++, to += stride) {
      memcpy(to, (const uint8_t *)&bytes + i * INTEGER_TILE_FILTERS, INTEGER_TILE_FILTERS);
    }
  }
  return pixel;
}

/* Stores whole tiles of floats, a pixel after another so that each line is written at once. */
MSD_INLINE int store_float_pixels(const FilterTile *filters, PixelSums *sums, int pixels,
                                  uint8_t *to, int64_t stride) {
  Rescaler rescalers[INTEGER_TILE_VECTORS];
  UNROLLED for (int v = 0; v < INTEGER_TILE_VECTORS; v++) {
    rescalers[v] = filters->rescalers[v];
    rescalers[v].kind = RESULT_FLOATS;
    rescalers[v].count = LANES;
  }
  for (int pixel = 0; pixel < pixels; pixel++, to += stride) {
    UNROLLED for (int v = 0; v < INTEGER_TILE_VECTORS; v++) {
      store_results(&rescalers[v], sums[pixel][v], to + v * VECTOR_BYTES);
    }
  }
  return pixels;
}

/* Stores the results of `pixels` pixels of a band, from `first` on. */
static __attribute__((noinline)) void finish_strip(const IntegerConv *conv, const Band *band,
                                                   const FilterTile *filters, int64_t first,
                                                   int pixels, PixelSums *sums) {
  const MsdTensor *y = &conv->call->outputs[0];
  const int64_t width = item_size(y), stride = y->strides[AXIS_COLUMN] * width;
  uint8_t *to = band->y + first * stride + filters->first * width;
  if (optional_input(conv->call, INTEGER_WEIGHT_ZERO)) {
    for (int v = 0; v < filters->vectors; v++) {
      for (int pixel = 0; pixel < pixels; pixel++) {
        sums[pixel][v] -= filters->weight_zeros[v] * band->term_sums[first + pixel];
      }
    }
  }
  int done = 0;
  if (filters->count == INTEGER_TILE_FILTERS) {
    const ResultKind kind = filters->rescalers[0].kind;
    if (kind == RESULT_BYTES) done = store_packed_pixels(filters, sums, pixels, to, stride);
    if (kind == RESULT_FLOATS) done = store_float_pixels(filters, sums, pixels, to, stride);
  }
  for (int v = 0; v < filters->vectors && done < pixels; v++) {
    const Rescaler rescaler = filters->rescalers[v];
    for (int pixel = done; pixel < pixels; pixel++) {
      store_results(&rescaler, sums[pixel][v], to + pixel * stride + v * LANES * width);
    }
  }
}

#endif
