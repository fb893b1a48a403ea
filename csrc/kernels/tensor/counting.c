/* Kernels that write numbers which they get as params. */
#include "kernels/common/common.h"

MSD_INLINE void store_integer(char *to, int64_t value, int64_t width) {
  if (width == 8) *(int64_t *)to = value;
  if (width == 4) *(int32_t *)to = (int32_t)value;
  if (width == 2) *(int16_t *)to = (int16_t)value;
  if (width == 1) *(int8_t *)to = (int8_t)value;
}

/* Writes the params to a dense integer output: how sizes become data. */
static int store_params(void *state, MsdCall *call) {
  (void)state;
  const MsdTensor *to = &call->outputs[0];
  for (int32_t i = 0; i < call->param_count; i++) {
    store_integer((char *)to->data + i * item_size(to), call->params[i], item_size(to));
  }
  return MSD_OK;
}

enum { RANGE_START, RANGE_STEP };

/* Fills a dense vector with start + i * step. The params are of the output's kind. */
static int range(void *state, MsdCall *call) {
  (void)state;
  const MsdTensor *to = &call->outputs[0];
  const int64_t count = to->shape[0], width = item_size(to);
  if (to->dtype.code != MSD_FLOAT) {
    for (int64_t i = 0; i < count; i++) {
      const int64_t value = call->params[RANGE_START] + i * call->params[RANGE_STEP];
      store_integer((char *)to->data + i * width, value, width);
    }
    return MSD_OK;
  }
  const double start = real_param(call, RANGE_START), step = real_param(call, RANGE_STEP);
  for (int64_t i = 0; i < count; i++) {
    if (width == 4) ((float *)to->data)[i] = (float)start + (float)i * (float)step;
    if (width == 8) ((double *)to->data)[i] = start + (double)i * step;
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(store_params, NULL), MSD_KERNEL(range, NULL))
