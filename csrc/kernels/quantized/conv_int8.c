/* Integer convolution and matrix product, over weights packed in panels. */
#include "kernels/quantized/integer_outliers.h"
#include "kernels/quantized/integer_window.h"

#define INTEGER_BAND_BYTES (128 * 1024)
#define TILE_PANELS (INTEGER_TILE_FILTERS / PANEL_FILTERS)
/* With fewer filters than this, looking for outliers takes longer than it saves. */
#define MIN_FILTERS_FOR_WINDOW 96
/* One pixel reads weights of this size in several streams, each fetched that far ahead. */
#define STREAMED_WEIGHT_BYTES (64 * 1024)
#define WEIGHT_STREAMS (INTEGER_TILE_VECTORS == 2 ? 4 : 2)
#define STREAM_LEAD 1536

/* The terms of one output's sum: a grid of runs that are each contiguous in the staged input. */
typedef struct Runs {
  int64_t rows, row_bytes;
  int64_t columns, column_bytes;
  int64_t terms, quads; /* in one run; the weights of its last quad are padded with zeros */
  int64_t panel_bytes;
} Runs;

typedef struct IntegerConv {
  const MsdCall *call;
  Bands bands;
  Runs runs;
  Factors factors;
  bool bytes;          /* whether activations are staged as bytes, or else as words */
  int64_t pixel_bytes; /* when staged */
  uint8_t zero;        /* of the staged activations, before STAGED_FLIP */
  int64_t parts;       /* into which a band's filters are split among threads */
  int64_t work;
} IntegerConv;

static inline IntegerConv plan_integer_conv(const MsdCall *call) {
  const int64_t *params = call->params, *y_shape = call->outputs[0].shape;
  const int64_t channels = call->inputs[INTEGER_X].shape[AXIS_CHANNEL];
  const int64_t taps = params[INTEGER_KERNEL_ROWS] * params[INTEGER_KERNEL_COLUMNS];
  IntegerConv conv = {.call = call, .factors = factors_for(params[INTEGER_NARROW_QUADS])};
  conv.bytes = stages_bytes(conv.factors);
  conv.pixel_bytes = conv.bytes ? channels : 2 * channels;
  conv.work = element_count(&call->outputs[0]) * taps * channels;

  const int64_t planes = max_i64(1, y_shape[AXIS_IMAGE] * y_shape[AXIS_GROUP]);
  const int64_t shares = ceil_div(useful_threads(call, conv.work), planes);
  const int by_filters = y_shape[AXIS_CHANNEL] > y_shape[AXIS_ROW] * y_shape[AXIS_COLUMN];
  conv.bands = plan_bands(call, 2 * channels, INTEGER_BAND_BYTES, by_filters ? 1 : shares);
  conv.parts = by_filters ? shares : 1;

  const int dilated = params[INTEGER_COLUMN_DILATION] > 1;
  Runs *runs = &conv.runs;
  runs->rows = params[INTEGER_KERNEL_ROWS];
  runs->row_bytes = params[INTEGER_ROW_DILATION] * conv.bands.staged_columns * conv.pixel_bytes;
  runs->columns = dilated ? params[INTEGER_KERNEL_COLUMNS] : 1;
  runs->column_bytes = params[INTEGER_COLUMN_DILATION] * conv.pixel_bytes;
  runs->terms = dilated ? channels : channels * params[INTEGER_KERNEL_COLUMNS];
  runs->quads = ceil_div(runs->terms, 4);
  runs->panel_bytes = runs->rows * runs->columns * runs->quads * QUAD_BYTES;
  return conv;
}

MSD_INLINE uint8_t *stage_padding(int bytes, uint8_t *to, int64_t count, uint8_t zero) {
  if (bytes) {
    for (int64_t i = 0; i < count; i++) to[i] = zero ^ STAGED_FLIP;
    return to + count;
  }
  for (int64_t i = 0; i < count; i++) ((uint16_t *)to)[i] = zero;
  return to + 2 * count;
}

MSD_INLINE uint8_t *stage_values(int bytes, uint8_t *restrict to, const uint8_t *restrict from,
                                 int64_t count, uint8_t flip) {
  if (bytes) {
    for (int64_t i = 0; i < count; i++) to[i] = from[i] ^ flip ^ STAGED_FLIP;
    return to + count;
  }
  for (int64_t i = 0; i < count; i++) ((uint16_t *)to)[i] = from[i] ^ flip;
  return to + 2 * count;
}

