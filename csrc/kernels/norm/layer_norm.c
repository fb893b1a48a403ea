/* Layer and RMS normalisation of dense floats. The output may be the input. */
#include "kernels/common/common.h"
#include "kernels/common/lines.h"
#include "kernels/norm/moments.h"

enum { NORM_IS_CENTRED = NORM_FIRST_OWN_PARAM };

MSD_INLINE void normalize_rows(const MsdCall *call, int64_t begin, int64_t end, int is_centred) {
  const int64_t length = call->inputs[NORM_X].shape[1], group = rows_in_group(length);
  const float *scale = optional_floats(call, NORM_SCALE), *bias = optional_floats(call, NORM_BIAS);
  for (int64_t first = begin; first < end; first += group) {
    const float *x = (const float *)call->inputs[NORM_X].data + first * length;
    float *y = (float *)call->outputs[NORM_Y].data + first * length;
    const int rows = (int)min_i64(group, end - first);
    const Moments moments = row_moments(x, length, rows, is_centred);
    const vf factors = inverse_deviation(call, moments);
    for (int r = 0; r < rows; r++) {
      RowMap map = standardizing_map(moments, r, factors[r]);
      map.scale = scale, map.bias = bias;
      map_row(&map, x + r * length, y + r * length, length);
    }
    if (call->output_count > NORM_INVERSE_DEVIATION) {
      float *means = call->outputs[NORM_MEAN].data;
      float *inverses = call->outputs[NORM_INVERSE_DEVIATION].data;
      store_lanes(means + first, moments.centre + moments.residue, rows);
      store_lanes(inverses + first, factors, rows);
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
  Moments moments = {0};
  if (call->params[NORM_IS_CENTRED]) {
    moments = strip_moments(x, length, step, lanes);
  } else {
    moments.variance = fold_strip(FOLD_SUM_OF_SQUARES, x, length, step, lanes) / (float)length;
  }
  const vf factor = inverse_deviation(call, moments);
  const vf shift = -moments.residue * factor;
  for (int64_t i = 0; i < length; i++) {
    const vf unit = vf_fma(load_lanes(x + i * step, lanes) - moments.centre, factor, shift);
    const vf value = vf_fma(unit, vf_splat(scale ? scale[i] : 1), vf_splat(bias ? bias[i] : 0));
    store_lanes(y + i * step, value, lanes);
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

MSD_KERNELS(MSD_KERNEL(layer_norm_f32, NULL), MSD_KERNEL(rms_norm_f32, NULL),
            MSD_KERNEL(column_norm_f32, NULL))
