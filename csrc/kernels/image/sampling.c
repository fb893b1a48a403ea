/* GridSample and RoiAlign: weighted sums of the pixels of dense channels-last images. */
#include <math.h>

#include "kernels/common/common.h"
#include "kernels/common/elements.h"
#include "kernels/common/folds.h"
#include "kernels/common/lines.h"

#define MAX_TAPS 64

/* Pixels, by where their channels start, and what each weighs. */
typedef struct Taps {
  int count;
  int64_t offsets[MAX_TAPS];
  float weights[MAX_TAPS];
} Taps;

/* How the weighted pixels meet each other and what the output holds. */
typedef enum Blend { BLEND_REPLACE, BLEND_ADD, BLEND_MAXIMUM } Blend;

MSD_INLINE void blend_lanes(Blend blend, const Taps *taps, const float *x, float *y, int lanes) {
  vf total = blend == BLEND_REPLACE ? vf_zero() : load_lanes(y, lanes);
  for (int i = 0; i < taps->count; i++) {
    const vf pixel = load_lanes(x + taps->offsets[i], lanes);
    const vf weight = vf_splat(taps->weights[i]);
    total = blend == BLEND_MAXIMUM ? vf_max(total, pixel * weight) : vf_fma(pixel, weight, total);
  }
  store_lanes(y, total, lanes);
}

MSD_INLINE void blend_pixels(Blend blend, const Taps *taps, const float *x, float *y,
                             int64_t channels) {
  const int tail = channels % LANES;
  for (int64_t c = 0; c < channels - tail; c += LANES) {
    blend_lanes(blend, taps, x + c, y + c, LANES);
  }
  if (tail) blend_lanes(blend, taps, x + channels - tail, y + channels - tail, tail);
}

enum { GRID_IMAGES, GRID_POINTS };
enum { GRID_TAPS_PER_AXIS, GRID_PADDING, GRID_ALIGNS_CORNERS };
enum { PADDING_ZEROS, PADDING_BORDER, PADDING_REFLECTION };

/* Farther out than this, in pixels, a coordinate is taken to be this far. So is a NaN, below. */
#define FARTHEST 0x1p30f

/* `at` folded back between two mirrors. */
MSD_INLINE float reflected(float at, float low, float high) {
  if (at >= low && at <= high) return at;
  if (high == low) return low;
  const float span = high - low, phase = fmodf(fabsf(at - low), 2 * span);
  return low + (phase > span ? 2 * span - phase : phase);
}

/* The cubic convolution kernel with a = -3/4, at a distance of at most 2. */
MSD_INLINE float cubic_weight(float distance) {
  if (distance <= 1) return (1.25f * distance - 2.25f) * distance * distance + 1;
  return ((-0.75f * distance + 3.75f) * distance - 6) * distance + 3;
}

/* The taps along one axis of `size` pixels, `step` apart, for a coordinate from -1 to 1. */
MSD_INLINE int axis_taps(const int64_t *params, int width, float coordinate, int64_t size,
                         int64_t step, int64_t *offsets, float *weights) {
  const int64_t padding = params[GRID_PADDING];
  const float last = (float)(size - 1), margin = params[GRID_ALIGNS_CORNERS] ? 0 : 0.5f;
  float at = margin == 0 ? (coordinate + 1) / 2 * last : ((coordinate + 1) * (float)size - 1) / 2;
  at = at > -FARTHEST ? (at < FARTHEST ? at : FARTHEST) : -FARTHEST;
  if (padding == PADDING_REFLECTION) at = reflected(at, -margin, last + margin);
  const float base = width == 1 ? nearbyintf(at) : floorf(at), fraction = at - base;
  int count = 0;
  for (int tap = 0; tap < width; tap++) {
    const int shift = width == 4 ? tap - 1 : tap;
    int64_t pixel = (int64_t)base + shift;
    if (pixel < 0 || pixel >= size) {
      if (padding == PADDING_ZEROS) continue;
      if (padding == PADDING_REFLECTION) {
        pixel = (int64_t)reflected((float)pixel, -margin, last + margin);
      }
      pixel = max_i64(0, min_i64(pixel, size - 1));
    }
    const float distance = fabsf(fraction - (float)shift);
    weights[count] = width == 1 ? 1 : width == 2 ? 1 - distance : cubic_weight(distance);
    offsets[count++] = pixel * step;
  }
  return count;
}

