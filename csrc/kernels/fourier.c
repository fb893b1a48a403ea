/* Discrete Fourier transforms by Stockham's mixed-radix method, one signal in each lane.
 * No multiplication is fused with an addition, so every ISA level gives the same bits. */
#include "kernels/common.h"
#include "kernels/lines.h"
#include "simd/vector.h"

/* The signals are (outer, inner, samples, 1 or 2) with any strides, and so are the results.
 * The roots are the N pairs (cos, -sin) of the N-th parts of a turn. The window is optional. */
enum { FOURIER_SIGNALS, FOURIER_ROOTS, FOURIER_WINDOW };
/* A half spectrum stands for a whole one whose other half is its conjugate. */
enum { FOURIER_IS_INVERSE, FOURIER_IS_HALF_SPECTRUM };

typedef struct Complex {
  vf real, imaginary;
} Complex;

MSD_INLINE Complex complex_sum(Complex a, Complex b) {
  return (Complex){a.real + b.real, a.imaginary + b.imaginary};
}

MSD_INLINE Complex complex_difference(Complex a, Complex b) {
  return (Complex){a.real - b.real, a.imaginary - b.imaginary};
}

MSD_INLINE Complex turned(Complex a, const float *roots, int64_t which) {
  const vf cosine = vf_splat(roots[2 * which]), sine = vf_splat(roots[2 * which + 1]);
  return (Complex){a.real * cosine - a.imaginary * sine, a.real * sine + a.imaginary * cosine};
}

/* Reads `radix` values `gap` apart, and writes their transform `step` apart, the r-th of them
 * turned by the root number `r * turn`. */
typedef struct Butterfly {
  const float *roots;
  int64_t radix, gap, step, turn;
} Butterfly;

MSD_INLINE void butterfly_of_four(Butterfly b, const Complex *x, Complex *y) {
  const Complex even_sum = complex_sum(x[0], x[2 * b.gap]);
  const Complex even_difference = complex_difference(x[0], x[2 * b.gap]);
  const Complex odd_sum = complex_sum(x[b.gap], x[3 * b.gap]);
  const Complex odd_difference = complex_difference(x[b.gap], x[3 * b.gap]);
  const Complex quarter = {odd_difference.imaginary, -odd_difference.real};
  y[0] = complex_sum(even_sum, odd_sum);
  y[b.step] = turned(complex_sum(even_difference, quarter), b.roots, b.turn);
  y[2 * b.step] = turned(complex_difference(even_sum, odd_sum), b.roots, 2 * b.turn);
  y[3 * b.step] = turned(complex_difference(even_difference, quarter), b.roots, 3 * b.turn);
}

MSD_INLINE void butterfly_of_two(Butterfly b, const Complex *x, Complex *y) {
  y[0] = complex_sum(x[0], x[b.gap]);
  y[b.step] = turned(complex_difference(x[0], x[b.gap]), b.roots, b.turn);
}

/* Inputs j and radix - j meet conjugate roots, so their sum needs only a cosine and their
 * difference only a sine, and both serve two outputs. Overwrites the inputs with those. */
MSD_INLINE void butterfly_of_odd(Butterfly b, Complex *x, Complex *y) {
  Complex total = x[0];
  for (int64_t j = 1; 2 * j < b.radix; j++) {
    const Complex front = x[j * b.gap], back = x[(b.radix - j) * b.gap];
    x[j * b.gap] = complex_sum(front, back);
    x[(b.radix - j) * b.gap] = complex_difference(front, back);
    total = complex_sum(total, x[j * b.gap]);
  }
  y[0] = total;
  for (int64_t r = 1; 2 * r < b.radix; r++) {
    Complex even = x[0], odd = {0};
    for (int64_t j = 1, power = r; 2 * j < b.radix; j++) {
      const float cosine = b.roots[2 * power * b.gap], sine = b.roots[2 * power * b.gap + 1];
      const Complex sum = x[j * b.gap], difference = x[(b.radix - j) * b.gap];
      even = complex_sum(even, (Complex){sum.real * cosine, sum.imaginary * cosine});
      odd = complex_sum(odd, (Complex){-difference.imaginary * sine, difference.real * sine});
      power += power + r < b.radix ? r : r - b.radix;
    }
    const int64_t mirror = b.radix - r;
    y[r * b.step] = turned(complex_sum(even, odd), b.roots, r * b.turn);
    y[mirror * b.step] = turned(complex_difference(even, odd), b.roots, mirror * b.turn);
  }
}

static int64_t next_radix(int64_t length) {
  if (length % 4 == 0) return 4;
  int64_t factor = 2;
  while (length % factor) factor++;
  return factor;
}

