/* The register tile of a paired product, which trades multiplications for additions by Winograd's
 * inner-product identity:
 *
 *   a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1
 *
 * The last two terms belong to one row or to one column, so they are summed beforehand. A core with
 * adders beside its multipliers is busiest if half of the steps go this way, so in every four steps
 * the first two are paired. Every other pair uses the identity with the signs of a1 and b1 changed,
 * so that those terms cancel rather than pile up where the operands are of one sign. */
#ifndef MSD_KERNELS_PAIRED_TILE_H
#define MSD_KERNELS_PAIRED_TILE_H

#include "kernels/linalg/gemm_tile_interface.h"

#define PAIRED_VECTORS 2
#define PAIRED_COLUMNS (PAIRED_VECTORS * LANES)
/* With the weights and the sums of a pair, a tile takes all sixteen registers of AVX2. */
#define PAIRED_ROWS 4
/* The steps after which pairs and signs repeat. */
#define PAIRING_PERIOD 8
/* A tile's inputs lie in groups of so many steps, row after row. */
#define GROUP_STEPS (LANES > PAIRING_PERIOD ? LANES : PAIRING_PERIOD)
#define GROUP_FLOATS (PAIRED_ROWS * GROUP_STEPS)

/* One row of a tile. */
typedef struct PairedRow {
  float *out;
  const float *residual;
  float start; /* minus the sum of the terms a0 * a1 */
  float size;  /* what the row was divided by */
} PairedRow;

/* What the tiles of one strip of columns share. */
typedef struct PairedStrip {
  vf starts[PAIRED_VECTORS], sizes[PAIRED_VECTORS]; /* as a row's */
  vf scales[PAIRED_VECTORS], biases[PAIRED_VECTORS];
  vf addends[PAIRED_VECTORS]; /* for the first block of the depth: the biases, unless scaled */
  const float *even_weights;  /* divided by their sizes, in rows of PAIRED_COLUMNS */
  const float *weights[PAIRED_VECTORS]; /* as they are, in panels */
  int64_t depth, groups, column;
  int lanes[PAIRED_VECTORS];
  bool accumulates, fetches_destination;
  const Epilogue *epilogue; /* NULL for all blocks of the depth but the last */
} PairedStrip;

typedef vf PairedSums[PAIRED_ROWS][PAIRED_VECTORS];

#define EACH_PAIRED_SUM(row, v)                        \
  UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) \
      UNROLLED for (int v = 0; v < PAIRED_VECTORS; v++)

MSD_INLINE vf size_of(vf x) { return (vf)((vi)x & INT32_MAX); }

/* Whether a step is the first of a pair, and whether that changes the signs. */
MSD_INLINE bool starts_pair(int step) { return step % (PAIRING_PERIOD / 2) == 0; }
MSD_INLINE bool subtracts_at(int step) { return step % PAIRING_PERIOD >= PAIRING_PERIOD / 2; }

MSD_INLINE void add_step(PairedSums sums, const float *inputs, vf first, vf second) {
  UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) {
    const vf x = vf_splat(inputs[row * GROUP_STEPS]);
    sums[row][0] = add_product(sums[row][0], x, first);
    sums[row][1] = add_product(sums[row][1], x, second);
  }
}

/* Memory that will be needed soon, of which a tile fetches `step` more bytes in each period. */
typedef struct Fetch {
  const char *at;
  int64_t step;
} Fetch;

/* Where a tile has got to. */
typedef struct PairedCursor {
  const float *inputs, *weights;
  Fetch fetches[2];
} PairedCursor;

MSD_INLINE void fetch_on(Fetch *fetch) {
  __builtin_prefetch(fetch->at, 0, 2);
  fetch->at += fetch->step;
}

#if defined(MSD_AVX2)
/* With no register to spare, compilers spill sums, so this is spelled out. Offsets are in bytes. */
// clang-format off
#define PAIRED_ROW(op, at, first, second)                    \
  "vbroadcastss " at "(%[inputs]), %%ymm14\n"                \
  "vbroadcastss 4+" at "(%[inputs]), %%ymm15\n"              \
  op " %%ymm10, %%ymm14, %%ymm12\n"                          \
  op " %%ymm15, %%ymm8, %%ymm13\n"                           \
  "vfmadd231ps %%ymm12, %%ymm13, " first "\n"                \
  op " %%ymm11, %%ymm14, %%ymm14\n"                          \
  op " %%ymm15, %%ymm9, %%ymm15\n"                           \
  "vfmadd231ps %%ymm14, %%ymm15, " second "\n"
