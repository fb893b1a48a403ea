/* Takes the patches of a Winograd convolution from its input to the points, and from the products
 * at the points to its output. Sizes in points are compile-time constants. */
#ifndef MSD_KERNELS_WINOGRAD_PATCHES_H
#define MSD_KERNELS_WINOGRAD_PATCHES_H

#include "kernels/conv/winograd_range.h"
#include "kernels/conv/winograd_transforms.h"

/* Has a value worked out by this point. GCC otherwise puts that off, and spills its operands. */
#if defined(__SSE2__)
#define IN_VECTOR_REGISTER(variable) __asm__ volatile("" : "+v"(variable))
#else
#define IN_VECTOR_REGISTER(variable) (void)(variable)
#endif

/* Some patches, and a vector of channels for each of them at each point. Strides count floats. */
typedef struct PatchBlock {
  Patch *patches;
  int64_t count;
  float *data;
  int64_t patch_stride, point_stride;
} PatchBlock;

/* The addresses of a patch's inputs. Those in the padding are at `zeros`. */
typedef uintptr_t PatchPixels[MAX_POINTS][MAX_POINTS];

/* Rows of a fixed length, and no branches, let the compiler work the addresses out as vectors. */
MSD_INLINE void locate_inputs(const Window *window, Patch patch, const float *zeros, int down,
                              const int64_t *gaps, const int64_t *gap_bytes, PatchPixels pixels) {
  const int64_t top = patch.row - window->rows.pad, left = patch.column - window->columns.pad;
  uintptr_t has_column[MAX_POINTS];
  _Pragma("GCC unroll 1") for (int j = 0; j < MAX_POINTS; j++) {
    has_column[j] = -(uintptr_t)((uint64_t)(left + gaps[j]) < (uint64_t)window->columns.inputs);
  }
  UNROLLED for (int i = 0; i < down; i++) {
    const int64_t row = top + i * window->rows.dilation;
    const uintptr_t has_row = -(uintptr_t)((uint64_t)row < (uint64_t)window->rows.inputs);
    const uintptr_t distance = (uintptr_t)window->x.data - (uintptr_t)zeros +
                               pixel_offset(&window->x, patch.image, row, left) * sizeof(float);
    _Pragma("GCC unroll 1") for (int j = 0; j < MAX_POINTS; j++) {
      pixels[i][j] = (uintptr_t)zeros + ((distance + gap_bytes[j]) & has_row & has_column[j]);
    }
  }
}

/* Transforms one vector of channels of a patch, and gives the highest level in each. */
MSD_INLINE vi gather_vector(PatchPixels pixels, int64_t channel, float *to, int64_t point_stride,
                            int down, int across) {
  vf halfway[MAX_POINTS][MAX_POINTS], line[MAX_POINTS], values[MAX_POINTS];
  vi peak = {0};
  UNROLLED for (int i = 0; i < down; i++) {
    UNROLLED for (int j = 0; j < across; j++) {
      line[j] = vf_load((const float *)pixels[i][j] + channel);
      peak = higher_level(peak, level_of(line[j]));
    }
    IN_VECTOR_REGISTER(peak);
    transform_inputs(line, halfway[i], across);
  }
  UNROLLED for (int j = 0; j < across; j++) {
    UNROLLED for (int i = 0; i < down; i++) line[i] = halfway[i][j];
    transform_inputs(line, values, down);
    UNROLLED for (int i = 0; i < down; i++, to += point_stride) {
      vf_store(to, values[i]);
      OPAQUE(to);
    }
  }
  return peak;
}

/* Transforms the inputs, of at least a vector of channels, for each chunk of `taps` columns of the
 * filter in turn. `zeros` has one for each channel. Patches that are out of range leave the block
 * for `rejects`. */
