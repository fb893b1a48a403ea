/* How a batch of matrix products is found in its tensors, and shared among threads. */
#ifndef MSD_KERNELS_GEMM_SPLIT_H
#define MSD_KERNELS_GEMM_SPLIT_H

#include <stdbool.h>

#include "kernels/common/common.h"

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

/* A run can be stopped only between parts, so none has many more multiply-adds than this. */
#define PART_WORK 1000000000
/* The rows of a part of such a long product: enough to amortise a read of the weights. */
#define PART_ROWS 240

/* Each product of a batch is cut into `parts` rectangles, which are `across` to a row. */
typedef struct ProductSplit {
  int64_t rows, columns, across, parts;
} ProductSplit;

typedef struct ProductPart {
  int64_t index; /* in the batch */
  int64_t first_row, rows, first_column, columns;
} ProductPart;

/* Cuts the longer side, so that the larger operand is read once between the threads. */
MSD_INLINE ProductSplit split_product(int64_t batch, int64_t rows, int64_t columns, int64_t depth,
                                      int32_t threads, int64_t row_unit, int64_t column_unit) {
  ProductSplit split = {rows, columns, 1, 1};
  if (rows * columns * depth > PART_WORK) {
    split.rows = round_up(ceil_div(rows, ceil_div(rows, PART_ROWS)), row_unit);
    const int64_t across = ceil_div(split.rows * columns * depth, PART_WORK);
    const bool has_few_parts = batch * ceil_div(rows, split.rows) < 4 * threads;
    split.columns = round_up(ceil_div(columns, has_few_parts ? round_up(across, threads) : across),
                             column_unit);
  } else if (threads == 1 || batch >= 4 * threads || batch % threads == 0) {
    return split;
  } else if (rows > columns) {
    split.rows = round_up(ceil_div(rows, threads), row_unit);
  } else {
    split.columns = round_up(ceil_div(columns, threads), column_unit);
  }
  split.across = ceil_div(columns, split.columns);
  split.parts = split.across * ceil_div(rows, split.rows);
  return split;
}

/* Part number `item` of a batch of products of `rows` by `columns`. */
MSD_INLINE ProductPart product_part(const ProductSplit *split, int64_t item, int64_t rows,
                                    int64_t columns) {
  if (split->parts == 1) return (ProductPart){item, 0, rows, 0, columns};
  const int64_t row = item % split->parts / split->across * split->rows;
  const int64_t column = item % split->across * split->columns;
  return (ProductPart){item / split->parts, row, min_i64(split->rows, rows - row), column,
                       min_i64(split->columns, columns - column)};
}

#endif