#define PLAIN_ROW(weight0, weight1, at, first, second)       \
  "vbroadcastss " at "(%[inputs]), %%ymm14\n"                \
  "vfmadd231ps %%ymm14, " weight0 ", " first "\n"            \
  "vfmadd231ps %%ymm14, " weight1 ", " second "\n"
#define WEIGHTS(step, weight0, weight1)                      \
  "vmovups 64*" step "(%[weights]), " weight0 "\n"           \
  "vmovups 64*" step "+32(%[weights]), " weight1 "\n"
#define EACH_ROW(ROW, step, ...)                             \
  ROW(__VA_ARGS__, "4*" step, "%0", "%1") ROW(__VA_ARGS__, "32+4*" step, "%2", "%3") \
  ROW(__VA_ARGS__, "64+4*" step, "%4", "%5") ROW(__VA_ARGS__, "96+4*" step, "%6", "%7")
#define PAIRED_STEPS(op, step, next)                         \
  WEIGHTS(step, "%%ymm8", "%%ymm9") WEIGHTS(next, "%%ymm10", "%%ymm11") EACH_ROW(PAIRED_ROW, step, op)
#define PLAIN_STEP(step)                                     \
  WEIGHTS(step, "%%ymm8", "%%ymm9") EACH_ROW(PLAIN_ROW, step, "%%ymm8", "%%ymm9")

MSD_INLINE void add_groups(PairedSums sums, PairedCursor at, const float *end) {
  __asm__ volatile(
      ".p2align 5\n1:\n"
      PLAIN_STEP("2") PAIRED_STEPS("vaddps", "0", "1") PLAIN_STEP("3")
      "prefetcht1 (%[first])\n"
      PLAIN_STEP("6") PAIRED_STEPS("vsubps", "4", "5") PLAIN_STEP("7")
      "prefetcht1 (%[second])\n"
      "add %[first_step], %[first]\n"
      "add %[second_step], %[second]\n"
      "add $512, %[weights]\n"
      "add $128, %[inputs]\n"
      "cmp %[end], %[inputs]\n"
      "jne 1b"
      : "+x"(sums[0][0]), "+x"(sums[0][1]), "+x"(sums[1][0]), "+x"(sums[1][1]),
        "+x"(sums[2][0]), "+x"(sums[2][1]), "+x"(sums[3][0]), "+x"(sums[3][1]),
        [inputs] "+&r"(at.inputs), [weights] "+&r"(at.weights),
        [first] "+&r"(at.fetches[0].at), [second] "+&r"(at.fetches[1].at)
      : [first_step] "r"(at.fetches[0].step), [second_step] "r"(at.fetches[1].step), [end] "r"(end)
      : "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}
// clang-format on
#else
MSD_INLINE void add_pair(PairedSums sums, const float *inputs, const float *weights,
                         bool subtracts) {
  EACH_PAIRED_SUM(row, v) {
    const float a0 = inputs[row * GROUP_STEPS], a1 = inputs[row * GROUP_STEPS + 1];
    const vf b0 = vf_load(weights + v * LANES), b1 = vf_load(weights + PAIRED_COLUMNS + v * LANES);
    sums[row][v] =
        subtracts ? vf_fma(a0 - b1, b0 - a1, sums[row][v]) : vf_fma(a0 + b1, b0 + a1, sums[row][v]);
  }
}

MSD_INLINE void add_groups(PairedSums sums, PairedCursor at, const float *end) {
  for (; at.inputs != end; at.inputs += GROUP_FLOATS) {
    UNROLLED for (int step = 0; step < GROUP_STEPS; step++, at.weights += PAIRED_COLUMNS) {
      if (starts_pair(step)) {
        fetch_on(&at.fetches[subtracts_at(step)]);
        add_pair(sums, at.inputs + step, at.weights, subtracts_at(step));
      } else if (!starts_pair(step - 1)) {
        add_step(sums, at.inputs + step, vf_load(at.weights), vf_load(at.weights + LANES));
      }
    }
  }
}
#endif

/* The sums so far of vector `v` of a row, or what they start from. */
MSD_INLINE vf addend_of(const PairedStrip *strip, const PairedRow *row, int v, int lanes,
                        bool accumulates) {
  return accumulates ? load_lanes(row->out + strip->column + v * LANES, lanes) : strip->addends[v];
}

MSD_INLINE void finish_paired(PairedSums sums, const PairedStrip *strip, const PairedRow *rows,
                              const int *lanes) {
  const int64_t column = strip->column;
  const Epilogue *epilogue = strip->epilogue;
  if (epilogue) {
    if (epilogue->scale) {
      EACH_PAIRED_SUM(row, v)
      sums[row][v] = vf_fma(sums[row][v], strip->scales[v], strip->biases[v]);
    }
    if (rows->residual) {
      EACH_PAIRED_SUM(row, v) {
        sums[row][v] += load_lanes(rows[row].residual + column + v * LANES, lanes[v]);
      }
    }
    if (epilogue->activation == ACTIVATION_CLIP) {
      const vf low = vf_splat(epilogue->alpha), high = vf_splat(epilogue->beta);
      EACH_PAIRED_SUM(row, v) sums[row][v] = clip_vector(sums[row][v], low, high);
    }
  }
  /* All is read before anything is written, as a tile is filled up by repeating a row. */
  UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) {
    float *out = rows[row].out + column;
    UNROLLED for (int v = 0; v < PAIRED_VECTORS; v++) {
      store_lanes(out + v * LANES, sums[row][v], lanes[v]);
    }
  }
}

MSD_INLINE void fetch_destination(const PairedStrip *strip, const PairedRow *rows) {
  if (!strip->fetches_destination) return;
  UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) {
    __builtin_prefetch(rows[row].out + strip->column, 1);
  }
  if (!rows->residual || !strip->epilogue) return;
  UNROLLED for (int row = 0; row < PAIRED_ROWS; row++) {
    __builtin_prefetch(rows[row].residual + strip->column);
  }
}

