/* How a convolution is cut into boxes of output pixels, and where each box finds its input:
 * in place, or staged in the workspace. */
#ifndef MSD_KERNELS_CONV_BOXES_H
#define MSD_KERNELS_CONV_BOXES_H

#include "kernels/conv/conv_staging.h"
#include "kernels/linalg/gemm_fetch.h"

#define MOST_BOX_PIXELS 480
#define FEWEST_BOX_PIXELS 5
#define STAGED_FLOATS 49152 /* a box shrinks until its staged input is this small */
#define SPARE_ORIGINS 8

typedef struct Convolution {
  Window window;
  Images residual;
  Epilogue epilogue;
  const float *filters;
  int64_t groups, channels, group_inputs, group_outputs;
  int64_t depth;       /* the weights of one filter */
  bool streams_images; /* whether they lie beyond the cache */
  /* Whether every box is staged, and whether those are that would read padding. */
  bool stages_always, stages_padding;
  Extent box, boxes;
} Convolution;

/* The pixels of one box, in the order of the output, and the data that they read. */
typedef struct BoxPixels {
  Images source; /* gives the strides between taps */
  bool pads;     /* whether any tap falls outside the data */
  int64_t count;
  float *out;
  const float *residual;
  const float *origins[MOST_BOX_PIXELS + SPARE_ORIGINS]; /* of each pixel's first tap */
  int32_t tops[MOST_BOX_PIXELS], lefts[MOST_BOX_PIXELS]; /* listed only if the box pads */
} BoxPixels;

/* All but the boxes, and `stages_padding`. */
MSD_INLINE void read_convolution(Convolution *conv, const MsdCall *call) {
  conv->window = read_window(call);
  conv->residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL));
  conv->epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS);
  conv->filters = call->inputs[CONV_FILTERS].data;
  conv->groups = call->params[CONV_GROUPS];
  conv->channels = call->inputs[CONV_X].shape[1];
  conv->group_inputs = parts_of(conv->channels, conv->groups);
  conv->group_outputs = parts_of(call->outputs[0].shape[1], conv->groups);
  conv->depth = conv->window.rows.kernel * conv->window.columns.kernel * conv->group_inputs;
  conv->stages_always = conv->window.x.channel_stride != 1 && conv->channels > 1 && conv->depth;
  conv->streams_images =
      element_count(&call->inputs[CONV_X]) + element_count(&call->outputs[0]) > RESIDENT_FLOATS;
}

MSD_INLINE int64_t output_pixels(const Window *window) {
  return window->batch * window->rows.outputs * window->columns.outputs;
}

/* Whether the pixels of consecutive rows, or of consecutive images, are evenly spaced.
 * That holds for images that were left out, whose strides are all zero. */
MSD_INLINE bool joins_rows(const Images *images, const Window *window) {
  return window->rows.outputs == 1 ||
         images->row_stride == window->columns.outputs * images->column_stride;
}

MSD_INLINE bool joins_images(const Images *images, const Window *window) {
  const int64_t pixels = window->rows.outputs * window->columns.outputs;
  return images->image_stride == pixels * images->column_stride;
}

/* Whether a window is so dilated that staging would mostly copy what its box never reads. */
MSD_INLINE bool is_sparse(const Window *window) {
  return window->rows.kernel > 1 && window->rows.dilation * window->columns.dilation > 4;
}

/* Whether the taps of one filter row read one unbroken run. */
MSD_INLINE bool joins_taps(const Convolution *conv, int64_t column_stride) {
  return column_stride * conv->window.columns.dilation == conv->group_inputs;
}

MSD_INLINE int64_t tap_offset(const Window *window, const Images *source, int64_t row,
                              int64_t column) {
  return pixel_offset(source, 0, row * window->rows.dilation, column * window->columns.dilation);
}

/* Part of a row, whole rows or whole images, so that a box's outputs are evenly spaced.
 * No side shrinks as `pixels` grows. */
static inline Extent box_of(const Convolution *conv, int64_t pixels) {
  const Window *window = &conv->window;
  const int64_t width = window->columns.outputs, height = window->rows.outputs;
  Extent box = {1, 1, even_share(width, pixels)};
  if (box.columns < width || !joins_rows(&window->y, window)) return box;
  if (!joins_rows(&conv->residual, window)) return box;
  box.rows =
      height * width <= pixels ? height : even_share(height, parts_of(pixels + 1, width) - 1);
  if (box.rows < height || window->batch == 1 || !joins_images(&window->y, window)) return box;
  if (!joins_images(&conv->residual, window)) return box;
  box.images = even_share(window->batch, pixels / (height * width));
  return box;
}

MSD_INLINE bool has_dense_rows(const Convolution *conv) {
  const Window *window = &conv->window;
  return window->x.column_stride == conv->channels &&
         (window->rows.inputs == 1 ||
          window->x.row_stride == window->columns.inputs * conv->channels);
}

