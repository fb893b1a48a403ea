/* Integer depthwise convolution: one group, whose filter i reads channel i.
 *
 * Where depthwise_nibbles.h does not apply, the sums are taken in float32, where one instruction
 * multiplies and adds. They are exact: the lowering sends only windows whose sums stay below 2^24.
 * The weights are [tap, channel], less their zero points, with the channels padded to a multiple
 * of 16. */
#include "kernels/quantized/depthwise_nibbles.h"

#define DEPTHWISE_BAND_BYTES (24 * 1024)
#define DEPTHWISE_PIXELS 8

typedef struct IntegerDepthwise {
  const MsdCall *call;
  Bands bands;
} IntegerDepthwise;

static inline IntegerDepthwise plan_integer_depthwise(const MsdCall *call) {
  /* Room for the widest vector of any ISA level, and for enough rows to be worth their halo. */
  const int64_t pixel_bytes = 64, columns = call->inputs[INTEGER_X].shape[AXIS_COLUMN];
  const int64_t budget = max_i64(DEPTHWISE_BAND_BYTES, 8 * columns * pixel_bytes);
  return (IntegerDepthwise){call, plan_bands(call, pixel_bytes, budget, 1)};
}

MSD_INLINE vf *stage_zeros(vf *to, int64_t pixels) {
  for (; pixels > 0; pixels--) {
    OPAQUE(to); /* or the few stores become a call of memset */
    *to++ = vf_zero();
  }
  return to;
}

/* Stages one vector of channels, less the zero point, as one vector a pixel. */
static inline void stage_channels(const IntegerDepthwise *plan, const uint8_t *image, int count,
                                  int64_t first_row, int64_t rows, vf *to) {
  const MsdCall *call = plan->call;
  const MsdTensor *x = &call->inputs[INTEGER_X];
  const int64_t top = first_row * call->params[INTEGER_ROW_STRIDE] - call->params[INTEGER_PAD_TOP];
  const int64_t bottom = top + staged_row_count(call->params, rows);
  const int64_t step = x->strides[AXIS_COLUMN], columns = plan->bands.staged_columns;
  /* A byte in the low bits of 2^23 is that much above it, which converts it with no instruction. */
  const int32_t flip = 0x4B000000 | sign_flip(x);
  const float zero = 8388608.0f + (float)unsigned_x_zero(call);
  for (int64_t row = top; row < bottom; row++) {
    const RowSpan span = row_span(call, &plan->bands, image, row);
    to = stage_zeros(to, span.before);
    for (int64_t pixel = 0; pixel < span.count; pixel++) {
      *to++ = (vf)(load_bytes(span.from + pixel * step, count) ^ flip) - zero;
    }
    to = stage_zeros(to, columns - span.before - span.count);
  }
}

/* Sums for DEPTHWISE_PIXELS windows, which start at `starts`. */
MSD_INLINE void sum_windows(const IntegerDepthwise *plan, const vf *const *starts,
                            const float *weights, vf *sums) {
  const int64_t *params = plan->call->params;
  const int64_t tap_step = plan->call->inputs[INTEGER_WEIGHTS].strides[0];
  for (int i = 0; i < DEPTHWISE_PIXELS; i++) sums[i] = vf_zero();
  for (int64_t row = 0; row < params[INTEGER_KERNEL_ROWS]; row++) {
    int64_t at = row * params[INTEGER_ROW_DILATION] * plan->bands.staged_columns;
    for (int64_t column = 0; column < params[INTEGER_KERNEL_COLUMNS]; column++) {
      const vf weight = vf_load(weights);
      UNROLLED for (int i = 0; i < DEPTHWISE_PIXELS; i++) sums[i] =
          vf_fma(starts[i][at], weight, sums[i]);
      weights += tap_step;
      at += params[INTEGER_COLUMN_DILATION];
    }
  }
}

static inline void convolve_channels(const IntegerDepthwise *plan, const vf *staged,
                                     int64_t channel, int64_t rows, uint8_t *to) {
  const MsdCall *call = plan->call;
  const MsdTensor *y = &call->outputs[0];
  const Rescaler rescaler = make_rescaler(call, 0, channel);
  const float *weights = (const float *)call->inputs[INTEGER_WEIGHTS].data + channel;
  const int64_t columns = y->shape[AXIS_COLUMN], count = rows * columns;
  const int64_t pixel_bytes = y->strides[AXIS_COLUMN] * item_size(y);
  const int64_t column_step = call->params[INTEGER_COLUMN_STRIDE];
  const int64_t row_skip =
      call->params[INTEGER_ROW_STRIDE] * plan->bands.staged_columns - columns * column_step;
  int64_t at = 0, column = 0;
  for (int64_t pixel = 0; pixel < count; pixel += DEPTHWISE_PIXELS) {
    const vf *starts[DEPTHWISE_PIXELS];
    vf sums[DEPTHWISE_PIXELS];
    UNROLLED for (int i = 0; i < DEPTHWISE_PIXELS; i++) {
      starts[i] = staged + (pixel + i < count ? at : 0);
      at += column_step;
      if (++column == columns) {
        column = 0;
        at += row_skip;
      }
    }
    sum_windows(plan, starts, weights, sums);
    UNROLLED for (int i = 0; i < DEPTHWISE_PIXELS; i++) {
      if (pixel + i >= count) break;
      store_results(&rescaler, (vu) __builtin_convertvector(sums[i], vi),
                    to + (pixel + i) * pixel_bytes);
    }
  }
}

