/* The native halves of the runtime kernels: plain copies, and the counter of a loop. */
#include "kernels/common/common.h"

static int64_t control_bytes(const MsdTensor *tensor) {
  return element_count(tensor) * item_size(tensor);
}

/* Copies between two tensors whose elements lie without gaps, and in the same order. */
static int copy_memory(void *state, MsdCall *call) {
  memcpy(call->outputs[0].data, call->inputs[0].data, (size_t)control_bytes(&call->outputs[0]));
  return MSD_OK;
}

/* Copies a dense tensor into the row of a dense table that an int64 names. */
static int copy_to_row(void *state, MsdCall *call) {
  const MsdTensor *item = &call->inputs[0], *table = &call->outputs[0];
  const int64_t row = *(const int64_t *)call->inputs[1].data, bytes = control_bytes(item);
  if (row < 0 || row >= table->shape[0]) return fail(call, "a row is out of range");
  memcpy((char *)table->data + row * bytes, item->data, (size_t)bytes);
  return MSD_OK;
}

enum { TRIP_COUNTER, TRIP_LIMIT, TRIP_CONDITION };

/* Outputs the int64 counter plus one, and whether a loop makes that trip. The limit (an int64)
 * and the condition (a bool) are optional. */
static int next_trip(void *state, MsdCall *call) {
  const MsdTensor *limit = optional_input(call, TRIP_LIMIT);
  const MsdTensor *condition = optional_input(call, TRIP_CONDITION);
  const int64_t trip = *(const int64_t *)call->inputs[TRIP_COUNTER].data + 1;
  const int is_within_limit = !limit || trip < *(const int64_t *)limit->data;
  const int is_wanted = !condition || *(const uint8_t *)condition->data;
  *(int64_t *)call->outputs[0].data = trip;
  *(uint8_t *)call->outputs[1].data = is_within_limit && is_wanted;
  return MSD_OK;
}

/* Stands for a branch that cannot run on the sizes that were planned for. */
static int refuse_branch(void *state, MsdCall *call) {
  return fail(call, "the branch that was taken does not fit the sizes of the inputs");
}

MSD_KERNELS(MSD_KERNEL(copy_memory, NULL), MSD_KERNEL(copy_to_row, NULL),
            MSD_KERNEL(next_trip, NULL), MSD_KERNEL(refuse_branch, NULL))
