/* Batched float64 matrix products. */
#include "kernels/linalg/gemm_split.h"
#include "simd/vector.h"

/* The left operand is [..., M, K] and the output [..., M, N], both with contiguous rows.
 * The right one is [..., K, N] with any strides. */
enum { GEMM_F64_LEFT, GEMM_F64_RIGHT };

#define F64_LANES (VECTOR_BYTES / 8)
#define F64_TILE_ROWS 6
#define F64_TILE_VECTORS (VECTOR_REGISTERS / 8)
#define F64_TILE_COLUMNS (F64_TILE_VECTORS * F64_LANES)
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

MSD_INLINE f64_vector f64_fma(double a, f64_vector b, f64_vector c) {
#if defined(MSD_AVX512)
  return _mm512_fmadd_pd(_mm512_set1_pd(a), b, c);
#elif defined(MSD_AVX2)
  return _mm256_fmadd_pd(_mm256_set1_pd(a), b, c);
#elif defined(MSD_NEON)
  return vfmaq_n_f64(c, b, a);
#else
  return a * b + c;
#endif
}

/* `rows` rows, a compile-time constant, of a strip whose right operand has whole vectors. */
MSD_INLINE void f64_tile(const ProductF64 *strip, int64_t first_row, int rows) {
  const double *left = strip->left + first_row * strip->left_stride, *right = strip->right;
  double *out = strip->out + first_row * strip->out_stride;
  f64_vector sums[F64_TILE_ROWS][F64_TILE_VECTORS] = {0};
  for (int64_t k = 0; k < strip->depth; k++, right += strip->depth_stride) {
    for (int row = 0; row < rows; row++) {
      for (int v = 0; v < F64_TILE_VECTORS; v++) {
        sums[row][v] = f64_fma(left[row * strip->left_stride + k], ((const f64_vector *)right)[v],
                               sums[row][v]);
      }
    }
  }
  double tile[F64_TILE_ROWS][F64_TILE_COLUMNS];
  for (int row = 0; row < rows; row++) {
    for (int v = 0; v < F64_TILE_VECTORS; v++) ((f64_vector *)tile[row])[v] = sums[row][v];
  }
  for (int row = 0; row < rows; row++, out += strip->out_stride) {
    int64_t column = 0;
    for (; column + F64_LANES <= strip->columns; column += F64_LANES) {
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

static double f64_dot(const double *x, const double *y, int64_t count) {
  f64_vector sums[4] = {0};
  int64_t k = 0;
  for (; k + 4 * F64_LANES <= count; k += 4 * F64_LANES) {
    for (int v = 0; v < 4; v++) {
      sums[v] += ((const f64_vector *)(x + k))[v] * ((const f64_vector *)(y + k))[v];
    }
  }
  for (; k + F64_LANES <= count; k += F64_LANES) {
    sums[0] += *(const f64_vector *)(x + k) * *(const f64_vector *)(y + k);
  }
  const f64_vector lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double sum = 0;
  for (int lane = 0; lane < F64_LANES; lane++) sum += lanes[lane];
  for (; k < count; k++) sum += x[k] * y[k];
  return sum;
}

/* For a thin product whose right operand has contiguous columns, or no depth at all. */
static void f64_multiply_by_dots(const ProductF64 *p) {
  for (int64_t column = 0; column < p->columns; column++) {
    for (int64_t row = 0; row < p->rows; row++) {
      p->out[row * p->out_stride + column] =
          f64_dot(p->left + row * p->left_stride, p->right + column * p->column_stride, p->depth);
    }
  }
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
