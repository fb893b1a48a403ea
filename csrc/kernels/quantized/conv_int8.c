/* Integer convolution and matrix product, over weights packed in panels. */
#include "kernels/quantized/integer_outliers.h"
#if defined(MSD_AMX)
#include "kernels/quantized/integer_amx.h"
#endif

/* One pixel reads weights of this size in several streams, each fetched that far ahead. */
#define STREAMED_WEIGHT_BYTES (64 * 1024)
#define WEIGHT_STREAMS (INTEGER_TILE_VECTORS == 2 ? 4 : 2)
#define STREAM_LEAD 1536
/* A panel up to this size still fits the first-level cache once it is widened. */
#define MOST_WIDENED_BYTES 8192

/* What a strip multiplies. */
typedef struct Strip {
  int pixels;
  const uint8_t *const *windows;
  int64_t shift; /* from each of those to the terms that are multiplied */
  Factors factors;
  Panels panels;
  /* The first tiles of a band each fetch one panel of the next filters: this many. */
  int fetching_tiles;
} Strip;

MSD_INLINE void multiply_tile(TileShape shape, const Runs *runs, const uint8_t *const *windows,
                              int64_t shift, Panels panels, PixelSums *result) {
  IntegerSums in_registers = {{{0}}};
  PixelSums *sums = in_registers;
  if (shape.factors == BYTES_BY_FOUR_QUADS) {
    copy_sums(shape, result, in_registers);
    sums = result;
  }
  const uint8_t *pixels[INTEGER_TILE_ROWS];
  UNROLLED for (int row = 0; row < shape.rows; row++) pixels[row] = windows[row];
  if (runs->rows * runs->columns == 1) {
    add_run(shape, sums, pixels, shift, runs->quads, &panels);
  } else {
    for (int64_t run_row = 0; run_row < runs->rows; run_row++) {
      for (int64_t run_column = 0; run_column < runs->columns; run_column++) {
        const int64_t at = run_row * runs->row_bytes + run_column * runs->column_bytes;
        add_run(shape, sums, pixels, shift + at, runs->quads, &panels);
      }
    }
  }
  if (shape.factors != BYTES_BY_FOUR_QUADS) copy_sums(shape, result, sums);
}

/* In whole tiles, but for a last one that a smaller shape covers. */
MSD_INLINE void multiply_strip_as(int vectors, Factors factors, Runs runs, Strip strip,
                                  PixelSums *sums) {
  enum { MOST = INTEGER_TILE_ROWS };
  Panels panels = strip.panels;
  int pixel = 0;
  for (int tile = 0; strip.pixels - pixel > MOST / 2; tile++, pixel += MOST) {
    panels.lead = tile < strip.fetching_tiles ? (TILE_PANELS + tile) * panels.bytes : 0;
    multiply_tile((TileShape){MOST, vectors, factors}, &runs, strip.windows + pixel, strip.shift,
                  panels, sums + pixel);
  }
  panels.lead = pixel == 0 && strip.fetching_tiles ? TILE_PANELS * panels.bytes : 0;
  if (strip.pixels - pixel == 1) {
    multiply_tile((TileShape){1, vectors, factors}, &runs, strip.windows + pixel, strip.shift,
                  panels, sums + pixel);
  } else if (strip.pixels > pixel) {
    multiply_tile((TileShape){MOST / 2, vectors, factors}, &runs, strip.windows + pixel,
                  strip.shift, panels, sums + pixel);
  }
}

MSD_INLINE void multiply_strip_by(Factors factors, const Runs *runs, const Strip *strip,
                                  int64_t filters, PixelSums *sums) {
  if (fits_one_vector(filters)) {
    multiply_strip_as(1, factors, *runs, *strip, sums);
  } else {
    multiply_strip_as(INTEGER_TILE_VECTORS, factors, *runs, *strip, sums);
  }
}

/* Each of the ISA's kinds of factors is spelled out, so that it is a constant in its loops. */
static __attribute__((noinline)) void multiply_strip(const Runs *runs, const Strip *strip,
                                                     int64_t filters, PixelSums *sums) {
  switch (strip->factors) {
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
    case WORDS_BY_WORDS:
      multiply_strip_by(WORDS_BY_WORDS, runs, strip, filters, sums);
      break;
    case BYTES_BY_BYTES:
      multiply_strip_by(BYTES_BY_BYTES, runs, strip, filters, sums);
      break;
    case BYTES_BY_TWO_QUADS:
      multiply_strip_by(BYTES_BY_TWO_QUADS, runs, strip, filters, sums);
      break;
    case BYTES_BY_FOUR_QUADS:
      multiply_strip_by(BYTES_BY_FOUR_QUADS, runs, strip, filters, sums);
      break;
#endif
    default:
      multiply_strip_by(factors_for(0), runs, strip, filters, sums);
  }
}

