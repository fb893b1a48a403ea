/* The arguments of a batched float32 matrix product, and the products that they stand for. */
#ifndef MSD_KERNELS_GEMM_CALL_H
#define MSD_KERNELS_GEMM_CALL_H

#include "kernels/linalg/gemm_product.h"
#include "kernels/linalg/gemm_split.h"

/* The left operand is [..., M, K] and the output and residual are [..., M, N], all with contiguous
 * rows. The right one is [..., K, N] with any strides, or panels, which have one axis more. */
enum { GEMM_LEFT, GEMM_RIGHT, GEMM_EPILOGUE };

typedef struct GemmJob {
  const MsdCall *call;
  Product product;
  ProductSplit split;
} GemmJob;

MSD_INLINE bool has_packed_weights(const MsdCall *call) {
  return call->inputs[GEMM_RIGHT].ndim > call->outputs[0].ndim;
}

/* The first product of the batch. */
MSD_INLINE Product first_product(const MsdCall *call, const Epilogue *epilogue) {
  const MsdTensor *left = &call->inputs[GEMM_LEFT], *right = &call->inputs[GEMM_RIGHT];
  const MsdTensor *residual = optional_input(call, GEMM_EPILOGUE + EPILOGUE_RESIDUAL);
  const MsdTensor *out = &call->outputs[0];
  const int32_t row_axis = out->ndim - 2, column_axis = out->ndim - 1;
  const int64_t depth = left->shape[column_axis];
  return (Product){
      .rows = out->shape[row_axis],
      .columns = out->shape[column_axis],
      .depth = depth,
      .left = left->data,
      .left_stride = left->strides[row_axis],
      .right = has_packed_weights(call) ? packed_matrix(right->data, depth)
                                        : plain_matrix(right->data, right->strides[row_axis],
                                                       right->strides[column_axis]),
      .out = out->data,
      .out_stride = out->strides[row_axis],
      .epilogue = epilogue,
      .residual = residual ? residual->data : NULL,
      .residual_stride = residual ? residual->strides[row_axis] : 0,
      .scratch = call->workspace,
  };
}

MSD_INLINE Product product_of_part(const GemmJob *job, ProductPart part) {
  const MsdCall *call = job->call;
  const int32_t axes = call->outputs[0].ndim - 2;
  const int64_t index = part.index;
  Product product = job->product;
  product.left += batch_offset(&call->inputs[GEMM_LEFT], axes, index);
  product.right.data += batch_offset(&call->inputs[GEMM_RIGHT], axes, index);
  product.out += batch_offset(&call->outputs[0], axes, index);
  if (product.residual) {
    product.residual += batch_offset(&call->inputs[GEMM_EPILOGUE + EPILOGUE_RESIDUAL], axes, index);
  }
  keep_rows(&product, part.first_row, part.rows);
  keep_columns(&product, part.first_column, part.columns);
  return product;
}

#endif