/* A point lists its coordinates from the last axis to the first. */
MSD_INLINE void point_taps(const MsdCall *call, int rank, int width, const float *point,
                           Taps *taps) {
  const MsdTensor *x = &call->inputs[GRID_IMAGES];
  taps->count = 1, taps->offsets[0] = 0, taps->weights[0] = 1;
  for (int axis = 1; axis <= rank; axis++) {
    int64_t offsets[4];
    float weights[4];
    const int count = axis_taps(call->params, width, point[rank - axis], x->shape[axis],
                                x->strides[axis], offsets, weights);
    /* From the back, so that each earlier tap is read before it is overwritten. */
    for (int earlier = taps->count - 1; earlier >= 0; earlier--) {
      const int64_t offset = taps->offsets[earlier];
      const float weight = taps->weights[earlier];
      for (int i = 0; i < width && i < count; i++) {
        taps->offsets[earlier * count + i] = offset + offsets[i];
        taps->weights[earlier * count + i] = weight * weights[i];
      }
    }
    taps->count *= count;
  }
}

/* The corners of LANES bilinear samples along one axis, and their weights. */
typedef struct Straddles {
  vi pixels[2], is_read[2];
  vf weights[2];
} Straddles;

MSD_INLINE Straddles straddles_of(const int64_t *params, vf coordinates, int32_t size) {
  vf at = params[GRID_ALIGNS_CORNERS] ? (coordinates + 1.0f) / 2.0f * (float)(size - 1)
                                      : ((coordinates + 1.0f) * (float)size - 1.0f) / 2.0f;
  at = vf_clamp(vf_select(at == at, at, vf_splat(-FARTHEST)), -FARTHEST, FARTHEST);
  vi low = __builtin_convertvector(at, vi);
  low += __builtin_convertvector(low, vf) > at;
  const vf fraction = at - __builtin_convertvector(low, vf);
  Straddles result = {.weights = {1.0f - fraction, fraction}};
  for (int side = 0; side < 2; side++) {
    const vi pixel = low + side, is_before = pixel < 0, is_after = pixel >= size;
    result.pixels[side] = (pixel & ~(is_before | is_after)) | ((size - 1) & is_after);
    result.is_read[side] = ~(is_before | is_after) | -(params[GRID_PADDING] == PADDING_BORDER);
  }
  return result;
}

/* The common case, in which `count` points find their corners together and without branches. */
static void sample_bilinearly(const MsdCall *call, const float *image, const float *points,
                              int count, float *y) {
  const int64_t *shape = call->inputs[GRID_IMAGES].shape, channels = shape[3];
  vf across = vf_zero(), down = vf_zero();
  for (int i = 0; i < count; i++) across[i] = points[2 * i], down[i] = points[2 * i + 1];
  const Straddles rows = straddles_of(call->params, down, (int32_t)shape[1]);
  const Straddles columns = straddles_of(call->params, across, (int32_t)shape[2]);
  vi pixels[4], is_read[4];
  vf weights[4];
  for (int corner = 0; corner < 4; corner++) {
    pixels[corner] = rows.pixels[corner / 2] * (int32_t)shape[2] + columns.pixels[corner % 2];
    is_read[corner] = rows.is_read[corner / 2] & columns.is_read[corner % 2];
    weights[corner] = rows.weights[corner / 2] * columns.weights[corner % 2];
  }
  for (int i = 0; i < count; i++, y += channels) {
    for (int64_t c = 0; c < channels; c += LANES) {
      const int lanes = lanes_left(c, channels);
      vf total = vf_zero();
      for (int corner = 0; corner < 4; corner++) {
        const vf pixel = load_lanes(image + pixels[corner][i] * channels + c, lanes);
        total = vf_fma((vf)((vi)pixel & is_read[corner][i]), vf_splat(weights[corner][i]), total);
      }
      store_lanes(y + c, total, lanes);
    }
  }
}