/* Picks the largest box of up to `pixels` whose staging is small, and gives the floats for that. */
MSD_INLINE int64_t fit_box(Convolution *conv, int64_t pixels) {
  const Window *window = &conv->window;
  conv->box = box_of(conv, pixels);
  conv->stages_padding &=
      conv->depth && (reads_padding(&window->rows) || reads_padding(&window->columns));
  if (!conv->stages_always && !conv->stages_padding) return 0;
  int64_t floats = staged_floats(window, conv->channels, conv->box);
  for (pixels /= 2; pixels >= FEWEST_BOX_PIXELS && floats > STAGED_FLOATS; pixels /= 2) {
    conv->box = box_of(conv, pixels);
    floats = staged_floats(window, conv->channels, conv->box);
  }
  /* Staged sides are as far apart as the rows of the input. */
  const int64_t height = min_i64(window->rows.inputs, footprint(&window->rows, conv->box.rows));
  if (height > 1 && !conv->stages_always && has_dense_rows(conv)) {
    floats = max_i64(floats, height * window->x.row_stride);
  }
  return round_up(floats + STAGING_SLACK, PANEL);
}

/* Shrinks the box to at most `pixels`, and gives the number of boxes. */
MSD_INLINE int64_t count_boxes(Convolution *conv, int64_t pixels) {
  const Window *window = &conv->window;
  if (conv->box.images * conv->box.rows * conv->box.columns > pixels) {
    conv->box = box_of(conv, pixels);
  }
  conv->boxes = (Extent){parts_of(window->batch, conv->box.images),
                         parts_of(window->rows.outputs, conv->box.rows),
                         parts_of(window->columns.outputs, conv->box.columns)};
  return conv->boxes.images * conv->boxes.rows * conv->boxes.columns;
}

/* Takes a box's number off `*item`. */
MSD_INLINE Box next_box(const Convolution *conv, int64_t *item) {
  const Window *window = &conv->window;
  Extent first;
  first.columns = next_index(item, conv->boxes.columns) * conv->box.columns;
  first.rows = next_index(item, conv->boxes.rows) * conv->box.rows;
  first.images = next_index(item, conv->boxes.images) * conv->box.images;
  return (Box){first,
               {min_i64(conv->box.images, window->batch - first.images),
                min_i64(conv->box.rows, window->rows.outputs - first.rows),
                min_i64(conv->box.columns, window->columns.outputs - first.columns)}};
}

MSD_INLINE bool pads_outputs(const Slide *slide, int64_t first, int64_t count) {
  const int64_t start = first_input(slide, first);
  return start < 0 || start + footprint(slide, count) > slide->inputs;
}

/* Lists the origins of a box of `size`, whose first pixel's is `corner`, `pitch` to a row. */
MSD_INLINE void list_origins(const Window *window, const Images *source, const float *corner,
                             Extent size, const float **origins, int64_t pitch) {
  const int64_t step = window->columns.stride * source->column_stride;
  const int64_t row_step = window->rows.stride * source->row_stride;
  if (pitch == size.columns && row_step == pitch * step) {
    pitch = size.columns *= size.rows;
    size.rows = 1;
  }
  for (int64_t image = 0; image < size.images; image++) {
    for (int64_t row = 0; row < size.rows; row++, origins += pitch) {
      const float *first = corner + image * source->image_stride + row * row_step;
      for (int64_t at = 0; at < size.columns; at++) origins[at] = first + at * step;
    }
  }
}

static inline void list_corners(const Window *window, const Box *box, BoxPixels *pixels) {
  const int64_t left = first_input(&window->columns, box->first.columns);
  const int64_t stride = window->columns.stride, columns = box->size.columns;
  for (int64_t image = 0, count = 0; image < box->size.images; image++) {
    for (int64_t row = 0; row < box->size.rows; row++, count += columns) {
      const int64_t top = first_input(&window->rows, box->first.rows + row);
      for (int64_t at = 0; at < columns; at++) {
        pixels->tops[count + at] = (int32_t)top;
        pixels->lefts[count + at] = (int32_t)(left + at * stride);
      }
    }
  }
}

/* The columns of a box that read the padding at its left and right, if they are few of many. */
static inline bool find_sides(const Convolution *conv, const Box *box, Box sides[2]) {
  const Slide *columns = &conv->window.columns;
  if (box->size.images > 1 || !has_dense_rows(conv)) return false;
  const int64_t left = first_input(columns, box->first.columns);
  const int64_t width = footprint(columns, box->size.columns);
  sides[0] = sides[1] = *box;
  sides[0].size.columns = parts_of(max_i64(0, -left), columns->stride);
  sides[1].size.columns = parts_of(max_i64(0, left + width - columns->inputs), columns->stride);
  sides[1].first.columns += box->size.columns - sides[1].size.columns;
  const int64_t staged =
      footprint(columns, sides[0].size.columns + 1) + footprint(columns, sides[1].size.columns + 1);
  return 2 * (staged * conv->channels + STAGING_SLACK) <=
         min_i64(width, columns->inputs) * conv->channels;
}

