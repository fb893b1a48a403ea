/* Makes staged activations narrow, so that x86 without VNNI can multiply them as bytes, exactly.
 *
 * Its byte product saturates unless the weights or the activations are small. Where weights fill
 * their range, activations mostly do not: a few outliers set their scale. So they are clamped to
 * a window round their zero point, and what that cuts off is added afterwards, in words. */
#ifndef MSD_KERNELS_INTEGER_OUTLIERS_H
#define MSD_KERNELS_INTEGER_OUTLIERS_H

#include "kernels/quantized/integer_tile.h"

/* What was cut off from a quad of one pixel's terms. */
typedef struct Outliers {
  int16_t excess[4];
  int32_t quad;
} Outliers;

/* The values from `start` on that stay as they are. */
typedef struct ByteWindow {
  int start, width;
  int narrow_quads; /* as `factors_for` takes it: 0 where no window will do */
} ByteWindow;

/* The narrowest window that has few enough outliers to be quicker than the next. At one in 20
 * terms, their list still takes less room than the terms do. */
static inline ByteWindow choose_byte_window(const uint8_t *terms, int32_t count, uint8_t zero) {
  for (int narrow_quads = 2; narrow_quads; narrow_quads--) {
    const int width = 128 / narrow_quads;
    const uint8_t start = (uint8_t)min_i64(256 - width, max_i64(0, zero - width / 2));
    int32_t outliers = 0;
    for (int32_t i = 0; i < count; i++) outliers += (uint8_t)(terms[i] - start) >= (uint8_t)width;
    if (outliers <= count / (narrow_quads == 2 ? 64 : 20)) {
      return (ByteWindow){start, width, narrow_quads};
    }
  }
  return (ByteWindow){0};
}

/* Counts a pixel's terms, a multiple of 8, from the window's start, and clamps them to it. Lists
 * the outliers from `next` on, and gives the end of the list. */
static inline Outliers *clamp_to_window(ByteWindow window, uint8_t *terms, int64_t count,
                                        Outliers *next) {
  typedef uint8_t Eight __attribute__((vector_size(8), aligned(1), may_alias));
  const uint64_t beyond = (uint8_t)-window.width * UINT64_C(0x0101010101010101);
  for (int64_t first = 0; first < count; first += 8) {
    const Eight shifted = *(Eight *)(terms + first) - (uint8_t)window.start;
    if (__builtin_expect(!((uint64_t)shifted & beyond), 1)) {
      *(Eight *)(terms + first) = shifted;
      continue;
    }
    for (int64_t at = first; at < first + 8; at += 4) {
      Outliers found = {.quad = (int32_t)(at / 4)};
      int any = 0;
      for (int i = 0; i < 4; i++) {
        const int term = terms[at + i] - window.start;
        terms[at + i] = (uint8_t)min_i64(window.width - 1, max_i64(0, term));
        any |= found.excess[i] = (int16_t)(term - terms[at + i]);
      }
      if (any) *next++ = found;
    }
  }
  return next;
}

/* Adds the products of one pixel's outliers to its sums. */
MSD_INLINE void add_outliers(const Outliers *outliers, const Outliers *end, int vectors,
                             const Panels *panels, vu *sums) {
  const TileShape shape = {1, vectors, WORDS_BY_BYTES};
  TileSums excess = {{{0}}};
  for (; outliers < end; outliers++) {
    const uint8_t *words = (const uint8_t *)outliers->excess;
    add_quad(shape, excess, &words, 0, panels->first + outliers->quad * QUAD_BYTES, panels->bytes);
  }
  UNROLLED for (int v = 0; v < vectors; v++) sums[v] += excess[0][v];
}

#endif
