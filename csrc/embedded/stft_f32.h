/* The spectra of a signal's frames, as [signal, frame, bin, part]. `window` may be NULL, and
 * `roots[k]` is exp(-2 pi i k / length). The odd factor of the length is summed directly, and its
 * factors 2 are taken by butterflies. */
#include <stdint.h>
#include <string.h>

typedef struct Spectrogram {
  int32_t signals, frames, length, bins;
  int32_t parts;                   /* of a sample: 1, or 2 for a complex one */
  int32_t signal_step, frame_step; /* in floats */
} Spectrogram;

static inline void add_complex_product(float *sum, const float *a, const float *b) {
  sum[0] += a[0] * b[0] - a[1] * b[1];
  sum[1] += a[0] * b[1] + a[1] * b[0];
}

/* `index` with its bits reversed, among `count` indices, which is a power of 2. */
static inline int32_t reversed_index(int32_t index, int32_t count) {
  int32_t reversed = 0;
  for (; count > 1; count /= 2, index /= 2) reversed = 2 * reversed + index % 2;
  return reversed;
}

/* Transforms each of `combs` interleaved sets of samples, in the order that butterflies need. */
static void transform_combs(const Spectrogram *layer, const float *frame, const float *window,
                            const float *roots, int32_t combs, float *spectrum) {
  const int32_t teeth = layer->length / combs;
  memset(spectrum, 0, 2 * (size_t)layer->length * sizeof *spectrum);
  for (int32_t at = 0; at < layer->length; at++) {
    const float gain = window ? window[at] : 1, *parts = frame + at * layer->parts;
    const float sample[2] = {gain * parts[0], layer->parts == 2 ? gain * parts[1] : 0};
    float *sums = spectrum + 2 * teeth * reversed_index(at % combs, combs);
    for (int32_t bin = 0, turn = 0; bin < teeth; bin++, turn = (turn + at / combs) % teeth) {
      add_complex_product(sums + 2 * bin, sample, roots + 2 * turn * combs);
    }
  }
}

/* Joins neighbouring transforms of `half` bins each. */
static void join_halves(int32_t length, int32_t half, const float *roots, float *spectrum) {
  for (int32_t first = 0; first < length; first += 2 * half) {
    for (int32_t bin = 0; bin < half; bin++) {
      float *even = spectrum + 2 * (first + bin), *odd = even + 2 * half, turned[2] = {0, 0};
      add_complex_product(turned, odd, roots + bin * (length / half));
      for (int part = 0; part < 2; part++) {
        odd[part] = even[part] - turned[part];
        even[part] += turned[part];
      }
    }
  }
}

static void stft_f32(const Spectrogram *layer, const float *x, const float *window,
                     const float *roots, float *y, float *spectrum) {
  int32_t combs = 1;
  while (layer->length / combs % 2 == 0) combs *= 2;
  for (int32_t signal = 0; signal < layer->signals; signal++, x += layer->signal_step) {
    for (int32_t frame = 0; frame < layer->frames; frame++, y += 2 * layer->bins) {
      transform_combs(layer, x + frame * layer->frame_step, window, roots, combs, spectrum);
      for (int32_t half = layer->length / combs; half < layer->length; half *= 2) {
        join_halves(layer->length, half, roots, spectrum);
      }
      memcpy(y, spectrum, 2 * (size_t)layer->bins * sizeof *y);
    }
  }
}