MSD_INLINE void gather_as(const Convolution *conv, const InputLevels *levels, PatchBlock *block,
                          Patch *rejects, const float *zeros, int down, int across, int rows,
                          int taps) {
  const Window window = conv->window; /* stores cannot alias a copy */
  const PatchBlock values = *block;
  const int64_t channels = conv->channels;
  int64_t gaps[MAX_POINTS], gap_bytes[MAX_POINTS];
  for (int j = 0; j < MAX_POINTS; j++) {
    gaps[j] = j * window.columns.dilation;
    gap_bytes[j] = gaps[j] * window.x.column_stride * sizeof(float);
  }
  const int32_t *most = levels->most;
  int64_t kept = 0;
  for (int64_t at = 0; at < values.count; at++) {
    const Patch patch = values.patches[at];
    Patch chunk = patch;
    Peaks peaks = {{0}, {0}};
    float *to = values.data + kept * values.patch_stride;
    for (int64_t tap = 0; tap < window.columns.kernel; tap += taps, to += channels) {
      PatchPixels pixels;
      locate_inputs(&window, chunk, zeros, down, gaps, gap_bytes, pixels);
      for (int64_t next = 0; next < channels; next += LANES) {
        const int64_t channel = min_i64(next, channels - LANES); /* the last vector may overlap */
        const vi peak =
            gather_vector(pixels, channel, to + channel, values.point_stride, down, across);
        peaks.plain = higher_level(peaks.plain, peak);
        peaks.weighted = higher_level(peaks.weighted, peak + load_levels(most + channel));
      }
      chunk.column += taps * window.columns.dilation;
    }
    if (is_in_range(conv, levels, patch, peaks, down - rows + 1, across - taps + 1)) {
      values.patches[kept++] = patch;
    } else {
      *rejects++ = patch;
    }
  }
  block->count = kept;
}

/* The outputs of a patch that exist, and their addends. Steps count floats. */
typedef struct PatchOutputs {
  int64_t height, width;
  float *out;
  int64_t row_step, column_step;
  const float *residual;
  int64_t residual_row_step, residual_column_step;
} PatchOutputs;

MSD_INLINE PatchOutputs outputs_of(const Window *window, const Images *residual, Patch patch,
                                   int rows, int columns) {
  const int64_t down = window->rows.dilation, across = window->columns.dilation;
  return (PatchOutputs){
      .height = outputs_from(&window->rows, patch.row, rows),
      .width = outputs_from(&window->columns, patch.column, columns),
      .out = pixel_at(&window->y, patch.image, patch.row, patch.column),
      .row_step = window->y.row_stride * down,
      .column_step = window->y.column_stride * across,
      .residual = pixel_at(residual, patch.image, patch.row, patch.column),
      .residual_row_step = residual->row_stride * down,
      .residual_column_step = residual->column_stride * across,
  };
}

/* Adds the residual to one row of a patch's sums, clips them and stores them. */
MSD_INLINE void store_patch_row(vf *sums, const Epilogue *epilogue, const PatchOutputs *outputs,
                                int row, int64_t channel, int lanes, int columns) {
  if (outputs->residual) {
    const float *addend = outputs->residual + row * outputs->residual_row_step + channel;
    UNROLLED for (int j = 0; j < columns; j++, addend += outputs->residual_column_step) {
      if (j < outputs->width) sums[j] += load_lanes(addend, lanes);
      OPAQUE(addend);
    }
  }
  if (epilogue->activation == ACTIVATION_CLIP) {
    const vf low = vf_splat(epilogue->alpha), high = vf_splat(epilogue->beta);
    UNROLLED for (int j = 0; j < columns; j++) sums[j] = clip_vector(sums[j], low, high);
  }
  float *out = outputs->out + row * outputs->row_step + channel;
  UNROLLED for (int j = 0; j < columns; j++, out += outputs->column_step) {
    if (j >= outputs->width) break;
    store_lanes(out, sums[j], lanes);
    OPAQUE(out);
  }
}

