/* Layer, RMS and group normalisation of dense floats. The output may be the input. */
#include <math.h>

#include "kernels/common.h"
#include "kernels/folds.h"
#include "kernels/lines.h"

enum { NORM_EPSILON, NORM_GROUPS, NORM_IS_CENTRED = NORM_GROUPS };
enum { NORM_X, NORM_SCALE, NORM_BIAS };
enum { NORM_Y, NORM_MEAN, NORM_INVERSE_DEVIATION };

#define NORM_WORK (3 * PASS_WORK)

/* The mean is `centre + residue`. Deviations are taken from the centre, a first estimate, so a
 * large offset cancels exactly; the residue is what rounding left out of that estimate. */
typedef struct Moments {
  float centre, residue, variance;
} Moments;

MSD_INLINE float row_total(Fold fold, const float *x, int64_t length) {
  if (length <= FOLD_RUN_LENGTH) return vf_sum_lanes(fold_run(fold, x, length));
  double total = 0;
  for (int64_t first = 0; first < length; first += FOLD_RUN_LENGTH) {
    total += vf_sum_lanes(fold_run(fold, x + first, min_i64(FOLD_RUN_LENGTH, length - first)));
  }
  return (float)total;
}

/* Sums of deviations from a centre, and of their squares. */
typedef struct Deviations {
  vf sum, squares;
} Deviations;

MSD_INLINE void take_deviation(Deviations *total, vf deviation) {
  total->sum += deviation;
  total->squares = vf_fma(deviation, deviation, total->squares);
}

/* Over `count` vectors of `lanes` floats, lying `step` floats apart, lane by lane. */
MSD_INLINE Deviations strip_deviations(const float *x, int64_t count, int64_t step, int lanes,
                                       vf centre) {
  Deviations even = {0}, odd = {0};
  int64_t done = 0;
  for (; done + 2 <= count; done += 2) {
    take_deviation(&even, vf_load_lanes(x + done * step, lanes) - centre);
    take_deviation(&odd, vf_load_lanes(x + (done + 1) * step, lanes) - centre);
  }
  if (done < count) take_deviation(&even, vf_load_lanes(x + done * step, lanes) - centre);
  return (Deviations){even.sum + odd.sum, even.squares + odd.squares};
}

MSD_INLINE Deviations run_deviations(const float *x, int64_t length, float centre) {
  const int tail = length % LANES;
  Deviations total = strip_deviations(x, length / LANES, LANES, LANES, vf_splat(centre));
  if (tail) take_deviation(&total, vf_load_filled(x + length - tail, tail, centre) - centre);
  return total;
}

MSD_INLINE Moments moments_about(float centre, float mean_deviation, float mean_square) {
  const float variance = mean_square - mean_deviation * mean_deviation;
  return (Moments){centre, mean_deviation, variance < 0 ? 0 : variance};
}

MSD_INLINE Moments row_moments(const float *x, int64_t length) {
  const float share = 1.0f / (float)length;
  const float centre = row_total(FOLD_SUM, x, length) * share;
  if (length <= FOLD_RUN_LENGTH) {
    const Deviations total = run_deviations(x, length, centre);
    return moments_about(centre, vf_sum_lanes(total.sum) * share,
                         vf_sum_lanes(total.squares) * share);
  }
  double sum = 0, squares = 0;
  for (int64_t first = 0; first < length; first += FOLD_RUN_LENGTH) {
    const Deviations part =
        run_deviations(x + first, min_i64(FOLD_RUN_LENGTH, length - first), centre);
    sum += vf_sum_lanes(part.sum);
    squares += vf_sum_lanes(part.squares);
  }
  return moments_about(centre, (float)(sum * share), (float)(squares * share));
}

/* The moments of neighbouring columns, one in each lane. */
typedef struct StripMoments {
  vf centre, residue, variance;
} StripMoments;

/* Each block of rows is read twice while it is in the cache, and merged into those before it by
 * Chan's formula. */
MSD_INLINE StripMoments strip_moments(const float *x, int64_t length, int64_t step, int lanes) {
  enum { BLOCK = 2 * FOLD_DEPTH };
  vf centre = vf_zero(), residue = vf_zero(), squares = vf_zero();
  for (int64_t done = 0; done < length; done += BLOCK) {
    const int64_t count = min_i64(BLOCK, length - done);
    const float *block = x + done * step;
    const float share = 1.0f / (float)count, weight = (float)count / (float)(done + count);
    const vf block_centre = fold_strip(FOLD_SUM, block, count, step, lanes) * share;
    const Deviations part = strip_deviations(block, count, step, lanes, block_centre);
    if (done == 0) centre = block_centre;
    const vf gap = (block_centre - centre) + part.sum * share - residue;
    residue += gap * weight;
    squares += part.squares - part.sum * part.sum * share + gap * gap * ((float)done * weight);
  }
  return (StripMoments){centre, residue, vf_at_least(squares / (float)length, vf_zero())};
}

