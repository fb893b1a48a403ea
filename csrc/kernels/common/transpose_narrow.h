/* Transposes matrices of elements of one or two bytes, and those of a few channels. */
#ifndef MSD_KERNELS_TRANSPOSE_NARROW_H
#define MSD_KERNELS_TRANSPOSE_NARROW_H

#include <stdbool.h>

#include "kernels/common/common.h"

/* `rows` runs of `columns` elements are written, from `columns` runs of `rows`. Steps count bytes.
 * `width`, the size of an element, is a constant wherever it is passed. */
typedef struct Transposition {
  int64_t rows, columns;
  int64_t to_step, from_step;
} Transposition;

/* Every ISA can interleave vectors of this size in one instruction. */
#define ZIPPED_BYTES 16
/* The columns whose cache lines stay from one band of rows to the next. */
#define ZIPPED_SLAB 128

typedef uint8_t Zipped __attribute__((vector_size(ZIPPED_BYTES), aligned(1), may_alias));

#define ZIP_BYTES(at) at, at + 16, at + 1, at + 17, at + 2, at + 18, at + 3, at + 19
#define ZIP_PAIRS(at) at, at + 1, at + 16, at + 17, at + 2, at + 3, at + 18, at + 19
#if defined(__clang__)
#define ZIP(a, b, picks, at) __builtin_shufflevector(a, b, picks(at), picks(at + 4))
#else
#define ZIP(a, b, picks, at) __builtin_shuffle(a, b, (Zipped){picks(at), picks(at + 4)})
#endif

/* Transposes the square whose runs fill a vector. Only `read` runs are read and `written` are
 * written, but each of those in full. Interleaving the halves log2(side) times does it. */
MSD_INLINE void transpose_square(char *to, const char *from, Transposition t, int64_t read,
                                 int64_t written, int64_t width) {
  const int side = (int)(ZIPPED_BYTES / width), rounds = width == 1 ? 4 : 3;
  Zipped runs[ZIPPED_BYTES], zipped[ZIPPED_BYTES];
  UNROLLED for (int i = 0; i < side; i++) {
    runs[i] = *(const Zipped *)from;
    if (i + 1 < read) from += t.from_step;
    OPAQUE(from);
  }
  UNROLLED for (int round = 0; round < rounds; round++) {
    UNROLLED for (int i = 0; i < side / 2; i++) {
      const Zipped a = runs[i], b = runs[i + side / 2];
      zipped[2 * i] = width == 1 ? ZIP(a, b, ZIP_BYTES, 0) : ZIP(a, b, ZIP_PAIRS, 0);
      zipped[2 * i + 1] = width == 1 ? ZIP(a, b, ZIP_BYTES, 8) : ZIP(a, b, ZIP_PAIRS, 8);
    }
    UNROLLED for (int i = 0; i < side; i++) runs[i] = zipped[i];
  }
  UNROLLED for (int i = 0; i < side; i++, to += t.to_step) {
    OPAQUE(to);
    if (i < written) *(Zipped *)to = runs[i];
  }
}

typedef uint16_t Halfword __attribute__((aligned(1), may_alias));
typedef uint32_t Word __attribute__((aligned(1), may_alias));

/* to[i] = from[j]. Unlike memcpy, this lets the compiler vectorise the loop around it. */
MSD_INLINE void move_element(char *to, int64_t i, const char *from, int64_t j, int64_t width) {
  if (width == 1) to[i] = from[j];
  if (width == 2) ((Halfword *)to)[i] = ((const Halfword *)from)[j];
  if (width == 4) ((Word *)to)[i] = ((const Word *)from)[j];
}

/* Planes into dense pixels. With a constant number of channels, the compiler uses shuffles. */
MSD_INLINE void interleave(char *restrict to, const char *restrict from, int64_t plane_step,
                           int64_t pixels, int64_t channels, int64_t width) {
  for (int64_t pixel = 0; pixel < pixels; pixel++) {
    for (int64_t channel = 0; channel < channels; channel++) {
      move_element(to, pixel * channels + channel, from + channel * plane_step, pixel, width);
    }
  }
}

