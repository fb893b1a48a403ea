/* A strip of columns for many pixels at once, where the depth is too short to pay for setting up
 * each register tile. Step k of pixel p reads `origins[p][shift + offsets[k]]`, so no tap may fall
 * in the padding. The weights are packed as in gemm_tile_interface.h. */
#ifndef MSD_KERNELS_SHALLOW_GEMM_INTERFACE_H
#define MSD_KERNELS_SHALLOW_GEMM_INTERFACE_H

#include "kernels/linalg/gemm_fetch.h"

#define MAX_SHALLOW_DEPTH 512
/* A tile of one vector is bound by its loads, so a last one joins the strip before it. */
#define SHALLOW_VECTORS (LANES == 8 ? 3 : TILE_VECTORS)
#define SHALLOW_COLUMNS (SHALLOW_VECTORS * LANES)

/* Fields that are left zero are off. */
typedef struct ShallowGemm {
  const float *const *origins;
  const int64_t *offsets; /* the first is 0 */
  int64_t shift, pixels, depth;
  int64_t run; /* the offsets come in runs of so many consecutive ones */
  const float *weights;
  int64_t columns; /* 1 to SHALLOW_COLUMNS */
  float *out;
  int64_t out_stride;
  Fetches *fetches; /* never NULL */

  const Epilogue *epilogue;
  int64_t first_column;
  const float *residual;
  int64_t residual_stride;

  /* Without an epilogue, so many further products follow, each these many floats further on. */
  int64_t repeats, shift_step, weights_step, out_step;
} ShallowGemm;

/* The height of a shallow GEMM's tiles. More row pointers would not fit the integer registers. */
MSD_INLINE int shallow_rows(int vectors) {
  const int fitting = VECTOR_REGISTERS * 3 / 4 / vectors;
  return fitting < 8 ? fitting : 8;
}

/* The width of the next strip when `remaining` columns are left. */
MSD_INLINE int64_t next_shallow_columns(int64_t remaining) {
  return remaining <= SHALLOW_COLUMNS ? remaining : TILE_COLUMNS;
}

/* In the library, conv.c defines this for each ISA level. See gemm_shared.h. */
SHARED void run_shallow_gemm(const ShallowGemm *shallow) SHARED_AS(run_shallow_gemm);

#endif