MSD_INLINE const float *optional_floats(const MsdCall *call, int32_t index) {
  const MsdTensor *tensor = optional_input(call, index);
  return tensor ? tensor->data : NULL;
}

/* y = ((x - centre) * factor + shift) * scale + bias, where scale and bias may be NULL. */
typedef struct RowMap {
  vf centre, factor, shift;
  const float *scale, *bias;
} RowMap;

MSD_INLINE RowMap standardizing_map(Moments moments, float factor) {
  return (RowMap){.centre = vf_splat(moments.centre),
                  .factor = vf_splat(factor),
                  .shift = vf_splat(-moments.residue * factor)};
}

MSD_INLINE void map_lanes(const RowMap *map, const float *x, float *y, int64_t at, int lanes) {
  vf value = vf_fma(vf_load_lanes(x + at, lanes) - map->centre, map->factor, map->shift);
  if (map->scale && map->bias) {
    value =
        vf_fma(value, vf_load_lanes(map->scale + at, lanes), vf_load_lanes(map->bias + at, lanes));
  } else if (map->scale) {
    value *= vf_load_lanes(map->scale + at, lanes);
  } else if (map->bias) {
    value += vf_load_lanes(map->bias + at, lanes);
  }
  vf_store_lanes(y + at, value, lanes);
}

MSD_INLINE void map_row(const RowMap *map, const float *x, float *y, int64_t length) {
  const int tail = length % LANES;
  for (int64_t at = 0; at < length - tail; at += LANES) map_lanes(map, x, y, at, LANES);
  if (tail) map_lanes(map, x, y, length - tail, tail);
}

/* The statistics of this many rows are found before any is used, so that their long chains of
 * dependent instructions overlap. */
#define ROWS_AT_ONCE 4

MSD_INLINE void normalize_rows(const MsdCall *call, int64_t begin, int64_t end, int is_centred) {
  const int64_t length = call->inputs[NORM_X].shape[1];
  const float *x = call->inputs[NORM_X].data;
  float *y = call->outputs[NORM_Y].data;
  const float *scale = optional_floats(call, NORM_SCALE), *bias = optional_floats(call, NORM_BIAS);
  const float epsilon = (float)real_param(call, NORM_EPSILON);
  for (int64_t first = begin; first < end; first += ROWS_AT_ONCE) {
    const int rows = (int)min_i64(ROWS_AT_ONCE, end - first);
    Moments moments[ROWS_AT_ONCE];
    float factors[ROWS_AT_ONCE];
    for (int i = 0; i < rows; i++) {
      const float *row = x + (first + i) * length;
      if (is_centred) {
        moments[i] = row_moments(row, length);
      } else {
        moments[i] = (Moments){.variance = row_total(FOLD_SUM_OF_SQUARES, row, length) / length};
      }
      factors[i] = 1.0f / sqrtf(moments[i].variance + epsilon);
    }
    for (int i = 0; i < rows; i++) {
      const int64_t row = first + i;
      RowMap map = standardizing_map(moments[i], factors[i]);
      map.scale = scale, map.bias = bias;
      map_row(&map, x + row * length, y + row * length, length);
      if (call->output_count > NORM_INVERSE_DEVIATION) {
        ((float *)call->outputs[NORM_MEAN].data)[row] = moments[i].centre + moments[i].residue;
        ((float *)call->outputs[NORM_INVERSE_DEVIATION].data)[row] = factors[i];
      }
    }
  }
}

static void layer_norm_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  normalize_rows(call, begin, end, 1);
}

static void rms_norm_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  normalize_rows(call, begin, end, 0);
}

/* Of (rows, length). Gives y alone, or also each row's mean and inverse deviation. */
static int layer_norm_f32(void *state, MsdCall *call) {
  const int64_t *shape = call->inputs[NORM_X].shape;
  for_each_range(call, shape[0], shape[0] * shape[1] * NORM_WORK, layer_norm_rows);
  return MSD_OK;
}

