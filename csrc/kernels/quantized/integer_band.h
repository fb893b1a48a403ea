/* A band of an integer convolution over weights in panels: its plan, and its staged input. */
#ifndef MSD_KERNELS_INTEGER_BAND_H
#define MSD_KERNELS_INTEGER_BAND_H

#include "kernels/quantized/integer_tile.h"
#include "kernels/quantized/integer_window.h"

/* What a band's staged words may take, if the weights are read from afar for each band. */
#define INTEGER_BAND_BYTES (128 * 1024)
/* Weights up to this size stay in cache, so a band is as small as keeps its results there too. */
#define CACHED_WEIGHT_BYTES (96 * 1024)
#define CACHED_BAND_BYTES (64 * 1024)
#define TILE_PANELS (INTEGER_TILE_FILTERS / PANEL_FILTERS)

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

static inline int64_t band_budget(const MsdCall *call, int64_t taps) {
  const MsdTensor *y = &call->outputs[0];
  const int64_t channels = call->inputs[INTEGER_X].shape[AXIS_CHANNEL];
  const int64_t filters = y->shape[AXIS_CHANNEL];
  if (filters * taps * channels > CACHED_WEIGHT_BYTES) return INTEGER_BAND_BYTES;
  const int64_t staged =
      2 * channels * call->params[INTEGER_ROW_STRIDE] * call->params[INTEGER_COLUMN_STRIDE];
  const int64_t for_a_few_tiles = min_i64(INTEGER_BAND_BYTES, 64 * staged);
  return max_i64(for_a_few_tiles,
                 CACHED_BAND_BYTES * staged / max_i64(1, staged + filters * item_size(y)));
}

static inline void use_factors(IntegerConv *conv, Factors factors) {
  const int64_t *params = conv->call->params;
  conv->factors = factors;
  conv->bytes = stages_bytes(factors);
  conv->pixel_bytes = conv->call->inputs[INTEGER_X].shape[AXIS_CHANNEL] * (conv->bytes ? 1 : 2);
  conv->runs.row_bytes =
      params[INTEGER_ROW_DILATION] * conv->bands.staged_columns * conv->pixel_bytes;
  conv->runs.column_bytes = params[INTEGER_COLUMN_DILATION] * conv->pixel_bytes;
}

