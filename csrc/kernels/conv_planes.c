/* Convolution with few input and few output channels, whose vectors run along the pixels.
 *
 * The arguments are those of conv_f32, for one group. What a box of outputs reads is staged as
 * planes, one for each channel and each phase of the strides, so that a tap reads consecutive
 * floats for consecutive outputs. The rows of a plane share one pitch with the box's outputs, whose
 * surplus columns are computed and dropped. */
#include "kernels/conv_window.h"
#include "kernels/gemm_tile.h"

#define FILTERS 8 /* the output channels in a tile */
#define PIXEL_VECTORS (VECTOR_REGISTERS / FILTERS - 1)
#define TILE_PIXELS (PIXEL_VECTORS * LANES)
#define BOX_COLUMNS 960
#define STAGED_FLOATS 6000

typedef struct Planes {
  Window window;
  Images residual;
  Epilogue epilogue;
  const float *filters;
  int64_t inputs, outputs, depth;
  int64_t box_rows, box_columns, boxes_down, boxes_across;
  int64_t extra_rows, pitch, plane_floats; /* a plane has `extra_rows` more than its box */
  const int32_t *taps;                     /* where each weight's inputs start in the planes */
  float *staged;
  int64_t thread_floats;
} Planes;

/* Outputs of one image. */
typedef struct PlaneBox {
  int64_t image, row, column, rows, columns;
} PlaneBox;

#if defined(MSD_AVX512)
static const vi lane_numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/* `lanes` floats that lie `step` apart, merged from the vectors that hold them. */
MSD_INLINE vf pick_lanes(const float *from, int step, int lanes) {
  const vi positions = lane_numbers * step;
  const int floats = (lanes - 1) * step + 1;
  vf picked = vf_load_partial(from, (int)min_i64(LANES, floats));
  if (step == 1) return picked;
  picked = _mm512_permutexvar_ps((__m512i)positions, picked);
  UNROLLED for (int part = 1; part < step; part++) {
    const int at = part * LANES, count = (int)max_i64(0, min_i64(LANES, floats - at));
    const __mmask16 from_here_on = (__mmask16)(0xFFFF << (at + step - 1) / step);
    picked = _mm512_mask_permutexvar_ps(picked, from_here_on, (__m512i)positions,
                                        vf_load_partial(from + at, count));
  }
  return picked;
}
#else
MSD_INLINE vf pick_lanes(const float *from, int step, int lanes) {
  vf picked = vf_zero();
  for (int lane = 0; lane < lanes; lane++) picked[lane] = from[lane * step];
  return picked;
}
#endif

MSD_INLINE void pick_every_as(float *to, const float *from, int step, int64_t count) {
  for (; count >= LANES; count -= LANES, to += LANES, from += step * LANES) {
    vf_store(to, pick_lanes(from, step, LANES));
  }
  if (count > 0) vf_store_partial(to, pick_lanes(from, step, (int)count), (int)count);
}

/* The steps of planes, and of three interleaved colours, at strides of 1 and 2 are vectorised. */
MSD_INLINE void pick_every(float *to, const float *from, int64_t step, int64_t count) {
  if (step == 1) {
    pick_every_as(to, from, 1, count);
  } else if (step == 2) {
    pick_every_as(to, from, 2, count);
  } else if (step == 3) {
    pick_every_as(to, from, 3, count);
  } else if (step == 6) {
    pick_every_as(to, from, 6, count);
  } else {
    for (int64_t at = 0; at < count; at++) to[at] = from[at * step];
  }
}

/* The elements i, below `count`, for which input `first + i * stride` exists. */
MSD_INLINE Span existing(const Slide *slide, int64_t first, int64_t count) {
  const Slide phase = {.inputs = slide->inputs, .kernel = count, .dilation = slide->stride};
  return taps_inside(&phase, first);
}

static void stage_planes(const Planes *conv, const PlaneBox *box, float *staged) {
  const Window *window = &conv->window;
  const int64_t down = window->rows.stride, across = window->columns.stride;
  const int64_t top = first_input(&window->rows, box->row);
  const int64_t left = first_input(&window->columns, box->column);
  memset(staged, 0, conv->thread_floats * sizeof(float));
  for (int64_t i = 0; i < down; i++) {
    const Span rows = existing(&window->rows, top + i, box->rows + conv->extra_rows);
    for (int64_t j = 0; j < across; j++) {
      const Span columns = existing(&window->columns, left + j, conv->pitch);
      for (int64_t channel = 0; channel < conv->inputs; channel++, staged += conv->plane_floats) {
        for (int64_t row = rows.begin; row < rows.end; row++) {
          const float *from = pixel_at(&window->x, box->image, top + i + row * down,
                                       left + j + columns.begin * across);
          pick_every(staged + row * conv->pitch + columns.begin,
                     from + channel * window->x.channel_stride, across * window->x.column_stride,
                     columns.end - columns.begin);
        }
      }
    }
  }
}

