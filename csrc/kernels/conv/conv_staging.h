/* Copies what some outputs of a convolution read, padding included, with the channels last. */
#ifndef MSD_KERNELS_CONV_STAGING_H
#define MSD_KERNELS_CONV_STAGING_H

#include "kernels/common/epilogue.h"
#include "kernels/common/transpose.h"
#include "kernels/conv/conv_window.h"

/* Staging writes whole vectors, and so up to this many floats beyond its copy. */
#define STAGING_SLACK 16

typedef struct Extent {
  int64_t images, rows, columns;
} Extent;

/* A block of output pixels. */
typedef struct Block {
  Extent first, size;
} Block;

MSD_INLINE int64_t staged_floats(const Window *window, int64_t channels, Extent size) {
  return size.images * footprint(&window->rows, size.rows) *
         footprint(&window->columns, size.columns) * channels;
}

/* Runs are mostly too short to pay for a call of memset or memcpy. */
MSD_INLINE void stage_zeros(float *to, int64_t count) {
  for (; count > 0; count -= LANES, to += LANES) {
    vf_store(to, vf_zero());
    OPAQUE(to);
  }
}

MSD_INLINE void stage_floats(float *to, const float *from, int64_t count) {
  for (; count > LANES; count -= LANES, to += LANES, from += LANES) {
    vf_store(to, vf_load(from));
    OPAQUE(to);
  }
  vf_store(to, load_lanes(from, (int)count));
}

MSD_INLINE void stage_pixels(const Images *x, const float *from, float *to, int64_t count,
                             int64_t channels) {
  const int64_t column_stride = x->column_stride, channel_stride = x->channel_stride;
  const bool has_adjacent_channels = channel_stride == 1 || channels == 1;
  if (has_adjacent_channels && column_stride == channels) {
    stage_floats(to, from, count * channels);
  } else if (has_adjacent_channels && channels >= 4) {
    for (int64_t at = 0; at < count; at++) {
      stage_floats(to + at * channels, from + at * column_stride, channels);
    }
  } else if (column_stride == 1 && channels == 3) {
    /* Colour planes: with constant strides the compiler interleaves whole vectors. */
    float *restrict pixels = to;
    for (int64_t at = 0; at < count; at++) {
      for (int c = 0; c < 3; c++) pixels[at * 3 + c] = from[c * channel_stride + at];
    }
  } else if (column_stride == 1 && channels >= 4 && count >= 4) {
    transpose_matrix((char *)to, channels * sizeof(float), (const char *)from,
                     channel_stride * sizeof(float), count, channels);
  } else {
    for (int64_t c = 0; c < channels; c++) {
      for (int64_t at = 0; at < count; at++) {
        to[at * channels + c] = from[c * channel_stride + at * column_stride];
      }
    }
  }
}

/* Copies what a block reads, with `pitch` floats between rows, and describes the copy. */
static inline Images stage_inputs(const Window *original, int64_t channels, const Block *block,
                                  float *to, int64_t pitch) {
  const Extent first = block->first, size = block->size;
  const Window window = *original; /* stores cannot alias a copy */
  const int64_t height = footprint(&window.rows, size.rows);
  const int64_t width = footprint(&window.columns, size.columns);
  const int64_t top = first_input(&window.rows, first.rows);
  const int64_t left = first_input(&window.columns, first.columns);
  const int64_t begin = max_i64(0, -left), end = min_i64(width, window.columns.inputs - left);
  const Images staged = {to, height * pitch, 1, pitch, channels};
  for (int64_t image = 0; image < size.images; image++) {
    for (int64_t row = top; row < top + height; row++, to += pitch) {
      if (row < 0 || row >= window.rows.inputs || end <= begin) {
        stage_zeros(to, width * channels);
        continue;
      }
      const float *from = pixel_at(&window.x, first.images + image, row, left + begin);
      stage_zeros(to, begin * channels);
      stage_pixels(&window.x, from, to + begin * channels, end - begin, channels);
      stage_zeros(to + end * channels, (width - end) * channels);
    }
  }
  return staged;
}

#endif