static inline void stage_band(const IntegerConv *conv, const uint8_t *image, int64_t first_row,
                              int64_t rows, uint8_t *to) {
  const MsdCall *call = conv->call;
  const MsdTensor *x = &call->inputs[INTEGER_X];
  const int64_t channels = x->shape[AXIS_CHANNEL], step = x->strides[AXIS_COLUMN];
  const int64_t top = first_row * call->params[INTEGER_ROW_STRIDE] - call->params[INTEGER_PAD_TOP];
  const int64_t bottom = top + staged_row_count(call->params, rows);
  const uint8_t flip = sign_flip(x), zero = unsigned_x_zero(call);
  for (int64_t row = top; row < bottom; row++) {
    const RowSpan span = row_span(call, &conv->bands, image, row);
    const int64_t after = conv->bands.staged_columns - span.before - span.count;
    const int64_t joined = step == channels ? span.count : 1;
    to = stage_padding(conv->bytes, to, span.before * channels, zero);
    for (int64_t pixel = 0; pixel < span.count; pixel += joined) {
      to = stage_values(conv->bytes, to, span.from + pixel * step, joined * channels, flip);
    }
    to = stage_padding(conv->bytes, to, after * channels, zero);
  }
}

MSD_INLINE void multiply_tile(TileShape shape, const Runs *runs, const uint8_t *const *starts,
                              Panels panels, TileSums result) {
  TileSums sums = {{{0}}};
  const uint8_t *pixels[INTEGER_TILE_ROWS];
  for (int row = 0; row < shape.rows; row++) pixels[row] = starts[row];
  for (int64_t run_row = 0; run_row < runs->rows; run_row++) {
    for (int64_t run_column = 0; run_column < runs->columns; run_column++) {
      const int64_t at = run_row * runs->row_bytes + run_column * runs->column_bytes;
      add_run(shape, sums, pixels, at, runs->quads, &panels);
    }
  }
  copy_sums(shape, result, sums);
}

/* What one tile multiplies. */
typedef struct IntegerTile {
  int rows;
  int64_t filters;
  const uint8_t *const *pixels;
  Panels panels;
} IntegerTile;

MSD_INLINE void multiply_rows(int vectors, Factors factors, const Runs *runs,
                              const IntegerTile *tile, TileSums sums) {
  const int most = INTEGER_TILE_ROWS;
  if (tile->rows == 1) {
    multiply_tile((TileShape){1, vectors, factors}, runs, tile->pixels, tile->panels, sums);
  } else if (tile->rows <= most / 2) {
    multiply_tile((TileShape){most / 2, vectors, factors}, runs, tile->pixels, tile->panels, sums);
  } else {
    multiply_tile((TileShape){most, vectors, factors}, runs, tile->pixels, tile->panels, sums);
  }
}

/* Picks the smallest shape that covers a tile. */
static __attribute__((noinline)) void multiply_pixels(const IntegerConv *conv,
                                                      const IntegerTile *tile, TileSums sums) {
  /* Unrolled, so that each of the ISA's kinds of factors is a constant. */
  UNROLLED for (int narrow_quads = 0; narrow_quads <= 2; narrow_quads++) {
    const Factors factors = factors_for(narrow_quads);
    if (factors != conv->factors) continue;
    if (fits_one_vector(tile->filters)) {
      multiply_rows(1, factors, &conv->runs, tile, sums);
    } else {
      multiply_rows(INTEGER_TILE_VECTORS, factors, &conv->runs, tile, sums);
    }
    return;
  }
}

/* A quad of weights to add to its place in a panel. Together they are too large to be summed
 * in words; see ms_dispatch/operators/quantized/_spills.py. */
typedef struct Spill {
  int8_t weights[QUAD_BYTES];
  int32_t run, quad;
} Spill;