/* A quad of weights to add to its place in a panel. Together they are too large to be summed
 * in words; see ms_dispatch/operators/quantized/_spills.py. */
typedef struct Spill {
  int8_t weights[QUAD_BYTES];
  int32_t run, quad;
} Spill;

MSD_INLINE void add_spills_as(int rows, const Runs *runs, const Spill *spill, const Spill *end,
                              int64_t lane, const uint8_t *const *pixels, PixelSums *sums,
                              int vector) {
  const TileShape shape = {rows, 1, factors_for(1)};
  IntegerSums spilled = {{{0}}};
  for (; spill < end; spill++) {
    const uint32_t run = (uint32_t)spill->run, columns = (uint32_t)runs->columns;
    int64_t at = spill->quad * staged_quad_bytes(shape.factors);
    if (run) at += run / columns * runs->row_bytes + run % columns * runs->column_bytes;
    if (rows == 1) __builtin_prefetch((const char *)spill + STREAM_LEAD);
    add_quad(shape, spilled, pixels, at, spill->weights + 4 * lane, 0);
  }
  UNROLLED for (int row = 0; row < shape.rows; row++) sums[row][vector] += spilled[row][0];
}

/* Completes the sums of a strip's vector number `vector`, whose first filter is `filter`. */
static inline void add_spills(const IntegerConv *conv, int64_t group, int64_t filter,
                              const Strip *strip, PixelSums *sums, int vector) {
  const MsdTensor *inputs = conv->call->inputs;
  const int64_t panel = group * inputs[INTEGER_WEIGHTS].shape[1] + filter / PANEL_FILTERS;
  const int32_t *starts = (const int32_t *)inputs[INTEGER_SPILL_STARTS].data + panel;
  const Spill *spills = inputs[INTEGER_SPILLS].data;
  if (starts[0] == starts[1]) return;
  const Spill *first = spills + starts[0], *end = spills + starts[1];
  const int64_t lane = filter % PANEL_FILTERS;
  int pixel = 0;
  for (; pixel + 1 < strip->pixels; pixel += INTEGER_TILE_ROWS) {
    add_spills_as(INTEGER_TILE_ROWS, &conv->runs, first, end, lane, strip->windows + pixel,
                  sums + pixel, vector);
  }
  if (pixel < strip->pixels) {
    add_spills_as(1, &conv->runs, first, end, lane, strip->windows + pixel, sums + pixel, vector);
  }
}

#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
/* Widens `count` panels for all of a band's tiles, each of which would otherwise do so. */
MSD_INLINE Panels widen_panels(Panels panels, int64_t count, vi *to) {
  enum { VECTORS = PANEL_FILTERS / LANES };
  const Panels widened = {(const int8_t *)to, 2 * panels.bytes, 0};
  for (int64_t at = 0; at < count * panels.bytes; at += QUAD_BYTES, to += 2 * VECTORS) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      vi pairs[2];
      widen_weights(load_quad_vector(panels.first + at, 0, v), pairs);
      to[v] = pairs[0];
      to[VECTORS + v] = pairs[1];
    }
  }
  return widened;
}
#endif

/* All the pixels of a band, for one tile of filters. Of a single pixel, `products` may hold those
 * with the panels already. */
static inline void convolve_filters(const IntegerConv *conv, const Band *band, Outliers outliers,
                                    int64_t tile, const vu *products) {
  FilterTile filters;
  prepare_filters(conv, band->group, tile, &filters);
  Panels panels = {panel_of(conv, band->group, filters.first), conv->runs.panel_bytes, 0};
  Factors factors = conv->factors;
#if defined(SUMS_BYTE_PRODUCTS_IN_WORDS)
  vi widened[TILE_PANELS * 2 * MOST_WIDENED_BYTES / VECTOR_BYTES];
  if (factors == WORDS_BY_BYTES && band->pixels > 2 * INTEGER_TILE_ROWS &&
      panels.bytes <= MOST_WIDENED_BYTES) {
    panels = widen_panels(panels, ceil_div(filters.count, PANEL_FILTERS), widened);
    factors = WORDS_BY_WORDS;
  }
#endif
  for (int64_t first = 0; first < band->pixels; first += STRIP_PIXELS) {
    const Strip strip = {(int)min_i64(STRIP_PIXELS, band->pixels - first),
                         band->windows + first,
                         outliers.to_clamped,
                         factors,
                         panels,
                         first ? 0 : TILE_PANELS};
    PixelSums sums[STRIP_PIXELS];
    if (products) {
      memcpy(sums[0], products, sizeof sums[0]);
    } else {
      multiply_strip(&conv->runs, &strip, filters.count, sums);
    }
    if (fits_one_vector(filters.count)) {
      add_outliers(&outliers, first, 1, panels, sums);
    } else {
      add_outliers(&outliers, first, INTEGER_TILE_VECTORS, panels, sums);
    }
    for (int v = 0; v < filters.vectors && optional_input(conv->call, INTEGER_SPILLS); v++) {
      add_spills(conv, band->group, filters.first + v * LANES, &strip, sums, v);
    }
    finish_strip(conv, band, &filters, first, strip.pixels, sums);
  }
}

