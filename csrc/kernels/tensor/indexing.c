/* Gathers and scatters by element or by tuple, of any type. Every index is checked before use. */
#include "kernels/common/common.h"
#include "kernels/common/elements.h"
#include "kernels/tensor/overwriting.h"

enum { INDEXED_DATA, INDEXED_INDICES, INDEXED_UPDATES, INDEXED_JOURNAL };
enum { INDEXED_AXIS, INDEXED_COMBINATION };

/* How an update meets the element that is there. */
enum { COMBINE_REPLACE, COMBINE_ADD, COMBINE_MULTIPLY, COMBINE_MAXIMUM, COMBINE_MINIMUM };

#define INDEX_OUT_OF_RANGE "an index is out of range"

/* The index counted from the front of an axis of `size`, or -1 if it is outside. */
MSD_INLINE int64_t checked_index(const MsdTensor *indices, int64_t at, int64_t size) {
  int64_t index = load_integer(indices->dtype, indices->data, at);
  if (index < 0) index += size;
  return (uint64_t)index < (uint64_t)size ? index : -1;
}

/* Steps through the rows of `shaped`: every position on the axes before the last. */
MSD_INLINE void next_row(const MsdTensor *shaped, int64_t *position) {
  for (int32_t axis = shaped->ndim - 2; axis >= 0; axis--) {
    if (++position[axis] < shaped->shape[axis]) return;
    position[axis] = 0;
  }
}

/* Where the row at `position` starts, leaving the axis `skipped` at 0. */
MSD_INLINE int64_t row_offset(const MsdTensor *tensor, const int64_t *position, int64_t skipped) {
  int64_t offset = 0;
  for (int32_t axis = 0; axis < tensor->ndim - 1; axis++) {
    if (axis != skipped) offset += position[axis] * tensor->strides[axis];
  }
  return offset;
}

MSD_INLINE int gather_elements_as(MsdCall *call, int64_t size, MsdDType index_type) {
  const MsdTensor data = call->inputs[INDEXED_DATA];
  MsdTensor indices = call->inputs[INDEXED_INDICES];
  indices.dtype = index_type;
  const int64_t axis = call->params[INDEXED_AXIS], last = indices.ndim - 1;
  const int64_t extent = data.shape[axis], jump = data.strides[axis] * size;
  const int64_t width = indices.shape[last], index_step = indices.strides[last];
  const int64_t data_step = axis == last ? 0 : data.strides[last] * size;
  int64_t position[MSD_MAX_RANK];
  for (int32_t i = 0; i < indices.ndim; i++) position[i] = 0;
  char *y = call->outputs[0].data;
  for (int64_t left = element_count(&indices); left > 0; left -= width) {
    const char *row = (const char *)data.data + row_offset(&data, position, axis) * size;
    const int64_t first = row_offset(&indices, position, -1);
    for (int64_t i = 0; i < width; i++, y += size) {
      const int64_t index = checked_index(&indices, first + i * index_step, extent);
      if (index < 0) return fail(call, INDEX_OUT_OF_RANGE);
      copy_element(y, row + index * jump + i * data_step, size);
    }
    next_row(&indices, position);
  }
  return MSD_OK;
}

/* Takes any strides, and gives a dense result. */
static int gather_elements(void *state, MsdCall *call) {
  const int64_t size = item_size(&call->inputs[INDEXED_DATA]);
  const MsdDType index_type = call->inputs[INDEXED_INDICES].dtype;
  if (size == 4 && index_type.bits == 64) {
    return gather_elements_as(call, 4, (MsdDType){.code = MSD_INT, .bits = 64});
  }
  return gather_elements_as(call, size, index_type);
}

MSD_INLINE double combine_reals(int64_t combination, double old, double update) {
  switch (combination) {
    case COMBINE_ADD:
      return old + update;
    case COMBINE_MULTIPLY:
      return old * update;
    case COMBINE_MAXIMUM:
      return old > update || old != old ? old : update;
    default:
      return old < update || old != old ? old : update;
  }
}

MSD_INLINE int64_t combine_integers(int64_t combination, int64_t old, int64_t update) {
  switch (combination) {
    case COMBINE_ADD:
      return (int64_t)((uint64_t)old + (uint64_t)update);
    case COMBINE_MULTIPLY:
      return (int64_t)((uint64_t)old * (uint64_t)update);
    case COMBINE_MAXIMUM:
      return max_i64(old, update);
    default:
      return min_i64(old, update);
  }
}

