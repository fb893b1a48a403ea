/* A convolution of one group as a paired product, whose left operand is unfolded a block at a time.
 *
 * The arguments are those of conv_f32, with adjacent channels in x and evenly spaced pixels in the
 * output and the residual. Then come the table and the depth of a block, as for gemm_paired_f32. */
#include "kernels/conv/conv_blocks.h"
#include "kernels/linalg/gemm_split.h"
#include "kernels/linalg/paired_blocks.h"

enum { UNFOLDED_TABLE = CONV_EPILOGUE_INPUTS + EPILOGUE_INPUTS };
enum { UNFOLDED_BLOCK_DEPTH = CONV_EPILOGUE_PARAMS + EPILOGUE_PARAMS, UNFOLDED_STEPS };
/* After that, the floats between the pixels of the output, and of the residual. */
enum { UNFOLDED_OUT_STEP = UNFOLDED_STEPS, UNFOLDED_RESIDUAL_STEP };

/* Fewer than for a product, as they lie in the cache twice. */
#define UNFOLDED_ROWS 160

typedef struct Unfolded {
  Convolution conv;
  Product product;
  ProductSplit split;
  PairedWeights weights;
  int64_t thread_bytes;
} Unfolded;

/* Copies `count` channels from `channel` on that one tap meets, for `pixels` outputs. */
static void unfold_tap(const Window *window, int64_t tap, int64_t channel, int64_t count,
                       Span pixels, float *to, int64_t pitch) {
  const int64_t right = next_index(&tap, window->columns.kernel) * window->columns.dilation;
  const int64_t down = tap * window->rows.dilation;
  int64_t image = pixels.begin, column = next_index(&image, window->columns.outputs);
  int64_t row = next_index(&image, window->rows.outputs);
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel++, to += pitch) {
    const int64_t y = first_input(&window->rows, row) + down;
    const int64_t x = first_input(&window->columns, column) + right;
    if (y >= 0 && y < window->rows.inputs && x >= 0 && x < window->columns.inputs) {
      stage_floats(to, pixel_at(&window->x, image, y, x) + channel, count);
    } else {
      stage_zeros(to, count);
    }
    if (++column < window->columns.outputs) continue;
    column = 0;
    if (++row < window->rows.outputs) continue;
    row = 0;
    image++;
  }
}

/* Steps `steps` of the depth, in rows that lie `pitch` apart and end in room for the slack. */
static void unfold(const Convolution *conv, Span steps, Span pixels, float *to, int64_t pitch) {
  const Window window = conv->window; /* stores cannot alias a copy */
  for (int64_t k = steps.begin, count; k < steps.end; k += count, to += count) {
    int64_t tap = k;
    const int64_t channel = next_index(&tap, conv->channels);
    count = min_i64(conv->channels - channel, steps.end - k);
    unfold_tap(&window, tap, channel, count, pixels, to, pitch);
  }
}

static void convolve_unfolded_part(void *context, int64_t item, int32_t thread) {
  const Unfolded *job = context;
  Product p = job->product;
  const ProductPart part = product_part(&job->split, item, p.rows, p.columns);
  keep_columns(&p, part.first_column, part.columns);
  const int64_t depth = job->weights.block_depth, pitch = depth + STAGING_SLACK;
  const int64_t rows = round_up(even_share(part.rows, UNFOLDED_ROWS), PAIRED_ROWS);
  float *unfolded = (float *)((char *)p.scratch + thread * job->thread_bytes);
  PairedBlock *scratch = (PairedBlock *)(unfolded + UNFOLDED_ROWS * pitch);
  p.left = unfolded;
  for (int64_t row = part.first_row, end = row + part.rows; row < end; row += rows) {
    Product block = p;
    keep_rows(&block, row, min_i64(rows, end - row));
    block.left_stride = pitch;
    for (int64_t k = 0; k < p.depth; k += depth) {
      const Span steps = {k, min_i64(p.depth, k + depth)};
      unfold(&job->conv, steps, (Span){row, row + block.rows}, unfolded, pitch);
      multiply_paired_block(&job->weights, &block, k, (Upcoming){0}, scratch);
    }
  }
}

static int64_t unfolded_thread_bytes(const MsdCall *call) {
  const int64_t depth = call->params[UNFOLDED_BLOCK_DEPTH];
  return UNFOLDED_ROWS * (depth + STAGING_SLACK) * (int64_t)sizeof(float) +
         paired_block_bytes(UNFOLDED_ROWS, depth);
}

static int conv_unfolded_f32(void *state, MsdCall *call) {
  Unfolded job = {.weights = {&call->inputs[UNFOLDED_TABLE], call->params[UNFOLDED_BLOCK_DEPTH]},
                  .thread_bytes = unfolded_thread_bytes(call)};
  const Convolution *conv = &job.conv;
  read_convolution(&job.conv, call);
  const Product p = job.product = (Product){
      .rows = output_pixels(&conv->window),
      .columns = conv->group_outputs,
      .depth = conv->depth,
      .right = packed_matrix(conv->filters, conv->depth),
      .out = conv->window.y.data,
      .out_stride = call->params[UNFOLDED_OUT_STEP],
      .epilogue = &conv->epilogue,
      .residual = conv->residual.data,
      .residual_stride = call->params[UNFOLDED_RESIDUAL_STEP],
      .scratch = call->workspace,
  };
  const int64_t work = p.rows * p.columns * p.depth / 4;
  job.split = split_product(1, p.rows, p.columns, p.depth, useful_threads(call, work), PAIRED_ROWS,
                            MAX_PAIRED_COLUMNS);
  for_each_item(call, job.split.parts, work, convolve_unfolded_part, &job);
  return MSD_OK;
}

static int64_t conv_unfolded_f32_workspace(void *state, const MsdCall *call) {
  return call->threads->count * unfolded_thread_bytes(call);
}

MSD_KERNELS(MSD_KERNEL(conv_unfolded_f32, conv_unfolded_f32_workspace))