static int rms_norm_f32(void *state, MsdCall *call) {
  const int64_t *shape = call->inputs[NORM_X].shape;
  for_each_range(call, shape[0], shape[0] * shape[1] * NORM_WORK, rms_norm_rows);
  return MSD_OK;
}

MSD_INLINE void normalize_strip(const MsdCall *call, const float *x, float *y, int lanes) {
  const int64_t length = call->inputs[NORM_X].shape[1], step = call->inputs[NORM_X].shape[2];
  const float *scale = optional_floats(call, NORM_SCALE), *bias = optional_floats(call, NORM_BIAS);
  const float epsilon = (float)real_param(call, NORM_EPSILON);
  StripMoments moments = {0};
  if (call->params[NORM_IS_CENTRED]) {
    moments = strip_moments(x, length, step, lanes);
  } else {
    moments.variance = fold_strip(FOLD_SUM_OF_SQUARES, x, length, step, lanes) / (float)length;
  }
  vf factor;
  for (int lane = 0; lane < LANES; lane++) factor[lane] = sqrtf(moments.variance[lane] + epsilon);
  factor = 1.0f / factor;
  const vf shift = -moments.residue * factor;
  for (int64_t i = 0; i < length; i++) {
    const vf unit = vf_fma(vf_load_lanes(x + i * step, lanes) - moments.centre, factor, shift);
    const vf value = vf_fma(unit, vf_splat(scale ? scale[i] : 1), vf_splat(bias ? bias[i] : 0));
    vf_store_lanes(y + i * step, value, lanes);
  }
}

static void column_norm_strips(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[NORM_X]);
  const int64_t strips = ceil_div(lines.inner, LANES);
  for (int64_t item = begin; item < end; item++) {
    const int64_t first = item % strips * LANES;
    const int64_t start = item / strips * lines.length * lines.inner + first;
    const float *x = (const float *)call->inputs[NORM_X].data + start;
    float *y = (float *)call->outputs[NORM_Y].data + start;
    if (first + LANES <= lines.inner) {
      normalize_strip(call, x, y, LANES);
    } else {
      normalize_strip(call, x, y, (int)(lines.inner - first));
    }
  }
}

/* Layer or RMS normalisation along the middle axis of (outer, length, inner). */
static int column_norm_f32(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[NORM_X];
  if (x->shape[2] == 1) {
    return call->params[NORM_IS_CENTRED] ? layer_norm_f32(state, call) : rms_norm_f32(state, call);
  }
  for_each_range(call, x->shape[0] * ceil_div(x->shape[2], LANES), element_count(x) * NORM_WORK,
                 column_norm_strips);
  return MSD_OK;
}

static void group_norm_groups(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t groups = call->params[NORM_GROUPS];
  const int64_t members = call->inputs[NORM_X].shape[1] / groups;
  const int64_t pixels = call->inputs[NORM_X].shape[2];
  const float *scale = call->inputs[NORM_SCALE].data, *bias = call->inputs[NORM_BIAS].data;
  const float epsilon = (float)real_param(call, NORM_EPSILON);
  for (int64_t group = begin; group < end; group++) {
    const float *x = (const float *)call->inputs[NORM_X].data + group * members * pixels;
    float *y = (float *)call->outputs[NORM_Y].data + group * members * pixels;
    const Moments moments = row_moments(x, members * pixels);
    const float factor = 1.0f / sqrtf(moments.variance + epsilon);
    for (int64_t member = 0; member < members; member++) {
      const int64_t channel = group % groups * members + member;
      RowMap map = standardizing_map(moments, factor * scale[channel]);
      map.shift += bias[channel];
      map_row(&map, x + member * pixels, y + member * pixels, pixels);
    }
  }
}

/* Of (images, channels, pixels). */
static int group_norm_f32(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[NORM_X];
  for_each_range(call, x->shape[0] * call->params[NORM_GROUPS], element_count(x) * NORM_WORK,
                 group_norm_groups);
  return MSD_OK;
}

/* The workspace of the channels-last kernel: a float for each channel of each image, three times.
 * It holds the channels' own moments first, and then the map that normalises them. */
typedef struct ChannelTable {
  float *centre;
  union {
    float *residue, *shift;
  };
  union {
    float *variance, *factor;
  };
} ChannelTable;

MSD_INLINE ChannelTable channel_table(const MsdCall *call, int64_t image) {
  const int64_t channels = call->inputs[NORM_X].shape[2];
  float *start = (float *)call->workspace + 3 * image * channels;
  return (ChannelTable){
      .centre = start, .residue = start + channels, .variance = start + 2 * channels};
}

