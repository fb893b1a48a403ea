/* Readies a block of rows for the tiles of a paired product.
 *
 * Pairing adds inputs to weights, so both are first brought to about the same root mean square, by
 * powers of two. A sum's error then goes with the norms of its row and its column, and that of a
 * plain sum with the sum of its terms' sizes. So a row is paired only where the two are alike for
 * every column. Any other, such as a sparse one or one that is not finite, is multiplied plainly.
 */
#ifndef MSD_KERNELS_PAIRED_ROWS_H
#define MSD_KERNELS_PAIRED_ROWS_H

#include "kernels/linalg/gemm_product_interface.h"
#include "kernels/linalg/paired_table.h"

#define MAX_PAIRED_ROWS 256
/* Within these, no square or product on the way overflows, and none that matters underflows. */
#define LEAST_MEAN_SQUARE 0x1p-80f
#define MOST_MEAN_SQUARE 0x1p80f

#define GROUP_VECTORS (GROUP_STEPS / LANES)

/* The paired tiles come first, and then the plain ones. */
typedef struct __attribute__((aligned(64))) PairedBlock {
  PairedRow rows[MAX_PAIRED_ROWS + PAIRED_ROWS];
  float *inputs;
  int64_t tile_floats;
  int paired_tiles, tiles;
  int count; /* of the rows so far */
} PairedBlock;

/* A number for each row of a tile. */
typedef float EachRow __attribute__((vector_size(PAIRED_ROWS * sizeof(float))));
typedef int32_t EachRowBits __attribute__((vector_size(sizeof(EachRow))));

typedef struct RowSums {
  vf squares[PAIRED_ROWS], weighed[PAIRED_ROWS], neighbours[GROUP_VECTORS][PAIRED_ROWS];
} RowSums;

typedef struct Verdicts {
  EachRowBits can_pair;
  EachRow sizes, factors, starts;
} Verdicts;

MSD_INLINE vf with_neighbours_swapped(vf x) {
  vf swapped;
  UNROLLED for (int lane = 0; lane < LANES; lane++) swapped[lane] = x[lane ^ 1];
  return swapped;
}

MSD_INLINE EachRow sum_lanes_of_each(const vf *x) {
#if defined(MSD_AVX2)
  const vf halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
#else
  return (EachRow){vf_sum_lanes(x[0]), vf_sum_lanes(x[1]), vf_sum_lanes(x[2]), vf_sum_lanes(x[3])};
#endif
}

/* Vector number `v` of a group of which `count` steps exist. */
MSD_INLINE vf load_of_group(const float *group, int v, int64_t count) {
  return load_lanes(group + v * LANES, (int)max_i64(0, min_i64(LANES, count - v * LANES)));
}

MSD_INLINE void sum_group(RowSums *sums, const float *const *rows, const float *worths, int64_t k,
                          int64_t count) {
  UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
    const vf worth = vf_load(worths + k + v * LANES);
    UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) {
      const vf x = load_of_group(rows[row] + k, v, count);
      sums->squares[row] = add_product(sums->squares[row], x, x);
      sums->weighed[row] = add_product(sums->weighed[row], size_of(x), worth);
      sums->neighbours[v][row] =
          add_product(sums->neighbours[v][row], x, with_neighbours_swapped(x));
    }
  }
}

/* Minus the sum of the terms a0 * a1. */
MSD_INLINE EachRow starts_of(const RowSums *sums) {
  EachRow starts = {0};
  UNROLLED for (int step = 0; step < GROUP_STEPS; step++) {
    if (!starts_pair(step)) continue;
    const vf *sum = sums->neighbours[step / LANES];
    const int lane = step % LANES;
    const EachRow terms = {sum[0][lane], sum[1][lane], sum[2][lane], sum[3][lane]};
    starts = subtracts_at(step) ? starts + terms : starts - terms;
  }
  return starts;
}

/* A row can be paired if its sizes, weighed by `worths`, add up to its norm at least. */
MSD_INLINE Verdicts judge_rows(const float *const *rows, const float *worths, float level,
                               int64_t depth) {
  RowSums sums = {0};
  int64_t k = 0;
  for (; k + GROUP_STEPS <= depth; k += GROUP_STEPS) sum_group(&sums, rows, worths, k, GROUP_STEPS);
  if (k < depth) sum_group(&sums, rows, worths, k, depth - k);
  const EachRow squares = sum_lanes_of_each(sums.squares),
                weighed = sum_lanes_of_each(sums.weighed);
  const EachRow means = squares * (1.0f / (float)depth);
  /* Of the power of two that is nearest to the root of a mean. */
  const EachRowBits exponents = ((EachRowBits)means >> 24 & 127) - 63;
  const EachRow factors = (EachRow)((127 - exponents) << 23) * level;
  return (Verdicts){
      .can_pair = (means >= LEAST_MEAN_SQUARE) & (means <= MOST_MEAN_SQUARE) &
                  (weighed * weighed >= squares),
      .sizes = (EachRow)((127 + exponents) << 23) * (1 / level),
      .factors = factors,
      .starts = starts_of(&sums) * factors * factors,
  };
}

