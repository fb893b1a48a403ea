/* Batched float64 matrix products. */
#include "kernels/linalg/gemm_split.h"
#include "simd/math64.h"

/* The left operand is [..., M, K] and the output [..., M, N], both with contiguous rows.
 * The right one is [..., K, N] with any strides. */
enum { GEMM_F64_LEFT, GEMM_F64_RIGHT };

#define F64_TILE_ROWS 6
#define F64_TILE_VECTORS (VECTOR_REGISTERS / 8)
#define F64_TILE_COLUMNS (F64_TILE_VECTORS * DOUBLE_LANES)
#define F64_ROW_VECTORS 8
#define F64_ROW_STREAMS 4
#define F64_DOTS 4
#define F64_BLOCK_DEPTH 256
#define F64_BLOCK_ROWS 192
/* As in gemm_product.h: when, and how many rows at a time, the right operand is read in place. */
#define F64_SMALL_MATRIX 4096
#define F64_STREAMED_DEPTH 16

typedef double f64_vector __attribute__((vector_size(VECTOR_BYTES), aligned(8), may_alias));

typedef struct ProductF64 {
  int64_t rows, columns, depth;
  const double *left, *right;
  int64_t left_stride, depth_stride, column_stride;
  double *out;
  int64_t out_stride;
  bool accumulates;
} ProductF64;

typedef struct GemmF64Job {
  const MsdCall *call;
  ProductF64 product;
  ProductSplit split;
} GemmF64Job;

/* `rows` rows, a compile-time constant, of a strip whose right operand has whole vectors. */
MSD_INLINE void f64_tile(const ProductF64 *strip, int64_t first_row, int rows) {
  const double *left = strip->left + first_row * strip->left_stride, *right = strip->right;
  double *out = strip->out + first_row * strip->out_stride;
  f64_vector sums[F64_TILE_ROWS][F64_TILE_VECTORS] = {0};
  for (int64_t k = 0; k < strip->depth; k++, right += strip->depth_stride) {
    for (int row = 0; row < rows; row++) {
      for (int v = 0; v < F64_TILE_VECTORS; v++) {
        sums[row][v] = vd_fma(vd_splat(left[row * strip->left_stride + k]),
                              ((const f64_vector *)right)[v], sums[row][v]);
      }
    }
  }
  double tile[F64_TILE_ROWS][F64_TILE_COLUMNS];
  for (int row = 0; row < rows; row++) {
    for (int v = 0; v < F64_TILE_VECTORS; v++) ((f64_vector *)tile[row])[v] = sums[row][v];
  }
  for (int row = 0; row < rows; row++, out += strip->out_stride) {
    int64_t column = 0;
    for (; column + DOUBLE_LANES <= strip->columns; column += DOUBLE_LANES) {
      f64_vector *to = (f64_vector *)(out + column), sum = *(f64_vector *)(tile[row] + column);
      if (strip->accumulates) sum += *to;
      *to = sum;
    }
    for (; column < strip->columns; column++) {
      out[column] = strip->accumulates ? out[column] + tile[row][column] : tile[row][column];
    }
  }
}

static void f64_multiply_strip(const ProductF64 *strip) {
  int64_t row = 0;
  for (; row + F64_TILE_ROWS <= strip->rows; row += F64_TILE_ROWS) {
    f64_tile(strip, row, F64_TILE_ROWS);
  }
  for (; row + 2 <= strip->rows; row += 2) f64_tile(strip, row, 2);
  if (row < strip->rows) f64_tile(strip, row, 1);
}

/* Moves a strip's right operand to `scratch`, in rows of a whole tile's width. */
static void f64_pack_strip(ProductF64 *strip, double *restrict scratch) {
  for (int64_t k = 0; k < strip->depth; k++) {
    const double *from = strip->right + k * strip->depth_stride;
    double *to = scratch + k * F64_TILE_COLUMNS;
    if (strip->columns == F64_TILE_COLUMNS && strip->column_stride == 1) {
      memcpy(to, from, F64_TILE_COLUMNS * sizeof *to);
      continue;
    }
    for (int v = 0; v < F64_TILE_VECTORS; v++) ((f64_vector *)to)[v] = (f64_vector){0};
    for (int64_t i = 0; i < strip->columns; i++) to[i] = from[i * strip->column_stride];
  }
  strip->right = scratch;
  strip->depth_stride = F64_TILE_COLUMNS;
}

