/* Packs a matrix of any strides into the panels that the register tile reads. */
#ifndef MSD_KERNELS_GEMM_PACK_H
#define MSD_KERNELS_GEMM_PACK_H

#include "kernels/linalg/gemm_tile.h"
#include "simd/transpose.h"

/* The right operand of a product. Plain, its element (k, n) is at k * depth_stride +
 * n * column_stride. Packed, it is at n / PANEL * panel_stride + k * PANEL + n % PANEL. */
typedef struct RightMatrix {
  const float *data;
  bool packed;
  int64_t panel_stride;
  int64_t depth_stride, column_stride;
} RightMatrix;

MSD_INLINE RightMatrix packed_matrix(const float *panels, int64_t depth) {
  return (RightMatrix){panels, true, depth * PANEL, PANEL, 1};
}

MSD_INLINE RightMatrix plain_matrix(const float *data, int64_t depth_stride,
                                    int64_t column_stride) {
  return (RightMatrix){data, false, PANEL * column_stride, depth_stride, column_stride};
}

/* The part of `matrix` from row `k` and from `column`, a multiple of PANEL, on. */
MSD_INLINE RightMatrix matrix_from(RightMatrix matrix, int64_t k, int64_t column) {
  matrix.data +=
      (int64_t)((uint64_t)column / PANEL) * matrix.panel_stride + k * matrix.depth_stride;
  return matrix;
}

MSD_INLINE int64_t packed_floats(int64_t depth, int64_t columns) {
  return depth * round_up(columns, PANEL);
}

/* Packs a plain matrix into `panels`, which has room for packed_floats(depth, columns). */
SHARED RightMatrix pack_matrix(float *panels, const RightMatrix *matrix, int64_t depth,
                               int64_t columns) SHARED_AS(pack_matrix);

#ifdef DEFINES_SHARED_FUNCTIONS

/* Each of these fills LANES columns of a panel from `count` (1 to LANES) columns of a matrix. */

MSD_INLINE void pack_from_rows(float *to, const float *from, int64_t depth_stride, int64_t depth,
                               int count) {
  for (int64_t k = 0; k < depth; k++) {
    vf_store(to + k * PANEL, load_lanes(from + k * depth_stride, count));
  }
}

static inline void pack_from_columns(float *to, const float *from, int64_t column_stride,
                                     int64_t depth, int count) {
  for (int64_t k = 0; k < depth; k += LANES) {
    const int run = (int)min_i64(LANES, depth - k);
    vf square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
      square[i] = i < count ? load_lanes(from + i * column_stride + k, run) : vf_zero();
    }
    vf_transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) {
      if (i < run) vf_store(to + (k + i) * PANEL, square[i]);
    }
  }
}

static inline void pack_from_elements(float *to, const float *from, const RightMatrix *matrix,
                                      int64_t depth, int count) {
  for (int64_t k = 0; k < depth; k++, to += PANEL, from += matrix->depth_stride) {
    vf_store(to, vf_zero());
    for (int i = 0; i < count; i++) to[i] = from[i * matrix->column_stride];
  }
}

SHARED RightMatrix pack_matrix(float *panels, const RightMatrix *matrix, int64_t depth,
                               int64_t columns) {
  /* A few rows at a time, so that a row-major matrix is read along its rows. */
  const int64_t band = matrix->column_stride == 1 ? 16 : depth;
  for (int64_t k = 0; k < depth; k += band) {
    const int64_t rows = min_i64(band, depth - k);
    for (int64_t column = 0; column < round_up(columns, PANEL); column += LANES) {
      float *to = panels + (column / PANEL * depth + k) * PANEL + column % PANEL;
      const float *from = matrix->data + k * matrix->depth_stride + column * matrix->column_stride;
      const int count = (int)min_i64(LANES, columns - column);
      if (count <= 0) {
        for (int64_t row = 0; row < rows; row++) vf_store(to + row * PANEL, vf_zero());
      } else if (matrix->column_stride == 1) {
        pack_from_rows(to, from, matrix->depth_stride, rows, count);
      } else if (matrix->depth_stride == 1) {
        pack_from_columns(to, from, matrix->column_stride, rows, count);
      } else {
        pack_from_elements(to, from, matrix, rows, count);
      }
    }
  }
  return packed_matrix(panels, depth);
}

#endif
#endif
