/* Depthwise convolution on AVX2, in byte products, for 32 channels at a time.
 *
 * A weight is split as 16 * high + low, with both between -8 and 8. The products of either with
 * 16 taps then fit a word, so nothing saturates, and little has to be widened. */
#ifndef MSD_KERNELS_DEPTHWISE_NIBBLES_H
#define MSD_KERNELS_DEPTHWISE_NIBBLES_H

#include "kernels/quantized/integer_window.h"

#if defined(MSD_AVX2)

#define NIBBLE_CHANNELS 32
#define MOST_TAP_PAIRS 32
#define PAIRS_IN_A_WORD 8

/* Vectors are in the order in which x86 unpacks bytes, which packing the results undoes. */
typedef struct NibbleFilters {
  __m256i weights[MOST_TAP_PAIRS][2][2]; /* [pair of taps][half of the channels][high, low] */
  int64_t taps[2 * MOST_TAP_PAIRS];      /* from a window's start, in staged pixels */
  int pairs;
  vf offsets[4], scales[4]; /* the offsets are the bits of integers */
  Quantizer bounds;
} NibbleFilters;

MSD_INLINE bool suits_nibbles(const MsdCall *call) {
  const MsdTensor *y = &call->outputs[0];
  return item_size(y) == 1 && y->shape[AXIS_CHANNEL] >= NIBBLE_CHANNELS &&
         call->inputs[INTEGER_WEIGHTS].shape[0] <= 2 * MOST_TAP_PAIRS;
}

MSD_INLINE __m256i narrowed_to_bytes(const vi lanes[4]) {
  const __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32((__m256i)lanes[0], (__m256i)lanes[1]),
                         _mm256_packs_epi32((__m256i)lanes[2], (__m256i)lanes[3]));
  return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Splits one tap's weights, and adds them to `sums`. Says whether their high parts are in range,
 * as they may not be for weights with a zero point. */
MSD_INLINE bool split_weights(const float *from, __m256i parts[2], vi sums[4]) {
  vi high[4], low[4];
  UNROLLED for (int v = 0; v < 4; v++) {
    const vi weights = __builtin_convertvector(vf_load(from + v * LANES), vi);
    high[v] = (weights + 8) >> 4;
    low[v] = weights - 16 * high[v];
    sums[v] += weights;
  }
  parts[0] = narrowed_to_bytes(high);
  parts[1] = narrowed_to_bytes(low);
  return !_mm256_movemask_epi8(_mm256_cmpgt_epi8(_mm256_abs_epi8(parts[0]), _mm256_set1_epi8(8)));
}

MSD_INLINE void to_unpacked_order(const vf natural[4], vf unpacked[4]) {
  UNROLLED for (int v = 0; v < 2; v++) {
    unpacked[2 * v] = _mm256_permute2f128_ps(natural[v], natural[v + 2], 0x20);
    unpacked[2 * v + 1] = _mm256_permute2f128_ps(natural[v], natural[v + 2], 0x31);
  }
}

/* Prepares the filters from `channel` on, and says whether they can be split. */
static inline bool split_filters(const MsdCall *call, const Bands *bands, int64_t channel,
                                 NibbleFilters *filters) {
  const MsdTensor *weights = &call->inputs[INTEGER_WEIGHTS];
  const int64_t *params = call->params;
  int taps = 0;
  for (int64_t row = 0; row < params[INTEGER_KERNEL_ROWS]; row++) {
    for (int64_t column = 0; column < params[INTEGER_KERNEL_COLUMNS]; column++) {
      filters->taps[taps++] = row * params[INTEGER_ROW_DILATION] * bands->staged_columns +
                              column * params[INTEGER_COLUMN_DILATION];
    }
  }
  if (taps % 2) filters->taps[taps] = 0;
  filters->pairs = (taps + 1) / 2;

  vi sums[4] = {{0}};
  for (int tap = 0; tap < taps; tap += 2) {
    const float *from = (const float *)weights->data + tap * weights->strides[0] + channel;
    __m256i first[2], second[2] = {{0}};
    if (!split_weights(from, first, sums)) return false;
    if (tap + 1 < taps && !split_weights(from + weights->strides[0], second, sums)) return false;
    UNROLLED for (int part = 0; part < 2; part++) {
      filters->weights[tap / 2][0][part] = _mm256_unpacklo_epi8(first[part], second[part]);
      filters->weights[tap / 2][1][part] = _mm256_unpackhi_epi8(first[part], second[part]);
    }
  }

  vf offsets[4], scales[4];
  for (int v = 0; v < 4; v++) {
    const Rescaler rescaler = make_rescaler(call, 0, channel + v * LANES);
    offsets[v] = (vf)(rescaler.offset - (vu)sums[v] * unsigned_x_zero(call));
    scales[v] = rescaler.scale;
    filters->bounds = rescaler.bounds;
  }
  to_unpacked_order(offsets, filters->offsets);
  to_unpacked_order(scales, filters->scales);
  return true;
}

MSD_INLINE vb *stage_repeated(vb *to, vb value, int64_t pixels) {
  for (; pixels > 0; pixels--) *to++ = value;
  return to;
}