/* Turns a vector of pixels for each filter into the FILTERS channels of each pixel in turn. */
MSD_INLINE void store_by_pixel(float *to, vf sums[FILTERS]) {
#if defined(MSD_AVX512)
  const vi low = lane_numbers / 2 + lane_numbers % 2 * LANES, high = low + LANES / 2;
  UNROLLED for (int round = 1; round < FILTERS; round *= 2) {
    vf zipped[FILTERS];
    UNROLLED for (int i = 0; i < FILTERS; i++) {
      const __m512i lanes = (__m512i)(i % 2 ? high : low);
      zipped[i] = _mm512_permutex2var_ps(sums[i / 2], lanes, sums[i / 2 + FILTERS / 2]);
    }
    UNROLLED for (int i = 0; i < FILTERS; i++) sums[i] = zipped[i];
  }
  UNROLLED for (int i = 0; i < FILTERS; i++) vf_store(to + i * LANES, sums[i]);
#else
  for (int lane = 0; lane < LANES; lane++) {
    for (int f = 0; f < FILTERS; f++) to[lane * FILTERS + f] = sums[f][lane];
  }
#endif
}

/* TILE_PIXELS pixels of `count` filters from `first` on, with what their epilogue does in
 * registers. */
MSD_INLINE void multiply_planes(const Planes *conv, const float *x, int64_t first, int count,
                                float *results) {
  const Epilogue *epilogue = &conv->epilogue;
  const float *weights = conv->filters + first / PANEL * conv->depth * PANEL + first % PANEL;
  vf sums[PIXEL_VECTORS][FILTERS];
  UNROLLED for (int v = 0; v < PIXEL_VECTORS; v++) {
    UNROLLED for (int f = 0; f < FILTERS; f++) sums[v][f] = vf_zero();
  }
  for (int64_t k = 0; k < conv->depth; k++, weights += PANEL) {
    vf inputs[PIXEL_VECTORS];
    UNROLLED for (int v = 0; v < PIXEL_VECTORS; v++) inputs[v] =
        vf_load(x + conv->taps[k] + v * LANES);
    UNROLLED for (int f = 0; f < FILTERS; f++) {
      const vf weight = vf_splat(weights[f]);
      UNROLLED for (int v = 0; v < PIXEL_VECTORS; v++) sums[v][f] =
          vf_fma(inputs[v], weight, sums[v][f]);
    }
  }
  UNROLLED for (int f = 0; f < FILTERS; f++) {
    const vf scale = vf_splat(epilogue->scale && f < count ? epilogue->scale[first + f] : 1.0f);
    const vf bias = vf_splat(epilogue->bias && f < count ? epilogue->bias[first + f] : 0.0f);
    UNROLLED for (int v = 0; v < PIXEL_VECTORS; v++) sums[v][f] = vf_fma(sums[v][f], scale, bias);
  }
  if (epilogue->activation == ACTIVATION_CLIP && !conv->residual.data) {
    const vf low = vf_splat(epilogue->alpha), high = vf_splat(epilogue->beta);
    UNROLLED for (int v = 0; v < PIXEL_VECTORS; v++) {
      UNROLLED for (int f = 0; f < FILTERS; f++) sums[v][f] = clip_vector(sums[v][f], low, high);
    }
  }
  UNROLLED for (int v = 0; v < PIXEL_VECTORS; v++)
      store_by_pixel(results + v * LANES * FILTERS, sums[v]);
}

/* Writes the results of those positions from (`row`, `column`) on that are outputs of the box. */
MSD_INLINE void write_tile(const Planes *conv, const PlaneBox *box, int64_t row, int64_t column,
                           int64_t first, int count, const float *results) {
  const Images *y = &conv->window.y;
  const int64_t stride = y->column_stride;
  for (int64_t left = TILE_PIXELS; left > 0 && row < box->rows; row++, column = 0) {
    const int64_t pixels = min_i64(left, box->columns - column);
    float *to = pixel_at(y, box->image, box->row + row, box->column + column) + first;
    for (int64_t at = 0; at < pixels; at++, to += stride) {
      if (count == FILTERS) {
        memcpy(to, results + at * FILTERS, FILTERS * sizeof(float));
      } else {
        for (int f = 0; f < count; f += LANES) {
          const int lanes = (int)min_i64(LANES, count - f);
          vf_store_partial(to + f, vf_load_partial(results + at * FILTERS + f, lanes), lanes);
        }
      }
    }
    results += (conv->pitch - column) * FILTERS;
    left -= conv->pitch - column;
  }
}