/* The commonest window, with its weights in registers, for a result of bytes. */
static inline void convolve_channels_3x3(const IntegerDepthwise *plan, const vf *staged,
                                         int64_t channel, int64_t rows, uint8_t *to) {
  const MsdCall *call = plan->call;
  const MsdTensor *y = &call->outputs[0], *taps = &call->inputs[INTEGER_WEIGHTS];
  Rescaler rescaler = make_rescaler(call, 0, channel);
  rescaler.kind = RESULT_BYTES;
  vf weights[9];
  UNROLLED for (int tap = 0; tap < 9; tap++) {
    weights[tap] = vf_load((const float *)taps->data + tap * taps->strides[0] + channel);
  }
  const int64_t columns = y->shape[AXIS_COLUMN], pixel_bytes = y->strides[AXIS_COLUMN];
  const int64_t width = plan->bands.staged_columns, step = call->params[INTEGER_COLUMN_STRIDE];
  const int64_t row_step = call->params[INTEGER_ROW_STRIDE] * width;
  for (int64_t row = 0; row < rows; row++, staged += row_step) {
    const vf *lines[3] = {staged, staged + width, staged + 2 * width};
    for (int64_t column = 0; column < columns; column++, to += pixel_bytes) {
      vf sums[3];
      UNROLLED for (int line = 0; line < 3; line++) {
        const vf *x = lines[line], *w = weights + 3 * line;
        sums[line] = vf_fma(x[2], w[2], vf_fma(x[1], w[1], x[0] * w[0]));
        lines[line] += step;
        OPAQUE(lines[line]);
      }
      store_results(&rescaler, (vu) __builtin_convertvector(sums[0] + sums[1] + sums[2], vi), to);
    }
  }
}

MSD_INLINE bool is_3x3_to_bytes(const MsdCall *call) {
  const int64_t *params = call->params;
  return params[INTEGER_KERNEL_ROWS] == 3 && params[INTEGER_KERNEL_COLUMNS] == 3 &&
         params[INTEGER_ROW_DILATION] == 1 && params[INTEGER_COLUMN_DILATION] == 1 &&
         item_size(&call->outputs[0]) == 1;
}

static void convolve_depthwise_band(void *context, int64_t item, int32_t thread) {
  const IntegerDepthwise *plan = context;
  const MsdCall *call = plan->call;
  const MsdTensor *y = &call->outputs[0];
  const int64_t image = item / plan->bands.count, channels = y->shape[AXIS_CHANNEL];
  const int64_t first_row = item % plan->bands.count * plan->bands.rows;
  const int64_t rows = min_i64(plan->bands.rows, y->shape[AXIS_ROW] - first_row);
  const uint8_t *from = address_of_row(&call->inputs[INTEGER_X], image, 0, 0);
  uint8_t *to = address_of_row(y, image, 0, first_row);
  vf *staged = (vf *)((uint8_t *)call->workspace + thread * plan->bands.bytes);
  int64_t channel = 0;
#if defined(MSD_AVX2)
  channel = convolve_in_nibbles(call, &plan->bands, from, first_row, rows, staged, to);
#endif
  for (; channel < channels; channel += LANES) {
    stage_channels(plan, from + channel, lanes_left(channel, channels), first_row, rows, staged);
    if (is_3x3_to_bytes(call)) {
      convolve_channels_3x3(plan, staged, channel, rows, to + channel);
    } else {
      convolve_channels(plan, staged, channel, rows, to + channel * item_size(y));
    }
  }
  add_residual(call, to, rows * y->shape[AXIS_COLUMN], channels);
}

static inline int64_t integer_depthwise_workspace(void *state, const MsdCall *call) {
  return call->threads->count * plan_integer_depthwise(call).bands.bytes;
}

static inline int integer_depthwise(void *state, MsdCall *call) {
  IntegerDepthwise plan = plan_integer_depthwise(call);
  const MsdTensor *y = &call->outputs[0];
  const int64_t work = element_count(y) * 2 * call->inputs[INTEGER_WEIGHTS].shape[0];
  for_each_item(call, y->shape[AXIS_IMAGE] * plan.bands.count, work, convolve_depthwise_band,
                &plan);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(integer_depthwise, integer_depthwise_workspace))