/* Applies `count` neighbouring updates to as many neighbouring elements. */
MSD_INLINE void apply_updates(int64_t combination, MsdDType dtype, void *to, const void *updates,
                              int64_t count) {
  if (combination == COMBINE_REPLACE) {
    copy_element(to, updates, count * (dtype.bits / 8));
  } else if (dtype.code == MSD_FLOAT && dtype.bits == 32 && combination == COMBINE_ADD) {
    for (int64_t i = 0; i < count; i++) ((float *)to)[i] += ((const float *)updates)[i];
  } else if (dtype.code == MSD_FLOAT) {
    for (int64_t i = 0; i < count; i++) {
      const double old = load_real(dtype, to, i), update = load_real(dtype, updates, i);
      store_real(dtype, to, i, combine_reals(combination, old, update));
    }
  } else {
    for (int64_t i = 0; i < count; i++) {
      const int64_t old = load_integer(dtype, to, i), update = load_integer(dtype, updates, i);
      store_integer(dtype, to, i, combine_integers(combination, old, update));
    }
  }
}

/* Starts the output as the dense first input, which it may already be. */
MSD_INLINE void start_from_data(const MsdCall *call) {
  const MsdTensor *data = &call->inputs[INDEXED_DATA];
  if (call->outputs[0].data != data->data) {
    memcpy(call->outputs[0].data, data->data, (size_t)(element_count(data) * item_size(data)));
  }
}

/* `dtype` and `index_type` are those of the data and of the indices, and may be constants. */
MSD_INLINE int scatter_elements_as(MsdCall *call, MsdDType dtype, MsdDType index_type) {
  const MsdTensor updates = call->inputs[INDEXED_UPDATES], y = call->outputs[0];
  MsdTensor indices = call->inputs[INDEXED_INDICES];
  indices.dtype = index_type;
  const int64_t axis = call->params[INDEXED_AXIS], combination = call->params[INDEXED_COMBINATION];
  const int64_t last = y.ndim - 1, size = dtype.bits / 8, width = indices.shape[last];
  const int64_t extent = y.shape[axis], jump = y.strides[axis] * size;
  const int64_t step = axis == last ? 0 : size;
  const int64_t index_step = indices.strides[last], update_step = updates.strides[last] * size;
  /* Indices that were expanded along the last axis, as for index_add, move whole rows. */
  const int moves_rows = axis != last && index_step == 0 && update_step == size;
  int64_t position[MSD_MAX_RANK];
  for (int32_t i = 0; i < y.ndim; i++) position[i] = 0;
  for (int64_t left = element_count(&indices); left > 0; left -= width) {
    char *row = (char *)y.data + row_offset(&y, position, axis) * size;
    const char *from = (const char *)updates.data + row_offset(&updates, position, -1) * size;
    const int64_t first = row_offset(&indices, position, -1);
    for (int64_t i = 0; i < width; i++) {
      const int64_t index = checked_index(&indices, first + i * index_step, extent);
      if (index < 0) return fail(call, INDEX_OUT_OF_RANGE);
      if (moves_rows) {
        apply_updates(combination, dtype, row + index * jump, from, width);
        break;
      }
      apply_updates(combination, dtype, row + index * jump + i * step, from + i * update_step, 1);
    }
    next_row(&indices, position);
  }
  return MSD_OK;
}

/* The data is dense; the indices and updates have any strides. */
static int scatter_elements(void *state, MsdCall *call) {
  const MsdDType dtype = call->outputs[0].dtype, index_type = call->inputs[INDEXED_INDICES].dtype;
  start_from_data(call);
  if (dtype.code == MSD_FLOAT && dtype.bits == 32 && index_type.bits == 64) {
    return scatter_elements_as(call, (MsdDType){.code = MSD_FLOAT, .bits = 32},
                               (MsdDType){.code = MSD_INT, .bits = 64});
  }
  return scatter_elements_as(call, dtype, index_type);
}

/* Finds the slice of (batches, indexed axes..., slice) that a tuple of the dense
 * (batches, tuples, indexed axes) names. Gives 0 if the tuple is out of range. */
MSD_INLINE int locate_slice(const MsdTensor *data, const MsdTensor *indices, int64_t batch,
                            int64_t tuple, int64_t *offset) {
  const int64_t depth = indices->shape[2];
  *offset = batch * data->strides[0];
  for (int64_t i = 0; i < depth; i++) {
    const int64_t at = (batch * indices->shape[1] + tuple) * depth + i;
    const int64_t index = checked_index(indices, at, data->shape[i + 1]);
    if (index < 0) return 0;
    *offset += index * data->strides[i + 1];
  }
  return 1;
}

