/* Products of rows that are rounded to 8 bits with packed integer weights. */
#include "kernels/quantized/integer_tile.h"
#include "kernels/quantized/packed_rounding.h"

#define ROUNDED_TILE_ROWS (LANES == 4 ? 4 : 5)
#define ROUNDED_TILE_PANELS (LANES == 16 ? 2 : 1)
#define ROUNDED_TILE_VECTORS (ROUNDED_TILE_PANELS * PANEL_VECTORS)
/* The workspace is the same on every level. */
#define MAX_ROUNDED_TILE_PANELS 2
#define MAX_PADDING_ROWS 2
/* The staged rows of a band share the second-level cache with a widened strip. */
#define ROUNDED_BAND_BYTES (320 * 1024)
#define MIN_ROUNDED_BAND_ROWS 64

/* Where bytes are multiplied as signed ones, codes of 8 bits are lowered by this. */
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS) || defined(MSD_NEON)
#define BYTE_CODE_BIAS 128
#else
#define BYTE_CODE_BIAS 0
#endif

/* The products of 32 nibbles can be summed in words, and no more. */
MSD_INLINE int64_t run_of(const PackedMatrix *w) {
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  if (w->codes.element == ELEMENT_NIBBLE) return short_run(w->block);
#endif
  return rounded_block(w->block);
}

/* Whether the weights are of the commonest kind, whose runs have code of their own with no loop. */
MSD_INLINE bool has_runs_of_32_nibbles(const PackedMatrix *w) {
  return w->codes.element == ELEMENT_NIBBLE && run_of(w) == 32 && w->depth % 32 == 0;
}

/* Adds, in each lane, the products of four codes and four terms. The first of a run adds to 0. */
MSD_INLINE vu add_code_products(Element element, bool is_first, vu sums, vi codes, vi terms) {
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  if (element == ELEMENT_NIBBLE) {
    const vu products = (vu)dot_bytes(codes, terms);
    if (is_first) return products;
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(products));
    return sums;
  }
  /* Moving the codes' signs to the terms keeps each pair of products within a word. */
#if defined(MSD_AVX512)
  terms = (vi)_mm512_mask_sub_epi8((__m512i)terms, _mm512_movepi8_mask((__m512i)codes),
                                   _mm512_setzero_si512(), (__m512i)terms);
  codes = (vi)_mm512_abs_epi8((__m512i)codes);
#else
  terms = (vi)_mm256_sign_epi8((__m256i)terms, (__m256i)codes);
  codes = (vi)_mm256_abs_epi8((__m256i)codes);
#endif
#endif
  if (is_first) sums = (vu){0};
#if defined(MSD_AVX512) || defined(MSD_AVX2) || defined(MSD_NEON)
  return add_byte_products(sums, codes, terms);
#else
  const vi even = (vi)((vw)((vu)terms << 8) >> 8), odd = (vi)((vw)terms >> 8);
  return sums + dot_words(codes & 0x00FF00FF, even) + dot_words(codes >> 8 & 0x00FF00FF, odd);
#endif
}

/* The integer sums of a run, times the activations' scale, plus `offset`. */
MSD_INLINE vf scaled_sums(Element element, vu sums, const RunFactors *factors, vf offset) {
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  if (element == ELEMENT_NIBBLE) sums = dot_words((vi)sums, splat_i32(0x00010001));
#endif
  return vf_fma(to_floats((vi)sums), vf_splat(factors->scale), offset);
}

/* Quad number `quad` of a run of packed lines, as a byte for each code. */
MSD_INLINE vi load_code_quad(Element element, const char *lines, int quad, int vector) {
  if (element == ELEMENT_BYTE) {
    return (vi)(load_words(lines + quad * QUAD_BYTES, vector) ^ BYTE_CODE_BIAS * 0x01010101u);
  }
  return (vi)(load_words(lines + quad / 2 * QUAD_BYTES, vector) >> quad % 2 * 4 & 0x0F0F0F0F);
}

