/* Kernels that move elements of any type without looking at them. */
#include "kernels/common/common.h"
#include "kernels/common/transpose.h"
#include "kernels/common/transpose_narrow.h"

/* A transposing copy works on squares of this side, so that both sides stay in L1. */
#define SQUARE 16
/* A loop over fewer elements than this is mostly overhead. */
#define SHORT_RUN 4
/* Tile splits each axis of the greatest rank in two. */
#define MAX_AXES 64
/* Copying one byte takes about as long as this many multiply-adds. */
#define WORK_PER_BYTE 2

/* Two axes of a copy. Strides count bytes. */
typedef struct {
  int64_t rows, columns;
  int64_t from_row, from_column;
  int64_t to_row, to_column;
} Plane;

/* `width` is a constant at each call site, so that each memcpy of an element is one move. */
MSD_INLINE void copy_elements(char *restrict to, const char *restrict from, const Plane *plane,
                              int64_t width) {
  const Plane p = *plane;
  if (p.to_column == width && p.from_column == 0) {
    for (int64_t row = 0; row < p.rows; row++) {
      char element[16];
      memcpy(element, from + row * p.from_row, (size_t)width);
      char *line = to + row * p.to_row;
      for (int64_t i = 0; i < p.columns; i++) memcpy(line + i * width, element, (size_t)width);
    }
    return;
  }
  if (p.to_column == width && p.from_column == -width) {
    for (int64_t row = 0; row < p.rows; row++) {
      char *line = to + row * p.to_row;
      const char *last = from + row * p.from_row;
      for (int64_t i = 0; i < p.columns; i++) {
        memcpy(line + i * width, last - i * width, (size_t)width);
      }
    }
    return;
  }
  const int64_t side = p.from_row == width ? SQUARE : p.columns;
  for (int64_t left = 0; left < p.columns; left += side) {
    const int64_t right = min_i64(left + side, p.columns);
    for (int64_t row = 0; row < p.rows; row++) {
      char *line = to + row * p.to_row;
      const char *source = from + row * p.from_row;
      for (int64_t i = left; i < right; i++) {
        memcpy(line + i * p.to_column, source + i * p.from_column, (size_t)width);
      }
    }
  }
}

/* A plane of 4-byte elements that is contiguous along rows in `from`, and along columns in `to`. */
static void transpose_words(char *restrict to, const char *restrict from, const Plane *plane) {
  const Plane p = *plane;
  if (p.rows < 4) {
    copy_elements(to, from, &p, 4);
  } else if (p.columns >= 4) {
    transpose_matrix(to, p.to_row, from, p.from_column, p.rows, p.columns);
  } else {
    /* So few columns are walked downwards, which keeps the inner loop long. */
    copy_elements(to, from, &(Plane){p.columns, p.rows, p.from_column, 4, 4, p.to_row}, 4);
  }
}

/* Short runs are common (a pixel's channels), and cost less inline than a call of memcpy. */
MSD_INLINE void copy_bytes(char *restrict to, const char *restrict from, int64_t bytes) {
  if (bytes < 16 || bytes > 256) {
    memcpy(to, from, (size_t)bytes);
    return;
  }
  for (int64_t at = 0; at < bytes - 16; at += 16) memcpy(to + at, from + at, 16);
  memcpy(to + bytes - 16, from + bytes - 16, 16);
}

/* A plane of elements of up to 4 bytes that is contiguous along rows in `from`, and along columns
 * in `to`. Says whether it took it. */
static __attribute__((noinline)) bool transpose_plane(char *to, const char *from,
                                                      const Plane *plane, int64_t width) {
  const Transposition t = {plane->rows, plane->columns, plane->to_row, plane->from_column};
  if (width == 1) return transpose_narrow(to, from, t, 1);
  if (width == 2) return transpose_narrow(to, from, t, 2);
  if (transpose_channels(to, from, t, 2, 4) || transpose_channels(to, from, t, 3, 4)) return true;
  transpose_words(to, from, plane);
  return true;
}

