/* Convolution in groups of 2, 4 or 8 channels, in and out, several of which share a vector.
 *
 * The arguments are those of conv.c, with adjacent channels in x and all the filters packed
 * together as "filter_panels". For each input of a group in turn, every lane is given that input
 * of its own group. Exported C may meet groups that are wider than its vectors, and takes those a
 * vector of inputs at a time. */
#include "kernels/conv/conv_window.h"
#include "kernels/linalg/gemm_tile.h"

#define STRIP (VECTOR_REGISTERS / 4 + 2) /* the pixels in a tile */
#define JOB_COLUMNS (8 * STRIP)

typedef struct SmallGroups {
  Window window;
  Images residual;
  Epilogue epilogue;
  const float *filters;
  int64_t channels, group_size, column_jobs;
  vi first_lanes; /* of each lane's group */
} SmallGroups;

MSD_INLINE vf permuted(vf x, vi lanes) {
#if defined(MSD_AVX512)
  return _mm512_permutexvar_ps((__m512i)lanes, x);
#elif defined(MSD_AVX2)
  return _mm256_permutevar8x32_ps(x, (__m256i)lanes);
#else
  return (vf){x[lanes[0]], x[lanes[1]], x[lanes[2]], x[lanes[3]]};
#endif
}

/* Adds one tap to a strip whose first pixel reads column `left` of `row`. */
MSD_INLINE void add_tap(vf sums[STRIP], const SmallGroups *conv, const float *row, int64_t left,
                        const float *weights, int lanes) {
  const WindowAxis *columns = &conv->window.columns;
  vf inputs[STRIP];
  UNROLLED for (int pixel = 0; pixel < STRIP; pixel++, left += columns->stride) {
    const bool is_inside = (uint64_t)left < (uint64_t)columns->inputs;
    inputs[pixel] =
        is_inside ? load_lanes(row + left * conv->window.x.column_stride, lanes) : vf_zero();
  }
  vi source = conv->first_lanes;
  for (int64_t input = 0; input < min_i64(LANES, conv->group_size); input++, source += 1) {
    const vf weight = vf_load(weights + input * PANEL);
    UNROLLED for (int pixel = 0; pixel < STRIP; pixel++) {
      sums[pixel] = vf_fma(permuted(inputs[pixel], source), weight, sums[pixel]);
    }
  }
}

/* Stores the bare sums of `width` pixels, for one vector of channels. */
MSD_INLINE void convolve_strip(const SmallGroups *conv, int64_t image, int64_t row, int64_t column,
                               int64_t width, int64_t channel) {
  const Window *window = &conv->window;
  const WindowAxis *rows = &window->rows, *columns = &window->columns;
  const int lanes = (int)min_i64(LANES, conv->channels - channel);
  const int64_t tap_floats = conv->group_size * PANEL, row_floats = columns->kernel * tap_floats;
  const float *filters =
      conv->filters + channel / PANEL * rows->kernel * row_floats + channel % PANEL;
  const int64_t top = first_input(rows, row), left = first_input(columns, column);
  const Span taps = taps_inside(rows, top);
  const int64_t first_input_channel = channel & -conv->group_size;
  vf sums[STRIP] = {{0}};
  for (int64_t i = taps.begin; i < taps.end; i++) {
    const float *x = pixel_at(&window->x, image, top + i * rows->dilation, 0) + first_input_channel;
    for (int64_t j = 0; j < columns->kernel; j++) {
      const float *weights = filters + i * row_floats + j * tap_floats;
      for (int64_t input = 0; input < conv->group_size; input += LANES) {
        add_tap(sums, conv, x + input, left + j * columns->dilation, weights + input * PANEL,
                lanes);
      }
    }
  }
  float *out = pixel_at(&window->y, image, row, column) + channel;
  UNROLLED for (int pixel = 0; pixel < STRIP; pixel++) {
    if (pixel < width) store_lanes(out + pixel * window->y.column_stride, sums[pixel], lanes);
  }
}

static void convolve_row(void *context, int64_t item, int32_t thread) {
  const SmallGroups *conv = context;
  const Window *window = &conv->window;
  const int64_t first = next_index(&item, conv->column_jobs) * JOB_COLUMNS;
  const int64_t end = min_i64(window->columns.outputs, first + JOB_COLUMNS);
  const int64_t row = next_index(&item, window->rows.outputs), image = item;
  for (int64_t column = first; column < end; column += STRIP) {
    const int64_t width = min_i64(STRIP, end - column);
    for (int64_t channel = 0; channel < conv->channels; channel += LANES) {
      convolve_strip(conv, image, row, column, width, channel);
    }
    finish_rows(&conv->epilogue, pixel_at(&window->y, image, row, column), window->y.column_stride,
                width, 0, conv->channels, pixel_at(&conv->residual, image, row, column),
                conv->residual.column_stride);
  }
}

static int conv_groups_f32(void *state, MsdCall *call) {
  SmallGroups conv = {
      .window = read_window(call),
      .residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL)),
      .epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS),
      .filters = call->inputs[CONV_FILTERS].data,
      .channels = call->outputs[0].shape[1],
      .group_size = call->outputs[0].shape[1] / call->params[CONV_GROUPS],
      .column_jobs = ceil_div(call->outputs[0].shape[3], JOB_COLUMNS),
  };
  if (PANEL % conv.group_size != 0) return fail(call, "the groups do not divide a panel");
  for (int lane = 0; lane < LANES; lane++) conv.first_lanes[lane] = lane & -(int)conv.group_size;
  const Window *window = &conv.window;
  const int64_t depth = conv.group_size * window->rows.kernel * window->columns.kernel;
  const int64_t items = window->batch * window->rows.outputs * conv.column_jobs;
  for_each_item(call, items, 2 * depth * element_count(&call->outputs[0]), convolve_row, &conv);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(conv_groups_f32, NULL))
