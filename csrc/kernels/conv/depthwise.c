/* Depthwise convolution of float32 images whose channels are adjacent.
 *
 * The arguments are those of conv.c, with the filters (C, 1, H, W) packed as "filter_panels". */
#include "kernels/conv/depthwise_rolling.h"
#include "kernels/conv/depthwise_strips.h"
#include "kernels/conv/shallow_gemm.h"

#define BAND_ROWS 8 /* the rows that a job covers, strip by strip */
#define JOB_STRIPS 64
#define ROLLED_FLOATS 120000
#define STREAMED_FLOATS 1500000

typedef struct DepthwiseJobs {
  Depthwise conv;
  int64_t band_rows, bands, job_columns, column_jobs;
  bool rolls;
} DepthwiseJobs;

MSD_INLINE Depthwise read_depthwise(const MsdCall *call) {
  return (Depthwise){
      .window = read_window(call),
      .residual = read_images(optional_input(call, CONV_EPILOGUE_INPUTS + EPILOGUE_RESIDUAL)),
      .epilogue = read_epilogue(call, CONV_EPILOGUE_INPUTS, CONV_EPILOGUE_PARAMS),
      .filters = call->inputs[CONV_FILTERS].data,
      .channels = call->outputs[0].shape[1],
      .streams_images = element_count(&call->inputs[CONV_X]) > STREAMED_FLOATS,
  };
}

/* A tap costs about two of a matrix product's multiply-adds. */
MSD_INLINE int64_t depthwise_work(const MsdCall *call, const Window *window) {
  return 2 * element_count(&call->outputs[0]) * window->rows.kernel * window->columns.kernel;
}

/* Rolling skips from pixel to pixel. Over many channels the processor cannot fetch ahead of that.
 */
MSD_INLINE bool suits_rolling(const Depthwise *conv, int64_t floats) {
  return can_roll(conv) &&
         (floats <= ROLLED_FLOATS || conv->channels <= 4 * PANEL || conv->streams_images);
}

MSD_INLINE void convolve_region(const Depthwise *conv, const Region *region, bool rolls) {
  if (rolls) {
    roll_region(conv, region);
  } else {
    convolve_by_strips(conv, region);
  }
}

static void convolve_band(void *context, int64_t item, int32_t thread) {
  const DepthwiseJobs *jobs = context;
  const Window *window = &jobs->conv.window;
  const int64_t column = next_index(&item, jobs->column_jobs) * jobs->job_columns;
  const int64_t row = next_index(&item, jobs->bands) * jobs->band_rows;
  const Region region = {item,
                         {row, min_i64(window->rows.outputs, row + jobs->band_rows)},
                         {column, min_i64(window->columns.outputs, column + jobs->job_columns)},
                         {0, jobs->conv.channels}};
  convolve_region(&jobs->conv, &region, jobs->rolls);
}

static void split_image(DepthwiseJobs *jobs, int64_t floats, int64_t threads) {
  const Window *window = &jobs->conv.window;
  const int64_t height = window->rows.outputs, all_rows = window->batch * height;
  const int64_t strips = ceil_div(window->columns.outputs, STRIP);
  int64_t share = parts_of(all_rows, threads), job_strips = JOB_STRIPS;
  /* A few long rows that the threads cannot share evenly are each cut among them. */
  if (share < 4 && share * threads != all_rows && strips >= 4 * threads) {
    share = 1;
    job_strips = min_i64(JOB_STRIPS, parts_of(strips, threads));
  }
  const int64_t most_rows = floats > ROLLED_FLOATS ? BAND_ROWS : 4 * BAND_ROWS;
  const int64_t rows = even_share(height, min_i64(most_rows, share));
  jobs->band_rows = min_i64(share, round_up(rows, DEPTHWISE_ROWS));
  jobs->bands = parts_of(height, jobs->band_rows);
  jobs->job_columns = STRIP * even_share(strips, job_strips);
  jobs->column_jobs = parts_of(window->columns.outputs, jobs->job_columns);
}