static void copy_plane(char *to, const char *from, const Plane *plane, int64_t width) {
  if (plane->from_column == width && plane->to_column == width) {
    for (int64_t row = 0; row < plane->rows; row++) {
      copy_bytes(to + row * plane->to_row, from + row * plane->from_row, plane->columns * width);
    }
    return;
  }
  const bool transposes = width <= 4 && plane->from_row == width && plane->to_column == width;
  if (transposes && transpose_plane(to, from, plane, width)) return;
  if (width == 4) {
    copy_elements(to, from, plane, 4);
  } else if (width == 1) {
    copy_elements(to, from, plane, 1);
  } else if (width == 2) {
    copy_elements(to, from, plane, 2);
  } else if (width == 8) {
    copy_elements(to, from, plane, 8);
  } else {
    copy_elements(to, from, plane, 16);
  }
}

/* One axis of a copy. Strides count bytes. */
typedef struct {
  int64_t size, from, to;
} CopyAxis;

typedef struct {
  const char *from;
  char *to;
  int64_t width;
  /* The last two make a plane. There are at least three. */
  CopyAxis axes[MAX_AXES];
  int32_t axis_count;
  int64_t planes;
  /* Each plane is cut into this many bands, along its longer side. */
  int64_t bands;
  int64_t items;
} CopyJob;

MSD_INLINE CopyAxis copy_axis(const MsdTensor *from, const MsdTensor *to, int32_t axis) {
  if (axis < 0) return (CopyAxis){1, 0, 0};
  const int64_t width = item_size(to);
  return (CopyAxis){to->shape[axis], from->strides[axis] * width, to->strides[axis] * width};
}

MSD_INLINE Plane plane_of(CopyAxis rows, CopyAxis columns) {
  return (Plane){rows.size, columns.size, rows.from, columns.from, rows.to, columns.to};
}

/* A plane of a few elements, as in a pixel shuffle, costs more to start than to copy.
 * The nearest long axis then becomes its columns. */
static void lengthen_plane(CopyJob *job) {
  CopyAxis *axes = job->axes;
  const int32_t last = job->axis_count - 1;
  if (axes[last].size >= SHORT_RUN || axes[last - 1].size >= 2 * SHORT_RUN) return;
  for (int32_t axis = last - 2; axis >= 0; axis--) {
    if (axes[axis].size >= SQUARE) {
      const CopyAxis longest = axes[axis];
      memmove(&axes[axis], &axes[axis + 1], (size_t)(last - axis) * sizeof *axes);
      axes[last] = longest;
      return;
    }
  }
}

/* Copies one band of `count` planes, from plane `index` on, along the axis before them. */
static void copy_band(const CopyJob *job, int64_t index, int64_t count, int64_t band) {
  const CopyAxis *stack = &job->axes[job->axis_count - 3];
  const char *from = job->from;
  char *to = job->to;
  for (int32_t axis = job->axis_count - 3; axis >= 0 && index > 0; axis--) {
    const int64_t at = index % job->axes[axis].size;
    index /= job->axes[axis].size;
    from += at * job->axes[axis].from;
    to += at * job->axes[axis].to;
  }
  Plane part = plane_of(stack[1], stack[2]);
  if (job->bands > 1) {
    const int by_rows = part.rows >= part.columns;
    int64_t *length = by_rows ? &part.rows : &part.columns;
    const int64_t start = *length * band / job->bands;
    *length = *length * (band + 1) / job->bands - start;
    from += start * (by_rows ? part.from_row : part.from_column);
    to += start * (by_rows ? part.to_row : part.to_column);
  }
  for (int64_t at = 0; at < count; at++) {
    copy_plane(to + at * stack->to, from + at * stack->from, &part, job->width);
  }
}

