/* Convolution with so few filters in a group that a vector of them would leave lanes idle.
 *
 * The arguments are those of conv.c, with the filters packed as "nhwc". Neighbouring lanes take a
 * chunk of consecutive inputs for one filter, and are added up at the end. Each call arranges the
 * filters for the length of chunk that suits its sizes and its ISA level. */
#include "kernels/conv/conv_blocks.h"
#include "kernels/conv/shallow_gemm.h"

#define MAX_NARROW_VECTORS 3
/* Exported C may run a plan for AVX-512 on any level, so each has a tile for this many filters. */
#define MAX_NARROW_FILTERS 24
#define WIDEST_TILE (LANES == 4 ? MAX_NARROW_FILTERS / LANES : MAX_NARROW_VECTORS)
#define MAX_NARROW_ROWS 8
/* The sums that are finished together, for each vector of a tile: whole tiles of any height. */
#define BATCH_VECTORS 24
/* Room for those on any ISA level, and for a vector that starts at the last. */
#define BATCH_FLOATS ((BATCH_VECTORS * MAX_NARROW_VECTORS + 2) * PANEL)

/* A filter's weights are `runs` runs of `run` that meet consecutive inputs. A run that is not whole
 * chunks ends in one that overlaps its neighbour. The steps over whole chunks come first. */
typedef struct Chunks {
  int64_t runs, run;
  int length, vectors;
  int64_t filters; /* those that `vectors` vectors have room for */
  int64_t whole_steps, steps;
  vi is_fresh; /* the lanes of an overlapping chunk that its neighbour does not take */
} Chunks;

/* `pixels` pixels of one group, to be summed to `sums` with `Chunks.filters` floats for each. */
typedef struct Batch {
  const float *const *origins;
  const int64_t *offsets;
  int64_t shift, pixels; /* as in a ShallowGemm */
  const float *weights;
  float *sums;
  Fetches *fetches;
} Batch;

typedef void (*BatchFunction)(const Chunks *, const Batch *);

typedef struct Narrow {
  Convolution conv;
  Chunks chunks;
  BatchFunction multiply;
  bool joins; /* whether a row of a filter is one run */
  const float *weights;
  char *scratch;
  int64_t weight_floats, stage_floats, thread_bytes;
} Narrow;

/* The start of each thread's workspace. The staged inputs follow it, and then the offsets. */
typedef struct __attribute__((aligned(64))) NarrowScratch {
  float sums[BATCH_FLOATS], addends[BATCH_FLOATS];
  BlockPixels pixels;
} NarrowScratch;

/* A vector of copies of the `length` floats at `from`. */
MSD_INLINE vf load_chunk(const float *from, int length) {
  typedef uint64_t Pairs __attribute__((vector_size(VECTOR_BYTES)));
  if (length == 1) return vf_splat(*from);
  if (length == 2) {
    uint64_t pair;
    memcpy(&pair, from, sizeof pair);
    return (vf)((Pairs){0} + pair);
  }
#if defined(MSD_AVX512)
  if (length == 4) return _mm512_broadcast_f32x4(_mm_loadu_ps(from));
  if (length == 8) return _mm512_broadcast_f32x8(_mm256_loadu_ps(from));
#elif defined(MSD_AVX2)
  if (length == 4) return _mm256_broadcast_ps((const __m128 *)from);
#endif
  return vf_load(from);
}

/* sum + x * weights in the lanes of `mask`. Weights of zero would turn an infinity into NaN. */
MSD_INLINE vf add_masked_product(vf sum, vf x, vf weights, vi mask) {
#if defined(MSD_AVX512)
  return _mm512_mask3_fmadd_ps(x, weights, sum, _mm512_movepi32_mask((__m512i)mask));
#else
  return add_product(sum, (vf)((vi)x & mask), weights);
#endif
}

/* The sums of neighbouring lanes: those of `a`, and then those of `b`. */
MSD_INLINE vf add_neighbours(vf a, vf b) {
#if defined(MSD_AVX512)
  const vi even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, (__m512i)even, b) +
         _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
#elif defined(MSD_AVX2)
  return (vf)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), _MM_SHUFFLE(3, 1, 2, 0));
#else
  return (vf){a[0], a[2], b[0], b[2]} + (vf){a[1], a[3], b[1], b[3]};
