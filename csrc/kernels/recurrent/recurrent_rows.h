/* One row of a quantised state: how it is staged, and its exact sums with a block of weights. */
#ifndef MSD_KERNELS_RECURRENT_ROWS_H
#define MSD_KERNELS_RECURRENT_ROWS_H

#include "kernels/quantized/integer_clamp.h"

/* A single row is bound by its loads, so it takes this many columns at once. */
#define WIDE_VECTORS 8
#define WIDE_COLUMNS (WIDE_VECTORS * LANES)

typedef struct StateRow {
  uint8_t *terms, *levels; /* adjacent, with room for `padded_levels` bytes each */
  uint32_t zero;           /* of the terms */
  uint32_t sum;            /* of the levels, less their zero point */
  /* Where byte products can saturate, the terms are clamped and have these outliers. A row that
   * would have too many has no list. It is split into its high nibbles and its low ones. */
  const Outlier *outliers, *outliers_end;
} StateRow;

MSD_INLINE int64_t padded_levels(int64_t hidden) { return round_up(hidden, CLAMPED_BYTES); }

/* Nibbles take half as long again as bytes. A list also needs room for the parts of one quad. */
MSD_INLINE int64_t most_outliers(int64_t hidden) { return hidden / 4 / 2 + 4; }

/* The terms, the levels, the outliers and their marks. */
MSD_INLINE int64_t staged_row_bytes(int64_t hidden) {
  const int64_t marks = padded_levels(hidden) / CLAMPED_BYTES + (int64_t)sizeof(uint64_t);
  const int64_t outliers = most_outliers(hidden) * (int64_t)sizeof(Outlier);
  return 2 * padded_levels(hidden) + round_up(outliers + marks, CLAMPED_BYTES);
}

#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)

/* An outlier costs a pass over all the columns, so a few floors are tried for the fewest. */
MSD_INLINE Clamp best_clamp(const StateRow *row, int64_t padded) {
  enum { TRIES = 5, STEP = 8, FEW = 1 };
  const Clamp usual = clamp_below((int)row->zero, 1);
  Clamp best = usual;
  int64_t fewest = INT64_MAX;
  for (int tried = 0; tried < TRIES && fewest > FEW; tried++) {
    const int lift = (tried + 1) / 2 * (tried % 2 ? -STEP : STEP);
    const Clamp clamp = {1, (uint8_t)max_i64(0, usual.floor + lift)};
    int64_t cut = 0;
    for (int64_t at = 0; at < padded; at += CLAMPED_BYTES) {
      __m256i clamped;
      cut += __builtin_popcount(clamp_quads(clamp, row->levels + at, &clamped));
    }
    if (cut < fewest) fewest = cut, best = clamp;
  }
  return best;
}

static inline void stage_levels(StateRow *row, int64_t hidden) {
  const int64_t padded = padded_levels(hidden);
  Outlier *first = (Outlier *)(row->levels + padded), *limit = first + most_outliers(hidden);
  uint8_t *terms = row->terms, *levels = row->levels, *marks = (uint8_t *)limit;
  for (int64_t i = hidden; i < padded; i++) levels[i] = (uint8_t)row->zero;
  const Clamp clamp = best_clamp(row, padded);
  clamp_terms(clamp, levels, padded, terms, marks);
  OutlierList list = {first, limit, levels, terms, marks, _mm_set1_epi8((char)clamp.floor)};
  if (list_run(&list, 0, ceil_div(hidden, 4), (Outlier){0})) {
    row->zero -= clamp.floor;
    row->outliers = first;
    row->outliers_end = list.next;
    return;
  }
  for (int64_t i = 0; i < padded; i++) {
    terms[i] = levels[i] >> 4;
    levels[i] &= 15;
  }
}

/* The products of nibbles with so many quads fit a word, and those of so many vectors the
 * registers. */
#define NIBBLE_QUADS 8
#define NIBBLE_VECTORS 4