MSD_INLINE float code_bias(Element element) { return element == ELEMENT_BYTE ? BYTE_CODE_BIAS : 0; }

/* The bytes of a panel's codes for 16 steps of the depth. */
MSD_INLINE int unit_bytes(Element element) {
  return DEPTH_UNIT / codes_per_line(element) * QUAD_BYTES;
}

MSD_INLINE void add_row_unit(Element element, bool is_first, vu *sums, const char **lines,
                             const int8_t *terms) {
  UNROLLED for (int quad = 0; quad < DEPTH_UNIT / 4; quad++) {
    const vi four = splat_four_bytes((const uint8_t *)terms + 4 * quad);
    UNROLLED for (int v = 0; v < STREAM_VECTORS; v++) {
      const vi codes = load_code_quad(element, lines[v / PANEL_VECTORS], quad, v % PANEL_VECTORS);
      sums[v] = add_code_products(element, is_first && !quad, sums[v], codes, four);
    }
  }
  UNROLLED for (int s = 0; s < ROW_STREAMS; s++) {
    UNROLLED for (int at = 0; at < unit_bytes(element); at += CACHE_LINE) {
      __builtin_prefetch(lines[s] + FETCH_LEAD + at);
    }
    lines[s] += unit_bytes(element);
  }
}

MSD_INLINE int8_t *staged_rows(const PackedProduct *p, int64_t row) {
  return (int8_t *)p->call->workspace + row * staged_row_bytes(p->w.depth);
}

/* A row that was staged alone, times a panel of each stream. */
MSD_INLINE void multiply_rounded_row_as(Element element, bool in_32s, const PackedProduct *p,
                                        int64_t row, const int64_t *panels) {
  const PackedMatrix *w = &p->w;
  const int64_t depth = w->depth, run = run_of(w);
  const bool has_zeros = w->zeros.data;
  const int8_t *terms = staged_rows(p, row);
  const RunFactors *factors = (const RunFactors *)(terms + depth);
  const char *lines[ROW_STREAMS];
  vf totals[STREAM_VECTORS] = {{0}};
  UNROLLED for (int s = 0; s < ROW_STREAMS; s++) lines[s] = line_of(&w->codes, panels[s], 0);
  for (int64_t k = 0, block = 0, block_end = w->block; k < depth; factors++) {
    vu sums[STREAM_VECTORS] = {{0}};
    if (in_32s) {
      add_row_unit(element, true, sums, lines, terms + k);
      add_row_unit(element, false, sums, lines, terms + k + DEPTH_UNIT);
      k += 2 * DEPTH_UNIT;
    } else {
      for (const int64_t end = min_i64(depth, k + run); k < end; k += DEPTH_UNIT) {
        add_row_unit(element, false, sums, lines, terms + k);
      }
    }
    UNROLLED for (int v = 0; v < STREAM_VECTORS; v++) {
      const int64_t panel = panels[v / PANEL_VECTORS];
      vf offset = vf_splat(factors->offset);
      if (has_zeros) offset *= load_zeros(w, panel, block, v % PANEL_VECTORS) - code_bias(element);
      const vf scale = load_scales(w, panel, block, v % PANEL_VECTORS);
      totals[v] = vf_fma(scaled_sums(element, sums[v], factors, offset), scale, totals[v]);
      if (v % PANEL_VECTORS == 0) fetch_later_scales(w, panel, block);
    }
    if (k == block_end) {
      block++;
      block_end += w->block;
    }
  }
  for (int v = 0; v < STREAM_VECTORS; v++) {
    store_row_sums(p, row, panels[v / PANEL_VECTORS], v % PANEL_VECTORS, totals[v]);
  }
}

static __attribute__((noinline)) void multiply_rounded_row(const PackedProduct *p, int64_t row,
                                                           const int64_t *panels) {
  if (has_runs_of_32_nibbles(&p->w)) {
    multiply_rounded_row_as(ELEMENT_NIBBLE, true, p, row, panels);
  } else if (p->w.codes.element == ELEMENT_NIBBLE) {
    multiply_rounded_row_as(ELEMENT_NIBBLE, false, p, row, panels);
  } else {
    multiply_rounded_row_as(ELEMENT_BYTE, false, p, row, panels);
  }
}

