/* Col2Im, from dense float32 blocks (planes, taps, block rows, block columns) to dense planes
 * (planes, 1, H, W). The params are those of the window that cut the blocks out. */
#include "kernels/conv/conv_window.h"

/* The blocks along one axis in which a tap lies within the image. Block b has it at
 * first + b * stride. */
typedef struct Landing {
  Span blocks;
  int64_t first, stride;
} Landing;

/* `slide` was read from this call, so its inputs count blocks and its outputs pixels. */
MSD_INLINE Landing landing_of(const WindowAxis *slide, int64_t tap) {
  const WindowAxis blocks = {
      .inputs = slide->outputs, .kernel = slide->inputs, .dilation = slide->stride};
  const int64_t first = tap * slide->dilation - slide->pad;
  return (Landing){taps_inside(&blocks, first), first, slide->stride};
}

MSD_INLINE void add_line(float *restrict line, const float *restrict from, Landing across,
                         int64_t stride) {
  for (int64_t block = across.blocks.begin; block < across.blocks.end; block++) {
    line[across.first + block * stride] += from[block];
  }
}

static void col2im_plane(void *context, int64_t plane, int32_t thread) {
  const Window *window = context;
  const WindowAxis rows = window->rows, columns = window->columns;
  const float *x = pixel_at(&window->x, plane, 0, 0);
  float *y = pixel_at(&window->y, plane, 0, 0);
  memset(y, 0, (size_t)(rows.outputs * columns.outputs) * sizeof *y);
  for (int64_t tap_down = 0; tap_down < rows.kernel; tap_down++) {
    const Landing down = landing_of(&rows, tap_down);
    for (int64_t tap_across = 0; tap_across < columns.kernel; tap_across++) {
      const Landing across = landing_of(&columns, tap_across);
      for (int64_t block = down.blocks.begin; block < down.blocks.end; block++) {
        float *line = y + (down.first + block * down.stride) * columns.outputs;
        if (across.stride == 1) {
          add_line(line, x + block * columns.inputs, across, 1);
        } else {
          add_line(line, x + block * columns.inputs, across, across.stride);
        }
      }
      x += rows.inputs * columns.inputs;
    }
  }
}

static int col2im_f32(void *state, MsdCall *call) {
  if (element_count(&call->outputs[0]) == 0) return MSD_OK;
  Window window = read_window(call);
  for_each_item(call, window.batch, 8 * element_count(&call->inputs[0]), col2im_plane, &window);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(col2im_f32, NULL))
