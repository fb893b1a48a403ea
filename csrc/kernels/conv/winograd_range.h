/* Decides whether the inputs of a patch are even enough for Winograd's method.
 *
 * The transforms give every output of a patch a rounding error in proportion to the patch's largest
 * input. That is in order only where each output's own window holds inputs of about that size.
 *
 * Sizes are compared as levels. A float's level is its bits without the sign, which is close to its
 * logarithm, so that weighting is an addition and nothing overflows. NaN is above infinity. */
#ifndef MSD_KERNELS_WINOGRAD_RANGE_H
#define MSD_KERNELS_WINOGRAD_RANGE_H

#include "kernels/conv/conv_blocks.h"

#define OCTAVE (1 << 23)
/* How far an input may lie below the largest of its patch, and still count as large. */
#define WIDEST_RANGE (5 * OCTAVE)
/* The large inputs that a window needs. Fewer might all meet weights that are small by chance. */
#define LARGE_INPUTS 4

/* Where the outputs of a patch start. They lie as far apart as the taps of the filter. */
typedef struct Patch {
  int64_t image, row, column;
} Patch;

/* What `input_levels` in ms_dispatch/operators/conv/_winograd.py works out from the filters. */
typedef struct InputLevels {
  /* To add to the levels of each channel: for the filter that weighs it most, and least. */
  const int32_t *most, *least;
  int32_t ceiling; /* from this level on, a transform might overflow */
} InputLevels;

/* The highest levels among the inputs of a patch, as they are and with `most` added. */
typedef struct Peaks {
  vi plain, weighted;
} Peaks;

MSD_INLINE InputLevels read_input_levels(const MsdTensor *table, int64_t channels) {
  const int32_t *levels = table->data;
  return (InputLevels){levels, levels + channels, levels[2 * channels]};
}

MSD_INLINE vi level_of(vf x) { return (vi)x & INT32_MAX; }

MSD_INLINE vi load_levels(const int32_t *from) { return (vi)vf_load((const float *)from); }

MSD_INLINE vi higher_level(vi a, vi b) {
#if defined(MSD_AVX512)
  return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(MSD_AVX2)
  return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b);
#elif defined(MSD_NEON)
  return vmaxq_s32(a, b);
#else
  return (vi)vf_select(a > b, (vf)a, (vf)b);
#endif
}

MSD_INLINE int32_t highest_level(vi levels) {
#if defined(MSD_AVX512)
  return _mm512_reduce_max_epi32((__m512i)levels);
#elif defined(MSD_AVX2)
  levels = higher_level(levels, (vi)_mm256_permute4x64_epi64((__m256i)levels, 0x4e));
  levels = higher_level(levels, (vi)_mm256_shuffle_epi32((__m256i)levels, 0x4e));
  return higher_level(levels, (vi)_mm256_shuffle_epi32((__m256i)levels, 0xb1))[0];
#else
  return (int32_t)max_i64(max_i64(levels[0], levels[1]), max_i64(levels[2], levels[3]));
#endif
}

MSD_INLINE int count_above(vi levels, int32_t bound) {
#if defined(MSD_AVX512)
  return __builtin_popcount(_mm512_cmpgt_epi32_mask((__m512i)levels, _mm512_set1_epi32(bound)));
#elif defined(MSD_AVX2)
  return __builtin_popcount(_mm256_movemask_ps((vf)(levels > bound)));
#else
  const vi above = levels > bound;
  return -(above[0] + above[1] + above[2] + above[3]);
#endif
}

/* How many outputs there are, up to `most`, at `first` and at whole dilations after it. */
MSD_INLINE int64_t outputs_from(const WindowAxis *slide, int64_t first, int most) {
  if (first + (most - 1) * slide->dilation < slide->outputs) return most;
  return parts_of(slide->outputs - first, slide->dilation);
}

/* Counts a pixel's inputs that are above `bound` for every filter, until there are enough. */
MSD_INLINE int count_large(const float *pixel, int64_t channels, const int32_t *least,
                           int32_t bound) {
  int count = 0;
  for (int64_t channel = 0; channel < channels && count < LARGE_INPUTS; channel += LANES) {
    const int lanes = lanes_left(channel, channels);
    const vi weights = (vi)load_lanes((const float *)least + channel, lanes);
    count += count_above(level_of(load_lanes(pixel + channel, lanes)) + weights, bound);
  }
  return count;
}

typedef struct Tap {
  int64_t row, column;
} Tap;

/* Whether one output's window has enough large inputs. It is searched from its end, and those that
 * are found lie neither above nor to the left of `corner`. */
MSD_INLINE bool has_large_inputs(const Convolution *conv, const int32_t *least, int32_t bound,
                                 Patch output, Tap *corner) {
  const WindowAxis *rows = &conv->window.rows, *columns = &conv->window.columns;
  const Images *x = &conv->window.x;
  int total = 0;
  *corner = (Tap){0, columns->kernel};
  for (int64_t i = rows->kernel - 1; i >= 0; i--) {
    const int64_t row = output.row - rows->pad + i * rows->dilation;
    if ((uint64_t)row >= (uint64_t)rows->inputs) continue;
    for (int64_t j = columns->kernel - 1; j >= 0; j--) {
      const int64_t column = output.column - columns->pad + j * columns->dilation;
      if ((uint64_t)column >= (uint64_t)columns->inputs) continue;
      const float *pixel = x->data + pixel_offset(x, output.image, row, column);
      const int count = count_large(pixel, conv->channels, least, bound);
      if (count) *corner = (Tap){i, min_i64(corner->column, j)};
      total += count;
      if (total >= LARGE_INPUTS) return true;
    }
  }
  return false;
}

/* Whether a patch of up to `rows` by `columns` outputs may be transformed. */
MSD_INLINE bool is_in_range(const Convolution *conv, const InputLevels *levels, Patch patch,
                            Peaks peaks, int rows, int columns) {
  if (count_above(peaks.plain, levels->ceiling)) return false;
  if (!count_above(peaks.plain, 0)) return true;
  const Window *window = &conv->window;
  const int32_t bound = (int32_t)max_i64(0, highest_level(peaks.weighted) - WIDEST_RANGE);
  const int64_t height = outputs_from(&window->rows, patch.row, rows);
  const int64_t width = outputs_from(&window->columns, patch.column, columns);
  /* A pixel under a late tap is in the next windows too, so a few pixels settle most patches. */
  for (int64_t i = 0, settled_rows; i < height; i += settled_rows) {
    settled_rows = height;
    Tap tap;
    for (int64_t j = 0; j < width; j += tap.column + 1) {
      const Patch output = {patch.image, patch.row + i * window->rows.dilation,
                            patch.column + j * window->columns.dilation};
      if (!has_large_inputs(conv, levels->least, bound, output, &tap)) return false;
      settled_rows = min_i64(settled_rows, tap.row + 1);
    }
  }
  return true;
}

#endif