/* The reverse. */
MSD_INLINE void deinterleave(char *restrict to, const char *restrict from, int64_t plane_step,
                             int64_t pixels, int64_t channels, int64_t width) {
  for (int64_t pixel = 0; pixel < pixels; pixel++) {
    for (int64_t channel = 0; channel < channels; channel++) {
      move_element(to + channel * plane_step, pixel, from, pixel * channels + channel, width);
    }
  }
}

/* Does it if one side is dense pixels of so many channels, and says whether it was. */
MSD_INLINE bool transpose_channels(char *to, const char *from, Transposition t, int channels,
                                   int64_t width) {
  if (t.columns == channels && t.to_step == channels * width) {
    interleave(to, from, t.from_step, t.rows, channels, width);
    return true;
  }
  if (t.rows == channels && t.from_step == channels * width) {
    deinterleave(to, from, t.to_step, t.columns, channels, width);
    return true;
  }
  return false;
}

/* The last square of a row or a column overlaps the one before it. */
MSD_INLINE void transpose_squares(char *to, const char *from, Transposition t, int64_t width) {
  const int64_t side = ZIPPED_BYTES / width;
  for (int64_t left = 0; left < t.columns; left += ZIPPED_SLAB) {
    const int64_t right = min_i64(left + ZIPPED_SLAB, t.columns);
    for (int64_t top = 0; top < t.rows; top += side) {
      const int64_t row = min_i64(top, t.rows - side);
      for (int64_t next = left; next < right; next += side) {
        const int64_t column = min_i64(next, t.columns - side);
        transpose_square(to + row * t.to_step + column * width,
                         from + column * t.from_step + row * width, t, side, side, width);
      }
    }
  }
}

/* Dense pixels with fewer channels than a square has. The vector of one runs on into the next, so
 * the last few are moved one element at a time. */
MSD_INLINE void transpose_short_pixels(char *to, const char *from, Transposition t,
                                       bool writes_pixels, int64_t width) {
  const int64_t side = ZIPPED_BYTES / width;
  const int64_t pixels = writes_pixels ? t.rows : t.columns;
  const int64_t channels = writes_pixels ? t.columns : t.rows;
  const int64_t to_pixel = writes_pixels ? t.to_step : width;
  const int64_t from_pixel = writes_pixels ? width : t.from_step;
  const int64_t last = pixels - parts_of(side, channels) + 1 - side;
  int64_t done = 0;
  while (last >= 0 && done < last + side) {
    done = min_i64(done, last);
    transpose_square(to + done * to_pixel, from + done * from_pixel, t, t.columns, t.rows, width);
    done += side;
  }
  to += done * to_pixel, from += done * from_pixel;
  if (writes_pixels) {
    interleave(to, from, t.from_step, pixels - done, channels, width);
  } else {
    deinterleave(to, from, t.to_step, pixels - done, channels, width);
  }
}

/* For a `width` of 1 or 2. Says whether it could: short runs must be dense. */
MSD_INLINE bool transpose_narrow(char *to, const char *from, Transposition t, int64_t width) {
  const int64_t side = ZIPPED_BYTES / width;
  if (t.rows >= side && t.columns >= side) {
    transpose_squares(to, from, t, width);
    return true;
  }
  if (t.rows == 0 || t.columns == 0) return true;
  if (transpose_channels(to, from, t, 2, width) || transpose_channels(to, from, t, 3, width) ||
      transpose_channels(to, from, t, 4, width)) {
    return true;
  }
  const bool writes_pixels = t.columns < side && t.to_step == t.columns * width;
  if (!writes_pixels && (t.rows >= side || t.from_step != t.rows * width)) return false;
  transpose_short_pixels(to, from, t, writes_pixels, width);
  return true;
}

#endif