static void sample_points(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor *x = &call->inputs[GRID_IMAGES], *grid = &call->inputs[GRID_POINTS];
  const int rank = x->ndim - 2, width = (int)call->params[GRID_TAPS_PER_AXIS];
  const int64_t points = grid->shape[1], channels = x->shape[rank + 1];
  const int is_common = rank == 2 && width == 2 && x->shape[1] * x->shape[2] < FARTHEST &&
                        call->params[GRID_PADDING] != PADDING_REFLECTION;
  for (int64_t image = begin / points; image * points < end; image++) {
    const float *pixels = (const float *)x->data + image * x->strides[0];
    const int64_t last = min_i64(end, (image + 1) * points);
    for (int64_t i = max_i64(begin, image * points); i < last; i += is_common ? LANES : 1) {
      const float *point = (const float *)grid->data + i * rank;
      float *y = (float *)call->outputs[0].data + i * channels;
      if (is_common) {
        sample_bilinearly(call, pixels, point, lanes_left(i, last), y);
      } else {
        Taps taps;
        point_taps(call, rank, width, point, &taps);
        blend_pixels(BLEND_REPLACE, &taps, pixels, y, channels);
      }
    }
  }
}

/* Of images with up to three axes, none empty, and a dense grid (images, points, coordinates). */
static int grid_sample_f32(void *state, MsdCall *call) {
  const int64_t points = call->inputs[GRID_POINTS].shape[0] * call->inputs[GRID_POINTS].shape[1];
  const int64_t work = (points * 100 + element_count(&call->outputs[0]) * 4) * PASS_WORK;
  for_each_range(call, points, work, sample_points);
  return MSD_OK;
}

enum { ROI_IMAGES, ROI_CORNERS, ROI_BATCH_INDICES };
enum { ROI_WANTS_MAXIMUM, ROI_IS_HALF_PIXEL, ROI_SAMPLING_RATIO, ROI_SPATIAL_SCALE };

/* A bin takes at most this many samples along an axis. */
#define MAX_SAMPLES 4096

/* How a region is cut into bins along one axis, and each bin into samples. */
typedef struct Binning {
  float start, bin, samples;
} Binning;

/* Axis 1 is the height and axis 2 the width. */
MSD_INLINE Binning binning_of(const MsdCall *call, int64_t region, int axis) {
  const float *corners = (const float *)call->inputs[ROI_CORNERS].data + 4 * region + 2 - axis;
  const float scale = (float)real_param(call, ROI_SPATIAL_SCALE);
  const float shift = call->params[ROI_IS_HALF_PIXEL] ? 0.5f : 0;
  const float start = corners[0] * scale - shift, extent = corners[2] * scale - shift - start;
  const float bin = (shift == 0 && extent < 1 ? 1 : extent) / (float)call->outputs[0].shape[axis];
  const int64_t ratio = call->params[ROI_SAMPLING_RATIO];
  return (Binning){start, bin, ratio > 0 ? (float)ratio : bin < 0 ? 0 : ceilf(bin)};
}

/* The two pixels around a sample, and the weight of the second. */
typedef struct Straddle {
  int is_inside;
  int64_t pixels[2];
  float fraction;
} Straddle;

MSD_INLINE Straddle straddle_of(Binning binning, int64_t bin, int sample, int64_t size) {
  const float at = binning.start + (float)bin * binning.bin +
                   ((float)sample + 0.5f) * binning.bin / binning.samples;
  if (!(at >= -1 && at <= (float)size)) return (Straddle){0};
  if (at >= (float)(size - 1)) return (Straddle){1, {size - 1, size - 1}, 0};
  const int64_t low = at > 0 ? (int64_t)at : 0;
  return (Straddle){1, {low, min_i64(low + 1, size - 1)}, at > 0 ? at - (float)low : 0};
}