MSD_INLINE void multiply_streams_as(Factors factors, const Runs *runs, const uint8_t *pixel,
                                    const int8_t *panel, int64_t stream_bytes,
                                    IntegerSums *result) {
  const TileShape shape = {1, INTEGER_TILE_VECTORS, factors};
  IntegerSums sums[WEIGHT_STREAMS];
  UNROLLED for (int s = 0; s < WEIGHT_STREAMS; s++) {
    UNROLLED for (int v = 0; v < shape.vectors; v++) sums[s][0][v] = (vu){0};
  }
  for (int64_t quad = 0; quad < runs->quads; quad++, panel += QUAD_BYTES) {
    UNROLLED for (int s = 0; s < WEIGHT_STREAMS; s++) {
      const int8_t *weights = panel + s * stream_bytes;
      UNROLLED for (int i = 0; i < TILE_PANELS; i++) {
        __builtin_prefetch(weights + i * runs->panel_bytes + STREAM_LEAD);
      }
      add_quad(shape, sums[s], &pixel, quad * staged_quad_bytes(factors), weights,
               runs->panel_bytes);
    }
  }
  UNROLLED for (int s = 0; s < WEIGHT_STREAMS; s++) copy_sums(shape, result[s], sums[s]);
}

/* Fetches what completes the sums of a tile of filters: their sums, scales and first spills. */
MSD_INLINE void fetch_filter_tables(const MsdCall *call, int64_t group, int64_t filter) {
  const int32_t tables[] = {INTEGER_WEIGHT_SUMS, INTEGER_SCALE};
  UNROLLED for (int i = 0; i < 2; i++) {
    const MsdTensor *table = optional_input(call, tables[i]);
    if (!table) continue;
    const int64_t at = group * table->strides[0] + filter * table->strides[1];
    __builtin_prefetch((const int32_t *)table->data + at);
  }
  if (!optional_input(call, INTEGER_SPILLS)) return;
  const int64_t panel = group * call->inputs[INTEGER_WEIGHTS].shape[1] + filter / PANEL_FILTERS;
  const int32_t *starts = (const int32_t *)call->inputs[INTEGER_SPILL_STARTS].data + panel;
  const char *spills = (const char *)((const Spill *)call->inputs[INTEGER_SPILLS].data + starts[0]);
  const int64_t bytes = min_i64(STREAM_LEAD, (starts[1] - starts[0]) * (int64_t)sizeof(Spill));
  for (int64_t at = 0; at < bytes; at += QUAD_BYTES) __builtin_prefetch(spills + at, 0, 2);
}

/* One pixel is bound by memory, which is quickest in a few long streams. This takes it through
 * the band's first whole tiles of filters, and gives the first tile that it leaves. */
static inline int64_t convolve_in_streams(const IntegerConv *conv, const Band *band) {
  const Runs *runs = &conv->runs;
  const int64_t whole = conv->call->outputs[0].shape[AXIS_CHANNEL] / INTEGER_TILE_FILTERS;
  const int64_t first = band->first_tile;
  const int64_t length = (min_i64(band->end_tile, whole) - first) / WEIGHT_STREAMS;
  const int64_t stream_bytes = length * TILE_PANELS * runs->panel_bytes;
  if (runs->rows * runs->columns != 1 || WEIGHT_STREAMS * stream_bytes < STREAMED_WEIGHT_BYTES) {
    return first;
  }
  for (int64_t tile = first; tile < first + length; tile++) {
    const int8_t *panel = panel_of(conv, band->group, tile * INTEGER_TILE_FILTERS);
    IntegerSums sums[WEIGHT_STREAMS];
    for (int s = 0; s < WEIGHT_STREAMS; s++) {
      fetch_filter_tables(conv->call, band->group, (tile + s * length) * INTEGER_TILE_FILTERS);
    }
    if (conv->bytes) {
      multiply_streams_as(BYTES_BY_BYTES, runs, band->staged, panel, stream_bytes, sums);
    } else {
      multiply_streams_as(WORDS_BY_BYTES, runs, band->staged, panel, stream_bytes, sums);
    }
    for (int s = 0; s < WEIGHT_STREAMS; s++) {
      convolve_filters(conv, band, (Outliers){0}, tile + s * length, sums[s][0]);
    }
  }
  return first + WEIGHT_STREAMS * length;
}