MSD_INLINE void add_spills_as(int rows, const Runs *runs, const Spill *spill, const Spill *end,
                              int64_t lane, const uint8_t *const *pixels, TileSums sums,
                              int vector) {
  const TileShape shape = {rows, 1, factors_for(1)};
  TileSums spilled = {{{0}}};
  for (; spill < end; spill++) {
    const uint32_t run = (uint32_t)spill->run, columns = (uint32_t)runs->columns;
    int64_t at = spill->quad * staged_quad_bytes(shape.factors);
    if (run) at += run / columns * runs->row_bytes + run % columns * runs->column_bytes;
    if (rows == 1) __builtin_prefetch((const char *)spill + STREAM_LEAD);
    add_quad(shape, spilled, pixels, at, spill->weights + 4 * lane, 0);
  }
  UNROLLED for (int row = 0; row < shape.rows; row++) sums[row][vector] += spilled[row][0];
}

/* Completes the sums of a tile's vector number `vector`, whose first filter is `filter`. */
static inline void add_spills(const IntegerConv *conv, int64_t group, int64_t filter,
                              const IntegerTile *tile, TileSums sums, int vector) {
  const MsdTensor *inputs = conv->call->inputs;
  const int64_t panel = group * inputs[INTEGER_WEIGHTS].shape[1] + filter / PANEL_FILTERS;
  const int32_t *starts = (const int32_t *)inputs[INTEGER_SPILL_STARTS].data + panel;
  const Spill *spills = inputs[INTEGER_SPILLS].data;
  if (starts[0] == starts[1]) return;
  const Spill *first = spills + starts[0], *end = spills + starts[1];
  const int64_t lane = filter % PANEL_FILTERS;
  if (tile->rows == 1) {
    add_spills_as(1, &conv->runs, first, end, lane, tile->pixels, sums, vector);
  } else {
    add_spills_as(INTEGER_TILE_ROWS, &conv->runs, first, end, lane, tile->pixels, sums, vector);
  }
}

/* The sum of a pixel's terms, each less the zero point: what a weight's zero point multiplies. */
static inline uint32_t sum_of_terms(const IntegerConv *conv, const uint8_t *pixel, uint8_t zero) {
  const Runs *runs = &conv->runs;
  uint32_t sum = 0;
  for (int64_t row = 0; row < runs->rows; row++) {
    for (int64_t column = 0; column < runs->columns; column++) {
      const uint8_t *run = pixel + row * runs->row_bytes + column * runs->column_bytes;
      if (conv->bytes) {
        for (int64_t i = 0; i < runs->terms; i++) sum += run[i] ^ STAGED_FLIP;
      } else {
        for (int64_t i = 0; i < runs->terms; i++) sum += ((const uint16_t *)run)[i];
      }
    }
  }
  return sum - (uint32_t)(runs->rows * runs->columns * runs->terms) * zero;
}

/* One thread's part of the workspace: the staged band, and three tables with an entry a pixel. */
typedef struct Staged {
  uint8_t *input;
  const uint8_t **pixels; /* where each output pixel's window starts, padded to whole tiles */
  uint32_t *term_sums;    /* filled only for weights with a zero point */
  /* Where activations were clamped: a list, and where the outliers of each pixel end in it. */
  const Outliers *outliers;
  uint32_t *outlier_ends;
} Staged;

MSD_INLINE int64_t table_length(const IntegerConv *conv) {
  return round_up(conv->bands.rows * conv->call->outputs[0].shape[AXIS_COLUMN], 16);
}

MSD_INLINE int64_t staged_bytes(const IntegerConv *conv) {
  return conv->bands.bytes + table_length(conv) * (int64_t)(sizeof(void *) + 2 * sizeof(uint32_t));
}

static inline Staged index_band(const IntegerConv *conv, uint8_t *memory, int64_t rows) {
  const MsdCall *call = conv->call;
  const int64_t columns = call->outputs[0].shape[AXIS_COLUMN];
  const int64_t column_step = call->params[INTEGER_COLUMN_STRIDE] * conv->pixel_bytes;
  const int64_t row_step =
      call->params[INTEGER_ROW_STRIDE] * conv->bands.staged_columns * conv->pixel_bytes;
  const uint8_t **pixels = (const uint8_t **)(memory + conv->bands.bytes);
  uint32_t *term_sums = (uint32_t *)(pixels + table_length(conv));
  const Staged staged = {memory, pixels, term_sums, NULL, term_sums + table_length(conv)};
  int64_t count = 0;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t column = 0; column < columns; column++) {
      pixels[count++] = memory + row * row_step + column * column_step;
    }
  }
  if (optional_input(call, INTEGER_WEIGHT_ZERO)) {
    for (int64_t i = 0; i < count; i++)
      staged.term_sums[i] = sum_of_terms(conv, pixels[i], conv->zero);
  }
  while (count % INTEGER_TILE_ROWS) pixels[count++] = memory;
  return staged;
}

