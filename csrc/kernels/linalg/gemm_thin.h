/* Products with so few rows or columns that each weight is read once. */
#ifndef MSD_KERNELS_GEMM_THIN_H
#define MSD_KERNELS_GEMM_THIN_H

#include "kernels/linalg/gemm_product_interface.h"

/* One row is quick enough that fetching ahead slows it, unless the weights are far from cached. */
#define STREAMED_ROW_FLOATS (6 * CACHED_FLOATS)

/* In how many places at once a row reads a plain right operand. */
#define ROW_STREAMS 4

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

/* For a thin product whose right operand has contiguous columns. The four lines that are taken
 * together lie in the four quarters of their matrix, as long streams are fetched best. */
static inline void multiply_by_dots(const Product *p) {
  const bool is_wide = p->rows <= p->columns;
  const float *few = is_wide ? p->left : p->right.data, *many = is_wide ? p->right.data : p->left;
  const int64_t few_step = is_wide ? p->left_stride : p->right.column_stride;
  const int64_t step = is_wide ? p->right.column_stride : p->left_stride;
  const int64_t few_out_step = is_wide ? p->out_stride : 1, out_step = is_wide ? 1 : p->out_stride;
  const int64_t count = max_i64(p->rows, p->columns), quarter = ceil_div(count, 4);
  for (int64_t line = 0; line < quarter; line++) {
    const int64_t lines = line + 3 * quarter < count ? 4 : parts_of(count - line, quarter);
    for (int64_t i = 0; i < min_i64(p->rows, p->columns); i++) {
      dot_with_four(few + i * few_step, many + line * step, quarter * step, lines, p->depth,
                    p->out + i * few_out_step + line * out_step, quarter * out_step);
    }
  }
  /* A pass over rows of one column would take longer than their products. */
  const Epilogue *epilogue = p->epilogue;
  const bool is_linear = epilogue->activation == ACTIVATION_NONE && !epilogue->rescales;
  if (is_linear && !epilogue->scale && !epilogue->bias && !p->residual) return;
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

/* Adds `count` rows of a plain right operand to the sums of one row: row `k`, and those that
 * follow it at steps of `apart` rows. */
MSD_INLINE void add_scaled_rows(const Product *p, int64_t k, int64_t apart, int count) {
  const int64_t stride = apart * p->right.depth_stride, columns = p->columns;
  const float *weights = p->right.data + k * p->right.depth_stride;
  float *out = p->out;
  vf factors[ROW_STREAMS];
  UNROLLED for (int i = 0; i < count; i++) factors[i] = vf_splat(p->left[k + i * apart]);
  int64_t column = 0;
  for (; column + LANES <= columns; column += LANES) {
    vf sum = vf_load(out + column);
    UNROLLED for (int i = 0; i < count; i++) {
      sum = vf_fma(factors[i], vf_load(weights + i * stride + column), sum);
    }
    vf_store(out + column, sum);
  }
  if (column == columns) return;
  const int lanes = (int)(columns - column);
  vf sum = vf_load_partial(out + column, lanes);
  UNROLLED for (int i = 0; i < count; i++) {
    sum = vf_fma(factors[i], vf_load_partial(weights + i * stride + column, lanes), sum);
  }
  vf_store_partial(out + column, sum, lanes);
}

/* For one row and a wide right operand with contiguous rows, which is read in a few long streams.
 */
static inline void multiply_row_by_rows(const Product *p) {
  const int64_t length = p->depth / ROW_STREAMS;
  memset(p->out, 0, (size_t)p->columns * sizeof *p->out);
  for (int64_t k = 0; k < length; k++) add_scaled_rows(p, k, length, ROW_STREAMS);
  for (int64_t k = length * ROW_STREAMS; k < p->depth; k++) add_scaled_rows(p, k, 0, 1);
  finish_rows(p->epilogue, p->out, 0, 1, p->first_column, p->columns, p->residual, 0);
}

#endif
