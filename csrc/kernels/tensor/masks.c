/* Kernels that make or read patterns of zeros: Trilu, OneHot and NonZero. All tensors are dense. */
#include "kernels/common/common.h"
#include "kernels/common/elements.h"

enum { TRILU_KEEPS_UPPER };

/* Of (matrices, rows, columns), with an optional diagonal. The output may be the input. */
static int trilu(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0], *k = optional_input(call, 1);
  const int64_t rows = x->shape[1], columns = x->shape[2], size = item_size(x);
  const int keeps_upper = call->params[TRILU_KEEPS_UPPER] != 0;
  const int64_t wanted = k ? load_integer(k->dtype, k->data, 0) : 0;
  const int64_t diagonal = max_i64(-rows, min_i64(wanted, columns));
  char *y = call->outputs[0].data;
  if (y != x->data) memcpy(y, x->data, (size_t)(element_count(x) * size));
  for (int64_t matrix = 0; matrix < x->shape[0]; matrix++) {
    for (int64_t row = 0; row < rows; row++, y += columns * size) {
      const int64_t edge = max_i64(0, min_i64(row + diagonal + !keeps_upper, columns));
      if (keeps_upper) {
        memset(y, 0, (size_t)(edge * size));
      } else {
        memset(y + edge * size, 0, (size_t)((columns - edge) * size));
      }
    }
  }
  return MSD_OK;
}

/* The class that an index names, or -1 if it names none. */
MSD_INLINE int64_t hot_class(const MsdTensor *indices, int64_t at, int64_t depth) {
  int64_t index;
  if (indices->dtype.code == MSD_FLOAT) {
    const double value = load_real(indices->dtype, indices->data, at);
    if (!(value > -0x1p62 && value < 0x1p62)) return -1;
    index = (int64_t)value;
  } else {
    index = load_integer(indices->dtype, indices->data, at);
  }
  if (index < -depth || index >= depth) return -1;
  return index < 0 ? index + depth : index;
}

/* Of indices (outer, inner) and the values (off, on), into (outer, depth, inner). */
static int one_hot(void *state, MsdCall *call) {
  const MsdTensor *indices = &call->inputs[0], *result = &call->outputs[0];
  const int64_t depth = result->shape[1], inner = result->shape[2], size = item_size(result);
  const char *off = call->inputs[1].data, *on = off + size;
  char *y = result->data;
  const int64_t bytes = element_count(result) * size;
  copy_element(y, off, size);
  for (int64_t done = size; done < bytes; done *= 2) {
    memcpy(y + done, y, (size_t)min_i64(done, bytes - done));
  }
  for (int64_t outer = 0; outer < result->shape[0]; outer++) {
    for (int64_t i = 0; i < inner; i++) {
      const int64_t hot = hot_class(indices, outer * inner + i, depth);
      if (hot >= 0) copy_element(y + ((outer * depth + hot) * inner + i) * size, on, size);
    }
  }
  return MSD_OK;
}

/* Of booleans, into an int64 scalar. */
static int count_true(void *state, MsdCall *call) {
  const uint8_t *x = call->inputs[0].data;
  const int64_t length = element_count(&call->inputs[0]);
  int64_t count = 0;
  for (int64_t i = 0; i < length; i++) count += x[i] != 0;
  *(int64_t *)call->outputs[0].data = count;
  return MSD_OK;
}

/* The first true element from `at` on, or `length`. */
MSD_INLINE int64_t next_true(const uint8_t *x, int64_t at, int64_t length) {
  for (uint64_t word; at + 8 <= length; at += 8) {
    memcpy(&word, x + at, sizeof word);
    if (word) break;
  }
  while (at < length && !x[at]) at++;
  return at;
}

/* The coordinates of the true elements, as (rank, their number). */
static int locate_true(void *state, MsdCall *call) {
  const MsdTensor *mask = &call->inputs[0];
  const int64_t length = element_count(mask), count = call->outputs[0].shape[1];
  int64_t *y = call->outputs[0].data;
  int64_t position[MSD_MAX_RANK] = {0};
  for (int64_t found = 0, previous = 0; found < count; found++) {
    const int64_t at = next_true(mask->data, previous + (found > 0), length);
    if (at == length) return fail(call, "the mask has fewer true elements than were counted");
    /* Adds the distance to the position, carrying as an odometer does. */
    int64_t carry = at - previous;
    for (int32_t axis = mask->ndim - 1; axis >= 0; axis--) {
      position[axis] += carry;
      carry = position[axis] < mask->shape[axis] ? 0 : position[axis] / mask->shape[axis];
      position[axis] -= carry * mask->shape[axis];
      y[axis * count + found] = position[axis];
    }
    previous = at;
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(trilu, NULL), MSD_KERNEL(one_hot, NULL), MSD_KERNEL(count_true, NULL),
            MSD_KERNEL(locate_true, NULL))