/* Writes the strip from `panel` on as a tile reads it. Each run has its codes as bytes,
 * [quad][vector], and then its zero points and its scales as floats. */
MSD_INLINE void widen_strip_as(Element element, const PackedMatrix *w, int64_t first_panel,
                               vi *restrict strip) {
  const int64_t depth = w->depth, run = run_of(w);
  for (int i = 0; i < ROUNDED_TILE_PANELS; i++) {
    const int64_t panel = min_i64(first_panel + i, w->panels - 1);
    const char *lines = line_of(&w->codes, panel, 0);
    vi *to = strip + i * PANEL_VECTORS;
    for (int64_t k = 0, block = 0; k < depth; to += 2 * ROUNDED_TILE_VECTORS) {
      if (k == (block + 1) * w->block) block++;
      __builtin_prefetch(line_of(&w->scales, panel + ROUNDED_TILE_PANELS, block), 0, 2);
      for (const int64_t end = min_i64(depth, k + run); k < end; k += DEPTH_UNIT) {
        UNROLLED for (int quad = 0; quad < DEPTH_UNIT / 4; quad++, to += ROUNDED_TILE_VECTORS) {
          UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            to[v] = load_code_quad(element, lines, quad, v);
          }
        }
        lines += unit_bytes(element);
      }
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        to[v] = (vi)(load_zeros(w, panel, block, v) - code_bias(element));
        to[ROUNDED_TILE_VECTORS + v] = (vi)load_scales(w, panel, block, v);
      }
    }
  }
}

typedef vf RoundedTotals[ROUNDED_TILE_ROWS][ROUNDED_TILE_VECTORS];
typedef vu RoundedSums[ROUNDED_TILE_ROWS][ROUNDED_TILE_VECTORS];

MSD_INLINE void add_tile_unit(Element element, bool is_first, RoundedSums sums, const vi **strip,
                              const int8_t **terms) {
  UNROLLED for (int quad = 0; quad < DEPTH_UNIT / 4; quad++, *strip += ROUNDED_TILE_VECTORS) {
    UNROLLED for (int row = 0; row < ROUNDED_TILE_ROWS; row++) {
      const vi four = splat_four_bytes((const uint8_t *)*terms + row * DEPTH_UNIT + 4 * quad);
      UNROLLED for (int v = 0; v < ROUNDED_TILE_VECTORS; v++) {
        sums[row][v] =
            add_code_products(element, is_first && !quad, sums[row][v], (*strip)[v], four);
      }
    }
  }
  *terms += ROUNDED_TILE_ROWS * DEPTH_UNIT;
}

/* `parameters` are a run's zero points and scales, in a widened strip. */
MSD_INLINE void add_to_totals(Element element, bool has_zeros, RoundedTotals totals,
                              RoundedSums sums, const RunFactors *factors, const vi *parameters) {
  UNROLLED for (int row = 0; row < ROUNDED_TILE_ROWS; row++) {
    const vf offset = vf_splat(factors[row].offset);
    UNROLLED for (int v = 0; v < ROUNDED_TILE_VECTORS; v++) {
      const vf scaled = scaled_sums(element, sums[row][v], factors + row,
                                    has_zeros ? offset * (vf)parameters[v] : offset);
      totals[row][v] = vf_fma(scaled, (vf)parameters[ROUNDED_TILE_VECTORS + v], totals[row][v]);
    }
  }
}

