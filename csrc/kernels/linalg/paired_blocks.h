/* One block of the rows and of the depth of a paired product, a strip of columns at a time. */
#ifndef MSD_KERNELS_PAIRED_BLOCKS_H
#define MSD_KERNELS_PAIRED_BLOCKS_H

#include "kernels/linalg/paired_rows.h"

/* The table of paired_table.h, and the depth that each of its rows is for. */
typedef struct PairedWeights {
  const MsdTensor *table;
  int64_t block_depth;
} PairedWeights;

/* What the tiles of a strip fetch between them: the next strip's weights, and a row each of the
 * next block's inputs while there are any. Few tiles need both their fetches for the weights. */
typedef struct Upcoming {
  const float *weights;
  const float *row;
  int64_t rows, row_stride;
} Upcoming;

/* The weights of a strip at the common level: in their panel if they can be, and else in `room`. */
static const float *level_weights(const PairedStrip *strip, const float *factors, float *room) {
  const vf first = vf_load(factors), second = vf_load(factors + LANES);
  const bool changes = vi_any(((first != 1) & (first != 0)) | ((second != 1) & (second != 0)));
  if (!changes && PAIRED_COLUMNS == PANEL && strip->depth % GROUP_STEPS == 0)
    return strip->weights[0];
  float *to = room;
  const float *const weights[] = {strip->weights[0], strip->weights[1]};
  const int64_t depth = strip->depth;
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++, to += PAIRED_COLUMNS) {
    vf_store(to, vf_load(weights[0] + k * PANEL) * first);
    vf_store(to + LANES, vf_load(weights[1] + k * PANEL) * second);
  }
  for (int64_t k = depth; k % GROUP_STEPS; k++, to += PAIRED_COLUMNS) {
    vf_store(to, vf_zero());
    vf_store(to + LANES, vf_zero());
  }
  return room;
}

MSD_INLINE PairedCursor start_tile(const PairedStrip *strip, const PairedBlock *block, int tile,
                                   int64_t weight_step, Upcoming *upcoming) {
  const int64_t periods = strip->groups * (GROUP_STEPS / PAIRING_PERIOD);
  const char *weights = (const char *)upcoming->weights + tile * periods * weight_step;
  PairedCursor at = {block->inputs + tile * block->tile_floats,
                     strip->even_weights,
                     {{weights, weight_step}, {weights + weight_step / 2, weight_step}}};
  if (upcoming->rows > 0) {
    at.fetches[1] = (Fetch){(const char *)upcoming->row, PAIRING_PERIOD * sizeof(float)};
    upcoming->row += upcoming->row_stride;
    upcoming->rows--;
  }
  return at;
}

static __attribute__((noinline)) void multiply_paired_strip(const PairedStrip *strip,
                                                            const PairedBlock *block,
                                                            Upcoming *shared) {
  static const int whole[] = {LANES, LANES};
  Upcoming upcoming = *shared; /* stores cannot alias a copy */
  const int64_t step = min_i64(2 * CACHE_LINE, parts_of(PAIRING_PERIOD * CACHE_LINE, block->tiles));
  const int paired = block->paired_tiles;
  int tile = 0;
  if (strip->lanes[PAIRED_VECTORS - 1] < LANES) {
    for (; tile < paired; tile++) {
      const PairedCursor at = start_tile(strip, block, tile, step, &upcoming);
      multiply_in_pairs(strip, at, block->rows + tile * PAIRED_ROWS, strip->lanes,
                        strip->accumulates);
    }
  } else if (strip->accumulates) {
    for (; tile < paired; tile++) {
      const PairedCursor at = start_tile(strip, block, tile, step, &upcoming);
      multiply_in_pairs(strip, at, block->rows + tile * PAIRED_ROWS, whole, true);
    }
  } else {
    for (; tile < paired; tile++) {
      const PairedCursor at = start_tile(strip, block, tile, step, &upcoming);
      multiply_in_pairs(strip, at, block->rows + tile * PAIRED_ROWS, whole, false);
    }
  }
  for (; tile < block->tiles; tile++) {
    multiply_plainly(strip, start_tile(strip, block, tile, step, &upcoming),
                     block->rows + tile * PAIRED_ROWS);
  }
  *shared = upcoming;
}

MSD_INLINE const float *weights_at(const Product *p, int64_t column) {
  return matrix_from(p->right, 0, column).data + (uint64_t)column % PANEL;
}