/* Whether a band of a matrix product, whose weights would take words, may be clamped instead. */
MSD_INLINE bool may_clamp(const IntegerConv *conv, int64_t pixels) {
  const int64_t *params = conv->call->params, terms = conv->runs.terms;
  const bool is_pixelwise = params[INTEGER_KERNEL_ROWS] * params[INTEGER_KERNEL_COLUMNS] *
                                params[INTEGER_ROW_STRIDE] * params[INTEGER_COLUMN_STRIDE] ==
                            1;
  return !conv->bytes && factors_for(2) == BYTES_BY_QUAD_PAIRS && is_pixelwise && terms % 8 == 0 &&
         pixels > 1 && pixels * terms <= INT32_MAX &&
         conv->call->outputs[0].shape[AXIS_CHANNEL] / conv->parts >= MIN_FILTERS_FOR_WINDOW;
}

/* Stages a band as clamped bytes if that is worth it, and then changes `conv` to match. The list
 * of outliers takes the room that words would have needed. */
static inline bool stage_clamped(IntegerConv *conv, const uint8_t *image, int64_t first_row,
                                 int64_t rows, uint8_t *memory, Staged *staged) {
  const int64_t pixels = rows * conv->call->outputs[0].shape[AXIS_COLUMN], terms = conv->runs.terms;
  if (!may_clamp(conv, pixels)) return false;
  IntegerConv narrow = *conv;
  narrow.bytes = true;
  narrow.pixel_bytes = terms;
  stage_band(&narrow, image, first_row, rows, memory);
  const ByteWindow window = choose_byte_window(memory, (int32_t)(pixels * terms), conv->zero);
  if (!window.narrow_quads) return false;
  *staged = index_band(&narrow, memory, rows);
  Outliers *const outliers = (Outliers *)(memory + pixels * terms), *end = outliers;
  for (int64_t pixel = 0; pixel < pixels; pixel++) {
    end = clamp_to_window(window, memory + pixel * terms, terms, end);
    staged->outlier_ends[pixel] = (uint32_t)(end - outliers);
  }
  staged->outliers = outliers;
  narrow.factors = factors_for(window.narrow_quads);
  narrow.zero -= window.start;
  *conv = narrow;
  return true;
}

static inline void add_tile_outliers(const Staged *staged, int64_t pixel, const IntegerTile *tile,
                                     TileSums sums) {
  const Outliers *first = staged->outliers + (pixel ? staged->outlier_ends[pixel - 1] : 0);
  for (int row = 0; row < tile->rows; row++) {
    const Outliers *end = staged->outliers + staged->outlier_ends[pixel + row];
    if (fits_one_vector(tile->filters)) {
      add_outliers(first, end, 1, &tile->panels, sums[row]);
    } else {
      add_outliers(first, end, INTEGER_TILE_VECTORS, &tile->panels, sums[row]);
    }
    first = end;
  }
}

/* uint8 weights were lowered by 128 when they were packed. */
MSD_INLINE vu signed_weight_zeros(const MsdTensor *zeros, int64_t group, int64_t filter,
                                  int count) {
  const uint8_t *from = (const uint8_t *)zeros->data + group * zeros->strides[0];
  const vi bytes = zeros->strides[1] ? load_bytes(from + filter, count) : splat_i32(*from);
  return (vu)((bytes ^ sign_flip(zeros)) - 128);
}

MSD_INLINE void store_rows(ResultKind kind, Rescaler rescaler, TileSums sums, int vector, int rows,
                           uint8_t *to, int64_t stride) {
  rescaler.kind = kind;
  for (int row = 0; row < rows; row++)
    store_results(&rescaler, sums[row][vector], to + row * stride);
}

MSD_INLINE const int8_t *panel_of(const IntegerConv *conv, int64_t group, int64_t filter) {
  const MsdTensor *weights = &conv->call->inputs[INTEGER_WEIGHTS];
  return (const int8_t *)weights->data + group * weights->strides[0] +
         filter / PANEL_FILTERS * conv->runs.panel_bytes;
}