/* A tile of staged rows times a widened strip. Each run fetches `pace` bytes from `ahead` on. */
MSD_INLINE void multiply_rounded_tile_as(Element element, bool in_32s, const PackedProduct *p,
                                         int64_t first_row, int64_t panel, const vi *strip,
                                         const char *ahead, int64_t pace) {
  const int64_t depth = p->w.depth, run = run_of(&p->w);
  const int8_t *terms = staged_rows(p, first_row);
  const RunFactors *factors = (const RunFactors *)(terms + ROUNDED_TILE_ROWS * depth);
  RoundedTotals totals;
  UNROLLED for (int row = 0; row < ROUNDED_TILE_ROWS; row++) {
    UNROLLED for (int v = 0; v < ROUNDED_TILE_VECTORS; v++) totals[row][v] = vf_zero();
  }
  for (int64_t k = 0; k < depth; ahead += pace) {
    RoundedSums sums = {{{0}}};
    __builtin_prefetch(ahead, 0, 2);
    __builtin_prefetch(ahead + pace / 2, 0, 2);
    if (in_32s) {
      add_tile_unit(element, true, sums, &strip, &terms);
      add_tile_unit(element, false, sums, &strip, &terms);
      k += 2 * DEPTH_UNIT;
    } else {
      for (const int64_t end = min_i64(depth, k + run); k < end; k += DEPTH_UNIT) {
        add_tile_unit(element, false, sums, &strip, &terms);
      }
    }
    if (p->w.zeros.data) {
      add_to_totals(element, true, totals, sums, factors, strip);
    } else {
      add_to_totals(element, false, totals, sums, factors, strip);
    }
    factors += ROUNDED_TILE_ROWS;
    strip += 2 * ROUNDED_TILE_VECTORS;
  }
  const int64_t stride = p->out_stride, rows = p->rows - first_row;
  UNROLLED for (int v = 0; v < ROUNDED_TILE_VECTORS; v++) {
    const int64_t column = panel * PANEL + v * LANES;
    const int count = lanes_left(column, p->columns);
    float *out = p->out + first_row * stride + column;
    for (int row = 0; count > 0 && row < ROUNDED_TILE_ROWS; row++) {
      if (row < rows) store_lanes(out + row * stride, totals[row][v], count);
    }
  }
}

/* The rows before this one are staged in tiles, and the others alone. */
MSD_INLINE int64_t tiled_rows(const PackedProduct *p) {
  const int64_t rest = p->rows % ROUNDED_TILE_ROWS;
  return rest > MAX_LONE_ROWS ? p->rows : p->rows - rest;
}

MSD_INLINE void multiply_rounded_strip_as(Element element, const PackedProduct *p,
                                          const PackedPart *part, int64_t panel, vi *strip) {
  const PackedMatrix *w = &p->w;
  widen_strip_as(element, w, panel, strip);
  /* Between them, the tiles fetch the next strip's codes. */
  const int64_t end = min_i64(part->end_row, tiled_rows(p)), runs = parts_of(w->depth, run_of(w));
  const int64_t tiles = parts_of(end - part->first_row, ROUNDED_TILE_ROWS);
  const int64_t pace = parts_of(ROUNDED_TILE_PANELS * w->codes.panel_bytes, runs * tiles);
  const char *ahead = line_of(&w->codes, panel + ROUNDED_TILE_PANELS, 0);
  for (int64_t row = part->first_row; row < end; row += ROUNDED_TILE_ROWS) {
    if (element == ELEMENT_NIBBLE && has_runs_of_32_nibbles(w)) {
      multiply_rounded_tile_as(element, true, p, row, panel, strip, ahead, pace);
    } else {
      multiply_rounded_tile_as(element, false, p, row, panel, strip, ahead, pace);
    }
    ahead += pace * runs;
  }
}

static __attribute__((noinline)) void multiply_rounded_strip(const PackedProduct *p,
                                                             const PackedPart *part, int64_t panel,
                                                             vi *strip) {
  if (p->w.codes.element == ELEMENT_NIBBLE) {
    multiply_rounded_strip_as(ELEMENT_NIBBLE, p, part, panel, strip);
  } else {
    multiply_rounded_strip_as(ELEMENT_BYTE, p, part, panel, strip);
  }
}

/* The workspace holds the staged rows, and then this much for each thread: a widened strip, or
 * an arranged row. */