static void finish_box(const Planes *conv, const PlaneBox *box) {
  const int64_t stride = conv->window.y.column_stride;
  Epilogue rest = conv->epilogue;
  rest.scale = rest.bias = NULL;
  for (int64_t row = box->row; row < box->row + box->rows; row++) {
    float *out = pixel_at(&conv->window.y, box->image, row, box->column);
    const float *residual = pixel_at(&conv->residual, box->image, row, box->column);
    if (residual) {
      finish_rows(&rest, out, stride, box->columns, 0, conv->outputs, residual,
                  conv->residual.column_stride);
    } else if (needs_activation_pass(&rest)) {
      activate_rows(&rest, out, stride, box->columns, conv->outputs);
    }
  }
}

static void convolve_planes(void *context, int64_t item, int32_t thread) {
  const Planes *conv = context;
  PlaneBox box;
  box.column = next_index(&item, conv->boxes_across) * conv->box_columns;
  box.row = next_index(&item, conv->boxes_down) * conv->box_rows;
  box.image = item;
  box.rows = min_i64(conv->box_rows, conv->window.rows.outputs - box.row);
  box.columns = min_i64(conv->box_columns, conv->window.columns.outputs - box.column);
  float *staged = conv->staged + thread * conv->thread_floats;
  stage_planes(conv, &box, staged);
  const int64_t positions = (box.rows - 1) * conv->pitch + box.columns;
  for (int64_t at = 0, row = 0, column = 0; at < positions; at += TILE_PIXELS) {
    for (int64_t first = 0; first < conv->outputs; first += FILTERS) {
      float results[TILE_PIXELS * FILTERS] __attribute__((aligned(64)));
      const int count = (int)min_i64(FILTERS, conv->outputs - first);
      multiply_planes(conv, staged + at, first, count, results);
      write_tile(conv, &box, row, column, first, count, results);
    }
    for (column += TILE_PIXELS; column >= conv->pitch; column -= conv->pitch) row++;
  }
  finish_box(conv, &box);
}

static Planes read_planes(const MsdCall *call) {
  Planes conv = {
      .window = read_window(call),
      .residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL)),
      .epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS),
      .filters = call->inputs[CONV_FILTERS].data,
      .inputs = call->inputs[CONV_X].shape[1],
      .outputs = call->outputs[0].shape[1],
  };
  const Slide *rows = &conv.window.rows, *columns = &conv.window.columns;
  const int64_t planes = conv.inputs * rows->stride * columns->stride;
  conv.depth = conv.inputs * rows->kernel * columns->kernel;
  conv.box_columns = even_share(columns->outputs, BOX_COLUMNS);
  conv.pitch = conv.box_columns + parts_of(footprint(columns, 1), columns->stride) - 1;
  conv.extra_rows = parts_of(footprint(rows, 1), rows->stride) - 1;
  const int64_t fitting = parts_of(STAGED_FLOATS, planes * conv.pitch) - conv.extra_rows;
  conv.box_rows = even_share(rows->outputs, max_i64(fitting, 2 * conv.extra_rows));
  conv.boxes_down = parts_of(rows->outputs, conv.box_rows);
  conv.boxes_across = parts_of(columns->outputs, conv.box_columns);
  conv.plane_floats = (conv.box_rows + conv.extra_rows) * conv.pitch;
  conv.thread_floats = round_up(planes * conv.plane_floats + TILE_PIXELS, PANEL);
  return conv;
}

static void list_plane_taps(const Planes *conv, int32_t *taps) {
  const Slide *rows = &conv->window.rows, *columns = &conv->window.columns;
  for (int64_t i = 0; i < rows->kernel; i++) {
    int64_t down = i * rows->dilation;
    const int64_t row_phase = next_index(&down, rows->stride);
    for (int64_t j = 0; j < columns->kernel; j++) {
      int64_t across = j * columns->dilation;
      const int64_t phase = row_phase * columns->stride + next_index(&across, columns->stride);
      for (int64_t channel = 0; channel < conv->inputs; channel++) {
        const int64_t plane = phase * conv->inputs + channel;
        *taps++ = (int32_t)(plane * conv->plane_floats + down * conv->pitch + across);
      }
    }
  }
}

static int conv_planes_f32(void *state, MsdCall *call) {
  Planes conv = read_planes(call);
  list_plane_taps(&conv, call->workspace);
  conv.taps = call->workspace;
  conv.staged = (float *)call->workspace + round_up(conv.depth, PANEL);
  const int64_t items = conv.window.batch * conv.boxes_down * conv.boxes_across;
  const int64_t work = element_count(&call->outputs[0]) * (conv.depth + 2 * FILTERS);
  for_each_item(call, items, work, convolve_planes, &conv);
  return MSD_OK;
}

static int64_t conv_planes_f32_workspace(void *state, const MsdCall *call) {
  if (element_count(&call->outputs[0]) == 0) return 0;
  const Planes conv = read_planes(call);
  const int64_t floats = round_up(conv.depth, PANEL) + call->threads->count * conv.thread_floats;
  return floats * (int64_t)sizeof(float);
}

MSD_KERNELS(MSD_KERNEL(conv_planes_f32, conv_planes_f32_workspace))