/* All `count` pixels of a band, for one tile of filters. Of a single pixel, `products` may hold
 * those with the panels already. */
static inline void convolve_filters(const IntegerConv *conv, const Staged *staged, int64_t count,
                                    int64_t group, int64_t filter, uint8_t *to,
                                    const vu *products) {
  const MsdCall *call = conv->call;
  const MsdTensor *y = &call->outputs[0];
  const MsdTensor *weight_zero = optional_input(call, INTEGER_WEIGHT_ZERO);
  const bool has_spills = optional_input(call, INTEGER_SPILLS);
  const int64_t filters = min_i64(INTEGER_TILE_FILTERS, y->shape[AXIS_CHANNEL] - filter);
  const int64_t width = item_size(y), pixel_bytes = y->strides[AXIS_COLUMN] * width;
  const int vectors = (int)ceil_div(filters, LANES);
  const uint32_t staged_zero = (uint32_t)(conv->zero - (conv->bytes ? STAGED_FLIP : 0));
  const int8_t *panel = panel_of(conv, group, filter);

  Rescaler rescalers[INTEGER_TILE_VECTORS];
  vu weight_zeros[INTEGER_TILE_VECTORS];
  for (int v = 0; v < vectors; v++) {
    const int64_t first = filter + v * LANES;
    rescalers[v] = make_rescaler(call, group, first);
    const int lanes = rescalers[v].count;
    const vu sums = (vu)load_per_filter(&call->inputs[INTEGER_WEIGHT_SUMS], group, first, lanes);
    rescalers[v].offset -= sums * staged_zero;
    weight_zeros[v] = weight_zero ? signed_weight_zeros(weight_zero, group, first, lanes) : (vu){0};
  }

  for (int64_t pixel = 0; pixel < count; pixel += INTEGER_TILE_ROWS) {
    const int rows = (int)min_i64(INTEGER_TILE_ROWS, count - pixel);
    /* The first tiles each fetch one panel of the next filters. */
    const int64_t number = pixel / INTEGER_TILE_ROWS, panel_bytes = conv->runs.panel_bytes;
    const int64_t lead = number < TILE_PANELS ? (TILE_PANELS + number) * panel_bytes : 0;
    const IntegerTile tile = {rows, filters, staged->pixels + pixel, {panel, panel_bytes, lead}};
    TileSums sums;
    if (products) {
      memcpy(sums[0], products, sizeof sums[0]);
    } else {
      multiply_pixels(conv, &tile, sums);
    }
    if (staged->outliers) add_tile_outliers(staged, pixel, &tile, sums);
    for (int v = 0; v < vectors; v++) {
      uint8_t *first = to + pixel * pixel_bytes + (filter + v * LANES) * width;
      if (has_spills) add_spills(conv, group, filter + v * LANES, &tile, sums, v);
      if (weight_zero) {
        for (int row = 0; row < rows; row++) {
          sums[row][v] -= weight_zeros[v] * staged->term_sums[pixel + row];
        }
      }
      if (rows == INTEGER_TILE_ROWS && rescalers[v].kind == RESULT_BYTES) {
        store_rows(RESULT_BYTES, rescalers[v], sums, v, INTEGER_TILE_ROWS, first, pixel_bytes);
      } else {
        store_rows(rescalers[v].kind, rescalers[v], sums, v, rows, first, pixel_bytes);
      }
    }
  }
}

