/* A float32 product with constant weights, in fewer multiplications: see paired_tile.h.
 *
 * Inputs: those of gemm_f32, for one matrix and its panels, and then the table of paired_table.h.
 * Params: the epilogue's, the depth of a block, which is a multiple of 16, and the fewest rows that
 * are worth pairing. */
#include "kernels/linalg/gemm_batch.h"
#include "kernels/linalg/paired_rows.h"

enum { PAIRED_TABLE = GEMM_EPILOGUE + EPILOGUE_INPUTS };
enum { PAIRED_BLOCK_DEPTH = EPILOGUE_PARAMS, PAIRED_FEWEST_ROWS };

/* It takes so many rows to make up for one that only fills the last tile. */
#define ROWS_PER_REPEAT 12
/* An activation waits for this many columns, as a single strip is too little to keep it busy. */
#define PAIRED_ACTIVATED_COLUMNS 64

typedef struct PairedJob {
  GemmJob gemm;
  const MsdTensor *table;
  int64_t block_depth, thread_bytes;
} PairedJob;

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

/* Adds the block of the depth that starts at `k` to every sum of a block of rows. */
static void multiply_paired_block(const PairedJob *job, const Product *whole, int64_t k,
                                  int64_t next_rows, PairedBlock *block) {
  Product p = *whole;
  p.depth = min_i64(job->block_depth, whole->depth - k);
  p.left += k;
  p.right = matrix_from(p.right, k, 0);
  const int64_t stride = (job->table->shape[1] - job->block_depth) / MEASURES;
  const float *worths =
      (const float *)job->table->data + k / job->block_depth * job->table->shape[1];
  const float *measures = worths + job->block_depth;
  float *room = (float *)(block + 1);
  block->inputs = room + job->block_depth * MAX_PAIRED_COLUMNS;
  place_rows(block, &p, worths, measures[MEASURE_LEVEL * stride]);

  const bool is_last = k + p.depth == whole->depth;
  const bool activates = is_last && needs_activation_pass(p.epilogue);
  Upcoming upcoming = {.row = is_last ? whole->left + p.rows * p.left_stride : p.left + p.depth,
                       .row_stride = p.left_stride};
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
      upcoming.rows = is_last ? next_rows : p.rows;
    }
    multiply_paired_strip(&strip, block, &upcoming);
    if (activates && (end - activated >= PAIRED_ACTIVATED_COLUMNS || end == p.columns)) {
      activate_rows(p.epilogue, p.out + activated, p.out_stride, p.rows, end - activated);
      activated = end;
    }
  }
}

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
    for (int64_t k = 0; k < p.depth; k += job->block_depth) {
      multiply_paired_block(job, &block, k, min_i64(rows, p.rows - row - rows), scratch);
    }
  }
}

static int64_t paired_thread_bytes(const MsdCall *call) {
  const int64_t rows = min_i64(call->outputs[0].shape[0], MAX_PAIRED_ROWS) + 2 * PAIRED_ROWS;
  const int64_t floats = call->params[PAIRED_BLOCK_DEPTH] * (MAX_PAIRED_COLUMNS + rows);
  return sizeof(PairedBlock) + floats * sizeof(float);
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
      .table = &call->inputs[PAIRED_TABLE],
      .block_depth = call->params[PAIRED_BLOCK_DEPTH],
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
