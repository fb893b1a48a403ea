/* Products with so few rows or columns that each weight is read once. */
#ifndef MSD_KERNELS_GEMM_THIN_H
#define MSD_KERNELS_GEMM_THIN_H

#include "kernels/linalg/gemm_product_interface.h"

/* One row is quick enough that fetching ahead slows it, unless the weights are far from cached. */
#define STREAMED_ROW_FLOATS (6 * CACHED_FLOATS)

/* The dot products of `x` with up to four runs that lie `stride` apart. */
MSD_INLINE void dot_with_four(const float *x, const float *runs, int64_t stride, int64_t count,
                              int64_t depth, float *out, int64_t out_stride) {
  const float *run[4];
  vf sums[4];
  UNROLLED for (int i = 0; i < 4; i++) {
    run[i] = runs + min_i64(i, count - 1) * stride;
    sums[i] = vf_zero();
  }
  int64_t k = 0;
  for (; k + LANES <= depth; k += LANES) {
    const vf part = vf_load(x + k);
    UNROLLED for (int i = 0; i < 4; i++) sums[i] = vf_fma(part, vf_load(run[i] + k), sums[i]);
  }
  if (k < depth) {
    const int rest = (int)(depth - k);
    const vf part = vf_load_partial(x + k, rest);
    UNROLLED for (int i = 0; i < 4; i++) {
      sums[i] = vf_fma(part, vf_load_partial(run[i] + k, rest), sums[i]);
    }
  }
  UNROLLED for (int i = 0; i < 4; i++) {
    if (i < count) out[i * out_stride] = vf_sum_lanes(sums[i]);
  }
}

/* For a thin product whose right operand has contiguous columns. */
static inline void multiply_by_dots(const Product *p) {
  const int64_t column_stride = p->right.column_stride;
  if (p->rows <= p->columns) {
    for (int64_t column = 0; column < p->columns; column += 4) {
      for (int64_t row = 0; row < p->rows; row++) {
        dot_with_four(p->left + row * p->left_stride, p->right.data + column * column_stride,
                      column_stride, p->columns - column, p->depth,
                      p->out + row * p->out_stride + column, 1);
      }
    }
  } else {
    for (int64_t row = 0; row < p->rows; row += 4) {
      for (int64_t column = 0; column < p->columns; column++) {
        dot_with_four(p->right.data + column * column_stride, p->left + row * p->left_stride,
                      p->left_stride, p->rows - row, p->depth,
                      p->out + row * p->out_stride + column, p->out_stride);
      }
    }
  }
  finish_rows(p->epilogue, p->out, p->out_stride, p->rows, p->first_column, p->columns, p->residual,
              p->residual_stride);
}

/* `vectors` vectors of one row, from `column` on. A narrower run keeps as many sums in flight by
 * taking several steps of the depth at once. Whole panels are read. Weights that stream
 * from memory are fetched ahead, each panel by a different distance, as in `fetch_ahead`. */
MSD_INLINE void multiply_row_run(const Product *p, int64_t column, int vectors, bool streams) {
  const int phases = ROW_VECTORS / vectors;
  const int64_t depth = p->depth, panel_stride = p->right.panel_stride;
  const float *x = p->left, *weights = matrix_from(p->right, 0, column).data;
  vf sums[ROW_VECTORS];
  UNROLLED for (int i = 0; i < ROW_VECTORS; i++) sums[i] = vf_zero();
  int64_t k = 0;
  for (; k + phases <= depth; k += phases) {
    UNROLLED for (int i = 0; i < ROW_VECTORS; i++) {
      const int64_t step = k + i / vectors;
      if (streams && i % PANEL_VECTORS == 0) {
        const float *line = weights + step * PANEL + i / PANEL_VECTORS * panel_stride;
        __builtin_prefetch((const char *)line + (i + 1) * PAGE_BYTES / ROW_VECTORS);
      }
      const vf part = load_panel_vector(weights + step * PANEL, panel_stride, i % vectors);
      sums[i] = vf_fma(vf_splat(x[step]), part, sums[i]);
    }
  }
  for (; k < depth; k++) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      const vf part = load_panel_vector(weights + k * PANEL, panel_stride, v);
      sums[v] = vf_fma(vf_splat(x[k]), part, sums[v]);
    }
  }
  UNROLLED for (int half = ROW_VECTORS / 2; half >= vectors; half /= 2) {
    UNROLLED for (int i = 0; i < half; i++) sums[i] += sums[i + half];
  }
  const Epilogue epilogue = *p->epilogue;
  const float *residual = p->residual;
  float *out = p->out;
  const int64_t columns = p->columns, first_column = p->first_column;
  UNROLLED for (int v = 0; v < vectors; v++) {
    const int64_t at = column + v * LANES;
    const int count = v < vectors - PANEL_VECTORS ? LANES : (int)min_i64(LANES, columns - at);
    if (count <= 0) break;
    const float *addend = residual ? residual + at : NULL;
    store_lanes(out + at, finish_vector(&epilogue, sums[v], first_column + at, count, addend),
                count);
  }
}

/* For one row and packed weights: each weight is read once, so nothing is blocked. */
static inline void multiply_row(const Product *p) {
  const int64_t padded = round_up(p->columns, PANEL);
  int64_t column = 0;
  for (; column + ROW_COLUMNS <= padded; column += ROW_COLUMNS) {
    if (p->depth * p->columns > STREAMED_ROW_FLOATS) {
      multiply_row_run(p, column, ROW_VECTORS, true);
    } else {
      multiply_row_run(p, column, ROW_VECTORS, false);
    }
  }
  UNROLLED for (int vectors = ROW_VECTORS / 2; vectors >= PANEL_VECTORS; vectors /= 2) {
    if (column + vectors * LANES <= padded) {
      multiply_row_run(p, column, vectors, false);
      column += vectors * LANES;
    }
  }
  if (needs_activation_pass(p->epilogue)) activate_rows(p->epilogue, p->out, 0, 1, p->columns);
}

/* Adds `count` rows of a plain right operand, from row `k` on, to the sums of one row. */
MSD_INLINE void add_scaled_rows(const Product *p, int64_t k, int count) {
  const int64_t stride = p->right.depth_stride, columns = p->columns;
  const float *weights = p->right.data + k * stride;
  float *out = p->out;
  vf factors[ROW_VECTORS];
  UNROLLED for (int i = 0; i < count; i++) factors[i] = vf_splat(p->left[k + i]);
  for (int64_t column = 0; column < columns; column += LANES) {
    const int lanes = (int)min_i64(LANES, columns - column);
    vf sum = k ? load_lanes(out + column, lanes) : vf_zero();
    UNROLLED for (int i = 0; i < count; i++) {
      sum = vf_fma(factors[i], load_lanes(weights + i * stride + column, lanes), sum);
    }
    store_lanes(out + column, sum, lanes);
  }
}

/* For one row and a wide right operand with contiguous rows, which is read from end to end. */
static inline void multiply_row_by_rows(const Product *p) {
  int64_t k = 0;
  for (; k + ROW_VECTORS <= p->depth; k += ROW_VECTORS) add_scaled_rows(p, k, ROW_VECTORS);
  for (; k < p->depth; k++) add_scaled_rows(p, k, 1);
  finish_rows(p->epilogue, p->out, 0, 1, p->first_column, p->columns, p->residual, 0);
}

#endif