#endif
}

/* In what follows, `length`, `rows` and `vectors` are compile-time constants. */

MSD_INLINE void narrow_step(vf *sums, const float *const *inputs, int64_t offset,
                            const float *weights, const vi *mask, int length, int rows,
                            int vectors) {
  vf columns[WIDEST_TILE];
  UNROLLED for (int v = 0; v < vectors; v++) columns[v] = vf_load(weights + v * LANES);
  UNROLLED for (int row = 0; row < rows; row++, sums += vectors) {
    const vf x = load_chunk(inputs[row] + offset, length);
    UNROLLED for (int v = 0; v < vectors; v++) {
      sums[v] = mask ? add_masked_product(sums[v], x, columns[v], *mask)
                     : add_product(sums[v], x, columns[v]);
    }
  }
}

/* Adds up each chunk's lanes, and stores whole vectors. */
MSD_INLINE void store_totals(float *to, vf *sums, int count, int length) {
  UNROLLED for (int round = 0; round < 4; round++) {
    if (length >> round <= 1) break;
    UNROLLED for (int i = 0; i < count; i += 2) {
      sums[i / 2] = add_neighbours(sums[i], sums[i + 1 < count ? i + 1 : i]);
    }
    count = (count + 1) / 2;
  }
  UNROLLED for (int i = 0; i < count; i++) vf_store(to + i * LANES, sums[i]);
}

/* The last tile computes pixels beyond the batch, whose origins must be valid. */
MSD_INLINE void multiply_batch_as(const Chunks *chunks, const Batch *batch, int length,
                                  int vectors) {
  if (length > LANES || vectors > WIDEST_TILE) return;
  const int rows = shallow_rows(vectors), step_floats = vectors * LANES;
  const vi is_fresh = chunks->is_fresh;
  const int64_t *const whole_end = batch->offsets + chunks->whole_steps;
  const int64_t *const end = batch->offsets + chunks->steps;
  for (int64_t first = 0; first < batch->pixels; first += rows) {
    const float *inputs[MAX_NARROW_ROWS], *weights = batch->weights;
    vf sums[MAX_NARROW_ROWS * MAX_NARROW_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++) {
      inputs[row] = batch->origins[first + row] + batch->shift;
      OPAQUE(inputs[row]);
    }
    UNROLLED for (int i = 0; i < rows * vectors; i++) sums[i] = vf_zero();
    const int64_t *offset = batch->offsets;
    const char *upcoming = take_fetches(batch->fetches, chunks->whole_steps);
    if (upcoming) {
      for (const int64_t bytes = batch->fetches->step; offset != whole_end; upcoming += bytes) {
        __builtin_prefetch(upcoming, 0, 2);
        narrow_step(sums, inputs, *offset++, weights, NULL, length, rows, vectors);
        weights += step_floats;
      }
    }
    for (; offset != whole_end; weights += step_floats) {
      narrow_step(sums, inputs, *offset++, weights, NULL, length, rows, vectors);
    }
    for (; length > 1 && offset != end; weights += step_floats) {
      narrow_step(sums, inputs, *offset++, weights, &is_fresh, length, rows, vectors);
    }
    store_totals(batch->sums + first * (step_floats / length), sums, rows * vectors, length);
  }
}

#define EACH_LENGTH(X, vectors) \
  X(1, vectors) X(2, vectors) X(4, vectors) X(8, vectors) X(16, vectors)
#define DEFINE_BATCH(length, vectors)                                                      \
  static void multiply_##length##_in_##vectors(const Chunks *chunks, const Batch *batch) { \
    multiply_batch_as(chunks, batch, length, vectors);                                     \
  }
#define NAME_BATCH(length, vectors) multiply_##length##_in_##vectors,

EACH_LENGTH(DEFINE_BATCH, 1)
EACH_LENGTH(DEFINE_BATCH, 2)
EACH_LENGTH(DEFINE_BATCH, 3)
DEFINE_BATCH(1, 6)