MSD_INLINE int64_t thread_bytes(const IntegerConv *conv) {
#if defined(MSD_AMX)
  return band_bytes(conv) + max_i64(outlier_bytes(conv), unfolded_bytes(conv));
#else
  return band_bytes(conv) + outlier_bytes(conv);
#endif
}

static inline void convolve_band(IntegerConv *conv, const Band *band) {
#if defined(MSD_AMX)
  if (band->pixels >= MIN_PIXELS_FOR_AMX) {
    convolve_band_on_amx(conv, band);
    return;
  }
#endif
  Outliers outliers = {0};
  if (!stage_clamped(conv, band, &outliers)) {
    stage_band(conv, band->x, band->first_row, band->rows, band->staged);
    index_band(conv, band);
  }
  int64_t tile = band->pixels == 1 ? convolve_in_streams(conv, band) : band->first_tile;
  for (; tile < band->end_tile; tile++) convolve_filters(conv, band, outliers, tile, NULL);
}

static void convolve_integer_band(void *context, int64_t item, int32_t thread) {
  IntegerConv conv = *(const IntegerConv *)context;
  const MsdCall *call = conv.call;
  const Band band =
      locate_band(&conv, item, (uint8_t *)call->workspace + thread * thread_bytes(&conv));
  convolve_band(&conv, &band);
  const int64_t first = band.first_tile * INTEGER_TILE_FILTERS;
  const int64_t end =
      min_i64(band.end_tile * INTEGER_TILE_FILTERS, call->outputs[0].shape[AXIS_CHANNEL]);
  add_residual(call, band.y + first, band.pixels, end - first);
}

static inline int64_t integer_conv_workspace(void *state, const MsdCall *call) {
  const IntegerConv conv = plan_integer_conv(call);
  return call->threads->count * thread_bytes(&conv);
}

static inline int integer_conv(void *state, MsdCall *call) {
  IntegerConv conv = plan_integer_conv(call);
  conv.zero = unsigned_x_zero(call);
  for_each_item(call, band_count(&conv), conv.work, convolve_integer_band, &conv);
  return MSD_OK;
}

/* Packs weights that are known only at run time. The input is [group, filter, row, column,
 * channel]; the outputs are the panels and each filter's sum; the param says that every tap is a
 * run of its own, as in a dilated convolution. uint8 weights are lowered by 128. */
static inline int pack_integer_weights(void *state, MsdCall *call) {
  const MsdTensor *w = &call->inputs[0], *panels = &call->outputs[0];
  const int64_t *shape = w->shape, *strides = w->strides;
  const uint8_t flip = sign_flip(w) ^ 0x80;
  int32_t *sums = call->outputs[1].data;
  memset(panels->data, 0, (size_t)element_count(panels));
  for (int64_t index = 0; index < shape[0] * shape[1]; index++) {
    const int64_t group = index / shape[1], filter = index % shape[1];
    const uint8_t *from = (const uint8_t *)w->data + group * strides[0] + filter * strides[1];
    int8_t *to = (int8_t *)panels->data + group * panels->strides[0] +
                 filter / PANEL_FILTERS * panels->strides[1] + filter % PANEL_FILTERS * 4;
    int64_t term = 0;
    int32_t sum = 0;
    for (int64_t row = 0; row < shape[2]; row++) {
      for (int64_t column = 0; column < shape[3]; column++) {
        const uint8_t *tap = from + row * strides[2] + column * strides[3];
        for (int64_t channel = 0; channel < shape[4]; channel++, term++) {
          const int8_t weight = (int8_t)(tap[channel * strides[4]] ^ flip);
          to[(term >> 2) * QUAD_BYTES + (term & 3)] = weight;
          sum += weight;
        }
        if (call->params[0] || column == shape[3] - 1) term = round_up(term, 4);
      }
    }
    sums[index] = sum;
  }
  return MSD_OK;
}

/* setup.py builds this file once more for each of these CPU features. */
#define MSD_EXTENSIONS "vnni dotprod amx"

MSD_KERNELS(MSD_KERNEL(integer_conv, integer_conv_workspace),
            MSD_KERNEL(pack_integer_weights, NULL))