static int depthwise_f32(void *state, MsdCall *call) {
  DepthwiseJobs jobs = {.conv = read_depthwise(call)};
  const int64_t work = depthwise_work(call, &jobs.conv.window);
  const int64_t floats = element_count(&call->inputs[CONV_X]);
  split_image(&jobs, floats, useful_threads(call, work));
  jobs.rolls = jobs.column_jobs == 1 && suits_rolling(&jobs.conv, floats);
  const int64_t items = jobs.conv.window.batch * jobs.bands * jobs.column_jobs;
  for_each_item(call, items, work, convolve_band, &jobs);
  return MSD_OK;
}

/* A 1x1 convolution and then a depthwise one, a band of rows at a time, so that the image between
 * them stays in the cache. x is dense. After the arguments of the depthwise convolution come the
 * other's filters, as "filter_panels", and its epilogue, which has no residual. */
enum { EXPANSION_FILTERS = CONV_EPILOGUE_INPUTS + EPILOGUE_INPUTS, EXPANSION_EPILOGUE_INPUTS };
enum { EXPANSION_EPILOGUE_PARAMS = CONV_EPILOGUE_PARAMS + EPILOGUE_PARAMS };

#define BAND_FLOATS 40000
#define EXPANDED_PIXELS 48 /* that pass through all the filters together */

typedef struct Expansion {
  Depthwise conv;
  Epilogue epilogue;
  const float *filters;
  int64_t inputs;
  int64_t row_floats, band_rows, job_rows, row_jobs;
  float *workspace;
  int64_t thread_floats;
} Expansion;

/* The rows of the input that these rows of the output read. */
MSD_INLINE Span rows_under(const WindowAxis *slide, Span outputs) {
  const int64_t first = first_input(slide, outputs.begin);
  const int64_t end = first + footprint(slide, outputs.end - outputs.begin);
  const int64_t begin = min_i64(slide->inputs, max_i64(0, first));
  return (Span){begin, max_i64(begin, min_i64(slide->inputs, end))};
}

/* Expands `rows` of an image to `out`. Meanwhile it fetches where the depthwise outputs of `band`
 * go, and the inputs of the next. */
static void expand_rows(const Expansion *expansion, Span rows, const Region *band, float *out) {
  const Window *window = &expansion->conv.window;
  const int64_t inputs = expansion->inputs, channels = expansion->conv.channels;
  const int64_t pixels = (rows.end - rows.begin) * window->columns.inputs;
  const float *x = pixel_at(&window->x, band->image, rows.begin, 0), *origins[EXPANDED_PIXELS];
  int64_t offsets[MAX_SHALLOW_DEPTH];
  for (int64_t k = 0; k < inputs; k++) offsets[k] = k;
  Fetches fetches;
  clear_fetches(&fetches);
  add_fetch(&fetches, x + pixels * inputs, pixels * inputs);
  add_fetch(&fetches, pixel_at(&window->y, band->image, band->rows.begin, 0),
            (band->rows.end - band->rows.begin) * window->y.row_stride);
  const int64_t tiles = parts_of(pixels, tile_rows(channels)) * ceil_div(channels, TILE_COLUMNS);
  pace_fetches(&fetches, tiles * inputs);
  ShallowGemm shallow = {.origins = origins,
                         .offsets = offsets,
                         .depth = inputs,
                         .run = inputs,
                         .out_stride = channels,
                         .fetches = &fetches,
                         .epilogue = &expansion->epilogue};
  for (int64_t i = 0; i < EXPANDED_PIXELS; i++) origins[i] = x + i * inputs;
  for (int64_t pixel = 0; pixel < pixels; pixel += EXPANDED_PIXELS) {
    shallow.shift = pixel * inputs;
    shallow.pixels = min_i64(EXPANDED_PIXELS, pixels - pixel);
    for (int64_t column = 0; column < channels; column += shallow.columns) {
      shallow.first_column = column;
      shallow.columns = next_tile_columns(channels - column);
      shallow.weights = expansion->filters + column * inputs;
      shallow.out = out + pixel * channels + column;
      run_shallow_gemm(&shallow);
    }
  }
}