static BatchFunction batch_function(const Chunks *chunks) {
  static const BatchFunction functions[MAX_NARROW_VECTORS][5] = {
      {EACH_LENGTH(NAME_BATCH, 1)}, {EACH_LENGTH(NAME_BATCH, 2)}, {EACH_LENGTH(NAME_BATCH, 3)}};
  if (chunks->vectors > MAX_NARROW_VECTORS) return multiply_1_in_6;
  return functions[chunks->vectors - 1][__builtin_ctz(chunks->length)];
}

/* What a pixel costs, in multiply-adds. Loading a chunk is one, and folding a vector is three. */
MSD_INLINE int64_t chunk_cost(const Chunks *chunks, int64_t outputs) {
  const int64_t folds =
      3 * chunks->vectors - (3 * chunks->vectors >> __builtin_ctz(chunks->length));
  const int64_t copies = chunks->filters == outputs ? 0 : 3;
  return chunks->steps * (chunks->vectors + 1) + folds + copies;
}

static Chunks cheapest_chunks(const Convolution *conv, bool joins) {
  const int64_t width = conv->window.columns.kernel;
  Chunks chunks = {.runs = conv->window.rows.kernel * (joins ? 1 : width),
                   .run = conv->group_inputs * (joins ? width : 1)};
  Chunks best = chunks;
  for (int shift = 0; 1 << shift <= min_i64(LANES, max_i64(1, chunks.run)); shift++) {
    chunks.length = 1 << shift;
    chunks.vectors = (int)ceil_div(conv->group_outputs << shift, LANES);
    if (chunks.vectors > MAX_NARROW_VECTORS) {
      if (shift > 0) break;
      chunks.vectors = WIDEST_TILE;
    }
    chunks.filters = chunks.vectors * LANES >> shift;
    chunks.whole_steps = chunks.runs * (chunks.run >> shift);
    chunks.steps = chunks.runs * ((chunks.run + chunks.length - 1) >> shift);
    if (!best.vectors ||
        chunk_cost(&chunks, conv->group_outputs) < chunk_cost(&best, conv->group_outputs)) {
      best = chunks;
    }
  }
  const int last = best.length - 1, taken = best.length - (int)(best.run & last);
  for (int lane = 0; lane < LANES; lane++) best.is_fresh[lane] = -((lane & last) >= taken);
  return best;
}

/* One filter's chunks, a step apart. */
MSD_INLINE void arrange_filter_as(const Chunks *chunks, const float *from, float *to, int length) {
  const int64_t step = chunks->vectors * LANES, run = chunks->run, rest = run % length;
  float *overlapping = to + chunks->whole_steps * step;
  for (int64_t left = chunks->runs; left > 0; left--, from += run, overlapping += step) {
    for (int64_t at = 0; at + length <= run; at += length, to += step) {
      memcpy(to, from + at, length * sizeof(float));
    }
    for (int64_t at = 1; at <= rest; at++) overlapping[length - at] = from[run - at];
  }
}

static void arrange_filters(const Narrow *narrow, float *to) {
  const Convolution *conv = &narrow->conv;
  const Chunks *chunks = &narrow->chunks;
  const int64_t group_floats = chunks->steps * chunks->vectors * LANES;
  const float *from = conv->filters;
  memset(to, 0, conv->groups * group_floats * sizeof(float));
  for (int64_t group = 0; group < conv->groups; group++, to += group_floats) {
    for (int64_t filter = 0; filter < conv->group_outputs; filter++, from += conv->depth) {
      UNROLLED for (int length = 1; length <= LANES; length *= 2) {
        if (length == chunks->length) arrange_filter_as(chunks, from, to + filter * length, length);
      }
    }
  }
}

static void list_chunks(const Narrow *narrow, const Images *source, int64_t *offsets) {
  const Window *window = &narrow->conv.window;
  const int64_t run = narrow->chunks.run, length = narrow->chunks.length;
  const int64_t runs_across = narrow->joins ? 1 : window->columns.kernel;
  int64_t *overlapping = offsets + narrow->chunks.whole_steps;
  for (int64_t row = 0; row < window->rows.kernel; row++) {
    for (int64_t column = 0; column < runs_across; column++) {
      const int64_t start = tap_offset(window, source, row, column);
      for (int64_t at = 0; at + length <= run; at += length) *offsets++ = start + at;
      if (run & (length - 1)) *overlapping++ = start + run - length;
    }
  }
}