MSD_INLINE void pool_bin(Blend blend, const MsdTensor *x, const float *image, const Binning *axes,
                         const int64_t *bin, float *y) {
  const int64_t channels = x->shape[3];
  const float samples = axes[0].samples * axes[1].samples;
  const float share = blend == BLEND_MAXIMUM ? 1 : 1 / samples;
  const float start = blend == BLEND_MAXIMUM && samples > 0 ? -INFINITY : 0;
  for (int64_t c = 0; c < channels; c++) y[c] = start;
  Taps taps;
  taps.count = 0;
  for (int down = 0; down < (int)axes[0].samples; down++) {
    const Straddle rows = straddle_of(axes[0], bin[0], down, x->shape[1]);
    for (int across = 0; across < (int)axes[1].samples; across++) {
      const Straddle columns = straddle_of(axes[1], bin[1], across, x->shape[2]);
      if (!rows.is_inside || !columns.is_inside) {
        for (int64_t c = 0; blend == BLEND_MAXIMUM && c < channels; c++) y[c] = y[c] < 0 ? 0 : y[c];
        continue;
      }
      for (int corner = 0; corner < 4; corner++) {
        const int row = corner / 2, column = corner % 2;
        taps.offsets[taps.count] =
            (rows.pixels[row] * x->shape[2] + columns.pixels[column]) * channels;
        taps.weights[taps.count++] = (row ? rows.fraction : 1 - rows.fraction) *
                                     (column ? columns.fraction : 1 - columns.fraction) * share;
      }
      if (taps.count == MAX_TAPS) {
        blend_pixels(blend, &taps, image, y, channels);
        taps.count = 0;
      }
    }
  }
  blend_pixels(blend, &taps, image, y, channels);
}

MSD_INLINE int64_t image_of_region(const MsdCall *call, int64_t region) {
  const MsdTensor *indices = &call->inputs[ROI_BATCH_INDICES];
  return load_integer(indices->dtype, indices->data, region);
}

static void pool_regions(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor *x = &call->inputs[ROI_IMAGES], *result = &call->outputs[0];
  for (int64_t region = begin; region < end; region++) {
    const float *image = (const float *)x->data + image_of_region(call, region) * x->strides[0];
    const Binning axes[2] = {binning_of(call, region, 1), binning_of(call, region, 2)};
    float *y = (float *)result->data + region * result->strides[0];
    for (int64_t row = 0; row < result->shape[1]; row++) {
      for (int64_t column = 0; column < result->shape[2]; column++, y += x->shape[3]) {
        const int64_t bin[2] = {row, column};
        if (call->params[ROI_WANTS_MAXIMUM]) {
          pool_bin(BLEND_MAXIMUM, x, image, axes, bin, y);
        } else {
          pool_bin(BLEND_ADD, x, image, axes, bin, y);
        }
      }
    }
  }
}

/* Of images that are not empty, into (regions, rows, columns, channels). */
static int roi_align_f32(void *state, MsdCall *call) {
  const int64_t regions = call->outputs[0].shape[0];
  for (int64_t region = 0; region < regions; region++) {
    const int64_t image = image_of_region(call, region);
    if (image < 0 || image >= call->inputs[ROI_IMAGES].shape[0]) {
      return fail(call, "a batch index is out of range");
    }
    for (int axis = 1; axis <= 2; axis++) {
      const float samples = binning_of(call, region, axis).samples;
      if (!(samples <= MAX_SAMPLES)) return fail(call, "a region is too large to sample");
    }
  }
  for_each_range(call, regions, element_count(&call->outputs[0]) * 16 * PASS_WORK, pool_regions);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(grid_sample_f32, NULL), MSD_KERNEL(roi_align_f32, NULL))