MSD_INLINE void multiply_streams_as(Factors factors, const Runs *runs, const uint8_t *pixel,
                                    const int8_t *panel, int64_t stream_bytes, TileSums *result) {
  const TileShape shape = {1, INTEGER_TILE_VECTORS, factors};
  TileSums sums[WEIGHT_STREAMS];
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
 * whole tiles of filters from `first` on, and gives the first tile that it leaves. */
static inline int64_t convolve_in_streams(const IntegerConv *conv, const Staged *staged,
                                          int64_t group, int64_t first, int64_t end, uint8_t *to) {
  const Runs *runs = &conv->runs;
  const int64_t whole = conv->call->outputs[0].shape[AXIS_CHANNEL] / INTEGER_TILE_FILTERS;
  const int64_t length = (min_i64(end, whole) - first) / WEIGHT_STREAMS;
  const int64_t stream_bytes = length * TILE_PANELS * runs->panel_bytes;
  if (runs->rows * runs->columns != 1 || WEIGHT_STREAMS * stream_bytes < STREAMED_WEIGHT_BYTES) {
    return first;
  }
  for (int64_t tile = first; tile < first + length; tile++) {
    const int8_t *panel = panel_of(conv, group, tile * INTEGER_TILE_FILTERS);
    TileSums sums[WEIGHT_STREAMS];
    for (int s = 0; s < WEIGHT_STREAMS; s++) {
      fetch_filter_tables(conv->call, group, (tile + s * length) * INTEGER_TILE_FILTERS);
    }
    if (conv->bytes) {
      multiply_streams_as(BYTES_BY_BYTES, runs, staged->pixels[0], panel, stream_bytes, sums);
    } else {
      multiply_streams_as(WORDS_BY_BYTES, runs, staged->pixels[0], panel, stream_bytes, sums);
    }
    for (int s = 0; s < WEIGHT_STREAMS; s++) {
      convolve_filters(conv, staged, 1, group, (tile + s * length) * INTEGER_TILE_FILTERS, to,
                       sums[s][0]);
    }
  }
  return first + WEIGHT_STREAMS * length;
}

static void convolve_integer_band(void *context, int64_t item, int32_t thread) {
  IntegerConv own = *(const IntegerConv *)context, *conv = &own;
  const MsdCall *call = conv->call;
  const MsdTensor *y = &call->outputs[0];
  const int64_t part = item % conv->parts, band = item / conv->parts;
  const int64_t plane = band / conv->bands.count, groups = y->shape[AXIS_GROUP];
  const int64_t image = plane / groups, group = plane % groups;
  const int64_t first_row = band % conv->bands.count * conv->bands.rows;
  const int64_t rows = min_i64(conv->bands.rows, y->shape[AXIS_ROW] - first_row);
  const int64_t tiles = ceil_div(y->shape[AXIS_CHANNEL], INTEGER_TILE_FILTERS);
  const int64_t end = tiles * (part + 1) / conv->parts;

  uint8_t *memory = (uint8_t *)call->workspace + thread * staged_bytes(conv);
  const uint8_t *x = address_of_row(&call->inputs[INTEGER_X], image, group, 0);
  Staged staged;
  if (!stage_clamped(conv, x, first_row, rows, memory, &staged)) {
    stage_band(conv, x, first_row, rows, memory);
    staged = index_band(conv, memory, rows);
  }
  const int64_t pixels = rows * y->shape[AXIS_COLUMN];
  uint8_t *to = address_of_row(y, image, group, first_row);
  int64_t tile = tiles * part / conv->parts;
  if (pixels == 1) tile = convolve_in_streams(conv, &staged, group, tile, end, to);
  for (; tile < end; tile++) {
    convolve_filters(conv, &staged, pixels, group, tile * INTEGER_TILE_FILTERS, to, NULL);
  }
}

/* The same on every ISA level, since bands are sized for words even where they hold bytes. */
static inline int64_t integer_conv_workspace(void *state, const MsdCall *call) {
  (void)state;
  const IntegerConv conv = plan_integer_conv(call);
  return call->threads->count * staged_bytes(&conv);
}

static inline int integer_conv(void *state, MsdCall *call) {
  (void)state;
  IntegerConv conv = plan_integer_conv(call);
  conv.zero = unsigned_x_zero(call);
  const int64_t *shape = call->outputs[0].shape;
  const int64_t items = shape[AXIS_IMAGE] * shape[AXIS_GROUP] * conv.bands.count * conv.parts;
  for_each_item(call, items, conv.work, convolve_integer_band, &conv);
  return MSD_OK;
}

/* Packs weights that are known only at run time. The input is [group, filter, row, column,
 * channel]; the outputs are the panels and each filter's sum; the param says that every tap is a
 * run of its own, as in a dilated convolution. uint8 weights are lowered by 128. */
static inline int pack_integer_weights(void *state, MsdCall *call) {
  (void)state;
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
#define MSD_EXTENSIONS "vnni dotprod"

MSD_KERNELS(MSD_KERNEL(integer_conv, integer_conv_workspace),
            MSD_KERNEL(pack_integer_weights, NULL))