/* Writes one vector of channels of a patch. */
MSD_INLINE void scatter_vector(const float *products, int64_t point_stride,
                               const Epilogue *epilogue, const PatchOutputs *outputs,
                               int64_t channel, int lanes, int down, int across, int rows,
                               int columns) {
  vf halfway[MAX_POINTS][MAX_POINTS], line[MAX_POINTS], sums[MAX_POINTS];
  UNROLLED for (int j = 0; j < across; j++) {
    UNROLLED for (int i = 0; i < down; i++, products += point_stride) {
      line[i] = vf_load(products);
      OPAQUE(products);
    }
    transform_products(line, halfway[j], down, rows);
  }
  const vf scale = epilogue->scale ? load_lanes(epilogue->scale + channel, lanes) : vf_splat(1.0f);
  const vf bias = epilogue->bias ? load_lanes(epilogue->bias + channel, lanes) : vf_zero();
  UNROLLED for (int i = 0; i < rows; i++) {
    if (i >= outputs->height) break;
    UNROLLED for (int j = 0; j < across; j++) line[j] = halfway[j][i];
    transform_products(line, sums, across, columns);
    UNROLLED for (int j = 0; j < columns; j++) sums[j] = vf_fma(sums[j], scale, bias);
    store_patch_row(sums, epilogue, outputs, i, channel, lanes, columns);
  }
}

/* Writes these output channels from whole vectors of products. */
MSD_INLINE void scatter_as(const Convolution *conv, const PatchBlock *block, Span channels,
                           int down, int across, int rows, int columns) {
  const Window window = conv->window; /* stores cannot alias copies */
  const Images residual = conv->residual;
  const Epilogue epilogue = conv->epilogue;
  const PatchBlock products = *block;
  for (int64_t at = 0; at < products.count; at++) {
    const PatchOutputs outputs =
        outputs_of(&window, &residual, products.patches[at], rows, columns);
    const float *from = products.data + at * products.patch_stride;
    for (int64_t channel = channels.begin; channel < channels.end;
         channel += LANES, from += LANES) {
      scatter_vector(from, products.point_stride, &epilogue, &outputs, channel,
                     lanes_left(channel, channels.end), down, across, rows, columns);
    }
    for (int64_t i = 0; needs_activation_pass(&epilogue) && i < outputs.height; i++) {
      activate_rows(&conv->epilogue, outputs.out + i * outputs.row_step + channels.begin,
                    outputs.column_step, outputs.width, channels.end - channels.begin);
    }
  }
}

/* The transforms for one size of patch and of filter. */
typedef struct Scheme {
  int points_down, points_across, filter_rows, filter_columns;
  void (*gather)(const Convolution *, const InputLevels *, PatchBlock *, Patch *rejects,
                 const float *zeros);
  void (*scatter)(const Convolution *, const PatchBlock *, Span channels);
} Scheme;

/* Points down and across, then the rows and columns of a chunk of the filter. */
#define EACH_SCHEME(X) \
  X(6, 6, 3, 3) X(4, 4, 3, 3) X(6, 6, 2, 2) X(1, 6, 1, 3) X(1, 8, 1, 4) X(1, 8, 1, 5)

#define DEFINE_SCHEME(down, across, rows, columns)                                               \
  static void gather_##down##across##columns(const Convolution *conv, const InputLevels *levels, \
                                             PatchBlock *block, Patch *rejects,                  \
                                             const float *zeros) {                               \
    gather_as(conv, levels, block, rejects, zeros, down, across, rows, columns);                 \
  }                                                                                              \
  static void scatter_##down##across##columns(const Convolution *conv, const PatchBlock *block,  \
                                              Span channels) {                                   \
    scatter_as(conv, block, channels, down, across, down - rows + 1, across - columns + 1);      \
  }
#define LIST_SCHEME(down, across, rows, columns) \
  {down, across, rows, columns, gather_##down##across##columns, scatter_##down##across##columns},

EACH_SCHEME(DEFINE_SCHEME)

/* `points` are those across and down. */
static const Scheme *find_scheme(const Window *window, const int64_t *points, int64_t chunks) {
  static const Scheme schemes[] = {EACH_SCHEME(LIST_SCHEME)};
  const int64_t taps = parts_of(window->columns.kernel, chunks);
  if (parts_of(window->columns.kernel, taps) != chunks) return NULL;
  for (size_t i = 0; i < sizeof schemes / sizeof schemes[0]; i++) {
    const Scheme *scheme = &schemes[i];
    if (scheme->points_down == points[1] && scheme->points_across == points[0] &&
        scheme->filter_rows == window->rows.kernel && scheme->filter_columns == taps) {
      return scheme;
    }
  }
  return NULL;
}

#endif
