/* Shares a direct convolution among jobs: blocks of pixels, and strips of filters. A shallow strip
 * is one shallow GEMM over its block, and a deep one goes by tiles. */
#ifndef MSD_KERNELS_CONV_DIRECT_H
#define MSD_KERNELS_CONV_DIRECT_H

#include "kernels/conv/conv_tiles.h"
#include "kernels/conv/shallow_gemm.h"

#define DEEP_BLOCK_PIXELS 240
/* Where there are several strips, each writes a slice of every pixel. If their weights are few,
 * a block of about so many outputs keeps those slices together in the cache. */
#define FEW_WEIGHTS 8192
#define SLICED_BLOCK_FLOATS 4608
#define SLICED_BLOCK_UNIT 48 /* pixels: whole tiles of any height */
/* Tiles test the border tap by tap, which takes so many channels to be worth it. */
#define MIN_UNSTAGED_INPUTS 32

typedef struct Direct {
  Convolution conv;
  bool is_shallow, streams_filters;
  int64_t strips, panels; /* per group; the last strip takes the columns beyond those panels too */
  int64_t parts;          /* the jobs that share a block's strips */
  char *workspace;
  int64_t thread_bytes;
} Direct;

/* The start of each thread's workspace. The staged inputs, or zeros, follow it. */
typedef struct __attribute__((aligned(64))) DirectScratch {
  Fetches fetches;
  BlockPixels pixels;
  int64_t offsets[MAX_SHALLOW_DEPTH];
  TileScratch tiles;
} DirectScratch;

MSD_INLINE int64_t run_length(const Convolution *conv, const Images *source) {
  const int64_t taps = joins_taps(conv, source->column_stride) ? conv->window.columns.kernel : 1;
  return taps * conv->group_inputs;
}

static inline void list_offsets(const Convolution *conv, const Images *source, int64_t *offsets) {
  const int64_t height = conv->window.rows.kernel, width = conv->window.columns.kernel;
  const int64_t run = joins_taps(conv, source->column_stride) ? width : 1;
  const int64_t floats = run_length(conv, source);
  for (int64_t row = 0; row < height; row++) {
    for (int64_t column = 0; column < width; column += run, offsets += floats) {
      const int64_t start = tap_offset(&conv->window, source, row, column);
      for (int64_t at = 0; at < floats; at++) offsets[at] = start + at;
    }
  }
}

static inline void convolve_by_shallow_gemm(const Convolution *conv, DirectScratch *scratch,
                                            const FilterStrip *strip) {
  const BlockPixels *pixels = &scratch->pixels;
  run_shallow_gemm(&(ShallowGemm){
      .origins = pixels->origins,
      .offsets = scratch->offsets,
      .shift = strip->first_input,
      .pixels = pixels->count,
      .depth = conv->depth,
      .run = run_length(conv, &pixels->source),
      .weights = strip->weights,
      .columns = strip->count,
      .out = pixels->out + strip->first_output,
      .out_stride = conv->window.y.column_stride,
      .fetches = &scratch->fetches,
      .epilogue = strip->epilogue,
      .first_column = strip->first_output,
      .residual = pixels->residual ? pixels->residual + strip->first_output : NULL,
      .residual_stride = conv->residual.column_stride,
  });
}

/* The strips of a group are as even as whole panels let them be. */
MSD_INLINE FilterStrip strip_number(const Direct *direct, int64_t number) {
  const Convolution *conv = &direct->conv;
  const int64_t panels = ceil_div(conv->group_outputs, PANEL);
  const int64_t strip = next_index(&number, direct->strips), group = number;
  const int64_t begin = parts_of(direct->panels * strip, direct->strips) * PANEL;
  const int64_t end = strip + 1 == direct->strips
                          ? conv->group_outputs
                          : parts_of(direct->panels * (strip + 1), direct->strips) * PANEL;
  return (FilterStrip){
      .first_input = group * conv->group_inputs,
      .first_output = group * conv->group_outputs + begin,
      .count = end - begin,
      .weights = conv->filters + (group * panels * PANEL + begin) * conv->depth,
      .epilogue = &conv->epilogue,
      .streams = direct->streams_filters,
  };
}

/* Large filters would push the next block's inputs out of the cache before it starts. */
MSD_INLINE void plan_fetches(const Direct *direct, const Block *block, DirectScratch *scratch) {
  const Convolution *conv = &direct->conv;
  clear_fetches(&scratch->fetches);
  if (!conv->streams_images) return;
  if (direct->streams_filters) {
    fetch_own_inputs(conv, block, &scratch->fetches);
  } else if (direct->parts == 1) {
    fetch_next_block(conv, block, &scratch->pixels, &scratch->fetches);
    const int64_t tiles = parts_of(scratch->pixels.count, tile_rows(conv->group_outputs));
    pace_fetches(&scratch->fetches, tiles * direct->strips * conv->groups * conv->depth);
  }
}

