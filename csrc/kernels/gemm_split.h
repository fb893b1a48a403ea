/* How a batch of matrix products is found in its tensors, and shared among threads. */
#ifndef MSD_KERNELS_GEMM_SPLIT_H
#define MSD_KERNELS_GEMM_SPLIT_H

#include <stdbool.h>

#include "kernels/common.h"

/* The offset of matrix number `index` in a tensor whose first `axes` axes are the batch. */
MSD_INLINE int64_t batch_offset(const MsdTensor *tensor, int32_t axes, int64_t index) {
  int64_t offset = 0;
  for (int32_t axis = axes - 1; axis > 0; axis--) {
    offset += index % tensor->shape[axis] * tensor->strides[axis];
    index /= tensor->shape[axis];
  }
  return axes ? offset + index * tensor->strides[0] : 0;
}

MSD_INLINE int64_t batch_count(const MsdTensor *tensor, int32_t axes) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < axes; axis++) count *= tensor->shape[axis];
  return count;
}

/* Each product of a batch is cut into `parts` runs of `size` rows, or of `size` columns. */
typedef struct ProductSplit {
  bool by_rows;
  int64_t parts, size;
} ProductSplit;

/* Cuts the longer side, so that the larger operand is read once between the threads. */
MSD_INLINE ProductSplit split_product(int64_t batch, int64_t rows, int64_t columns, int32_t threads,
                                      int64_t row_unit, int64_t column_unit) {
  const bool is_balanced = threads == 1 || batch >= 4 * threads || batch % threads == 0;
  if (is_balanced) return (ProductSplit){true, 1, rows};
  const bool by_rows = rows > columns;
  const int64_t length = by_rows ? rows : columns;
  const int64_t size = round_up(ceil_div(length, threads), by_rows ? row_unit : column_unit);
  return (ProductSplit){by_rows, ceil_div(length, size), size};
}

#endif
