/* Exact 8-bit 3x3 convolution by Winograd's F(2x2, 3x3), in 16-bit words.
 *
 * Where bytes cannot be multiplied directly they are widened anyway, and words have room for the
 * transforms. A patch of 2x2 outputs then takes 16 products a channel in place of 36. The filters'
 * transform is scaled by 4 to keep it whole, and that factor leaves the sums by an exact shift.
 *
 * The arguments are those of integer_window.h, with one group. The weights are centred and
 * transformed: int16 [panel][point][quad][2][16][2]. */
#include "kernels/quantized/integer_tile.h"
#include "kernels/quantized/integer_window.h"

#define POINTS 16
#define WORD_LANES (VECTOR_BYTES / 2)
/* Channels are widened this many at a time, and a pixel has no fewer. */
#define CHANNEL_RUN 16
/* The patches of a band: more where the weights come from beyond the cache for each band. */
#define BAND_PATCHES 32
#define STREAMING_BAND_PATCHES 128
#define CACHED_WEIGHTS 200000

typedef struct IntegerWinograd {
  const MsdCall *call;
  int64_t channels;
  int64_t across, down;     /* patches in an image */
  int64_t band_rows, bands; /* rows of patches in a band, and bands in an image */
  int64_t parts;            /* into which a band's filters are split among threads */
  /* Sizes in words. A staged row is two halves: its even pixels, and then its odd ones. */
  int64_t half_row, staged, point, thread;
  int64_t work;
} IntegerWinograd;

static inline IntegerWinograd plan_integer_winograd(const MsdCall *call) {
  const int64_t *shape = call->outputs[0].shape;
  const int64_t channels = call->inputs[INTEGER_X].shape[AXIS_CHANNEL];
  IntegerWinograd conv = {
      .call = call,
      .channels = channels,
      .across = max_i64(1, ceil_div(shape[AXIS_COLUMN], 2)),
      .down = max_i64(1, ceil_div(shape[AXIS_ROW], 2)),
      .work = element_count(&call->outputs[0]) * 4 * channels,
  };
  const bool streams = element_count(&call->inputs[INTEGER_WEIGHTS]) > CACHED_WEIGHTS;
  const int64_t patches = streams ? STREAMING_BAND_PATCHES : BAND_PATCHES;
  conv.band_rows = even_share(conv.down, parts_of(patches, conv.across));
  conv.bands = parts_of(conv.down, conv.band_rows);
  const int64_t threads = useful_threads(call, conv.work), items = shape[AXIS_IMAGE] * conv.bands;
  conv.parts = items < 4 * threads && items % threads ? threads : 1;

  /* Whole vectors are read and written, so each area has a line to spare. An odd number of lines
   * keeps the points out of each other's cache sets. No ISA has a tile of more than 8 rows. */
  const int64_t line = 32, tiled = round_up(conv.band_rows * conv.across, 8);
  conv.half_row = (conv.across + 1) * channels;
  conv.staged = round_up((2 * conv.band_rows + 2) * 2 * conv.half_row, line) + line;
  conv.point = round_up(tiled * channels, 2 * line) + line;
  conv.thread = conv.staged + POINTS * conv.point;
  return conv;
}

MSD_INLINE void widen_pixel(int16_t *restrict to, const uint8_t *restrict from, int64_t channels,
                            uint8_t flip, int16_t zero) {
  for (int64_t next = 0; next < channels; next += CHANNEL_RUN) {
    const int64_t first = min_i64(next, channels - CHANNEL_RUN);
    for (int i = 0; i < CHANNEL_RUN; i++) to[first + i] = (from[first + i] ^ flip) - zero;
  }
}

/* The input under `rows` rows of patches, less its zero point, which makes the padding zero. */
static inline void stage_patch_rows(const IntegerWinograd *conv, int64_t image, int64_t first_row,
                                    int64_t rows, int16_t *to) {
  const MsdCall *call = conv->call;
  const MsdTensor *x = &call->inputs[INTEGER_X];
  const int64_t channels = conv->channels, half_row = conv->half_row;
  const int64_t top = 2 * first_row - call->params[INTEGER_PAD_TOP];
  const int64_t left = call->params[INTEGER_PAD_LEFT], step = x->strides[AXIS_COLUMN];
  const int64_t end = min_i64(left + x->shape[AXIS_COLUMN], 2 * conv->across + 2);
  const uint8_t flip = sign_flip(x), zero = unsigned_x_zero(call);
  memset(to, 0, (size_t)((2 * rows + 2) * 2 * half_row) * sizeof *to);
  for (int64_t row = top; row < top + 2 * rows + 2; row++, to += 2 * half_row) {
    if (row < 0 || row >= x->shape[AXIS_ROW]) continue;
    const uint8_t *from = address_of_row(x, image, 0, row);
    for (int64_t first = left; first < left + 2; first++) {
      int16_t *pixel = to + first % 2 * half_row + first / 2 * channels;
      for (int64_t column = first; column < end; column += 2, pixel += channels) {
        widen_pixel(pixel, from + (column - left) * step, channels, flip, zero);
      }
    }
  }
}

