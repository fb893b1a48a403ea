/* Reads and writes of a strided window whose position only a run may know, and a run's checks.
 *
 * The params are the window's offset and its strides, as if every start among the inputs were 0.
 * Then come a StartAxis for each of those starts. */
#include "kernels/common/elements.h"
#include "kernels/tensor/overwriting.h"

/* A step of 0 takes one element, which counts from the end where the start is negative. */
typedef struct {
  int64_t size, stride, step, length;
} StartAxis;

static const char out_of_range[] = "an index is out of range";

/* Gives whether the window, of `rank` axes, lies within its array. */
MSD_INLINE int locate_window(const MsdCall *call, int32_t first_start, int32_t rank,
                             int64_t *offset) {
  const StartAxis *axis = (const StartAxis *)(call->params + 1 + rank);
  *offset = call->params[0];
  for (int32_t input = first_start; input < call->input_count; input++, axis++) {
    if (axis->length == 0) continue;
    int64_t start = *(const int64_t *)call->inputs[input].data;
    if (axis->step == 0 && start < 0) start += axis->size;
    if (start < 0 || start >= axis->size) return 0;
    int64_t reach;
    if (__builtin_mul_overflow(axis->step, axis->length - 1, &reach)) return 0;
    if (reach < -start || reach >= axis->size - start) return 0;
    *offset += start * axis->stride;
  }
  return 1;
}

/* Strides count elements of `width` bytes. */
typedef struct {
  const int64_t *shape, *to_strides, *from_strides;
  int32_t rank;
  int64_t width;
} WindowCopy;

static void copy_axes(const WindowCopy *copy, int32_t axis, char *to, const char *from) {
  const int64_t width = copy->width, count = copy->shape[axis];
  const int64_t to_step = copy->to_strides[axis] * width;
  const int64_t from_step = copy->from_strides[axis] * width;
  if (axis + 1 < copy->rank) {
    for (int64_t i = 0; i < count; i++) {
      copy_axes(copy, axis + 1, to + i * to_step, from + i * from_step);
    }
  } else if (to_step == width && from_step == width) {
    memcpy(to, from, (size_t)(count * width));
  } else {
    for (int64_t i = 0; i < count; i++) copy_element(to + i * to_step, from + i * from_step, width);
  }
}

MSD_INLINE void copy_window(const WindowCopy *copy, char *to, const char *from) {
  if (copy->rank == 0) {
    copy_element(to, from, copy->width);
  } else {
    copy_axes(copy, 0, to, from);
  }
}

/* The inputs are the array, and the starts. */
static int load_window(void *state, MsdCall *call) {
  const MsdTensor *y = &call->outputs[0];
  const WindowCopy copy = {y->shape, y->strides, call->params + 1, y->ndim, item_size(y)};
  int64_t offset;
  if (!locate_window(call, 1, y->ndim, &offset)) return fail(call, out_of_range);
  if (element_count(y) == 0) return MSD_OK;
  copy_window(&copy, y->data, (const char *)call->inputs[0].data + offset * copy.width);
  return MSD_OK;
}

/* Has the journal note what a copy will overwrite. Gives its latest answer. */
static int save_axes(MsdJournal *journal, void *array, const WindowCopy *copy, int32_t axis,
                     char *to) {
  if (axis == copy->rank) return journal->save(journal, array, to, copy->width);
  if (axis + 1 == copy->rank && copy->to_strides[axis] == 1) {
    return journal->save(journal, array, to, copy->shape[axis] * copy->width);
  }
  int saved = MSD_SAVED_PART;
  for (int64_t i = 0; i < copy->shape[axis] && saved == MSD_SAVED_PART; i++) {
    char *part = to + i * copy->to_strides[axis] * copy->width;
    saved = save_axes(journal, array, copy, axis + 1, part);
  }
  return saved;
}

enum { STORE_ARRAY, STORE_CONTENT, STORE_JOURNAL, STORE_STARTS };

/* The array and the output are dense, and may be one. Only then may there be a journal, which is
 * a tensor that holds an MsdJournal's address. */
static int store_window(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[STORE_ARRAY], *content = &call->inputs[STORE_CONTENT];
  const MsdTensor *y = &call->outputs[0], *address = optional_input(call, STORE_JOURNAL);
  const WindowCopy copy = {content->shape, call->params + 1, content->strides, content->ndim,
                           item_size(y)};
  int64_t offset;
  if (!locate_window(call, STORE_STARTS, copy.rank, &offset)) return fail(call, out_of_range);
  if (element_count(y) == 0) return MSD_OK;
  if (y->data != x->data) memcpy(y->data, x->data, (size_t)(element_count(y) * copy.width));
  if (element_count(content) == 0) return MSD_OK;
  char *window = (char *)y->data + offset * copy.width;
  if (address) {
    MsdJournal *journal = journal_at(address->data);
    if (save_axes(journal, y->data, &copy, 0, window) == MSD_SAVED_NOTHING) {
      return fail(call, MSD_CANNOT_SAVE);
    }
  }
  copy_window(&copy, window, content->data);
  return MSD_OK;
}

static int require_true(void *state, MsdCall *call) {
  if (!*(const uint8_t *)call->inputs[0].data) return fail(call, "a condition does not hold");
  *(uint8_t *)call->outputs[0].data = 1;
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(load_window, NULL), MSD_KERNEL(store_window, NULL),
            MSD_KERNEL(require_true, NULL))