static void convolve_block(void *context, int64_t item, int32_t thread) {
  const Direct *direct = context;
  const Convolution *conv = &direct->conv;
  DirectScratch *scratch = (DirectScratch *)(direct->workspace + thread * direct->thread_bytes);
  BlockPixels *pixels = &scratch->pixels;
  float *spare = (float *)(scratch + 1);
  const Block block = next_block(conv, &item);
  list_pixels(conv, &block, pixels, spare);
  plan_fetches(direct, &block, scratch);
  const bool is_shallow = direct->is_shallow && !pixels->pads;
  if (is_shallow) list_offsets(conv, &pixels->source, scratch->offsets);
  if (pixels->pads) memset(spare, 0, conv->group_inputs * sizeof(float));
  scratch->tiles.pixels = pixels;
  scratch->tiles.zeros = spare;
  scratch->tiles.fetches = &scratch->fetches;

  const int64_t strips = conv->groups * direct->strips;
  const int64_t end = parts_of(strips * (item + 1), direct->parts);
  for (int64_t at = parts_of(strips * item, direct->parts); at < end; at++) {
    const FilterStrip strip = strip_number(direct, at);
    if (is_shallow) {
      convolve_by_shallow_gemm(conv, scratch, &strip);
    } else {
      convolve_by_tiles(conv, &scratch->tiles, &strip);
    }
  }
}

/* What sizes the workspace does not depend on the ISA level, as exported C needs. */
static inline void read_direct(Direct *direct, const MsdCall *call) {
  Convolution *conv = &direct->conv;
  read_convolution(conv, call);
  const Window *window = &conv->window;
  direct->streams_filters = element_count(&call->inputs[CONV_FILTERS]) > RESIDENT_FLOATS;
  direct->is_shallow = !direct->streams_filters && conv->depth <= MAX_SHALLOW_DEPTH;
  const bool has_short_taps = conv->group_inputs < MIN_UNSTAGED_INPUTS;
  const bool has_gaps = window->x.column_stride != conv->channels && window->columns.kernel > 1;
  conv->stages_always |= !direct->is_shallow && has_short_taps && has_gaps && conv->depth;
  conv->stages_padding = (direct->is_shallow || has_short_taps) && !is_sparse(window);
  const int64_t staged = fit_block(conv, direct->is_shallow ? MAX_BLOCK_PIXELS : DEEP_BLOCK_PIXELS);
  direct->workspace = call->workspace;
  direct->thread_bytes =
      sizeof(DirectScratch) + max_i64(staged, round_up(conv->group_inputs, PANEL)) * sizeof(float);
}

static inline int64_t direct_workspace(const MsdCall *call) {
  if (element_count(&call->outputs[0]) == 0) return 0;
  Direct direct;
  read_direct(&direct, call);
  return direct.thread_bytes * call->threads->count;
}

static inline int convolve_directly(MsdCall *call) {
  Direct direct;
  read_direct(&direct, call);
  Convolution *conv = &direct.conv;
  const int64_t pixels = output_pixels(&conv->window);
  const int64_t work = pixels * conv->depth * conv->groups * max_i64(LANES, conv->group_outputs);
  const int64_t threads = call->threads->count == 1 ? 1 : useful_threads(call, work);
  /* A block of a sparse window may have to go by tiles, which are no wider than TILE_COLUMNS. */
  const bool is_all_shallow = direct.is_shallow && !is_sparse(&conv->window);
  const int64_t spare = is_all_shallow ? SHALLOW_COLUMNS - TILE_COLUMNS : 0;
  direct.panels = ceil_div(max_i64(1, conv->group_outputs - spare), PANEL);
  direct.strips = ceil_div(direct.panels * PANEL, TILE_COLUMNS);
  const bool is_sliced = direct.strips > 1 && conv->depth * conv->group_outputs <= FEW_WEIGHTS;
  int64_t block_pixels = MAX_BLOCK_PIXELS;
  if (is_sliced) {
    block_pixels =
        SLICED_BLOCK_UNIT * parts_of(SLICED_BLOCK_FLOATS / SLICED_BLOCK_UNIT, conv->group_outputs);
  }
  direct.parts = 1;
  if (threads > 1 && pixels < 4 * threads * DEEP_BLOCK_PIXELS) {
    /* With few pixels deep weights are the larger operand, so each thread takes some of them. */
    if (pixels < conv->group_outputs * conv->groups || !direct.is_shallow) {
      direct.parts = min_i64(conv->groups * direct.strips, 2 * threads);
    }
    if (direct.parts < threads) block_pixels = min_i64(block_pixels, ceil_div(pixels, 2 * threads));
  }
  for_each_item(call, count_blocks(conv, block_pixels) * direct.parts, work, convolve_block,
                &direct);
  return MSD_OK;
}

#endif
