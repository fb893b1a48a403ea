/* Batched float32 matrix products in bfloat16 pieces, on AMX.
 *
 * The arguments are those of gemm_f32, and then the number of pieces as a param. Panels are read
 * only to redo rows, and come with their pieces as a last input. Any other right operand has dense
 * rows or dense columns. */
#define MSD_EXTENSIONS "amx"
#define MSD_EXTENSIONS_ONLY

#include "kernels/linalg/bfloat_product.h"
#include "kernels/linalg/gemm_call.h"

enum { GEMM_TILES = GEMM_EPILOGUE + EPILOGUE_INPUTS };
enum { GEMM_PIECES = EPILOGUE_PARAMS };

/* So many columns of a right operand that is not packed are split at a time. */
#define SPLIT_COLUMNS 256

/* Where the parts of one thread's workspace start, in lines. The band's comes first. */
typedef struct PieceScratch {
  int64_t right, redoing, total;
} PieceScratch;

static PieceScratch piece_scratch(const MsdCall *call) {
  const Product p = first_product(call, NULL);
  const int pieces = (int)call->params[GEMM_PIECES];
  const int64_t band = band_scratch_lines(p.rows, p.depth, pieces);
  if (p.right.packed) return (PieceScratch){band, band, band};
  const int64_t end = band + tile_matrix_lines(p.depth, min_i64(p.columns, SPLIT_COLUMNS), pieces);
  return (PieceScratch){band, end, end + lines_for(product_scratch_floats(p.depth), sizeof(float))};
}

static void multiply_unpacked(const Product *product, int pieces, Line *scratch, Line *right) {
  for (int64_t first = 0; first < product->columns; first += SPLIT_COLUMNS) {
    Product p = *product;
    keep_columns(&p, first, min_i64(SPLIT_COLUMNS, product->columns - first));
    multiply_in_pieces(&p, split_matrix(right, &p.right, p.depth, p.columns, pieces), scratch);
  }
}

static void gemm_bfloat_part(void *context, int64_t item, int32_t thread) {
  const GemmJob *job = context;
  const MsdCall *call = job->call;
  const int pieces = (int)call->params[GEMM_PIECES];
  const PieceScratch at = piece_scratch(call);
  Line *scratch = (Line *)call->workspace + thread * at.total;
  const ProductPart part = product_part(&job->split, item, job->product.rows, job->product.columns);
  Product product = product_of_part(job, part);
  product.scratch = (float *)(scratch + at.redoing);
  amx_configure_whole_tiles();
  if (product.right.packed) {
    const MsdTensor *tiles = &call->inputs[GEMM_TILES];
    const int64_t offset = batch_offset(tiles, call->outputs[0].ndim - 2, part.index);
    const TileMatrix right = tile_matrix((uint16_t *)tiles->data + offset, product.depth, pieces);
    multiply_in_pieces(&product, tiles_from(right, 0, part.first_column), scratch);
  } else {
    multiply_unpacked(&product, pieces, scratch, scratch + at.right);
  }
  amx_release();
}

static int gemm_bfloat(void *state, MsdCall *call) {
  const Epilogue epilogue = read_epilogue(call, GEMM_EPILOGUE, 0);
  const Product p = first_product(call, &epilogue);
  const int64_t batch = batch_count(&call->outputs[0], call->outputs[0].ndim - 2);
  /* Tiles are the quicker, so it takes more of their work to be worth a thread. */
  const int64_t work = batch * round_up(p.rows, SQUARE) * p.columns * p.depth / 8;
  const int32_t threads = useful_threads(call, work);
  GemmJob job = {call, p,
                 split_product(batch, p.rows, p.columns, p.depth, threads, SQUARE, SQUARE)};
  for_each_item(call, batch * job.split.parts, work, gemm_bfloat_part, &job);
  return MSD_OK;
}

static int64_t gemm_bfloat_workspace(void *state, const MsdCall *call) {
  return call->threads->count * piece_scratch(call).total * (int64_t)sizeof(Line);
}

MSD_KERNELS(MSD_KERNEL(gemm_bfloat, gemm_bfloat_workspace))
