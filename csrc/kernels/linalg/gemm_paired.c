/* A float32 product with constant weights, in fewer multiplications: see paired_tile.h.
 *
 * Inputs: those of gemm_f32, for one matrix and its panels, and then the table of paired_table.h.
 * Params: the epilogue's, the depth of a block, which is a multiple of 16, and the fewest rows that
 * are worth pairing. */
#include "kernels/linalg/gemm_batch.h"
#include "kernels/linalg/paired_blocks.h"

enum { PAIRED_TABLE = GEMM_EPILOGUE + EPILOGUE_INPUTS };
enum { PAIRED_BLOCK_DEPTH = EPILOGUE_PARAMS, PAIRED_FEWEST_ROWS };

/* It takes so many rows to make up for one that only fills the last tile. */
#define ROWS_PER_REPEAT 12

typedef struct PairedJob {
  GemmJob gemm;
  PairedWeights weights;
  int64_t thread_bytes;
} PairedJob;

static void paired_part(void *context, int64_t item, int32_t thread) {
  const PairedJob *job = context;
  const GemmJob *gemm = &job->gemm;
  const Product p = product_of_part(
      gemm, product_part(&gemm->split, item, gemm->product.rows, gemm->product.columns));
  PairedBlock *scratch = (PairedBlock *)((char *)p.scratch + thread * job->thread_bytes);
  const int64_t rows = round_up(even_share(p.rows, MAX_PAIRED_ROWS), PAIRED_ROWS);
  for (int64_t row = 0; row < p.rows; row += rows) {
    Product block = p;
    keep_rows(&block, row, min_i64(rows, p.rows - row));
    const float *left = block.left;
    const int64_t depth = job->weights.block_depth;
    for (int64_t k = 0; k < p.depth; k += depth) {
      block.left = left + k;
      Upcoming next = {.row = block.left + depth, .rows = block.rows, .row_stride = p.left_stride};
      if (k + depth >= p.depth) {
        next.row = left + block.rows * p.left_stride;
        next.rows = min_i64(rows, p.rows - row - rows);
      }
      multiply_paired_block(&job->weights, &block, k, next, scratch);
    }
  }
}

static int64_t paired_thread_bytes(const MsdCall *call) {
  return paired_block_bytes(call->outputs[0].shape[0], call->params[PAIRED_BLOCK_DEPTH]);
}

static bool has_few_rows(const MsdCall *call) {
  const int64_t rows = call->outputs[0].shape[0], repeated = round_up(rows, PAIRED_ROWS) - rows;
  return rows < call->params[PAIRED_FEWEST_ROWS] || rows < repeated * ROWS_PER_REPEAT;
}

static int gemm_paired_f32(void *state, MsdCall *call) {
  if (has_few_rows(call)) return multiply_batch(call);
  const Epilogue epilogue = read_epilogue(call, GEMM_EPILOGUE, 0);
  const Product p = first_product(call, &epilogue);
  const int64_t work = p.rows * p.columns * p.depth / 4;
  const ProductSplit split = split_product(
      1, p.rows, p.columns, p.depth, useful_threads(call, work), PAIRED_ROWS, MAX_PAIRED_COLUMNS);
  PairedJob job = {
      .gemm = {call, p, split},
      .weights = {&call->inputs[PAIRED_TABLE], call->params[PAIRED_BLOCK_DEPTH]},
      .thread_bytes = paired_thread_bytes(call),
  };
  for_each_item(call, split.parts, work, paired_part, &job);
  return MSD_OK;
}

static int64_t gemm_paired_f32_workspace(void *state, const MsdCall *call) {
  if (has_few_rows(call)) return 0;
  return call->threads->count * paired_thread_bytes(call);
}

/* Fills in the table, which starts as zeros, for panels. Its one param is the depth of a block. */
static int measure_panels_f32(void *state, MsdCall *call) {
  const MsdTensor *panels = &call->inputs[0], *table = &call->outputs[0];
  const int64_t depth = panels->shape[1], block_depth = call->params[0];
  float *row = table->data;
  for (int64_t k = 0; k < depth; k += block_depth, row += table->shape[1]) {
    const MeasuredBlock block = {
        .panels = (const float *)panels->data + k * PANEL,
        .depth = min_i64(block_depth, depth - k),
        .panel_count = panels->shape[0],
        .panel_stride = depth * PANEL,
        .worths = row,
        .measures = row + block_depth,
        .measure_stride = (table->shape[1] - block_depth) / MEASURES,
    };
    measure_block(&block, call->workspace);
  }
  return MSD_OK;
}

static int64_t measure_panels_f32_workspace(void *state, const MsdCall *call) {
  return call->params[0] * PANEL * (int64_t)sizeof(float);
}

MSD_KERNELS(MSD_KERNEL(gemm_paired_f32, gemm_paired_f32_workspace),
            MSD_KERNEL(measure_panels_f32, measure_panels_f32_workspace))