static int64_t channel_table_bytes(void *state, const MsdCall *call) {
  const int64_t *shape = call->inputs[NORM_X].shape;
  return 3 * shape[0] * shape[2] * (int64_t)sizeof(float);
}

MSD_INLINE void measure_strip(const float *x, int64_t pixels, int64_t channels, int lanes,
                              ChannelTable table, int64_t channel) {
  const StripMoments moments = strip_moments(x, pixels, channels, lanes);
  vf_store_lanes(table.centre + channel, moments.centre, lanes);
  vf_store_lanes(table.residue + channel, moments.residue, lanes);
  vf_store_lanes(table.variance + channel, moments.variance, lanes);
}

static void measure_strips(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t pixels = call->inputs[NORM_X].shape[1], channels = call->inputs[NORM_X].shape[2];
  const int64_t strips = ceil_div(channels, LANES);
  for (int64_t item = begin; item < end; item++) {
    const int64_t image = item / strips, channel = item % strips * LANES;
    const float *x = (const float *)call->inputs[NORM_X].data + image * pixels * channels + channel;
    const ChannelTable table = channel_table(call, image);
    if (channel + LANES <= channels) {
      measure_strip(x, pixels, channels, LANES, table, channel);
    } else {
      measure_strip(x, pixels, channels, (int)(channels - channel), table, channel);
    }
  }
}

/* Turns the moments of the channels [first, first + members) into their map. */
static void settle_group(const MsdCall *call, ChannelTable table, int64_t first, int64_t members) {
  const float *scale = call->inputs[NORM_SCALE].data, *bias = call->inputs[NORM_BIAS].data;
  double mean = 0, variance = 0;
  for (int64_t c = first; c < first + members; c++) {
    mean += (double)table.centre[c] + table.residue[c];
  }
  mean /= (double)members;
  for (int64_t c = first; c < first + members; c++) {
    const double gap = (double)table.centre[c] + table.residue[c] - mean;
    variance += table.variance[c] + gap * gap;
  }
  variance /= (double)members;
  const double factor = 1 / sqrt(variance + real_param(call, NORM_EPSILON));
  for (int64_t c = first; c < first + members; c++) {
    table.centre[c] = (float)mean;
    table.factor[c] = (float)(factor * scale[c]);
    table.shift[c] = (float)(bias[c] - (mean - table.centre[c]) * table.factor[c]);
  }
}

MSD_INLINE void map_channels(ChannelTable table, const float *x, float *y, int64_t at, int lanes) {
  const vf deviation = vf_load_lanes(x + at, lanes) - vf_load_lanes(table.centre + at, lanes);
  const vf factor = vf_load_lanes(table.factor + at, lanes);
  vf_store_lanes(y + at, vf_fma(deviation, factor, vf_load_lanes(table.shift + at, lanes)), lanes);
}

static void map_pixels(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t pixels = call->inputs[NORM_X].shape[1], channels = call->inputs[NORM_X].shape[2];
  const int tail = channels % LANES;
  for (int64_t image = begin / pixels; image * pixels < end; image++) {
    const ChannelTable table = channel_table(call, image);
    const int64_t last = min_i64(end, (image + 1) * pixels);
    for (int64_t pixel = max_i64(begin, image * pixels); pixel < last; pixel++) {
      const float *x = (const float *)call->inputs[NORM_X].data + pixel * channels;
      float *y = (float *)call->outputs[NORM_Y].data + pixel * channels;
      for (int64_t at = 0; at < channels - tail; at += LANES) map_channels(table, x, y, at, LANES);
      if (tail) map_channels(table, x, y, channels - tail, tail);
    }
  }
}

/* Of (images, pixels, channels). */
static int group_norm_channels_last_f32(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[NORM_X];
  const int64_t images = x->shape[0], channels = x->shape[2];
  const int64_t members = channels / call->params[NORM_GROUPS];
  const int64_t work = element_count(x) * NORM_WORK;
  for_each_range(call, images * ceil_div(channels, LANES), work, measure_strips);
  for (int64_t image = 0; image < images; image++) {
    for (int64_t first = 0; first < channels; first += members) {
      settle_group(call, channel_table(call, image), first, members);
    }
  }
  for_each_range(call, images * x->shape[1], work, map_pixels);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(layer_norm_f32, NULL), MSD_KERNEL(rms_norm_f32, NULL),
            MSD_KERNEL(column_norm_f32, NULL), MSD_KERNEL(group_norm_f32, NULL),
            MSD_KERNEL(group_norm_channels_last_f32, channel_table_bytes))