/* A group's share of `values`, repeated over the lanes of a batch's sums, or `fallback` in all. */
static void repeat_for_sums(const Narrow *narrow, const float *values, int64_t group,
                            float fallback, float *to) {
  const int64_t outputs = narrow->conv.group_outputs, filters = narrow->chunks.filters;
  for (int v = 0; v < WIDEST_TILE; v++) vf_store(to + v * LANES, vf_splat(fallback));
  for (int64_t at = 0; values && at < narrow->chunks.vectors * LANES; at += filters) {
    for (int64_t i = 0; i < outputs; i++) to[at + i] = values[group * outputs + i];
  }
}

/* Scale and bias as `repeat_for_sums` gives them. */
typedef struct Affine {
  float scales[WIDEST_TILE * LANES], biases[WIDEST_TILE * LANES];
} Affine;

/* The epilogue of `count` sums that follow each other, as their addends and results do. */
MSD_INLINE void finish_floats(const Narrow *narrow, const Affine *affine, const float *sums,
                              const float *addends, float *out, int64_t count) {
  const Epilogue *epilogue = &narrow->conv.epilogue;
  const bool clips = epilogue->activation == ACTIVATION_CLIP;
  const vf low = vf_splat(epilogue->alpha), high = vf_splat(epilogue->beta);
  const int64_t period = narrow->chunks.vectors * LANES;
  for (int64_t phase = 0; phase < period; phase += LANES) {
    const vf scale = vf_load(affine->scales + phase), bias = vf_load(affine->biases + phase);
    int64_t at = phase;
    for (; at + LANES <= count; at += period) {
      vf y = vf_fma(vf_load(sums + at), scale, bias);
      if (addends) y += vf_load(addends + at);
      vf_store(out + at, clips ? clip_vector(y, low, high) : y);
    }
    if (at >= count) continue;
    vf y = vf_fma(vf_load(sums + at), scale, bias);
    if (addends) y += vf_load_partial(addends + at, (int)(count - at));
    vf_store_partial(out + at, clips ? clip_vector(y, low, high) : y, (int)(count - at));
  }
  if (needs_activation_pass(epilogue)) activate_rows(epilogue, out, count, 1, count);
}

/* Outputs and residuals that are laid out otherwise than the sums are copied pixel by pixel. */
static void finish_batch(const Narrow *narrow, NarrowScratch *scratch, const Affine *affine,
                         int64_t pixels, float *out, const float *residual) {
  const Convolution *conv = &narrow->conv;
  const int64_t outputs = conv->group_outputs, filters = narrow->chunks.filters;
  const int64_t out_stride = conv->window.y.column_stride;
  const int64_t residual_stride = conv->residual.column_stride;
  if (residual && (outputs != filters || residual_stride != filters)) {
    stage_zeros(scratch->addends, pixels * filters);
    for (int64_t pixel = 0; pixel < pixels; pixel++, residual += residual_stride) {
      stage_floats(scratch->addends + pixel * filters, residual, outputs);
    }
    residual = scratch->addends;
  }
  const bool is_dense = outputs == filters && out_stride == filters;
  const float *sums = scratch->sums;
  finish_floats(narrow, affine, sums, residual, is_dense ? out : scratch->sums, pixels * filters);
  for (int64_t first = 0; !is_dense && first < outputs; first += LANES) {
    const int lanes = (int)min_i64(LANES, outputs - first);
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
      store_lanes(out + pixel * out_stride + first, vf_load(sums + pixel * filters + first), lanes);
    }
  }
}

static void convolve_group(const Narrow *narrow, NarrowScratch *scratch, int64_t group,
                           Batch batch) {
  const Convolution *conv = &narrow->conv;
  const Chunks *chunks = &narrow->chunks;
  const BlockPixels *pixels = &scratch->pixels;
  Affine affine;
  repeat_for_sums(narrow, conv->epilogue.scale, group, 1.0f, affine.scales);
  repeat_for_sums(narrow, conv->epilogue.bias, group, 0.0f, affine.biases);
  batch.shift = group * conv->group_inputs;
  batch.weights = narrow->weights + group * chunks->steps * chunks->vectors * LANES;
  const int64_t most = BATCH_VECTORS * chunks->length, column = group * conv->group_outputs;
  for (int64_t first = 0; first < pixels->count; first += most) {
    batch.origins = pixels->origins + first;
    batch.pixels = min_i64(most, pixels->count - first);
    narrow->multiply(chunks, &batch);
    const int64_t residual = first * conv->residual.column_stride + column;
    finish_batch(narrow, scratch, &affine, batch.pixels,
                 pixels->out + first * conv->window.y.column_stride + column,
                 pixels->residual ? pixels->residual + residual : NULL);
  }
}

