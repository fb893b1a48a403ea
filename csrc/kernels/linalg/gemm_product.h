/* One matrix product: its interface, and its code in a source that defines that. */
#ifndef MSD_KERNELS_GEMM_PRODUCT_H
#define MSD_KERNELS_GEMM_PRODUCT_H

#include "kernels/linalg/gemm_product_interface.h"

#ifdef DEFINES_SHARED_FUNCTIONS
#include "kernels/linalg/gemm_blocks.h"
#include "kernels/linalg/gemm_thin.h"

SHARED void multiply(const Product *p) {
  if (p->right.packed && p->rows == 1) {
    multiply_row(p);
  } else if (!p->right.packed && p->right.depth_stride == 1 &&
             min_i64(p->rows, p->columns) <= DOT_PRODUCT_WIDTH) {
    multiply_by_dots(p);
  } else if (p->rows == 1 && p->right.column_stride == 1 && p->columns >= ROW_COLUMNS && p->depth) {
    multiply_row_by_rows(p);
  } else {
    multiply_by_tiles(p);
  }
}

#endif
#endif