/* A vector beyond the last column repeats the one before it, and is not stored. */
MSD_INLINE void aim_strip(PairedStrip *strip, const Product *p, const float *measures,
                          int64_t stride, int64_t column) {
  const Epilogue *epilogue = p->epilogue;
  strip->column = column;
  UNROLLED for (int v = 0; v < PAIRED_VECTORS; v++) {
    const int64_t first = column + v * LANES, at = p->first_column + first;
    const int lanes = strip->lanes[v] = (int)max_i64(0, min_i64(LANES, p->columns - first));
    strip->weights[v] = weights_at(p, lanes ? first : column);
    strip->sizes[v] = vf_load(measures + MEASURE_SIZE * stride + at);
    strip->starts[v] = vf_load(measures + MEASURE_START * stride + at);
    strip->biases[v] = epilogue->bias ? load_lanes(epilogue->bias + at, lanes) : vf_zero();
    if (epilogue->scale) strip->scales[v] = load_lanes(epilogue->scale + at, lanes);
    strip->addends[v] = epilogue->scale ? vf_zero() : strip->biases[v];
  }
}

/* Adds the block of the depth that starts at `k` to every sum of a block of rows. The left operand
 * starts at that step. Meanwhile it fetches the rows of `next`. */
static void multiply_paired_block(const PairedWeights *weights, const Product *whole, int64_t k,
                                  Upcoming next, PairedBlock *block) {
  Product p = *whole;
  p.depth = min_i64(weights->block_depth, whole->depth - k);
  p.right = matrix_from(p.right, k, 0);
  const int64_t stride = (weights->table->shape[1] - weights->block_depth) / MEASURES;
  const float *worths =
      (const float *)weights->table->data + k / weights->block_depth * weights->table->shape[1];
  const float *measures = worths + weights->block_depth;
  float *room = (float *)(block + 1);
  block->inputs = room + weights->block_depth * MAX_PAIRED_COLUMNS;
  place_rows(block, &p, worths, measures[MEASURE_LEVEL * stride]);

  const bool is_last = k + p.depth == whole->depth;
  const bool activates = is_last && needs_activation_pass(p.epilogue);
  Upcoming upcoming = {.row = next.row, .row_stride = next.row_stride};
  /* The next inputs are fetched late, as the weights would push them out of the cache again. */
  const int64_t fetching_column =
      max_i64(0, parts_of(p.columns, PAIRED_COLUMNS) - PAIRED_ROWS) * PAIRED_COLUMNS;
  PairedStrip strip = {.depth = p.depth,
                       .groups = parts_of(p.depth, GROUP_STEPS),
                       .accumulates = k > 0,
                       .epilogue = is_last ? p.epilogue : NULL,
                       .fetches_destination = whole->depth * p.columns > CACHED_FLOATS &&
                                              p.rows * p.columns > CACHED_FLOATS};
  for (int64_t column = 0, activated = 0; column < p.columns; column += PAIRED_COLUMNS) {
    const int64_t end = min_i64(column + PAIRED_COLUMNS, p.columns);
    aim_strip(&strip, &p, measures, stride, column);
    if (block->paired_tiles) {
      const float *factors = measures + MEASURE_FACTOR * stride + p.first_column + column;
      strip.even_weights = level_weights(&strip, factors, room);
    }
    upcoming.weights = end < p.columns ? weights_at(&p, end)
                                       : matrix_from(p.right, is_last ? -k : p.depth, 0).data;
    if (column == fetching_column && block->tiles >= PAIRING_PERIOD) {
      upcoming.rows = next.rows;
    }
    multiply_paired_strip(&strip, block, &upcoming);
    if (activates && (end - activated >= ACTIVATED_COLUMNS || end == p.columns)) {
      activate_rows(p.epilogue, p.out + activated, p.out_stride, p.rows, end - activated);
      activated = end;
    }
  }
}

/* The room for a PairedBlock of up to so many rows, and for the weights and inputs after it. */
MSD_INLINE int64_t paired_block_bytes(int64_t rows, int64_t block_depth) {
  rows = min_i64(rows, MAX_PAIRED_ROWS) + 2 * PAIRED_ROWS;
  return sizeof(PairedBlock) + block_depth * (MAX_PAIRED_COLUMNS + rows) * sizeof(float);
}

#endif
