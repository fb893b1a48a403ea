/* Products of small matrices, read where they lie. A caller that gives constant sizes is left with
 * just the tiles that those need. Include it once for each type, with REAL as the type, VECTOR as
 * its vector, and V(name) as the name of a function of such vectors. */
#include "jit/prelude.h"
#include "kernels/common/common.h"
#include "simd/math64.h"

#define WIDTH ((int)(VECTOR_BYTES / sizeof(REAL)))
#ifndef MAX_SUMS
/* Two multiply-adds start in a cycle and take four, so eight sums keep a core busy. */
#define MAX_SUMS 8
#define MAX_DOTS 12
#endif

/* out[rows, columns] = left[rows, depth] right[depth, columns]. The output is dense. */
typedef struct {
  int64_t rows, columns, depth;
  const REAL *left;
  int64_t left_row_stride, left_depth_stride;
  const REAL *right;
  int64_t right_depth_stride, right_column_stride;
  REAL *out;
} V(Product);

JIT_INLINE VECTOR V(load_lanes)(const REAL *from, int lanes) {
  return lanes == WIDTH ? V(load)(from) : V(load_partial)(from, lanes);
}

/* `rows` and `vectors` are constants. Each vector has `lanes` columns. */
JIT_INLINE void V(tile)(const V(Product) p, int64_t row, int64_t column, int rows, int vectors,
                        int lanes) {
  const REAL *left = p.left + row * p.left_row_stride, *right = p.right + column;
  VECTOR sums[MAX_SUMS];
  UNROLLED for (int at = 0; at < rows * vectors; at++) sums[at] = V(splat)(0);
  for (int64_t k = 0; k < p.depth; k++) {
    UNROLLED for (int at = 0; at < rows * vectors; at++) {
      const REAL factor = left[at / vectors * p.left_row_stride + k * p.left_depth_stride];
      const REAL *from = right + k * p.right_depth_stride + at % vectors * WIDTH;
      sums[at] = V(fma)(V(splat)(factor), V(load_lanes)(from, lanes), sums[at]);
    }
  }
  UNROLLED for (int at = 0; at < rows * vectors; at++) {
    REAL *to = p.out + (row + at / vectors) * p.columns + column + at % vectors * WIDTH;
    if (lanes == WIDTH) {
      V(store)(to, sums[at]);
    } else {
      /* A masked store is slow on some cores, and no later load is forwarded from it. */
      UNROLLED for (int lane = 0; lane < WIDTH - 1; lane++) {
        if (lane < lanes) to[lane] = sums[at][lane];
      }
    }
  }
}

JIT_INLINE void V(strip)(const V(Product) p, int64_t row, int rows) {
  int64_t column = 0;
  UNROLLED for (int vectors = MAX_SUMS; vectors > 0; vectors /= 2) {
    if (vectors * rows > MAX_SUMS) continue;
    for (; column + vectors * WIDTH <= p.columns; column += vectors * WIDTH) {
      V(tile)(p, row, column, rows, vectors, WIDTH);
    }
  }
  if (column == p.columns) return;
  if (p.columns > WIDTH) {
    V(tile)(p, row, p.columns - WIDTH, rows, 1, WIDTH);
  } else {
    V(tile)(p, row, 0, rows, 1, p.columns);
  }
}

/* For a right operand with contiguous rows. */
JIT_INLINE void V(multiply_by_tiles)(const V(Product) p) {
  int64_t row = 0;
  for (; row + 4 <= p.rows; row += 4) V(strip)(p, row, 4);
  for (; row < p.rows; row++) V(strip)(p, row, 1);
}

/* `rows` and `columns` are constants. Where they are few, each result has several sums. */
JIT_INLINE void V(dots)(const V(Product) p, int64_t row, int64_t column, int rows, int columns) {
  const REAL *left = p.left + row * p.left_row_stride;
  const REAL *right = p.right + column * p.right_column_stride;
  const int results = rows * columns, chains = results < 4 ? 4 / results : results == 4 ? 2 : 1;
  VECTOR sums[MAX_DOTS];
  UNROLLED for (int at = 0; at < results * chains; at++) sums[at] = V(splat)(0);
  int64_t k = 0;
  for (; k + chains * WIDTH <= p.depth; k += chains * WIDTH) {
    UNROLLED for (int at = 0; at < results * chains; at++) {
      const int64_t first = k + at / results * WIDTH;
      const VECTOR a = V(load)(left + at % rows * p.left_row_stride + first);
      const VECTOR b = V(load)(right + at % results / rows * p.right_column_stride + first);
      sums[at] = V(fma)(a, b, sums[at]);
    }
  }
  UNROLLED for (int at = results; at < results * chains; at++) sums[at % results] += sums[at];
  for (; k < p.depth; k += WIDTH) {
    const int lanes = dim_min(WIDTH, p.depth - k);
    UNROLLED for (int at = 0; at < results; at++) {
      const VECTOR a = V(load_lanes)(left + at % rows * p.left_row_stride + k, lanes);
      const VECTOR b = V(load_lanes)(right + at / rows * p.right_column_stride + k, lanes);
      sums[at] = V(fma)(a, b, sums[at]);
    }
  }
  UNROLLED for (int at = 0; at < results; at++) {
    p.out[(row + at % rows) * p.columns + column + at / rows] = V(sum_lanes)(sums[at]);
  }
}

JIT_INLINE void V(strip_of_dots)(const V(Product) p, int64_t row, int rows) {
  int64_t column = 0;
  for (; column + 4 <= p.columns; column += 4) V(dots)(p, row, column, rows, 4);
  for (; column < p.columns; column++) V(dots)(p, row, column, rows, 1);
}

/* For operands that are both contiguous along the depth. */
JIT_INLINE void V(multiply_by_dots)(const V(Product) p) {
  int64_t row = 0;
  for (; row + 3 <= p.rows; row += 3) V(strip_of_dots)(p, row, 3);
  for (; row < p.rows; row++) V(strip_of_dots)(p, row, 1);
}

#undef WIDTH
#undef REAL
#undef VECTOR
#undef V