static void expand_and_convolve(void *context, int64_t item, int32_t thread) {
  const Expansion *expansion = context;
  const int64_t row_floats = expansion->row_floats;
  float *held = expansion->workspace + thread * expansion->thread_floats;
  Depthwise conv = expansion->conv;
  const WindowAxis *rows = &conv.window.rows;
  const int64_t first = next_index(&item, expansion->row_jobs) * expansion->job_rows;
  const int64_t end = min_i64(rows->outputs, first + expansion->job_rows);
  Region band = {item, {first, first}, {0, conv.window.columns.outputs}, {0, conv.channels}};
  for (Span before = {0, 0}; band.rows.end < end;) {
    band.rows = (Span){band.rows.end, min_i64(end, band.rows.end + expansion->band_rows)};
    const Span needed = rows_under(rows, band.rows);
    const int64_t kept = max_i64(0, before.end - needed.begin);
    if (kept > 0) {
      const float *shared = held + (needed.begin - before.begin) * row_floats;
      memmove(held, shared, kept * row_floats * sizeof(float));
    }
    expand_rows(expansion, (Span){needed.begin + kept, needed.end}, &band,
                held + kept * row_floats);
    conv.window.x = (Images){held - needed.begin * row_floats, 0, 1, row_floats, conv.channels};
    convolve_region(&conv, &band, suits_rolling(&conv, expansion->thread_floats));
    before = needed;
  }
}

static Expansion read_expansion(const MsdCall *call) {
  Expansion expansion = {
      .conv = read_depthwise(call),
      .epilogue = read_epilogue(call, EXPANSION_EPILOGUE_INPUTS, EXPANSION_EPILOGUE_PARAMS),
      .filters = call->inputs[EXPANSION_FILTERS].data,
      .inputs = call->inputs[CONV_X].shape[1],
      .workspace = call->workspace,
  };
  const Window *window = &expansion.conv.window;
  const WindowAxis *rows = &window->rows;
  expansion.row_floats = window->columns.inputs * expansion.conv.channels;
  const int64_t fitting = BAND_FLOATS / max_i64(1, expansion.row_floats * rows->stride);
  /* The rows that two bands share are moved, which should be the smaller part of the work. */
  const int64_t fewest = 2 * parts_of(footprint(rows, 1) - 1, rows->stride * rows->stride);
  expansion.band_rows = round_up(even_share(rows->outputs, max_i64(fitting, fewest)), 2);
  const int64_t held_rows = min_i64(rows->inputs, footprint(rows, expansion.band_rows));
  expansion.thread_floats = round_up(held_rows * expansion.row_floats, PANEL);
  expansion.conv.streams_images = false;
  return expansion;
}

static int expanded_depthwise_f32(void *state, MsdCall *call) {
  Expansion expansion = read_expansion(call);
  if (expansion.inputs > MAX_SHALLOW_DEPTH) return fail(call, "there are too many input channels");
  const Window *window = &expansion.conv.window;
  const int64_t work =
      depthwise_work(call, window) + element_count(&call->inputs[CONV_X]) * expansion.conv.channels;
  /* Neighbouring jobs both expand the rows that they share, so there are few. */
  const int64_t jobs = parts_of(useful_items(call, work, 1), window->batch);
  expansion.job_rows = parts_of(window->rows.outputs, jobs);
  expansion.row_jobs = parts_of(window->rows.outputs, expansion.job_rows);
  for_each_item(call, window->batch * expansion.row_jobs, work, expand_and_convolve, &expansion);
  return MSD_OK;
}

static int64_t expanded_depthwise_f32_workspace(void *state, const MsdCall *call) {
  if (element_count(&call->outputs[0]) == 0) return 0;
  return call->threads->count * read_expansion(call).thread_floats * (int64_t)sizeof(float);
}

MSD_KERNELS(MSD_KERNEL(depthwise_f32, NULL),
            MSD_KERNEL(expanded_depthwise_f32, expanded_depthwise_f32_workspace))