/* The dot products of `x` with `count` lines, a compile-time constant, that lie `step` apart. */
MSD_INLINE void f64_dots(const double *x, const double *lines, int64_t step, int64_t depth,
                         int count, double *out, int64_t out_step) {
  const int chains = count == 1 ? 4 : 2;
  vd sums[F64_DOTS][4] = {0};
  int64_t k = 0;
  for (; k + chains * DOUBLE_LANES <= depth; k += chains * DOUBLE_LANES) {
    for (int v = 0; v < chains; v++) {
      const int64_t at = k + v * DOUBLE_LANES;
      for (int i = 0; i < count; i++) {
        sums[i][v] = vd_fma(vd_load(x + at), vd_load(lines + i * step + at), sums[i][v]);
      }
    }
  }
  for (; k + DOUBLE_LANES <= depth; k += DOUBLE_LANES) {
    for (int i = 0; i < count; i++) {
      sums[i][0] = vd_fma(vd_load(x + k), vd_load(lines + i * step + k), sums[i][0]);
    }
  }
  double totals[F64_DOTS];
  for (int i = 0; i < count; i++) {
    for (int v = 1; v < chains; v++) sums[i][0] += sums[i][v];
    totals[i] = vd_sum_lanes(sums[i][0]);
  }
  for (; k < depth; k++) {
    for (int i = 0; i < count; i++) totals[i] += x[k] * lines[i * step + k];
  }
  for (int i = 0; i < count; i++) out[i * out_step] = totals[i];
}

/* For a thin product whose right operand has contiguous columns, or no depth at all. */
static void f64_multiply_by_dots(const ProductF64 *p) {
  const bool is_wide = p->columns > p->rows;
  const double *few = is_wide ? p->left : p->right, *many = is_wide ? p->right : p->left;
  const int64_t few_step = is_wide ? p->left_stride : p->column_stride;
  const int64_t step = is_wide ? p->column_stride : p->left_stride;
  const int64_t few_out_step = is_wide ? p->out_stride : 1, out_step = is_wide ? 1 : p->out_stride;
  /* Lines that are taken together lie far apart, as long streams are fetched best. */
  const int64_t count = max_i64(p->rows, p->columns), apart = count / F64_DOTS;
  for (int64_t line = 0; line < count; line = line + 1 == apart ? apart * F64_DOTS : line + 1) {
    for (int64_t i = 0; i < min_i64(p->rows, p->columns); i++) {
      const double *x = few + i * few_step, *lines = many + line * step;
      double *out = p->out + i * few_out_step + line * out_step;
      if (line < apart) {
        f64_dots(x, lines, apart * step, p->depth, F64_DOTS, out, apart * out_step);
      } else {
        f64_dots(x, lines, step, p->depth, 1, out, out_step);
      }
    }
  }
}

/* `vectors` vectors, a compile-time constant, of the product of one row. */
MSD_INLINE void f64_row_part(const ProductF64 *p, int64_t column, int vectors) {
  vd sums[F64_ROW_VECTORS] = {0};
  const double *right = p->right + column;
  for (int64_t k = 0; k < p->depth; k++, right += p->depth_stride) {
    for (int v = 0; v < vectors; v++) {
      sums[v] = vd_fma(vd_splat(p->left[k]), vd_load(right + v * DOUBLE_LANES), sums[v]);
    }
  }
  for (int v = 0; v < vectors; v++) {
    double *to = p->out + column + v * DOUBLE_LANES;
    vd_store(to, p->accumulates ? sums[v] + vd_load(to) : sums[v]);
  }
}

static void f64_multiply_row_block(const ProductF64 *p) {
  int64_t column = 0;
  UNROLLED for (int vectors = F64_ROW_VECTORS; vectors > 0; vectors /= 2) {
    for (; column + vectors * DOUBLE_LANES <= p->columns; column += vectors * DOUBLE_LANES) {
      f64_row_part(p, column, vectors);
    }
  }
  for (; column < p->columns; column++) {
    double sum = p->accumulates ? p->out[column] : 0;
    for (int64_t k = 0; k < p->depth; k++) {
      sum += p->left[k] * p->right[k * p->depth_stride + column];
    }
    p->out[column] = sum;
  }
}

static void f64_multiply_row_in_blocks(const ProductF64 *p) {
  const int64_t depth = p->depth * p->columns <= F64_SMALL_MATRIX ? p->depth : F64_STREAMED_DEPTH;
  for (int64_t k = 0; k < p->depth; k += depth) {
    ProductF64 block = *p;
    block.depth = min_i64(depth, p->depth - k);
    block.left += k;
    block.right += k * p->depth_stride;
    block.accumulates = k > 0;
    f64_multiply_row_block(&block);
  }
}

/* Adds row `k` of the right operand, and others at steps of `apart` rows, to the product of one
 * row. Their `count` is a compile-time constant. */
MSD_INLINE void f64_add_scaled_rows(const ProductF64 *p, int64_t k, int64_t apart, int count) {
  const int64_t stride = apart * p->depth_stride, columns = p->columns;
  const double *right = p->right + k * p->depth_stride;
  double *out = p->out, factors[F64_ROW_STREAMS];
  for (int i = 0; i < count; i++) factors[i] = p->left[k + i * apart];
  int64_t column = 0;
  for (; column + DOUBLE_LANES <= columns; column += DOUBLE_LANES) {
    vd sum = vd_load(out + column);
    for (int i = 0; i < count; i++) {
      sum = vd_fma(vd_splat(factors[i]), vd_load(right + i * stride + column), sum);
    }
    vd_store(out + column, sum);
  }
  for (; column < columns; column++) {
    for (int i = 0; i < count; i++) out[column] += factors[i] * right[i * stride + column];
  }
}

/* For one row, and a right operand with contiguous rows. A tile would have too few sums to hide
 * the latency of a multiply-add. A large and wide operand is read in a few long streams. */
