/* A matrix of weights that stay as narrow as the model has them, and a product with it.
 *
 * Columns lie in panels of 16, padded with zeros. Integer codes are [panel][word][16] of 32-bit
 * words, each with 8 or 4 consecutive codes of one column, the first in its lowest bits. Floats
 * are [panel][depth][16]. Scales and zero points are [panel][block][16], and a weight is
 * (code - zero) * scale. ms_dispatch/storage/code_panels.py is the Python side. */
#ifndef MSD_KERNELS_PACKED_MATRIX_H
#define MSD_KERNELS_PACKED_MATRIX_H

#include "kernels/linalg/gemm_tile_interface.h"
#include "kernels/quantized/integer.h"
#include "simd/half.h"

/* The depth of integer codes is padded to a multiple of this, and so is every block. */
#define DEPTH_UNIT 16
/* How far ahead of itself a stream of weights is fetched. */
#define FETCH_LEAD 2048
/* Reading a weight takes about as long as this many multiply-adds with it. */
#define ROWS_PER_READ 4
/* With no more rows than this, each is quicker to multiply alone. */
#define MAX_LONE_ROWS 2

typedef enum Element {
  ELEMENT_NIBBLE,
  ELEMENT_BYTE,
  ELEMENT_LOOKED_UP, /* a nibble that names one of 16 floats */
  ELEMENT_FLOAT16,
  ELEMENT_BFLOAT16,
  ELEMENT_FLOAT32,
} Element;

/* The input is [rows, depth], and the output and the residual are [rows, columns]. The codes,
 * scales, zero points and bias have a first axis that counts matrices. Where there are several,
 * matrix m multiplies the rows from starts[m] up to starts[m + 1]. Where there is an order, it
 * gives for each step of the depth the input's column, or -1 for none. */
enum {
  PACKED_X,
  PACKED_CODES,
  PACKED_SCALES,
  PACKED_ZEROS,
  PACKED_CODEBOOK,
  PACKED_ORDER,
  PACKED_STARTS,
  PACKED_EPILOGUE
};
/* The centre is the zero point where there is no table of those. */
enum { PACKED_ELEMENT, PACKED_BLOCK, PACKED_CENTRE, PACKED_EPILOGUE_PARAMS };

typedef struct PanelTable {
  const char *data; /* NULL where there is none */
  int64_t panel_bytes, line_bytes;
  Element element;
} PanelTable;

typedef struct PackedMatrix {
  PanelTable codes, scales, zeros;
  const float *codebook;
  int64_t depth, block, panels;
  float centre;
} PackedMatrix;

MSD_INLINE bool has_scales(Element element) { return element <= ELEMENT_LOOKED_UP; }
MSD_INLINE int codes_per_line(Element element) {
  return element == ELEMENT_BYTE ? 4 : has_scales(element) ? 8 : 1;
}

static inline PanelTable read_panel_table(const MsdTensor *tensor, int64_t matrix) {
  if (!tensor) return (PanelTable){0};
  const int64_t width = item_size(tensor);
  const Element half = tensor->dtype.code == MSD_FLOAT ? ELEMENT_FLOAT16 : ELEMENT_BFLOAT16;
  const Element narrow = width == 2 ? half : ELEMENT_BYTE;
  return (PanelTable){(const char *)tensor->data + matrix * tensor->strides[0] * width,
                      tensor->shape[2] * PANEL * width, PANEL * width,
                      width == 4 ? ELEMENT_FLOAT32 : narrow};
}

MSD_INLINE int64_t packed_depth(const MsdCall *call) {
  return call->inputs[PACKED_CODES].shape[2] *
         codes_per_line((Element)call->params[PACKED_ELEMENT]);
}

static inline PackedMatrix read_packed_matrix(const MsdCall *call, int64_t index) {
  const MsdTensor *codes = &call->inputs[PACKED_CODES];
  PackedMatrix matrix = {
      .codes = read_panel_table(codes, index),
      .scales = read_panel_table(optional_input(call, PACKED_SCALES), index),
      .zeros = read_panel_table(optional_input(call, PACKED_ZEROS), index),
      .codebook = optional_floats(call, PACKED_CODEBOOK),
      .depth = packed_depth(call),
      .block = call->params[PACKED_BLOCK],
      .panels = codes->shape[1],
      .centre = (float)call->params[PACKED_CENTRE],
  };
  matrix.codes.element = (Element)call->params[PACKED_ELEMENT];
  return matrix;
}

