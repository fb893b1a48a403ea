/* The keys and values of a head, as the right operands of attention's two products.
 *
 * In the build for AMX those are in bfloat16 pieces, whose number is the call's last param. */
#ifndef MSD_KERNELS_ATTENTION_MATRICES_H
#define MSD_KERNELS_ATTENTION_MATRICES_H

#include "kernels/attention/attention_weights.h"
#include "kernels/linalg/gemm_product.h"

MSD_INLINE bool gathers_keys(const AttentionJob *job) {
  return job->has_new_keys || holds_halves(&job->call->inputs[ATTENTION_KEYS]);
}

MSD_INLINE bool packs_keys(const AttentionJob *job) {
  return job->queries > DOT_PRODUCT_WIDTH || gathers_keys(job);
}

#ifndef MSD_AMX

/* A part of a matrix starts at a multiple of so many keys. */
#define KEY_UNIT PANEL

typedef struct HeadMatrix {
  RightMatrix floats;
} HeadMatrix;

MSD_INLINE int64_t head_matrix_floats(const AttentionJob *job, int64_t depth, int64_t columns) {
  return packed_floats(depth, columns);
}

/* The scratch that a product needs, once its matrix is packed. */
MSD_INLINE int64_t head_product_floats(const AttentionJob *job) { return 0; }

MSD_INLINE HeadMatrix pack_head(const AttentionJob *job, float *room, RightMatrix plain,
                                int64_t depth, int64_t columns) {
  return (HeadMatrix){pack_matrix(room, &plain, depth, columns)};
}

/* The product's right operand is `matrix` from row `k` and from `column` on. */
MSD_INLINE void multiply_by_head(const Product *product, const HeadMatrix *matrix, int64_t k,
                                 int64_t column) {
  multiply(product);
}

#else

#include "kernels/linalg/bfloat_product.h"

#define KEY_UNIT SQUARE
/* With fewer, as in a short row of a ragged batch, the tiles would be mostly empty. */
#define MIN_TILE_QUERIES 8

typedef struct HeadMatrix {
  RightMatrix floats;
  TileMatrix tiles; /* may have no lines */
} HeadMatrix;

MSD_INLINE int pieces_of(const AttentionJob *job) {
  return (int)job->call->params[job->call->param_count - 1];
}

MSD_INLINE int64_t head_matrix_floats(const AttentionJob *job, int64_t depth, int64_t columns) {
  const int64_t lines = tile_matrix_lines(depth, columns, pieces_of(job));
  return packed_floats(depth, columns) + lines * AMX_ROWS;
}

MSD_INLINE int64_t head_product_floats(const AttentionJob *job) {
  const int64_t depth = max_i64(job->depth, job->keys);
  return product_scratch_floats(depth) +
         band_scratch_lines(QUERY_BLOCK, depth, pieces_of(job)) * AMX_ROWS;
}

static HeadMatrix pack_head(const AttentionJob *job, float *room, RightMatrix plain, int64_t depth,
                            int64_t columns) {
  HeadMatrix matrix = {plain};
  if (job->queries >= MIN_TILE_QUERIES && (plain.depth_stride == 1 || plain.column_stride == 1)) {
    Line *lines = (Line *)(room + packed_floats(depth, columns));
    matrix.tiles = split_matrix(lines, &plain, depth, columns, pieces_of(job));
  }
  /* Rows may have to be redone in float32, and what was gathered will have gone by then. */
  if (!matrix.tiles.lines || gathers_keys(job)) {
    matrix.floats = pack_matrix(room, &plain, depth, columns);
  }
  return matrix;
}

static void multiply_by_head(const Product *product, const HeadMatrix *matrix, int64_t k,
                             int64_t column) {
  if (!matrix->tiles.lines) {
    multiply(product);
    return;
  }
  Line *band = (Line *)(product->scratch + product_scratch_floats(product->depth));
  amx_configure_whole_tiles();
  multiply_in_pieces(product, tiles_from(matrix->tiles, k, column), band);
  amx_release();
}

#endif
#endif