MSD_INLINE int64_t strip_bytes(int64_t depth) {
  return round_up(MAX_ROUNDED_TILE_PANELS * PANEL * staged_row_bytes(depth), CACHE_LINE);
}

MSD_INLINE int64_t strip_offset(const MsdCall *call, int64_t depth, int32_t thread) {
  const int64_t staged =
      (call->inputs[PACKED_X].shape[0] + MAX_PADDING_ROWS) * staged_row_bytes(depth);
  return round_up(staged, CACHE_LINE) + thread * strip_bytes(depth);
}

MSD_INLINE void *scratch_of(const PackedProduct *p, int32_t thread) {
  return (char *)p->call->workspace + strip_offset(p->call, p->w.depth, thread);
}

static void multiply_rounded_part(void *context, int64_t item, int32_t thread) {
  const PackedProduct *p = context;
  const PackedPart part = part_of(p, item);
  const int64_t first_lone_row = max_i64(part.first_row, tiled_rows(p));
  /* Lone rows go through the panels of the last few strips, while those are in the cache. */
  const bool is_mixed = part.first_row < first_lone_row && first_lone_row < part.end_row;
  const int64_t batch = is_mixed ? PART_PANELS : p->w.panels;
  for (PackedPart some = part; some.first_panel < part.end_panel; some.first_panel += batch) {
    some.end_panel = min_i64(part.end_panel, some.first_panel + batch);
    for (int64_t panel = some.first_panel;
         part.first_row < first_lone_row && panel < some.end_panel; panel += ROUNDED_TILE_PANELS) {
      multiply_rounded_strip(p, &some, panel, scratch_of(p, thread));
    }
    for (int64_t step = 0; step < stream_length(&some); step++) {
      int64_t panels[ROW_STREAMS];
      panels_abreast(&some, step, panels);
      for (int64_t row = first_lone_row; row < part.end_row; row++) {
        multiply_rounded_row(p, row, panels);
      }
    }
    finish_part(p, &some);
  }
}

static void round_tile_of_rows(void *context, int64_t item, int32_t thread) {
  const PackedProduct *p = context;
  const int64_t first = item * ROUNDED_TILE_ROWS, run = run_of(&p->w);
  const float zero = p->w.zeros.data ? 1 : p->w.centre - code_bias(p->w.codes.element);
  const bool is_tiled = first < tiled_rows(p);
  for (int64_t row = first; row < (is_tiled ? first + ROUNDED_TILE_ROWS : p->rows); row++) {
    const int64_t source = min_i64(row, p->rows - 1); /* the last row also pads its tile */
    const float *x = p->x + source * p->x_stride;
    if (needs_arranging(p)) {
      arrange_row(p, source, scratch_of(p, thread));
      x = scratch_of(p, thread);
    }
    round_row(&p->w, run, zero, x, staged_rows(p, is_tiled ? first : row),
              is_tiled ? (int)(row - first) : 0, is_tiled ? ROUNDED_TILE_ROWS : 1);
  }
}

static void multiply_rounded(PackedProduct *p) {
  const int64_t rounding_work = 16 * p->rows * p->w.depth;
  for_each_item(p->call, ceil_div(p->rows, ROUNDED_TILE_ROWS), rounding_work, round_tile_of_rows,
                p);
  const int64_t fitting = ROUNDED_BAND_BYTES / staged_row_bytes(p->w.depth);
  for_each_part(p, max_i64(MIN_ROUNDED_BAND_ROWS, fitting), ROUNDED_TILE_ROWS,
                multiply_rounded_part);
}

static int packed_matmul_int8(void *state, MsdCall *call) {
  for_each_product(call, multiply_rounded);
  return MSD_OK;
}

static int64_t packed_matmul_int8_workspace(void *state, const MsdCall *call) {
  return strip_offset(call, packed_depth(call), call->threads->count);
}

/* setup.py builds this file once more for each of these CPU features. */
#define MSD_EXTENSIONS "vnni dotprod"

MSD_KERNELS(MSD_KERNEL(packed_matmul_int8, packed_matmul_int8_workspace))