MSD_INLINE void add_nibble_quads(int quads, int vectors, const uint8_t *high, const uint8_t *low,
                                 Panels panels, vu *sums) {
  vw words[2][NIBBLE_VECTORS];
  UNROLLED for (int quad = 0; quad < quads; quad++) {
    const vi parts[2] = {splat_four_bytes(high + 4 * quad), splat_four_bytes(low + 4 * quad)};
    UNROLLED for (int v = 0; v < vectors; v++) {
      vi weights = load_quad_vector(panels.first + quad * QUAD_BYTES, panels.bytes, v);
      __asm__ volatile("" : "+v"(weights)); /* or it is loaded for each part */
      UNROLLED for (int part = 0; part < 2; part++) {
        const vw products = dot_bytes(parts[part], weights);
        words[part][v] = quad ? added_words(words[part][v], products) : products;
      }
    }
  }
  UNROLLED for (int v = 0; v < vectors; v++) {
    sums[v] += add_word_pairs(dot_words((vi)words[0][v], splat_i32(0x00100010)), words[1][v]);
  }
}

MSD_INLINE void sum_nibbles(int vectors, const StateRow *row, int64_t quads, Panels panels,
                            vu *result) {
  const uint8_t *high = row->terms, *low = row->levels, *const end = high + 4 * quads;
  vu sums[NIBBLE_VECTORS] = {{0}};
  for (; end - high >= 4 * NIBBLE_QUADS; high += 4 * NIBBLE_QUADS, low += 4 * NIBBLE_QUADS) {
    add_nibble_quads(NIBBLE_QUADS, vectors, high, low, panels, sums);
    panels.first += NIBBLE_QUADS * QUAD_BYTES;
  }
  for (; high < end; high += 4, low += 4, panels.first += QUAD_BYTES) {
    add_nibble_quads(1, vectors, high, low, panels, sums);
  }
  UNROLLED for (int v = 0; v < vectors; v++) result[v] = sums[v];
}

#define STATE_FACTORS BYTES_BY_BYTES

#else

#define STATE_FACTORS factors_for(0)

static inline void stage_levels(StateRow *row, int64_t hidden) {
  for (int64_t i = 0; i < hidden; i++) {
    if (stages_bytes(STATE_FACTORS)) {
      row->terms[i] = row->levels[i] ^ STAGED_FLIP;
    } else {
      const uint16_t word = row->levels[i];
      memcpy(row->terms + 2 * i, &word, sizeof word); /* which never passes the next level */
    }
  }
  if (stages_bytes(STATE_FACTORS)) row->zero -= STAGED_FLIP;
}

#endif

/* The sums of a row's terms with `vectors` vectors of columns, which make whole panels. */
MSD_INLINE void sum_row(int vectors, const StateRow *row, int64_t quads, Panels panels,
                        vu *result) {
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  if (!row->outliers) {
    for (int v = 0; v < vectors; v += NIBBLE_VECTORS) {
      sum_nibbles((int)min_i64(vectors, NIBBLE_VECTORS), row, quads, panels, result + v);
      panels.first += NIBBLE_VECTORS * LANES / PANEL_FILTERS * panels.bytes;
    }
    return;
  }
#endif
  vu sums[WIDE_VECTORS];
  UNROLLED for (int v = 0; v < vectors; v++) sums[v] = (vu){0};
  const uint8_t *terms = row->terms;
  const int8_t *quad = panels.first;
  for (; quads > 0; quads--, quad += QUAD_BYTES, terms += staged_quad_bytes(STATE_FACTORS)) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      vi weights[2] = {load_quad_vector(quad, panels.bytes, v)};
      if (stages_bytes(STATE_FACTORS)) {
        sums[v] = add_byte_products(sums[v], splat_four_bytes(terms), weights[0]);
      } else {
        widen_weights(weights[0], weights);
        sums[v] += dot_words(splat_four_bytes(terms), weights[0]) +
                   dot_words(splat_four_bytes(terms + 4), weights[1]);
      }
    }
  }
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  for (const Outlier *next = row->outliers; next != row->outliers_end; next++) {
    add_outlier(next, vectors, panels, sums);
  }
#endif
  UNROLLED for (int v = 0; v < vectors; v++) result[v] = sums[v];
}

#endif