/* Copies `count` rows, each times its factor, into the groups of a tile. */
MSD_INLINE void copy_rows(float *to, const float *const *rows, EachRow factors, int count,
                          int64_t depth) {
  int64_t k = 0;
  for (; k + GROUP_STEPS <= depth; k += GROUP_STEPS, to += GROUP_FLOATS) {
    UNROLLED for (int at = 0; at < count * GROUP_VECTORS; at++) {
      const int row = at / GROUP_VECTORS, v = at % GROUP_VECTORS;
      vf_store(to + at * LANES, vf_load(rows[row] + k + v * LANES) * factors[row]);
    }
  }
  for (int at = 0; k < depth && at < count * GROUP_VECTORS; at++) {
    const int row = at / GROUP_VECTORS, v = at % GROUP_VECTORS;
    vf_store(to + at * LANES, load_of_group(rows[row] + k, v, depth - k) * factors[row]);
  }
}

MSD_INLINE PairedRow row_of(const Product *p, int64_t index, float start, float size) {
  const float *residual = p->residual ? p->residual + index * p->residual_stride : NULL;
  return (PairedRow){p->out + index * p->out_stride, residual, start, size};
}

MSD_INLINE float *place_of(const PairedBlock *block, int place) {
  return block->inputs + place / PAIRED_ROWS * block->tile_floats +
         place % PAIRED_ROWS * GROUP_STEPS;
}

static void place_row(PairedBlock *block, const float *row, int64_t depth, float factor,
                      PairedRow placed) {
  copy_rows(place_of(block, block->count), &row, (EachRow){factor}, 1, depth);
  block->rows[block->count++] = placed;
}

/* Fills up the last tile by repeating its last row, and gives the number of tiles. */
static int close_tile(PairedBlock *block) {
  for (; block->count % PAIRED_ROWS; block->count++) {
    float *to = place_of(block, block->count);
    for (int64_t at = 0; at < block->tile_floats; at += GROUP_FLOATS) {
      memcpy(to + at, to + at - GROUP_STEPS, GROUP_STEPS * sizeof(float));
    }
    block->rows[block->count] = block->rows[block->count - 1];
  }
  return block->count / PAIRED_ROWS;
}

/* Sorts up to MAX_PAIRED_ROWS rows into tiles. What becomes of one depends on no other. */
static __attribute__((noinline)) void place_rows(PairedBlock *block, const Product *product,
                                                 const float *worths, float level) {
  const Product p = *product; /* stores cannot alias a copy */
  block->tile_floats = round_up(p.depth, GROUP_STEPS) * PAIRED_ROWS;
  block->count = 0;
  int16_t plain[MAX_PAIRED_ROWS];
  int plain_count = 0;
  for (int64_t first = 0; first < p.rows; first += PAIRED_ROWS) {
    const int count = (int)min_i64(PAIRED_ROWS, p.rows - first);
    const float *rows[PAIRED_ROWS];
    UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) {
      rows[row] = p.left + (first + min_i64(row, count - 1)) * p.left_stride;
    }
    const Verdicts verdicts = judge_rows(rows, worths, level, p.depth);
    const EachRowBits can_pair = verdicts.can_pair;
    const bool fill_tile = count == PAIRED_ROWS && block->count % PAIRED_ROWS == 0;
    if (fill_tile && (can_pair[0] & can_pair[1] & can_pair[2] & can_pair[3])) {
      copy_rows(place_of(block, block->count), rows, verdicts.factors, PAIRED_ROWS, p.depth);
      PairedRow *placed = &block->rows[block->count];
      block->count += PAIRED_ROWS;
      UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) {
        placed[row] = row_of(&p, first + row, verdicts.starts[row], verdicts.sizes[row]);
      }
      continue;
    }
    for (int row = 0; row < count; row++) {
      if (can_pair[row]) {
        place_row(block, rows[row], p.depth, verdicts.factors[row],
                  row_of(&p, first + row, verdicts.starts[row], verdicts.sizes[row]));
      } else {
        plain[plain_count++] = (int16_t)(first + row);
      }
    }
  }
  block->paired_tiles = close_tile(block);
  for (int first = 0; first < plain_count; first += PAIRED_ROWS, block->count += PAIRED_ROWS) {
    const float *rows[PAIRED_ROWS];
    UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) {
      const int64_t index = plain[min_i64(first + row, plain_count - 1)];
      rows[row] = p.left + index * p.left_stride;
      block->rows[block->count + row] = row_of(&p, index, 0, 1);
    }
    copy_rows(place_of(block, block->count), rows, (EachRow){1, 1, 1, 1}, PAIRED_ROWS, p.depth);
  }
  block->tiles = block->count / PAIRED_ROWS;
}

#endif
