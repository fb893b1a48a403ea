/* A 1x1 convolution that skips the filters and the input channels whose weights are all zeros. It
 * is right for finite inputs.
 *
 * Inputs: those of gemm_f32 for one matrix, with panels of the live weights alone, and then the
 * numbers of the live channels and of the live filters, as int64. The first channel is live. */
#include "kernels/conv/shallow_gemm.h"
#include "kernels/linalg/gemm_call.h"

enum { PRUNED_CHANNELS = GEMM_EPILOGUE + EPILOGUE_INPUTS, PRUNED_FILTERS };

#define PRUNED_BLOCK_ROWS 48
/* The widest strip of any ISA level. */
#define PRUNED_STRIP_FLOATS 64

typedef struct Pruned {
  Product product; /* of all the channels and filters */
  const int64_t *channels, *filters;
  int64_t channel_count, filter_count;
} Pruned;

static void convolve_live_filters(void *context, int64_t item, int32_t thread) {
  const Pruned *pruned = context;
  Product p = pruned->product;
  const int64_t first = item * PRUNED_BLOCK_ROWS;
  keep_rows(&p, first, min_i64(PRUNED_BLOCK_ROWS, p.rows - first));
  const float *origins[PRUNED_BLOCK_ROWS];
  for (int64_t row = 0; row < p.rows; row++) {
    origins[row] = p.left + row * p.left_stride;
    memset(p.out + row * p.out_stride, 0, (size_t)p.columns * sizeof(float));
  }
  float sums[PRUNED_BLOCK_ROWS][PRUNED_STRIP_FLOATS];
  Fetches none = {0};
  for (int64_t done = 0, count; done < pruned->filter_count; done += count) {
    count = next_shallow_columns(pruned->filter_count - done);
    run_shallow_gemm(&(ShallowGemm){
        .origins = origins,
        .offsets = pruned->channels,
        .pixels = p.rows,
        .depth = pruned->channel_count,
        .run = 1,
        .weights = p.right.data + done * pruned->channel_count,
        .columns = count,
        .out = sums[0],
        .out_stride = PRUNED_STRIP_FLOATS,
        .fetches = &none,
    });
    const int64_t *filters = pruned->filters + done;
    for (int64_t row = 0; row < p.rows; row++) {
      float *out = p.out + row * p.out_stride;
      for (int64_t at = 0; at < count; at++) out[filters[at]] = sums[row][at];
    }
  }
  finish_rows(p.epilogue, p.out, p.out_stride, p.rows, 0, p.columns, p.residual, p.residual_stride);
}

static int conv_pruned_f32(void *state, MsdCall *call) {
  const Epilogue epilogue = read_epilogue(call, GEMM_EPILOGUE, 0);
  const MsdTensor *channels = &call->inputs[PRUNED_CHANNELS];
  const MsdTensor *filters = &call->inputs[PRUNED_FILTERS];
  Pruned pruned = {first_product(call, &epilogue), channels->data, filters->data,
                   channels->shape[0], filters->shape[0]};
  const int64_t rows = pruned.product.rows;
  const int64_t work = rows * (pruned.channel_count * pruned.filter_count + pruned.product.columns);
  for_each_item(call, ceil_div(rows, PRUNED_BLOCK_ROWS), work / 4, convolve_live_filters, &pruned);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(conv_pruned_f32, NULL))