/* Transforms `x`, going back and forth between it and `y`. Gives the one with the result. */
static Complex *transform(Complex *x, Complex *y, int64_t length, const float *roots) {
  for (int64_t step = 1; step < length;) {
    const int64_t radix = next_radix(length / step), groups = length / step / radix;
    for (int64_t group = 0; group < groups; group++) {
      const Butterfly butterfly = {roots, radix, length / radix, step, group * step};
      for (int64_t k = 0; k < step; k++) {
        Complex *from = x + group * step + k, *to = y + group * radix * step + k;
        if (radix == 4) {
          butterfly_of_four(butterfly, from, to);
        } else if (radix == 2) {
          butterfly_of_two(butterfly, from, to);
        } else {
          butterfly_of_odd(butterfly, from, to);
        }
      }
    }
    Complex *const result = y;
    y = x, x = result, step *= radix;
  }
  return x;
}

MSD_INLINE float *signal_at(const MsdTensor *tensor, int64_t signal) {
  return (float *)tensor->data + signal / tensor->shape[1] * tensor->strides[0] +
         signal % tensor->shape[1] * tensor->strides[1];
}

/* The inverse transform is the conjugate of the transform of the conjugate. */
static void load_signals(const MsdCall *call, int64_t first, int lanes, Complex *to) {
  const MsdTensor *x = &call->inputs[FOURIER_SIGNALS];
  const MsdTensor *window = optional_input(call, FOURIER_WINDOW);
  const int64_t length = call->inputs[FOURIER_ROOTS].shape[0], step = x->strides[2];
  const int is_half = call->params[FOURIER_IS_HALF_SPECTRUM] != 0;
  const int64_t samples = min_i64(x->shape[2], is_half ? length / 2 + 1 : length);
  const float sign = call->params[FOURIER_IS_INVERSE] ? -1.0f : 1.0f;
  memset(to, 0, (size_t)length * sizeof *to);
  for (int lane = 0; lane < lanes; lane++) {
    const float *from = signal_at(x, first + lane);
    for (int64_t i = 0; i < samples; i++) to[i].real[lane] = from[i * step];
    if (x->shape[3] == 1) continue;
    for (int64_t i = 0; i < samples; i++) to[i].imaginary[lane] = from[i * step + x->strides[3]];
  }
  for (int64_t i = 0; i < samples; i++) {
    const float weight = window ? ((const float *)window->data)[i] : 1;
    to[i] = (Complex){to[i].real * weight, to[i].imaginary * (weight * sign)};
  }
  for (int64_t i = 1; is_half && 2 * i < length; i++) {
    to[length - i] = (Complex){to[i].real, -to[i].imaginary};
  }
}

static void store_spectra(const MsdCall *call, int64_t first, int lanes, const Complex *from) {
  const MsdTensor *y = &call->outputs[0];
  const int is_inverse = call->params[FOURIER_IS_INVERSE] != 0;
  const float scale = is_inverse ? 1.0f / (float)call->inputs[FOURIER_ROOTS].shape[0] : 1.0f;
  const float imaginary_scale = is_inverse ? -scale : scale;
  const int64_t bins = y->shape[2], step = y->strides[2];
  for (int lane = 0; lane < lanes; lane++) {
    float *to = signal_at(y, first + lane);
    for (int64_t i = 0; i < bins; i++) to[i * step] = from[i].real[lane] * scale;
    if (y->shape[3] == 1) continue;
    to += y->strides[3];
    for (int64_t i = 0; i < bins; i++) to[i * step] = from[i].imaginary[lane] * imaginary_scale;
  }
}

static void fourier_batches(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const int64_t signals = call->outputs[0].shape[0] * call->outputs[0].shape[1];
  const int64_t length = call->inputs[FOURIER_ROOTS].shape[0];
  Complex *scratch = (Complex *)call->workspace + 2 * length * thread;
  for (int64_t first = begin * LANES; first < end * LANES; first += LANES) {
    const int lanes = (int)min_i64(LANES, signals - first);
    load_signals(call, first, lanes, scratch);
    const float *roots = call->inputs[FOURIER_ROOTS].data;
    Complex *spectra = transform(scratch, scratch + length, length, roots);
    /* The highest frequency of a real signal is real, whatever rounding made of it. */
    if (call->inputs[FOURIER_SIGNALS].shape[3] == 1 && length % 2 == 0) {
      spectra[length / 2].imaginary = vf_zero();
    }
    store_spectra(call, first, lanes, spectra);
  }
}

static int64_t fourier_workspace(void *state, const MsdCall *call) {
  return call->threads->count * 2 * call->inputs[FOURIER_ROOTS].shape[0] * (int64_t)sizeof(Complex);
}

static int fourier_f32(void *state, MsdCall *call) {
  const int64_t signals = call->outputs[0].shape[0] * call->outputs[0].shape[1];
  const int64_t work = signals * call->inputs[FOURIER_ROOTS].shape[0] * 30 * PASS_WORK;
  for_each_range(call, ceil_div(signals, LANES), work, fourier_batches);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(fourier_f32, fourier_workspace))