/* The input transform along one axis, in place on four values that lie `step` apart. */
MSD_INLINE void transform_inputs(vw *values, int step) {
  const vw a = values[0], b = values[step], c = values[2 * step], d = values[3 * step];
  values[0] = a - c;
  values[step] = b + c;
  values[2 * step] = c - b;
  values[3 * step] = b - d;
}

/* One row of patches, as [point][patch][channel]. With even and odd pixels apart, each input of a
 * patch lies a fixed distance from its first, so a vector can run on from patch to patch. */
static inline void transform_patch_row(const IntegerWinograd *conv, const int16_t *staged,
                                       int16_t *to) {
  const int64_t channels = conv->channels, half_row = conv->half_row, point = conv->point;
  for (int64_t at = 0, end = conv->across * channels; at < end; at += WORD_LANES) {
    vw patch[POINTS];
    const int16_t *from = staged + at;
    UNROLLED for (int half = 0; half < 8; half++, from += half_row) {
      OPAQUE(from);
      patch[half / 2 * 4 + half % 2] = *(const vw *)from;
      patch[half / 2 * 4 + half % 2 + 2] = *(const vw *)(from + channels);
    }
    UNROLLED for (int row = 0; row < 4; row++) transform_inputs(patch + 4 * row, 1);
    UNROLLED for (int column = 0; column < 4; column++) transform_inputs(patch + column, 4);
    int16_t *into = to + at;
    UNROLLED for (int i = 0; i < POINTS; i++, into += point) {
      OPAQUE(into);
      *(vw *)into = patch[i];
    }
  }
}

MSD_INLINE void multiply_points_as(TileShape shape, const IntegerWinograd *conv,
                                   const int16_t *values, const int8_t *weights,
                                   IntegerSums products[POINTS]) {
  const int64_t quads = ceil_div(conv->channels, 4), point_bytes = 2 * conv->point;
  Panels panels = {weights, POINTS * quads * quad_bytes(shape.factors), 0};
  const uint8_t *patches[INTEGER_TILE_ROWS];
  UNROLLED for (int row = 0; row < shape.rows; row++) {
    patches[row] = (const uint8_t *)(values + row * conv->channels);
    OPAQUE(patches[row]);
  }
  for (int point = 0; point < POINTS; point++) {
    IntegerSums sums = {{{0}}};
    add_run(shape, sums, patches, point * point_bytes, quads, &panels);
    copy_sums(shape, products[point], sums);
  }
}

/* The products at every point, for a tile of patches and of `filters` filters. */
static __attribute__((noinline)) void multiply_points(const IntegerWinograd *conv, int64_t filters,
                                                      const int16_t *values, const int8_t *weights,
                                                      IntegerSums products[POINTS]) {
  const TileShape narrow = {INTEGER_TILE_ROWS, 1, WORDS_BY_WORDS};
  const TileShape wide = {INTEGER_TILE_ROWS, INTEGER_TILE_VECTORS, WORDS_BY_WORDS};
  if (fits_one_vector(filters)) {
    multiply_points_as(narrow, conv, values, weights, products);
  } else {
    multiply_points_as(wide, conv, values, weights, products);
  }
}

/* The 2x2 sums of one patch and one vector of filters. */
MSD_INLINE void transform_products(IntegerSums products[POINTS], int patch, int vector,
                                   vu sums[2][2]) {
  vu across[4][2];
  UNROLLED for (int row = 0; row < 4; row++) {
    vu at[4];
    UNROLLED for (int i = 0; i < 4; i++) at[i] = products[4 * row + i][patch][vector];
    across[row][0] = at[0] + at[1] + at[2];
    across[row][1] = at[1] - at[2] - at[3];
  }
  UNROLLED for (int column = 0; column < 2; column++) {
    sums[0][column] = (vu)((vi)(across[0][column] + across[1][column] + across[2][column]) >> 2);
    sums[1][column] = (vu)((vi)(across[1][column] - across[2][column] - across[3][column]) >> 2);
  }
}

/* The outputs of a band, and the patch among them that is stored next. */
typedef struct PatchCursor {
  uint8_t *first;
  int64_t rows, columns, row_bytes, pixel_bytes;
  int64_t row, column;
} PatchCursor;

MSD_INLINE void store_patches_as(ResultKind kind, Rescaler rescaler, PatchCursor *cursor,
                                 IntegerSums products[POINTS], int patches, int vector) {
  PatchCursor at = *cursor;
  rescaler.kind = kind;
  for (int patch = 0; patch < patches; patch++) {
    vu sums[2][2];
    transform_products(products, patch, vector, sums);
    uint8_t *to = at.first + at.row * at.row_bytes + at.column * at.pixel_bytes;
    const bool has_right = at.column + 1 < at.columns;
    const bool has_below = at.row + 1 < at.rows;
    if (kind == RESULT_BYTES && rescaler.count == LANES && has_right && has_below) {
      vf steps[4];
      UNROLLED for (int i = 0; i < 4; i++) steps[i] = scaled_sums(&rescaler, sums[i / 2][i % 2]);
      const vb bytes = quantize_four(&rescaler.bounds, steps);
      UNROLLED for (int i = 0; i < 4; i++) {
        memcpy(to + i / 2 * at.row_bytes + i % 2 * at.pixel_bytes,
               (const uint8_t *)&bytes + i * LANES, LANES);
      }
    } else {
      store_results(&rescaler, sums[0][0], to);
      if (has_right) store_results(&rescaler, sums[0][1], to + at.pixel_bytes);
      if (has_below) store_results(&rescaler, sums[1][0], to + at.row_bytes);
      if (has_below && has_right) {
        store_results(&rescaler, sums[1][1], to + at.row_bytes + at.pixel_bytes);
      }
    }
    at.column += 2;
    if (at.column >= at.columns) {
      at.column = 0;
      at.row += 2;
    }
  }
  *cursor = at;
}