/* Aims the pixels of the sides at copies that have the strides of the input. */
static inline void stage_sides(const Convolution *conv, const Box *box, const Box sides[2],
                               BoxPixels *pixels, float *stage) {
  const Window *window = &conv->window;
  for (const Box *side = sides; side < sides + 2; side++) {
    if (side->size.columns == 0) continue;
    stage_inputs(window, conv->channels, side, stage, window->x.row_stride);
    const float **origins = pixels->origins + (side->first.columns - box->first.columns);
    list_origins(window, &window->x, stage, side->size, origins, box->size.columns);
    stage += footprint(&window->columns, side->size.columns) * conv->channels + STAGING_SLACK;
  }
}

/* `stage` has the room that `fit_box` gave. */
static inline void list_pixels(const Convolution *conv, const Box *box, BoxPixels *pixels,
                               float *stage) {
  const Window *window = &conv->window;
  const Extent first = box->first, size = box->size;
  const bool pads_rows = pads_outputs(&window->rows, first.rows, size.rows);
  const bool pads =
      conv->depth && (pads_rows || pads_outputs(&window->columns, first.columns, size.columns));
  const bool stages = conv->stages_always || (pads && conv->stages_padding);
  Box sides[2];
  const bool stages_sides =
      stages && !conv->stages_always && !pads_rows && find_sides(conv, box, sides);
  if (stages && !stages_sides) {
    const int64_t pitch = footprint(&window->columns, size.columns) * conv->channels;
    pixels->source = stage_inputs(window, conv->channels, box, stage, pitch);
  } else {
    pixels->source = window->x;
    pixels->source.data = pixel_at(&window->x, first.images, first_input(&window->rows, first.rows),
                                   first_input(&window->columns, first.columns));
  }
  list_origins(window, &pixels->source, pixels->source.data, size, pixels->origins, size.columns);
  if (stages_sides) stage_sides(conv, box, sides, pixels, stage);
  pixels->pads = pads && !stages;
  if (pixels->pads) list_corners(window, box, pixels);
  pixels->count = size.images * size.rows * size.columns;
  pixels->out = pixel_at(&window->y, first.images, first.rows, first.columns);
  pixels->residual = pixel_at(&conv->residual, first.images, first.rows, first.columns);
}

/* Has a box fetch the rows that it reads itself, where they are whole. */
MSD_INLINE void fetch_own_inputs(const Convolution *conv, const Box *box, Fetches *fetches) {
  const Window *window = &conv->window;
  if (conv->stages_always || !has_dense_rows(conv) || window->rows.stride > window->rows.kernel)
    return;
  const int64_t top = max_i64(0, first_input(&window->rows, box->first.rows));
  const int64_t left = max_i64(0, first_input(&window->columns, box->first.columns));
  const int64_t rows = min_i64(window->rows.inputs - top, footprint(&window->rows, box->size.rows));
  if (rows > 1 && box->size.columns < window->columns.outputs) return;
  const int64_t columns =
      min_i64(window->columns.inputs, footprint(&window->columns, box->size.columns));
  add_fetch(fetches, pixel_at(&window->x, box->first.images, top, left),
            pixel_offset(&window->x, box->size.images - 1, rows - 1, columns));
}

/* Has a box fetch the outputs that follow its own, and as large a share of the inputs. Those lie
 * one row of boxes on, and are taken in the order of memory, whichever box will need them. */
MSD_INLINE void fetch_next_box(const Convolution *conv, const Box *box, const BoxPixels *pixels,
                               Fetches *fetches) {
  const Window *window = &conv->window;
  const Slide *rows = &window->rows, *columns = &window->columns;
  const Extent first = box->first, size = box->size;
  const int64_t out_floats = pixels->count * window->y.column_stride;
  add_fetch(fetches, pixels->out + out_floats, out_floats);
  if (pixels->residual) {
    const int64_t floats = pixels->count * conv->residual.column_stride;
    add_fetch(fetches, pixels->residual + floats, floats);
  }
  if (window->x.channel_stride != 1) return;
  const bool is_signal = rows->inputs == 1;
  const int64_t row = is_signal ? 0 : first_input(rows, first.rows) + footprint(rows, size.rows);
  const int64_t column = first.columns * columns->stride * rows->stride +
                         (is_signal ? footprint(columns, size.columns) - columns->pad : 0);
  add_fetch(fetches, pixel_at(&window->x, first.images, row, column),
            pixels->count * rows->stride * columns->stride * window->x.column_stride);
}

#endif
