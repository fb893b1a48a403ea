/* Kernels that write numbers which they get as params. */
#include "kernels/common/common.h"
#include "kernels/common/elements.h"

/* Writes the params to a dense integer output: how sizes become data. */
static int store_params(void *state, MsdCall *call) {
  const MsdTensor *to = &call->outputs[0];
  for (int32_t i = 0; i < call->param_count; i++) {
    store_integer(to->dtype, to->data, i, call->params[i]);
  }
  return MSD_OK;
}

enum { RANGE_START, RANGE_STEP };

/* Fills a dense vector with start + i * step. The params are of the output's kind. */
static int range(void *state, MsdCall *call) {
  const MsdTensor *to = &call->outputs[0];
  const int64_t count = to->shape[0], width = item_size(to);
  if (to->dtype.code != MSD_FLOAT) {
    /* Unsigned, as the distance between two elements may be more than an int64 holds. */
    const uint64_t start = (uint64_t)call->params[RANGE_START],
                   step = (uint64_t)call->params[RANGE_STEP];
    const MsdDType dtype = to->dtype;
    void *y = to->data;
    for (int64_t i = 0; i < count; i++)
      store_integer(dtype, y, i, (int64_t)(start + (uint64_t)i * step));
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
