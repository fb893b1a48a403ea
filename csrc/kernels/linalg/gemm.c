/* Batched float32 matrix products with an epilogue. */
#define DEFINES_SHARED_FUNCTIONS 1

#include "kernels/linalg/gemm_product.h"
#include "kernels/linalg/gemm_split.h"

/* The left operand is [..., M, K] and the output and residual are [..., M, N], all with contiguous
 * rows. The right one is [..., K, N] with any strides, or panels, which have one axis more. */
enum { GEMM_LEFT, GEMM_RIGHT, GEMM_EPILOGUE };

/* Reading a weight takes about as long as this many multiply-adds with it. */
#define GEMM_ROWS_PER_READ 8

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

static void gemm_part(void *context, int64_t item, int32_t thread) {
  const GemmJob *job = context;
  const MsdCall *call = job->call;
  const int32_t axes = call->outputs[0].ndim - 2;
  Product product = job->product;
  const ProductPart part = product_part(&job->split, item, product.rows, product.columns);
  const int64_t index = part.index;
  product.left += batch_offset(&call->inputs[GEMM_LEFT], axes, index);
  product.right.data += batch_offset(&call->inputs[GEMM_RIGHT], axes, index);
  product.out += batch_offset(&call->outputs[0], axes, index);
  if (product.residual) {
    product.residual += batch_offset(&call->inputs[GEMM_EPILOGUE + EPILOGUE_RESIDUAL], axes, index);
  }
  if (!product.right.packed) product.scratch += thread * product_scratch_floats(product.depth);
  keep_rows(&product, part.first_row, part.rows);
  keep_columns(&product, part.first_column, part.columns);
  multiply(&product);
}

static int gemm_f32(void *state, MsdCall *call) {
  const Epilogue epilogue = read_epilogue(call, GEMM_EPILOGUE, 0);
  const Product product = first_product(call, &epilogue);
  const int64_t batch = batch_count(&call->outputs[0], call->outputs[0].ndim - 2);
  const int64_t work =
      batch * (product.rows + GEMM_ROWS_PER_READ) * product.columns * product.depth;
  const int32_t threads = useful_threads(call, work / 4);
  if (batch == 1 && threads == 1 && work <= PART_WORK) {
    multiply(&product);
    return MSD_OK;
  }
  GemmJob job = {call, product,
                 split_product(batch, product.rows, product.columns, product.depth, threads,
                               tile_rows(TILE_COLUMNS), TILE_COLUMNS)};
  for_each_item(call, batch * job.split.parts, work / 4, gemm_part, &job);
  return MSD_OK;
}

static int64_t gemm_f32_workspace(void *state, const MsdCall *call) {
  if (has_packed_weights(call)) return 0;
  const MsdTensor *left = &call->inputs[GEMM_LEFT];
  const int64_t floats = product_scratch_floats(left->shape[left->ndim - 1]);
  return call->threads->count * floats * (int64_t)sizeof(float);
}

MSD_KERNELS(MSD_KERNEL(gemm_f32, gemm_f32_workspace))