/* An item is one band of all the planes, or else a share of whole planes. */
static void copy_item(void *context, int64_t item, int32_t thread) {
  const CopyJob *job = context;
  const int is_band = job->bands > 1;
  const int64_t stacked = job->axes[job->axis_count - 3].size;
  const int64_t end = is_band ? job->planes : job->planes * (item + 1) / job->items;
  for (int64_t at = is_band ? 0 : job->planes * item / job->items; at < end;) {
    const int64_t count = min_i64(stacked - at % stacked, end - at);
    copy_band(job, at, count, item);
    at += count;
  }
}

/* Copies input 0 to output 0: views of one shape, of rank 1 or more, with any strides. */
static int copy(void *state, MsdCall *call) {
  const MsdTensor *from = &call->inputs[0], *to = &call->outputs[0];
  const int64_t width = item_size(to), elements = element_count(to);
  const int64_t work = elements * width * WORK_PER_BYTE;
  const int32_t last = to->ndim - 1;
  if (last < 2 && work < 2 * MSD_PARALLEL_WORK) {
    const Plane plane = plane_of(copy_axis(from, to, last - 1), copy_axis(from, to, last));
    copy_plane(to->data, from->data, &plane, width);
    return MSD_OK;
  }
  if (to->ndim > MAX_AXES) return fail(call, "a copy has too many axes");
  CopyJob job; /* Not initialised as a whole, as most of its axes go unused. */
  job.from = from->data;
  job.to = to->data;
  job.width = width;
  job.axis_count = to->ndim < 3 ? 3 : to->ndim;
  for (int32_t axis = 0; axis < job.axis_count; axis++) {
    job.axes[axis] = copy_axis(from, to, axis + to->ndim - job.axis_count);
  }
  lengthen_plane(&job);
  job.planes = 1;
  for (int32_t axis = 0; axis < job.axis_count - 2; axis++) job.planes *= job.axes[axis].size;
  job.items = useful_items(call, work, 1);
  job.bands = job.planes < 4 * job.items ? job.items : 1;
  for_each_item(call, job.items, work, copy_item, &job);
  return MSD_OK;
}

MSD_INLINE int64_t index_at(const MsdTensor *indices, int64_t i) {
  return item_size(indices) == 8 ? ((const int64_t *)indices->data)[i]
                                 : ((const int32_t *)indices->data)[i];
}

/* `bytes` is a constant at the call sites for single elements. */
MSD_INLINE void gather_runs(const MsdTensor *data, const MsdTensor *given, char *to,
                            int64_t bytes) {
  const MsdTensor indices = *given; /* stores cannot alias a copy */
  const int64_t width = item_size(data), size = data->shape[1], count = indices.shape[0];
  const int64_t step = data->strides[1] * width;
  for (int64_t outer = 0; outer < data->shape[0]; outer++) {
    const char *from = (const char *)data->data + outer * data->strides[0] * width;
    for (int64_t i = 0; i < count; i++, to += bytes) {
      const int64_t index = index_at(&indices, i);
      copy_bytes(to, from + (index < 0 ? index + size : index) * step, bytes);
    }
  }
}

/* Picks along the middle axis of (outer, size, inner) data, whose last axis is dense.
 * The indices are a dense int32 or int64 vector. */
static int gather(void *state, MsdCall *call) {
  const MsdTensor *data = &call->inputs[0], *indices = &call->inputs[1];
  const int64_t size = data->shape[1], bytes = data->shape[2] * item_size(data);
  int64_t strays = 0;
  for (int64_t i = 0; i < indices->shape[0]; i++) {
    const int64_t index = index_at(indices, i);
    strays += (index < -size) | (index >= size);
  }
  if (strays) return fail(call, "an index is out of range");
  char *to = call->outputs[0].data;
  if (bytes == 4) {
    gather_runs(data, indices, to, 4);
  } else if (bytes == 1) {
    gather_runs(data, indices, to, 1);
  } else if (bytes == 8) {
    gather_runs(data, indices, to, 8);
  } else {
    gather_runs(data, indices, to, bytes);
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(copy, NULL), MSD_KERNEL(gather, NULL))
