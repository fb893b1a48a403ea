/* One float32 matrix product on one thread. `multiply` picks the method from the sizes. */
#ifndef MSD_KERNELS_GEMM_PRODUCT_INTERFACE_H
#define MSD_KERNELS_GEMM_PRODUCT_INTERFACE_H

#include "kernels/linalg/gemm_pack.h"

/* A block of the left operand, and two strips of the right one, share the second-level cache. */
#define BLOCK_DEPTH 384
/* Weights of more floats than this are taken to lie beyond that cache. */
#define CACHED_FLOATS 65536
/* An activation waits for this many columns, as a single tile is too little to keep it busy. */
#define ACTIVATED_COLUMNS 64
/* Dot products beat tiles up to this many rows or columns. */
#define DOT_PRODUCT_WIDTH 3
/* Enough sums to hide the latency of a multiply-add, where there is one row. */
#define ROW_VECTORS 8
#define ROW_COLUMNS (ROW_VECTORS * LANES)

/* out = epilogue(left @ right). The rows of `left`, `out` and `residual` are contiguous. */
typedef struct Product {
  int64_t rows, columns, depth;
  const float *left;
  int64_t left_stride;
  RightMatrix right;
  float *out;
  int64_t out_stride;
  const Epilogue *epilogue; /* never NULL */
  int64_t first_column;     /* of the epilogue's scale and bias */
  const float *residual;    /* may be NULL */
  int64_t residual_stride;
  float *scratch; /* product_scratch_floats(depth) floats, unless `right` is packed */
} Product;

MSD_INLINE int64_t product_scratch_floats(int64_t depth) {
  return min_i64(depth, BLOCK_DEPTH) * TILE_COLUMNS;
}

/* Narrows a product to `count` rows from `first` on. */
MSD_INLINE void keep_rows(Product *product, int64_t first, int64_t count) {
  product->rows = count;
  product->left += first * product->left_stride;
  product->out += first * product->out_stride;
  if (product->residual) product->residual += first * product->residual_stride;
}

/* Narrows a product to `count` columns from `first`, a multiple of PANEL, on. */
MSD_INLINE void keep_columns(Product *product, int64_t first, int64_t count) {
  product->columns = count;
  product->right = matrix_from(product->right, 0, first);
  product->out += first;
  product->first_column += first;
  if (product->residual) product->residual += first;
}

SHARED void multiply(const Product *p) SHARED_AS(multiply);

#endif