/* A tile whose rows have been divided by their sizes, and filled up to whole groups with zeros. */
MSD_INLINE void multiply_in_pairs(const PairedStrip *strip, PairedCursor at, const PairedRow *rows,
                                  const int *lanes, bool accumulates) {
  fetch_destination(strip, rows);
  PairedSums sums;
  EACH_PAIRED_SUM(row, v) sums[row][v] = strip->starts[v] + rows[row].start;
  add_groups(sums, at, at.inputs + strip->groups * GROUP_FLOATS);
  EACH_PAIRED_SUM(row, v) {
    const vf addend = addend_of(strip, &rows[row], v, lanes[v], accumulates);
    sums[row][v] = vf_fma(sums[row][v] * rows[row].size, strip->sizes[v], addend);
  }
  finish_paired(sums, strip, rows, lanes);
}

/* A tile whose rows are as they were given. */
MSD_INLINE void multiply_plainly(const PairedStrip *strip, PairedCursor at, const PairedRow *rows) {
  const float *first = strip->weights[0], *second = strip->weights[1];
  const int64_t depth = strip->depth;
  fetch_destination(strip, rows);
  PairedSums sums;
  EACH_PAIRED_SUM(row, v) sums[row][v] = vf_zero();
  for (int64_t group = depth / GROUP_STEPS; group > 0; group--, at.inputs += GROUP_FLOATS) {
    UNROLLED for (int step = 0; step < GROUP_STEPS; step++, first += PANEL, second += PANEL) {
      if (starts_pair(step)) fetch_on(&at.fetches[subtracts_at(step)]);
      add_step(sums, at.inputs + step, vf_load(first), vf_load(second));
    }
  }
  for (int64_t step = 0; step < depth % GROUP_STEPS; step++, first += PANEL, second += PANEL) {
    add_step(sums, at.inputs + step, vf_load(first), vf_load(second));
  }
  EACH_PAIRED_SUM(row, v) {
    sums[row][v] += addend_of(strip, &rows[row], v, strip->lanes[v], strip->accumulates);
  }
  finish_paired(sums, strip, rows, strip->lanes);
}

#endif