/* Stages the channels that start at `image`, unsigned, as one vector a pixel. */
static inline void stage_channel_bytes(const MsdCall *call, const Bands *bands,
                                       const uint8_t *image, int64_t first_row, int64_t rows,
                                       vb *to) {
  const MsdTensor *x = &call->inputs[INTEGER_X];
  const int64_t top = first_row * call->params[INTEGER_ROW_STRIDE] - call->params[INTEGER_PAD_TOP];
  const int64_t bottom = top + staged_row_count(call->params, rows), step = x->strides[AXIS_COLUMN];
  const vb zero = (vb){0} + unsigned_x_zero(call), flip = (vb){0} + sign_flip(x);
  for (int64_t row = top; row < bottom; row++) {
    const RowSpan span = row_span(call, bands, image, row);
    to = stage_repeated(to, zero, span.before);
    for (int64_t pixel = 0; pixel < span.count; pixel++) {
      *to++ = *(const vb *)(span.from + pixel * step) ^ flip;
    }
    to = stage_repeated(to, zero, bands->staged_columns - span.before - span.count);
  }
}

/* Adds the products of a window with the pairs of taps from `first` to `end`. */
MSD_INLINE void add_tap_pairs(const NibbleFilters *filters, const vb *window, int first, int end,
                              vu sums[4]) {
  __m256i words[2][2] = {{{0}}};
  _Pragma("GCC unroll 5") for (int pair = first; pair < end; pair++) {
    const __m256i a = (__m256i)window[filters->taps[2 * pair]];
    const __m256i b = (__m256i)window[filters->taps[2 * pair + 1]];
    const __m256i halves[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
    UNROLLED for (int i = 0; i < 4; i++) {
      const int half = i / 2, part = i % 2;
      words[half][part] =
          _mm256_add_epi16(words[half][part],
                           _mm256_maddubs_epi16(halves[half], filters->weights[pair][half][part]));
      __asm__("" : "+x"(words[half][part])); /* or GCC regroups the additions, and they spill */
    }
  }
  const __m256i sixteen_and_one = _mm256_set1_epi32(0x00010010);
  UNROLLED for (int half = 0; half < 2; half++) {
    const __m256i high = words[half][0], low = words[half][1];
    sums[2 * half] += (vu)_mm256_madd_epi16(_mm256_unpacklo_epi16(high, low), sixteen_and_one);
    sums[2 * half + 1] += (vu)_mm256_madd_epi16(_mm256_unpackhi_epi16(high, low), sixteen_and_one);
  }
}

MSD_INLINE void convolve_nibbles_as(int pairs, const MsdCall *call, const Bands *bands,
                                    const NibbleFilters *restrict filters, const vb *staged,
                                    int64_t rows, uint8_t *restrict to) {
  const MsdTensor *y = &call->outputs[0];
  const int64_t columns = y->shape[AXIS_COLUMN], pixel_bytes = y->strides[AXIS_COLUMN];
  const int64_t step = call->params[INTEGER_COLUMN_STRIDE];
  const int64_t row_step = call->params[INTEGER_ROW_STRIDE] * bands->staged_columns;
  const Quantizer bounds = filters->bounds;
  for (int64_t row = 0; row < rows; row++, staged += row_step) {
    for (int64_t column = 0; column < columns; column++, to += pixel_bytes) {
      vu sums[4];
      UNROLLED for (int v = 0; v < 4; v++) sums[v] = (vu)filters->offsets[v];
      for (int first = 0; first < pairs; first += PAIRS_IN_A_WORD) {
        const int end = (int)min_i64(pairs, first + PAIRS_IN_A_WORD);
        add_tap_pairs(filters, staged + column * step, first, end, sums);
      }
      vf steps[4];
      UNROLLED for (int v = 0; v < 4; v++) steps[v] = to_floats((vi)sums[v]) * filters->scales[v];
      *(vb *)to = quantize_interleaved(&bounds, steps);
    }
  }
}

/* Convolves a band's channels from the first on, and gives the first that it leaves. */
static inline int64_t convolve_in_nibbles(const MsdCall *call, const Bands *bands,
                                          const uint8_t *image, int64_t first_row, int64_t rows,
                                          void *staged, uint8_t *to) {
  if (!suits_nibbles(call)) return 0;
  const int64_t channels = call->outputs[0].shape[AXIS_CHANNEL];
  for (int64_t next = 0; next < channels; next += NIBBLE_CHANNELS) {
    const int64_t channel = min_i64(next, channels - NIBBLE_CHANNELS);
    NibbleFilters filters;
    if (!split_filters(call, bands, channel, &filters)) return next;
    stage_channel_bytes(call, bands, image + channel, first_row, rows, staged);
    if (filters.pairs == 5) { /* 3x3 */
      convolve_nibbles_as(5, call, bands, &filters, staged, rows, to + channel);
    } else {
      convolve_nibbles_as(filters.pairs, call, bands, &filters, staged, rows, to + channel);
    }
  }
  return channels;
}

#endif
#endif
