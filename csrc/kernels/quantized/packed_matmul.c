/* Products of float32 rows with packed weights, and rows gathered from such weights. */
#include "kernels/linalg/gemm_tile.h"
#include "kernels/quantized/packed_matrix.h"

/* A strip of weights this deep is expanded to floats at a time, and stays in the first cache. */
#define STRIP_DEPTH 256
#define STRIP_FLOATS (STRIP_DEPTH * PART_PANELS * PANEL)
#define STRIP_PANELS (TILE_COLUMNS / PANEL)
#define BAND_ROWS 288

/* Entry `index` of 16 floats. Only the lowest four bits of an index count. */
MSD_INLINE vf looked_up(const float *codebook, vu index) {
#if defined(MSD_AVX512)
  return _mm512_permutexvar_ps((__m512i)index, vf_load(codebook));
#elif defined(MSD_AVX2)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(vf_load(codebook), (__m256i)index),
                          _mm256_permutevar8x32_ps(vf_load(codebook + 8), (__m256i)index),
                          (vf)(index << 28));
#elif defined(MSD_NEON)
  const vu bytes = (index & 15) * 0x04040404 + 0x03020100;
  return (vf)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)codebook), (uint8x16_t)bytes);
#else
  index &= 15;
  return (vf){codebook[index[0]], codebook[index[1]], codebook[index[2]], codebook[index[3]]};
#endif
}

/* Step `step` of a line of codes, less its zero point and not yet scaled. */
MSD_INLINE vf level_at(Element element, const float *codebook, const char *line, int vector,
                       int step, vf zero) {
  if (!has_scales(element)) return load_numbers(element, line, vector);
  const int bits = element == ELEMENT_BYTE ? 8 : 4, shift = step * bits;
  const vu words = load_words(line, vector);
  if (element == ELEMENT_LOOKED_UP) return looked_up(codebook, words >> shift);
  if (shift + bits == 32) return to_floats((vi)(words >> shift)) - zero;
  const vf in_place = to_floats((vi)(words & ((1u << bits) - 1) << shift));
  return vf_fma(in_place, vf_splat(1.0f / (float)(1u << shift)), -zero);
}

MSD_INLINE int line_bytes_of(Element element) {
  return element == ELEMENT_FLOAT16 || element == ELEMENT_BFLOAT16 ? 2 * PANEL : 4 * PANEL;
}

/* One row times a panel of each stream. */
MSD_INLINE void multiply_row_as(Element element, const PackedProduct *p, int64_t row,
                                const int64_t *panels) {
  const PackedMatrix *w = &p->w;
  const float *x = p->x + row * p->x_stride;
  const char *lines[ROW_STREAMS];
  vf totals[STREAM_VECTORS] = {{0}};
  UNROLLED for (int s = 0; s < ROW_STREAMS; s++) lines[s] = line_of(&w->codes, panels[s], 0);
  for (int64_t k = 0, block = 0; k < w->depth; block++) {
    vf sums[STREAM_VECTORS] = {{0}}, zeros[STREAM_VECTORS] = {{0}};
    UNROLLED for (int v = 0; v < STREAM_VECTORS; v++) {
      if (!has_scales(element)) continue;
      zeros[v] = load_zeros(w, panels[v / PANEL_VECTORS], block, v % PANEL_VECTORS);
      if (v % PANEL_VECTORS == 0) fetch_later_scales(w, panels[v / PANEL_VECTORS], block);
    }
    for (const int64_t end = min_i64(w->depth, k + w->block); k < end;
         k += codes_per_line(element)) {
      UNROLLED for (int step = 0; step < codes_per_line(element); step++) {
        const vf term = vf_splat(x[k + step]);
        UNROLLED for (int v = 0; v < STREAM_VECTORS; v++) {
          const vf level = level_at(element, w->codebook, lines[v / PANEL_VECTORS],
                                    v % PANEL_VECTORS, step, zeros[v]);
          sums[v] = add_product(sums[v], term, level);
        }
      }
      UNROLLED for (int s = 0; s < ROW_STREAMS; s++) {
        __builtin_prefetch(lines[s] + FETCH_LEAD);
        lines[s] += line_bytes_of(element);
      }
    }
    UNROLLED for (int v = 0; v < STREAM_VECTORS; v++) {
      const vf scale = has_scales(element)
                           ? load_scales(w, panels[v / PANEL_VECTORS], block, v % PANEL_VECTORS)
                           : vf_splat(1.0f);
      totals[v] = vf_fma(sums[v], scale, totals[v]);
    }
  }
  for (int v = 0; v < STREAM_VECTORS; v++) {
    store_row_sums(p, row, panels[v / PANEL_VECTORS], v % PANEL_VECTORS, totals[v]);
  }
}