static void f64_multiply_row(const ProductF64 *p) {
  if (p->depth * p->columns <= F64_SMALL_MATRIX || p->columns <= F64_ROW_VECTORS * DOUBLE_LANES) {
    f64_multiply_row_in_blocks(p);
    return;
  }
  const int64_t length = p->depth / F64_ROW_STREAMS;
  memset(p->out, 0, (size_t)p->columns * sizeof *p->out);
  for (int64_t k = 0; k < length; k++) f64_add_scaled_rows(p, k, length, F64_ROW_STREAMS);
  for (int64_t k = length * F64_ROW_STREAMS; k < p->depth; k++) f64_add_scaled_rows(p, k, 0, 1);
}

static void f64_multiply_by_tiles(const ProductF64 *p, double *scratch) {
  const bool is_small = p->depth * p->columns <= F64_SMALL_MATRIX;
  const bool reads_in_place = p->column_stride == 1 && (is_small || p->rows <= F64_TILE_ROWS);
  const int64_t depth = reads_in_place && !is_small ? F64_STREAMED_DEPTH : F64_BLOCK_DEPTH;
  for (int64_t row = 0; row < p->rows; row += F64_BLOCK_ROWS) {
    for (int64_t k = 0; k < p->depth; k += depth) {
      for (int64_t column = 0; column < p->columns; column += F64_TILE_COLUMNS) {
        ProductF64 strip = *p;
        strip.rows = min_i64(F64_BLOCK_ROWS, p->rows - row);
        strip.columns = min_i64(F64_TILE_COLUMNS, p->columns - column);
        strip.depth = min_i64(depth, p->depth - k);
        strip.left += row * p->left_stride + k;
        strip.right += k * p->depth_stride + column * p->column_stride;
        strip.out += row * p->out_stride + column;
        strip.accumulates = k > 0;
        if (!reads_in_place || strip.columns < F64_TILE_COLUMNS) f64_pack_strip(&strip, scratch);
        f64_multiply_strip(&strip);
      }
    }
  }
}

MSD_INLINE int64_t f64_scratch_doubles(int64_t depth) {
  return min_i64(depth, F64_BLOCK_DEPTH) * F64_TILE_COLUMNS;
}

static void gemm_f64_part(void *context, int64_t item, int32_t thread) {
  const GemmF64Job *job = context;
  const MsdCall *call = job->call;
  const int32_t axes = call->outputs[0].ndim - 2;
  ProductF64 p = job->product;
  const ProductPart part = product_part(&job->split, item, p.rows, p.columns);
  p.left += batch_offset(&call->inputs[GEMM_F64_LEFT], axes, part.index);
  p.right += batch_offset(&call->inputs[GEMM_F64_RIGHT], axes, part.index);
  p.out += batch_offset(&call->outputs[0], axes, part.index);
  p.left += part.first_row * p.left_stride;
  p.right += part.first_column * p.column_stride;
  p.out += part.first_row * p.out_stride + part.first_column;
  p.rows = part.rows;
  p.columns = part.columns;
  if (p.depth == 0 || (p.depth_stride == 1 && min_i64(p.rows, p.columns) <= 3)) {
    f64_multiply_by_dots(&p);
  } else if (p.rows == 1 && p.column_stride == 1) {
    f64_multiply_row(&p);
  } else {
    f64_multiply_by_tiles(&p, (double *)call->workspace + thread * f64_scratch_doubles(p.depth));
  }
}

static int gemm_f64(void *state, MsdCall *call) {
  const MsdTensor *left = &call->inputs[GEMM_F64_LEFT], *right = &call->inputs[GEMM_F64_RIGHT];
  const MsdTensor *out = &call->outputs[0];
  const int32_t row_axis = out->ndim - 2, column_axis = out->ndim - 1;
  const ProductF64 product = {
      .rows = out->shape[row_axis],
      .columns = out->shape[column_axis],
      .depth = left->shape[column_axis],
      .left = left->data,
      .right = right->data,
      .left_stride = left->strides[row_axis],
      .depth_stride = right->strides[row_axis],
      .column_stride = right->strides[column_axis],
      .out = out->data,
      .out_stride = out->strides[row_axis],
  };
  const int64_t batch = batch_count(out, row_axis);
  const int64_t work = batch * product.rows * product.columns * product.depth;
  GemmF64Job job = {call, product,
                    split_product(batch, product.rows, product.columns, product.depth,
                                  useful_threads(call, work), F64_TILE_ROWS, F64_TILE_COLUMNS)};
  for_each_item(call, batch * job.split.parts, work, gemm_f64_part, &job);
  return MSD_OK;
}

static int64_t gemm_f64_workspace(void *state, const MsdCall *call) {
  const MsdTensor *left = &call->inputs[GEMM_F64_LEFT];
  const int64_t doubles = f64_scratch_doubles(left->shape[left->ndim - 1]);
  return call->threads->count * doubles * (int64_t)sizeof(double);
}

MSD_KERNELS(MSD_KERNEL(gemm_f64, gemm_f64_workspace))
