/* Group and instance normalisation of dense floats. The output may be the input. */
#include <math.h>

#include "kernels/common/common.h"
#include "kernels/common/lines.h"
#include "kernels/norm/moments.h"

enum { NORM_GROUPS = NORM_FIRST_OWN_PARAM };

static void group_norm_groups(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t groups = call->params[NORM_GROUPS];
  const int64_t members = call->inputs[NORM_X].shape[1] / groups;
  const int64_t pixels = call->inputs[NORM_X].shape[2];
  const float *scale = call->inputs[NORM_SCALE].data, *bias = call->inputs[NORM_BIAS].data;
  for (int64_t group = begin; group < end; group++) {
    const float *x = (const float *)call->inputs[NORM_X].data + group * members * pixels;
    float *y = (float *)call->outputs[NORM_Y].data + group * members * pixels;
    const Moments moments = row_moments(x, members * pixels, 1, 1);
    const float factor = inverse_deviation(call, moments)[0];
    for (int64_t member = 0; member < members; member++) {
      const int64_t channel = group % groups * members + member;
      RowMap map = standardizing_map(moments, 0, factor * scale[channel]);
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
  const Moments moments = strip_moments(x, pixels, channels, lanes);
  store_lanes(table.centre + channel, moments.centre, lanes);
  store_lanes(table.residue + channel, moments.residue, lanes);
  store_lanes(table.variance + channel, moments.variance, lanes);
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
  const vf deviation = load_lanes(x + at, lanes) - load_lanes(table.centre + at, lanes);
  const vf factor = load_lanes(table.factor + at, lanes);
  store_lanes(y + at, vf_fma(deviation, factor, load_lanes(table.shift + at, lanes)), lanes);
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

MSD_KERNELS(MSD_KERNEL(group_norm_f32, NULL),
            MSD_KERNEL(group_norm_channels_last_f32, channel_table_bytes))
