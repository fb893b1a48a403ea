/* Max pooling that tells where each maximum lies, and the way back. An index counts the elements
 * of the whole unpooled tensor. */
#include <math.h>

#include "kernels/common/elements.h"
#include "kernels/conv/conv_window.h"

/* After the window's params: whether indices count down the columns of a plane. */
enum { POOL_COLUMN_MAJOR = WINDOW_PARAMS };

typedef struct IndexedPool {
  Window window;
  const MsdTensor *indices;
  int64_t channels;
  int64_t row_step, column_step; /* what a step along each axis adds to an index */
} IndexedPool;

typedef struct Peak {
  float value;
  int64_t index; /* within its plane, or -1 for a window that holds nothing but padding */
} Peak;

/* The first of the greatest elements of a window, where a NaN is the greatest. */
MSD_INLINE Peak find_peak(const IndexedPool *pool, const float *plane, int64_t top, Span down,
                          int64_t left, Span across) {
  const Window *window = &pool->window;
  Peak peak = {-INFINITY, -1};
  for (int64_t tap_down = down.begin; tap_down < down.end; tap_down++) {
    const int64_t row = top + tap_down * window->rows.dilation;
    for (int64_t tap_across = across.begin; tap_across < across.end; tap_across++) {
      const int64_t column = left + tap_across * window->columns.dilation;
      const int64_t index = row * pool->row_step + column * pool->column_step;
      const float value = plane[row * window->x.row_stride + column * window->x.column_stride];
      if (value != value) return (Peak){value, index};
      /* Which element wins cannot be predicted, so a mask picks it and not a branch. */
      const int64_t wins = -(int64_t)((value > peak.value) | (peak.index < 0));
      peak.index = (index & wins) | (peak.index & ~wins);
      peak.value = value > peak.value ? value : peak.value;
    }
  }
  return peak;
}

static void indexed_pool_row(void *context, int64_t item, int32_t thread) {
  const IndexedPool pool = *(const IndexedPool *)context;
  const Window *window = &pool.window;
  const int64_t *strides = pool.indices->strides;
  const int64_t plane_size = window->rows.inputs * window->columns.inputs;
  const int64_t row = next_index(&item, window->rows.outputs), image = item;
  const int64_t top = first_input(&window->rows, row);
  const Span down = taps_inside(&window->rows, top);
  for (int64_t column = 0; column < window->columns.outputs; column++) {
    const int64_t left = first_input(&window->columns, column);
    const Span across = taps_inside(&window->columns, left);
    const float *x = pixel_at(&window->x, image, 0, 0);
    float *y = pixel_at(&window->y, image, row, column);
    int64_t *indices = pool.indices->data;
    indices += image * strides[0] + row * strides[2] + column * strides[3];
    for (int64_t channel = 0; channel < pool.channels; channel++) {
      const float *plane = x + channel * window->x.channel_stride;
      const Peak peak = find_peak(&pool, plane, top, down, left, across);
      const int64_t first = (image * pool.channels + channel) * plane_size;
      y[channel * window->y.channel_stride] = peak.value;
      indices[channel * strides[1]] = peak.index < 0 ? -1 : first + peak.index;
    }
  }
}

/* The image, the maxima and their int64 indices are (N, C, H, W), of any strides. */
static int max_pool_indices_f32(void *state, MsdCall *call) {
  const Window window = read_window(call);
  const bool is_column_major = call->params[POOL_COLUMN_MAJOR];
  IndexedPool pool = {
      .window = window,
      .indices = &call->outputs[1],
      .channels = call->outputs[0].shape[1],
      .row_step = is_column_major ? 1 : window.columns.inputs,
      .column_step = is_column_major ? window.rows.inputs : 1,
  };
  const int64_t reads = window.rows.kernel * window.columns.kernel * element_count(pool.indices);
  for_each_item(call, window.batch * window.rows.outputs, 32 * reads, indexed_pool_row, &pool);
  return MSD_OK;
}

/* The values, of any dtype, their int64 indices and the output are dense. */
static int max_unpool(void *state, MsdCall *call) {
  const int64_t width = item_size(&call->outputs[0]), size = element_count(&call->outputs[0]);
  const int64_t *indices = call->inputs[1].data, count = element_count(&call->inputs[1]);
  const char *x = call->inputs[0].data;
  char *y = call->outputs[0].data;
  if (size > 0) memset(y, 0, (size_t)(size * width));
  for (int64_t at = 0; at < count; at++) {
    if (indices[at] < 0 || indices[at] >= size) return fail(call, "an index is outside the output");
    copy_element(y + indices[at] * width, x + at * width, width);
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(max_pool_indices_f32, NULL), MSD_KERNEL(max_unpool, NULL))