/* Steps `k` to `end` of a panel as floats, [step][16]. */
MSD_INLINE void expand_panel_as(Element element, const PackedMatrix *w, int64_t panel, int64_t k,
                                int64_t end, float *restrict to) {
  const char *line = line_of(&w->codes, panel, k / codes_per_line(element));
  for (int64_t block = k / w->block; k < end; block++) {
    vf scales[PANEL_VECTORS], zeros[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
      scales[v] = has_scales(element) ? load_scales(w, panel, block, v) : vf_zero();
      zeros[v] = has_scales(element) ? load_zeros(w, panel, block, v) : vf_zero();
    }
    for (const int64_t stop = min_i64(end, (block + 1) * w->block); k < stop;
         k += codes_per_line(element), line += line_bytes_of(element)) {
      UNROLLED for (int step = 0; step < codes_per_line(element); step++, to += PANEL) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
          const vf level = level_at(element, w->codebook, line, v, step, zeros[v]);
          vf_store(to + v * LANES, has_scales(element) ? level * scales[v] : level);
        }
      }
    }
  }
}

/* Unrolled, so that each kind of element is a constant. */
#define FOR_THE_ELEMENT(element, w)                                           \
  UNROLLED for (Element element = ELEMENT_NIBBLE; element <= ELEMENT_FLOAT32; \
                element++) if (element == (w)->codes.element)

static __attribute__((noinline)) void multiply_packed_row(const PackedProduct *p, int64_t row,
                                                          const int64_t *panels) {
  FOR_THE_ELEMENT(element, &p->w) multiply_row_as(element, p, row, panels);
}

static __attribute__((noinline)) void expand_panel(const PackedMatrix *w, int64_t panel, int64_t k,
                                                   int64_t end, float *to) {
  FOR_THE_ELEMENT(element, w) expand_panel_as(element, w, panel, k, end, to);
}

/* Adds steps `k` to `end` of the strip that starts at `panel` to all the rows of a part. */
static inline void multiply_expanded(const PackedProduct *p, const PackedPart *part, int64_t panel,
                                     int64_t k, int64_t end, float *strip) {
  static const GemmTap whole_depth = {0, 0};
  const PackedMatrix *w = &p->w;
  const float *rows[MAX_TILE_ROWS];
  GemmTile tile = {
      .rows = rows,
      .taps = &whole_depth,
      .tap_count = 1,
      .depth = end - k,
      .weights = strip,
      .panel_stride = STRIP_DEPTH * PANEL,
      .depth_stride = PANEL,
      .column_count = (int32_t)min_i64(TILE_COLUMNS, p->columns - panel * PANEL),
      .out_stride = p->out_stride,
      .accumulates = k > 0,
  };
  for (int i = 0; i * PANEL < tile.column_count; i++) {
    expand_panel(w, panel + i, k, end, strip + i * tile.panel_stride);
  }
  const int most = tile_rows(tile.column_count), per_line = codes_per_line(w->codes.element);
  for (int64_t row = part->first_row, index = 0; row < part->end_row; index++) {
    const int64_t rest = part->end_row - row;
    tile.row_count = (int32_t)(rest >= 2 * most ? most : rest > most ? (rest + 1) / 2 : rest);
    for (int i = 0; i < tile.row_count; i++) rows[i] = p->x + (row + i) * p->x_stride + k;
    tile.out = p->out + row * p->out_stride + panel * PANEL;
    /* The first tiles each fetch one panel of the next strip. */
    const int64_t next = panel + STRIP_PANELS + index;
    const bool fetches = index < STRIP_PANELS && next < w->panels;
    tile.upcoming = fetches ? line_of(&w->codes, next, k / per_line) : NULL;
    tile.upcoming_step = w->codes.line_bytes / per_line;
    run_tile(&tile);
    row += tile.row_count;
  }
}

