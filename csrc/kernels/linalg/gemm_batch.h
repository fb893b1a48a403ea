/* Runs the batch of float32 products that a call stands for. */
#ifndef MSD_KERNELS_GEMM_BATCH_H
#define MSD_KERNELS_GEMM_BATCH_H

#include "kernels/linalg/gemm_call.h"

/* Reading a weight takes about as long as this many multiply-adds with it. */
#define GEMM_ROWS_PER_READ 8

static void gemm_part(void *context, int64_t item, int32_t thread) {
  const GemmJob *job = context;
  const ProductPart part = product_part(&job->split, item, job->product.rows, job->product.columns);
  Product product = product_of_part(job, part);
  if (!product.right.packed) product.scratch += thread * product_scratch_floats(product.depth);
  multiply(&product);
}

static inline int multiply_batch(MsdCall *call) {
  const Epilogue epilogue = read_epilogue(call, GEMM_EPILOGUE, 0);
  const Product product = first_product(call, &epilogue);
  const int64_t batch = batch_count(&call->outputs[0], call->outputs[0].ndim - 2);
  /* Threads that share a plain matrix by its columns break its long streams, and so gain later. */
  const bool streams_plainly =
      product.rows == 1 && !product.right.packed && batch == 1 && product.right.column_stride == 1;
  const int64_t reads = streams_plainly ? 0 : GEMM_ROWS_PER_READ;
  const int64_t work = batch * (product.rows + reads) * product.columns * product.depth;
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

#endif