/* All `count` patches of the band that starts at output row `first_row`, for one tile of filters.
 */
static inline void convolve_patches(const IntegerWinograd *conv, const int16_t *values,
                                    int64_t count, int64_t image, int64_t first_row,
                                    int64_t filter) {
  const MsdTensor *y = &conv->call->outputs[0], *weights = &conv->call->inputs[INTEGER_WEIGHTS];
  const int64_t filters = min_i64(INTEGER_TILE_FILTERS, y->shape[AXIS_CHANNEL] - filter);
  const int64_t width = item_size(y);
  const int16_t *panel =
      (const int16_t *)weights->data + filter / PANEL_FILTERS * weights->strides[0];
  const int vectors = (int)ceil_div(filters, LANES);
  Rescaler rescalers[INTEGER_TILE_VECTORS];
  PatchCursor cursors[INTEGER_TILE_VECTORS];
  for (int v = 0; v < vectors; v++) {
    rescalers[v] = make_rescaler(conv->call, 0, filter + v * LANES);
    cursors[v] = (PatchCursor){
        .first = address_of_row(y, image, 0, first_row) + (filter + v * LANES) * width,
        .rows = y->shape[AXIS_ROW] - first_row,
        .columns = y->shape[AXIS_COLUMN],
        .row_bytes = y->strides[AXIS_ROW] * width,
        .pixel_bytes = y->strides[AXIS_COLUMN] * width,
    };
  }
  for (int64_t patch = 0; patch < count; patch += INTEGER_TILE_ROWS) {
    const int patches = (int)min_i64(INTEGER_TILE_ROWS, count - patch);
    IntegerSums products[POINTS];
    multiply_points(conv, filters, values + patch * conv->channels, (const int8_t *)panel,
                    products);
    for (int v = 0; v < vectors; v++) {
      if (rescalers[v].kind == RESULT_BYTES) {
        store_patches_as(RESULT_BYTES, rescalers[v], &cursors[v], products, patches, v);
      } else {
        store_patches_as(rescalers[v].kind, rescalers[v], &cursors[v], products, patches, v);
      }
    }
  }
}

static void convolve_patch_band(void *context, int64_t item, int32_t thread) {
  const IntegerWinograd *conv = context;
  const int64_t part = item % conv->parts, band = item / conv->parts;
  const int64_t image = band / conv->bands, first_row = band % conv->bands * conv->band_rows;
  const int64_t rows = min_i64(conv->band_rows, conv->down - first_row);
  int16_t *staged = (int16_t *)conv->call->workspace + thread * conv->thread;
  int16_t *values = staged + conv->staged;

  stage_patch_rows(conv, image, first_row, rows, staged);
  for (int64_t row = 0; row < rows; row++) {
    transform_patch_row(conv, staged + row * 4 * conv->half_row,
                        values + row * conv->across * conv->channels);
  }
  const MsdTensor *y = &conv->call->outputs[0];
  const int64_t filters = y->shape[AXIS_CHANNEL], tiles = ceil_div(filters, INTEGER_TILE_FILTERS);
  const int64_t first = tiles * part / conv->parts * INTEGER_TILE_FILTERS;
  const int64_t end = min_i64(filters, tiles * (part + 1) / conv->parts * INTEGER_TILE_FILTERS);
  for (int64_t filter = first; filter < end; filter += INTEGER_TILE_FILTERS) {
    convolve_patches(conv, values, rows * conv->across, image, 2 * first_row, filter);
  }
  const int64_t pixels =
      min_i64(2 * rows, y->shape[AXIS_ROW] - 2 * first_row) * y->shape[AXIS_COLUMN];
  add_residual(conv->call, address_of_row(y, image, 0, 2 * first_row) + first, pixels, end - first);
}

static inline int64_t integer_winograd_workspace(void *state, const MsdCall *call) {
  return call->threads->count * plan_integer_winograd(call).thread * (int64_t)sizeof(int16_t);
}

static inline int integer_winograd(void *state, MsdCall *call) {
  if (element_count(&call->outputs[0]) == 0) return MSD_OK;
  IntegerWinograd conv = plan_integer_winograd(call);
  const int64_t items = call->outputs[0].shape[AXIS_IMAGE] * conv.bands * conv.parts;
  for_each_item(call, items, conv.work, convolve_patch_band, &conv);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(integer_winograd, integer_winograd_workspace))