static void multiply_packed_part(void *context, int64_t item, int32_t thread) {
  const PackedProduct *p = context;
  const PackedPart part = part_of(p, item);
  if (p->rows <= MAX_LONE_ROWS) {
    for (int64_t step = 0; step < stream_length(&part); step++) {
      int64_t panels[ROW_STREAMS];
      panels_abreast(&part, step, panels);
      for (int64_t row = 0; row < p->rows; row++) multiply_packed_row(p, row, panels);
    }
  } else {
    float *strip = (float *)p->call->workspace + thread * STRIP_FLOATS;
    const int64_t depth = round_up(even_share(p->w.depth, STRIP_DEPTH), DEPTH_UNIT);
    for (int64_t k = 0; k < p->w.depth; k += depth) {
      for (int64_t panel = part.first_panel; panel < part.end_panel; panel += STRIP_PANELS) {
        multiply_expanded(p, &part, panel, k, min_i64(p->w.depth, k + depth), strip);
      }
    }
  }
  finish_part(p, &part);
}

static void multiply_packed(PackedProduct *p) {
  if (needs_arranging(p)) {
    float *arranged = (float *)p->call->workspace + p->call->threads->count * STRIP_FLOATS;
    for (int64_t row = 0; row < p->rows; row++) arrange_row(p, row, arranged + row * p->w.depth);
    p->x = arranged;
    p->x_stride = p->w.depth;
  }
  for_each_part(p, BAND_ROWS, 1, multiply_packed_part);
}

static int packed_matmul_f32(void *state, MsdCall *call) {
  for_each_product(call, multiply_packed);
  return MSD_OK;
}

static int64_t packed_matmul_f32_workspace(void *state, const MsdCall *call) {
  const MsdTensor *x = &call->inputs[PACKED_X];
  const int64_t depth = packed_depth(call);
  const bool arranges = optional_input(call, PACKED_ORDER) || depth != x->shape[1];
  const int64_t floats = call->threads->count * STRIP_FLOATS + arranges * x->shape[0] * depth;
  return floats * (int64_t)sizeof(float);
}

static inline float number_at(const PanelTable *table, int64_t column, int64_t line) {
  const int lane = (int)(column % PANEL);
  const char *from = line_of(table, column / PANEL, line);
  return load_numbers(table->element, from, lane / LANES)[lane % LANES];
}

static inline void expand_column(const PackedMatrix *w, int64_t column, int64_t depth, float *to) {
  const int per_line = codes_per_line(w->codes.element), bits = 32 / per_line;
  const uint32_t *word = (const uint32_t *)line_of(&w->codes, column / PANEL, 0) + column % PANEL;
  for (int64_t k = 0, block = 0; k < depth; block++) {
    const float scale = number_at(&w->scales, column, block);
    const float zero = w->zeros.data ? number_at(&w->zeros, column, block) : w->centre;
    for (const int64_t end = min_i64(depth, k + w->block); k < end; word += PANEL) {
      for (int shift = 0; shift < 32 && k < end; shift += bits, k++) {
        to[k] = ((float)(*word >> shift & ((1u << bits) - 1)) - zero) * scale;
      }
    }
  }
}

enum { GATHER_COLUMNS = PACKED_CENTRE + 1 };

/* The columns of integer codes that a vector of int64 names, as the rows of the output. An index
 * may count from the end, and one that is out of range gives zeros. */
static int packed_gather_f32(void *state, MsdCall *call) {
  const PackedMatrix w = read_packed_matrix(call, 0);
  const MsdTensor *indices = &call->inputs[PACKED_X], *out = &call->outputs[0];
  const int64_t columns = call->params[GATHER_COLUMNS], depth = out->shape[1];
  for (int64_t row = 0; row < out->shape[0]; row++) {
    const int64_t index = ((const int64_t *)indices->data)[row * indices->strides[0]];
    float *to = (float *)out->data + row * out->strides[0];
    if (index < -columns || index >= columns) {
      memset(to, 0, (size_t)depth * sizeof(float));
    } else {
      expand_column(&w, index < 0 ? index + columns : index, depth, to);
    }
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(packed_matmul_f32, packed_matmul_f32_workspace),
            MSD_KERNEL(packed_gather_f32, NULL))