static inline IntegerConv plan_integer_conv(const MsdCall *call) {
  const int64_t *params = call->params, *y_shape = call->outputs[0].shape;
  const int64_t channels = call->inputs[INTEGER_X].shape[AXIS_CHANNEL];
  const int64_t taps = params[INTEGER_KERNEL_ROWS] * params[INTEGER_KERNEL_COLUMNS];
  IntegerConv conv = {.call = call};
  conv.work = element_count(&call->outputs[0]) * taps * channels;

  const int64_t planes = max_i64(1, y_shape[AXIS_IMAGE] * y_shape[AXIS_GROUP]);
  const int64_t shares = ceil_div(useful_threads(call, conv.work), planes);
  const int by_filters = y_shape[AXIS_CHANNEL] > y_shape[AXIS_ROW] * y_shape[AXIS_COLUMN];
  conv.bands = plan_bands(call, 2 * channels, band_budget(call, taps), by_filters ? 1 : shares);
  conv.parts = by_filters ? shares : 1;

  const int dilated = params[INTEGER_COLUMN_DILATION] > 1;
  Runs *runs = &conv.runs;
  runs->rows = params[INTEGER_KERNEL_ROWS];
  runs->columns = dilated ? params[INTEGER_KERNEL_COLUMNS] : 1;
  runs->terms = dilated ? channels : channels * params[INTEGER_KERNEL_COLUMNS];
  runs->quads = ceil_div(runs->terms, 4);
  runs->panel_bytes = runs->rows * runs->columns * runs->quads * QUAD_BYTES;
  use_factors(&conv, factors_for(params[INTEGER_NARROW_QUADS]));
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

/* Interleaves the pixels of a row whose channels lie in planes. */
MSD_INLINE uint8_t *stage_planes_as(int bytes, int64_t channels, uint8_t *restrict to,
                                    const uint8_t *restrict from, int64_t plane, int64_t count,
                                    uint8_t flip) {
  for (int64_t pixel = 0; pixel < count; pixel++) {
    for (int64_t channel = 0; channel < channels; channel++) {
      const uint8_t value = from[channel * plane + pixel] ^ flip;
      if (bytes) {
        to[pixel * channels + channel] = value ^ STAGED_FLIP;
      } else {
        ((uint16_t *)to)[pixel * channels + channel] = value;
      }
    }
  }
  return to + count * channels * (bytes ? 1 : 2);
}

/* The pixels of a row of x, which has adjacent channels or else adjacent columns. */
MSD_INLINE uint8_t *stage_pixels(int bytes, const MsdTensor *x, RowSpan span, uint8_t *to) {
  const int64_t channels = x->shape[AXIS_CHANNEL], plane = x->strides[AXIS_CHANNEL];
  const int64_t step = x->strides[AXIS_COLUMN];
  const uint8_t flip = sign_flip(x);
  if (channels > 1 && plane != 1) {
    /* As a constant, the number of colours lets the compiler use vectors. */
    return channels == 3 ? stage_planes_as(bytes, 3, to, span.from, plane, span.count, flip)
                         : stage_planes_as(bytes, channels, to, span.from, plane, span.count, flip);
  }
  const int64_t joined = step == channels ? span.count : 1;
  for (int64_t pixel = 0; pixel < span.count; pixel += joined) {
    to = stage_values(bytes, to, span.from + pixel * step, joined * channels, flip);
  }
  return to;
}

/* Stages the input under `rows` rows of output, and gives the end of what it wrote. */
static inline uint8_t *stage_band(const IntegerConv *conv, const uint8_t *image, int64_t first_row,
                                  int64_t rows, uint8_t *to) {
  const MsdCall *call = conv->call;
  const MsdTensor *x = &call->inputs[INTEGER_X];
  const int64_t channels = x->shape[AXIS_CHANNEL];
  const int64_t top = first_row * call->params[INTEGER_ROW_STRIDE] - call->params[INTEGER_PAD_TOP];
  const int64_t bottom = top + staged_row_count(call->params, rows);
  const uint8_t zero = unsigned_x_zero(call);
  for (int64_t row = top; row < bottom; row++) {
    const RowSpan span = row_span(call, &conv->bands, image, row);
    const int64_t after = conv->bands.staged_columns - span.before - span.count;
    to = stage_padding(conv->bytes, to, span.before * channels, zero);
    to = conv->bytes ? stage_pixels(true, x, span, to) : stage_pixels(false, x, span, to);
    to = stage_padding(conv->bytes, to, after * channels, zero);
  }
  return to;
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

/* One item of work: some rows of one group of one image, for a part of the filters. */
typedef struct Band {
  int64_t group, first_row, rows, pixels;
  int64_t first_tile, end_tile; /* of filters */
  const uint8_t *x;             /* the group's first row */
  uint8_t *y;                   /* the band's first row */
  /* In the thread's workspace: the staged input, and two tables with an entry a pixel. */
  uint8_t *staged;
  const uint8_t **windows; /* where each pixel's terms start, padded to whole tiles */
  uint32_t *term_sums;     /* filled only for weights with a zero point */
  uint8_t *spare;          /* the rest of that workspace */
} Band;

MSD_INLINE int64_t band_count(const IntegerConv *conv) {
  const int64_t *shape = conv->call->outputs[0].shape;
  return shape[AXIS_IMAGE] * shape[AXIS_GROUP] * conv->bands.count * conv->parts;
}

MSD_INLINE int64_t table_length(const IntegerConv *conv) {
  return round_up(conv->bands.rows * conv->call->outputs[0].shape[AXIS_COLUMN], 16);
}

/* The workspace that a band takes before `spare`. It is the same on every ISA level, since bands
 * are sized for words even where they hold bytes. */
MSD_INLINE int64_t band_bytes(const IntegerConv *conv) {
  return conv->bands.bytes + table_length(conv) * (int64_t)(sizeof(void *) + sizeof(uint32_t));
}

static inline Band locate_band(const IntegerConv *conv, int64_t item, uint8_t *workspace) {
  const MsdTensor *y = &conv->call->outputs[0];
  const int64_t part = item % conv->parts, number = item / conv->parts;
  const int64_t plane = number / conv->bands.count, image = plane / y->shape[AXIS_GROUP];
  const int64_t tiles = ceil_div(y->shape[AXIS_CHANNEL], INTEGER_TILE_FILTERS);
  Band band = {
      .group = plane % y->shape[AXIS_GROUP],
      .first_row = number % conv->bands.count * conv->bands.rows,
      .first_tile = tiles * part / conv->parts,
      .end_tile = tiles * (part + 1) / conv->parts,
      .staged = workspace,
      .windows = (const uint8_t **)(workspace + conv->bands.bytes),
      .spare = workspace + band_bytes(conv),
  };
  band.rows = min_i64(conv->bands.rows, y->shape[AXIS_ROW] - band.first_row);
  band.pixels = band.rows * y->shape[AXIS_COLUMN];
  band.x = address_of_row(&conv->call->inputs[INTEGER_X], image, band.group, 0);
  band.y = address_of_row(y, image, band.group, band.first_row);
  band.term_sums = (uint32_t *)(band.windows + table_length(conv));
  return band;
}

/* Fills the tables of a band that is staged. */
static inline void index_band(const IntegerConv *conv, const Band *band) {
  const MsdCall *call = conv->call;
  const int64_t columns = call->outputs[0].shape[AXIS_COLUMN];
  const int64_t column_step = call->params[INTEGER_COLUMN_STRIDE] * conv->pixel_bytes;
  const int64_t row_step =
      call->params[INTEGER_ROW_STRIDE] * conv->bands.staged_columns * conv->pixel_bytes;
  const uint8_t **windows = band->windows, *staged = band->staged;
  int64_t count = 0;
  for (int64_t row = 0; row < band->rows; row++) {
    for (int64_t column = 0; column < columns; column++) {
      windows[count++] = staged + row * row_step + column * column_step;
    }
  }
  if (optional_input(call, INTEGER_WEIGHT_ZERO)) {
    for (int64_t i = 0; i < count; i++) {
      band->term_sums[i] = sum_of_terms(conv, windows[i], conv->zero);
    }
  }
  while (count % INTEGER_TILE_ROWS) windows[count++] = staged;
}

MSD_INLINE const int8_t *panel_of(const IntegerConv *conv, int64_t group, int64_t filter) {
  const MsdTensor *weights = &conv->call->inputs[INTEGER_WEIGHTS];
  return (const int8_t *)weights->data + group * weights->strides[0] +
         filter / PANEL_FILTERS * conv->runs.panel_bytes;
}

#endif