static void convolve_narrow_block(void *context, int64_t item, int32_t thread) {
  const Narrow *narrow = context;
  const Convolution *conv = &narrow->conv;
  NarrowScratch *scratch = (NarrowScratch *)(narrow->scratch + thread * narrow->thread_bytes);
  float *stage = (float *)(scratch + 1);
  int64_t *offsets = (int64_t *)(stage + narrow->stage_floats);
  BlockPixels *pixels = &scratch->pixels;
  const Block block = next_block(conv, &item);
  list_pixels(conv, &block, pixels, stage);
  for (int row = 0; row < MAX_NARROW_ROWS; row++) {
    pixels->origins[pixels->count + row] = pixels->origins[pixels->count - 1];
  }
  list_chunks(narrow, &pixels->source, offsets);
  Fetches fetches;
  clear_fetches(&fetches);
  if (conv->streams_images) {
    fetch_next_block(conv, &block, pixels, &fetches);
    const int64_t tiles = conv->groups * pixels->count / MAX_NARROW_ROWS;
    pace_fetches(&fetches, tiles * narrow->chunks.whole_steps);
  }
  const Batch batch = {.offsets = offsets, .sums = scratch->sums, .fetches = &fetches};
  for (int64_t group = 0; group < conv->groups; group++) {
    convolve_group(narrow, scratch, group, batch);
  }
}

/* The sizes in the workspace are enough for any ISA level, as exported C needs. */
static void read_narrow(Narrow *narrow, const MsdCall *call) {
  Convolution *conv = &narrow->conv;
  read_convolution(conv, call);
  const Window *window = &conv->window;
  narrow->joins = joins_taps(conv, conv->channels) && window->columns.kernel > 1;
  conv->stages_always |= narrow->joins && window->x.column_stride != conv->channels;
  conv->stages_padding = true;
  narrow->stage_floats = fit_block(conv, MAX_BLOCK_PIXELS);
  /* With overlaps a run is less than twice as long. A weight's row is at most whole panels. */
  narrow->weight_floats = conv->groups * conv->depth * 2 * round_up(conv->group_outputs, PANEL);
  narrow->thread_bytes = sizeof(NarrowScratch) + narrow->stage_floats * sizeof(float) +
                         round_up(conv->depth * sizeof(int64_t), 64);
}

static int conv_narrow_f32(void *state, MsdCall *call) {
  Narrow narrow;
  read_narrow(&narrow, call);
  Convolution *conv = &narrow.conv;
  if (conv->group_outputs > MAX_NARROW_FILTERS) return fail(call, "a group has too many filters");
  narrow.chunks = cheapest_chunks(conv, narrow.joins);
  narrow.multiply = batch_function(&narrow.chunks);
  arrange_filters(&narrow, call->workspace);
  narrow.weights = call->workspace;
  narrow.scratch = (char *)(narrow.weights + narrow.weight_floats);
  const int64_t pixels = output_pixels(&conv->window);
  const int64_t work =
      pixels * conv->groups * (narrow.chunks.steps + 4) * narrow.chunks.vectors * LANES;
  const int64_t threads = call->threads->count == 1 ? 1 : useful_threads(call, work);
  const int64_t share = threads == 1 ? pixels : ceil_div(pixels, 2 * threads);
  for_each_item(call, count_blocks(conv, share), work, convolve_narrow_block, &narrow);
  return MSD_OK;
}

static int64_t conv_narrow_f32_workspace(void *state, const MsdCall *call) {
  if (element_count(&call->outputs[0]) == 0) return 0;
  Narrow narrow;
  read_narrow(&narrow, call);
  return narrow.weight_floats * (int64_t)sizeof(float) + call->threads->count * narrow.thread_bytes;
}

MSD_KERNELS(MSD_KERNEL(conv_narrow_f32, conv_narrow_f32_workspace))