/* Each slice is contiguous. */
static int gather_nd(void *state, MsdCall *call) {
  const MsdTensor data = call->inputs[INDEXED_DATA], indices = call->inputs[INDEXED_INDICES];
  const int64_t size = item_size(&data), slice_bytes = data.shape[data.ndim - 1] * size;
  char *y = call->outputs[0].data;
  for (int64_t batch = 0; batch < indices.shape[0]; batch++) {
    for (int64_t tuple = 0; tuple < indices.shape[1]; tuple++, y += slice_bytes) {
      int64_t from;
      if (!locate_slice(&data, &indices, batch, tuple, &from)) {
        return fail(call, INDEX_OUT_OF_RANGE);
      }
      copy_element(y, (const char *)data.data + from * size, slice_bytes);
    }
  }
  return MSD_OK;
}

/* Everything is dense, and there is one batch. It takes a journal as store_window does. */
static int scatter_nd(void *state, MsdCall *call) {
  const MsdTensor indices = call->inputs[INDEXED_INDICES], y = call->outputs[0];
  const int64_t size = item_size(&y), slice = y.shape[y.ndim - 1];
  const char *updates = call->inputs[INDEXED_UPDATES].data;
  const MsdTensor *address = optional_input(call, INDEXED_JOURNAL);
  MsdJournal *journal = address ? journal_at(address->data) : NULL;
  start_from_data(call);
  for (int64_t tuple = 0; tuple < indices.shape[1]; tuple++, updates += slice * size) {
    int64_t to;
    if (!locate_slice(&y, &indices, 0, tuple, &to)) return fail(call, INDEX_OUT_OF_RANGE);
    if (journal) {
      const int saved = journal->save(journal, y.data, (char *)y.data + to * size, slice * size);
      if (saved == MSD_SAVED_NOTHING) return fail(call, MSD_CANNOT_SAVE);
      if (saved == MSD_SAVED_ALL) journal = NULL;
    }
    apply_updates(call->params[INDEXED_COMBINATION], y.dtype, (char *)y.data + to * size, updates,
                  slice);
  }
  return MSD_OK;
}

enum { CACHE_PAST, CACHE_UPDATE, CACHE_WRITE_INDICES };
enum { CACHE_IS_CIRCULAR };

/* Of a dense cache and update, each (batches, heads, positions, width). */
static int tensor_scatter(void *state, MsdCall *call) {
  const MsdTensor *y = &call->outputs[0], *starts = optional_input(call, CACHE_WRITE_INDICES);
  const int64_t capacity = y->shape[2], count = call->inputs[CACHE_UPDATE].shape[2];
  const int64_t row_bytes = y->shape[3] * item_size(y);
  const char *update = call->inputs[CACHE_UPDATE].data;
  char *cache = y->data;
  start_from_data(call);
  for (int64_t batch = 0; batch < y->shape[0] && count > 0; batch++) {
    int64_t start = starts ? load_integer(starts->dtype, starts->data, batch) : 0;
    if (call->params[CACHE_IS_CIRCULAR]) {
      start = (start % capacity + capacity) % capacity;
    } else if (start < 0 || start > capacity - count) {
      return fail(call, INDEX_OUT_OF_RANGE);
    }
    const int64_t before_end = min_i64(count, capacity - start) * row_bytes;
    for (int64_t head = 0; head < y->shape[1]; head++) {
      memcpy(cache + start * row_bytes, update, (size_t)before_end);
      memcpy(cache, update + before_end, (size_t)(count * row_bytes - before_end));
      cache += capacity * row_bytes, update += count * row_bytes;
    }
  }
  return MSD_OK;
}

/* Of (batches, steps, width), whose last axis is contiguous, and a length for each batch. */
static int reverse_sequence(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0], *lengths = &call->inputs[1], *y = &call->outputs[0];
  const int64_t size = item_size(x);
  for (int64_t batch = 0; batch < x->shape[0]; batch++) {
    const int64_t length = load_integer(lengths->dtype, lengths->data, batch);
    if (length < 0 || length > x->shape[1]) return fail(call, "a length is out of range");
    for (int64_t step = 0; step < x->shape[1]; step++) {
      const int64_t source = step < length ? length - 1 - step : step;
      copy_element((char *)y->data + (batch * y->strides[0] + step * y->strides[1]) * size,
                   (const char *)x->data + (batch * x->strides[0] + source * x->strides[1]) * size,
                   x->shape[2] * size);
    }
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(gather_elements, NULL), MSD_KERNEL(scatter_elements, NULL),
            MSD_KERNEL(gather_nd, NULL), MSD_KERNEL(scatter_nd, NULL),
            MSD_KERNEL(tensor_scatter, NULL), MSD_KERNEL(reverse_sequence, NULL))