MSD_INLINE const char *line_of(const PanelTable *table, int64_t panel, int64_t line) {
  return table->data + panel * table->panel_bytes + line * table->line_bytes;
}

MSD_INLINE vu load_words(const char *line, int vector) {
  vu words;
  memcpy(&words, line + vector * VECTOR_BYTES, sizeof words);
  return words;
}

/* Vector number `vector` of a line of 16 plain numbers. */
MSD_INLINE vf load_numbers(Element element, const char *line, int vector) {
  if (element == ELEMENT_FLOAT32) return (vf)load_words(line, vector);
  if (element == ELEMENT_BYTE) {
    return to_floats(load_bytes((const uint8_t *)line + vector * LANES, LANES));
  }
  const char *from = line + vector * LANES * 2;
  return element == ELEMENT_FLOAT16 ? load_float16(from) : (vf)(load_halfwords(from) << 16);
}

MSD_INLINE vf load_scales(const PackedMatrix *w, int64_t panel, int64_t block, int vector) {
  return load_numbers(w->scales.element, line_of(&w->scales, panel, block), vector);
}

MSD_INLINE vf load_zeros(const PackedMatrix *w, int64_t panel, int64_t block, int vector) {
  if (!w->zeros.data) return vf_splat(w->centre);
  const char *line = line_of(&w->zeros, panel, block);
  return w->zeros.element == ELEMENT_BYTE ? load_numbers(ELEMENT_BYTE, line, vector)
                                          : load_numbers(ELEMENT_FLOAT32, line, vector);
}

/* The product of some rows of the input with one matrix. */
typedef struct PackedProduct {
  const MsdCall *call;
  PackedMatrix w;
  int64_t rows, columns;
  const float *x;
  int64_t x_stride, x_depth;
  const int32_t *order;
  float *out;
  int64_t out_stride;
  Epilogue epilogue;
  const float *residual;
  int64_t residual_stride;
  int64_t work;
  /* An item of work is a band of rows, and one of `parts` runs of panels. */
  int64_t band_rows, parts;
} PackedProduct;

/* Calls `multiply` for each matrix that has rows. */
static inline void for_each_product(const MsdCall *call, void (*multiply)(PackedProduct *)) {
  const MsdTensor *x = &call->inputs[PACKED_X], *out = &call->outputs[0];
  const MsdTensor *order = optional_input(call, PACKED_ORDER);
  const MsdTensor *starts = optional_input(call, PACKED_STARTS);
  const MsdTensor *residual = optional_input(call, PACKED_EPILOGUE + EPILOGUE_RESIDUAL);
  for (int64_t index = 0; index < call->inputs[PACKED_CODES].shape[0]; index++) {
    const int64_t first = starts ? ((const int64_t *)starts->data)[index] : 0;
    const int64_t end = starts ? ((const int64_t *)starts->data)[index + 1] : x->shape[0];
    if (first == end) continue;
    PackedProduct p = {
        .call = call,
        .w = read_packed_matrix(call, index),
        .rows = end - first,
        .columns = out->shape[1],
        .x = (const float *)x->data + first * x->strides[0],
        .x_stride = x->strides[0],
        .x_depth = x->shape[1],
        .order = order ? order->data : NULL,
        .out = (float *)out->data + first * out->strides[0],
        .out_stride = out->strides[0],
        .epilogue = read_epilogue(call, PACKED_EPILOGUE, PACKED_EPILOGUE_PARAMS),
        .residual = residual ? (const float *)residual->data + first * residual->strides[0] : NULL,
        .residual_stride = residual ? residual->strides[0] : 0,
    };
    if (p.epilogue.bias) p.epilogue.bias += index * p.columns;
    p.work = (p.rows + ROWS_PER_READ) * p.columns * p.w.depth / 4;
    multiply(&p);
  }
}

/* Whether the input's rows must be brought into the order and to the length of the depth. */
MSD_INLINE bool needs_arranging(const PackedProduct *p) {
  return p->order || p->x_depth != p->w.depth;
}

static inline void arrange_row(const PackedProduct *p, int64_t row, float *to) {
  const float *from = p->x + row * p->x_stride;
  if (p->order) {
    for (int64_t k = 0; k < p->w.depth; k++) to[k] = p->order[k] < 0 ? 0.0f : from[p->order[k]];
    return;
  }
  memcpy(to, from, (size_t)p->x_depth * sizeof(float));
  memset(to + p->x_depth, 0, (size_t)(p->w.depth - p->x_depth) * sizeof(float));
}

/* Items are whole multiples of this many panels, which every tile and row divides. */
#define PART_PANELS 4

typedef struct PackedPart {
  int64_t first_row, end_row, first_panel, end_panel;
} PackedPart;

/* Runs `job` on bands of about `most_rows` rows, a multiple of `row_unit`, by runs of panels. */
static inline void for_each_part(PackedProduct *p, int64_t most_rows, int64_t row_unit,
                                 MsdJob job) {
  p->band_rows = round_up(even_share(p->rows, most_rows), row_unit);
  const int64_t bands = parts_of(p->rows, p->band_rows);
  const int64_t wanted = parts_of(useful_items(p->call, p->work, p->rows > 8 ? 4 : 1), bands);
  p->parts = min_i64(wanted, ceil_div(p->w.panels, PART_PANELS));
  for_each_item(p->call, bands * p->parts, p->work, job, p);
}

MSD_INLINE PackedPart part_of(const PackedProduct *p, int64_t item) {
  const int64_t first_row = item / p->parts * p->band_rows, part = item % p->parts;
  const int64_t units = ceil_div(p->w.panels, PART_PANELS);
  return (PackedPart){first_row, min_i64(p->rows, first_row + p->band_rows),
                      units * part / p->parts * PART_PANELS,
                      min_i64(p->w.panels, units * (part + 1) / p->parts * PART_PANELS)};
}

/* Stores vector number `vector` of a panel's sums in one row, or nothing where it is padding. */
MSD_INLINE void store_row_sums(const PackedProduct *p, int64_t row, int64_t panel, int vector,
                               vf sums) {
  const int64_t column = panel * PANEL + vector * LANES;
  if (column >= p->columns) return;
  store_lanes(p->out + row * p->out_stride + column, sums, lanes_left(column, p->columns));
}

static inline void finish_part(const PackedProduct *p, const PackedPart *part) {
  const Epilogue *epilogue = &p->epilogue;
  const int64_t column = part->first_panel * PANEL, rows = part->end_row - part->first_row;
  const int64_t columns = min_i64(p->columns, part->end_panel * PANEL) - column;
  float *out = p->out + part->first_row * p->out_stride + column;
  if (epilogue->scale || epilogue->bias || p->residual) {
    const float *residual =
        p->residual ? p->residual + part->first_row * p->residual_stride + column : NULL;
    finish_rows(epilogue, out, p->out_stride, rows, column, columns, residual, p->residual_stride);
  } else if (epilogue->activation != ACTIVATION_NONE || epilogue->rescales) {
    activate_rows(epilogue, out, p->out_stride, rows, columns);
  }
}

/* A product of one row is bound by memory, which is quickest in a few long streams. So the panels
 * of a part are cut into this many runs, and it goes through those abreast. */
#define ROW_STREAMS (LANES == 16 ? 4 : 2)
#define STREAM_VECTORS (ROW_STREAMS * PANEL_VECTORS)

MSD_INLINE int64_t stream_length(const PackedPart *part) {
  return ceil_div(part->end_panel - part->first_panel, ROW_STREAMS);
}

/* The panels at step `step` of each stream. One that has run out repeats the last panel. */
MSD_INLINE void panels_abreast(const PackedPart *part, int64_t step, int64_t *panels) {
  UNROLLED for (int stream = 0; stream < ROW_STREAMS; stream++) {
    const int64_t panel = part->first_panel + stream * stream_length(part) + step;
    panels[stream] = min_i64(panel, part->end_panel - 1);
  }
}

MSD_INLINE void fetch_later_scales(const PackedMatrix *w, int64_t panel, int64_t block) {
  __builtin_prefetch(line_of(&w->scales, panel, block) + FETCH_LEAD / 4);
}

#endif
