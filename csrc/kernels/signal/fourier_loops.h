/* Discrete Fourier transforms by Stockham's mixed-radix method, one signal in each lane.
 * No multiplication is fused with an addition, so every ISA level gives the same bits.
 * A source includes this once, with `Element`, its `Vector`, and VECTOR(x) for its functions. */
#include "kernels/common/common.h"
#include "kernels/common/lines.h"

/* The signals are (outer, inner, samples, 1 or 2) with any strides, and so are the results.
 * The roots are the N pairs (cos, -sin) of the N-th parts of a turn. The window is optional. */
enum { FOURIER_SIGNALS, FOURIER_ROOTS, FOURIER_WINDOW };
/* A half spectrum stands for a whole one whose other half is its conjugate. */
enum { FOURIER_IS_INVERSE, FOURIER_IS_HALF_SPECTRUM };

#define WIDTH ((int)(sizeof(Vector) / sizeof(Element)))

typedef struct Complex {
  Vector real, imaginary;
} Complex;

MSD_INLINE Complex complex_sum(Complex a, Complex b) {
  return (Complex){a.real + b.real, a.imaginary + b.imaginary};
}

MSD_INLINE Complex complex_difference(Complex a, Complex b) {
  return (Complex){a.real - b.real, a.imaginary - b.imaginary};
}

MSD_INLINE Complex turned(Complex a, const Element *roots, int64_t which) {
  const Vector cosine = VECTOR(splat)(roots[2 * which]), sine = VECTOR(splat)(roots[2 * which + 1]);
  return (Complex){a.real * cosine - a.imaginary * sine, a.real * sine + a.imaginary * cosine};
}

/* Reads `radix` values `gap` apart, and writes their transform `step` apart, the r-th of them
 * turned by the root number `r * turn`. Root number `part` is a `radix`-th of a turn. */
typedef struct Butterfly {
  const Element *roots;
  int64_t radix, gap, step, turn, part;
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
      const Element cosine = b.roots[2 * power * b.part], sine = b.roots[2 * power * b.part + 1];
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

/* Transforms `x`, going back and forth between it and `y`. Gives the one with the result.
 * It takes one in every `spacing` of the roots. */
static Complex *transform(Complex *x, Complex *y, int64_t length, const Element *roots,
                          int64_t spacing) {
  for (int64_t step = 1, groups = length; groups > 1;) {
    const int64_t radix = next_radix(groups), gap = length / radix;
    groups /= radix;
    for (int64_t group = 0; group < groups; group++) {
      const Butterfly butterfly = {roots, radix, gap, step, group * step * spacing, gap * spacing};
      Complex *from = x + group * step, *to = y + group * radix * step;
      if (radix == 4) {
        for (int64_t k = 0; k < step; k++) butterfly_of_four(butterfly, from + k, to + k);
      } else if (radix == 2) {
        for (int64_t k = 0; k < step; k++) butterfly_of_two(butterfly, from + k, to + k);
      } else {
        for (int64_t k = 0; k < step; k++) butterfly_of_odd(butterfly, from + k, to + k);
      }
    }
    Complex *const result = y;
    y = x, x = result, step *= radix;
  }
  return x;
}

/* Takes the transform of `half` numbers, whose two parts were the even and the odd samples of a
 * real signal, and makes it the first `half + 1` bins of that signal's transform. */
static void untangle_real_spectrum(Complex *z, int64_t half, const Element *roots) {
  const Complex first = z[0];
  z[0] = (Complex){first.real + first.imaginary, (Vector){0}};
  z[half] = (Complex){first.real - first.imaginary, (Vector){0}};
  for (int64_t k = 1; 2 * k <= half; k++) {
    const Complex front = {z[k].real * 0.5f, z[k].imaginary * 0.5f};
    const Complex back = {z[half - k].real * 0.5f, z[half - k].imaginary * -0.5f};
    const Complex even = complex_sum(front, back), difference = complex_difference(front, back);
    const Complex odd = turned((Complex){difference.imaginary, -difference.real}, roots, k);
    z[half - k] = (Complex){even.real - odd.real, odd.imaginary - even.imaginary};
    z[k] = complex_sum(even, odd);
  }
}

/* Where the signals of a vector's first `count` lanes start. The other lanes repeat the last. */
typedef struct Signals {
  Element *starts[WIDTH];
  int count;
} Signals;

static Signals signals_from(const MsdTensor *tensor, int64_t first) {
  Signals signals = {.count = (int)min_i64(WIDTH, tensor->shape[0] * tensor->shape[1] - first)};
  int64_t outer = first / tensor->shape[1], inner = first % tensor->shape[1];
  for (int lane = 0; lane < WIDTH; lane++) {
    signals.starts[lane] =
        (Element *)tensor->data + outer * tensor->strides[0] + inner * tensor->strides[1];
    if (lane + 1 < signals.count && ++inner == tensor->shape[1]) outer++, inner = 0;
  }
  return signals;
}

/* The same `length` elements of each signal, which lie `step` apart from `offset` on. In the
 * scratch they are as many vectors, `gap` apart. */
typedef struct Run {
  int64_t offset, step, length, gap;
} Run;

static void load_run(const Signals *signals, Run run, Vector *to) {
  int64_t i = 0;
  for (; run.step == 1 && i + WIDTH <= run.length; i += WIDTH) {
    Vector square[WIDTH];
    for (int lane = 0; lane < WIDTH; lane++) {
      square[lane] = VECTOR(load)(signals->starts[lane] + run.offset + i);
    }
    VECTOR(transpose)(square);
    for (int row = 0; row < WIDTH; row++) to[(i + row) * run.gap] = square[row];
  }
  for (; i < run.length; i++) {
    to[i * run.gap] = (Vector){0};
    for (int lane = 0; lane < signals->count; lane++) {
      to[i * run.gap][lane] = signals->starts[lane][run.offset + i * run.step];
    }
  }
}

static void store_run(const Signals *signals, Run run, const Vector *from) {
  int64_t i = 0;
  for (; run.step == 1 && i + WIDTH <= run.length; i += WIDTH) {
    Vector square[WIDTH];
    for (int row = 0; row < WIDTH; row++) square[row] = from[(i + row) * run.gap];
    VECTOR(transpose)(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < WIDTH; lane++) {
      if (lane < signals->count)
        VECTOR(store)(signals->starts[lane] + run.offset + i, square[lane]);
    }
  }
  for (; i < run.length; i++) {
    for (int lane = 0; lane < signals->count; lane++) {
      signals->starts[lane][run.offset + i * run.step] = from[i * run.gap][lane];
    }
  }
}

/* The runs that hold the first `count` numbers of a signal, as Complex. Gives how many. */
static int runs_of(const MsdTensor *tensor, int64_t count, Run runs[2]) {
  if (tensor->shape[3] == 2 && tensor->strides[2] == 2 && tensor->strides[3] == 1) {
    runs[0] = (Run){.step = 1, .length = 2 * count, .gap = 1};
    return 1;
  }
  runs[0] = (Run){.step = tensor->strides[2], .length = count, .gap = 2};
  runs[1] = runs[0];
  runs[1].offset = tensor->strides[3];
  return (int)tensor->shape[3];
}

/* The first half of the spectra of real signals of even length, by a transform half as long. */
static const Complex *transform_real_signals(const MsdCall *call, const Signals *signals,
                                             Complex *scratch) {
  const MsdTensor *x = &call->inputs[FOURIER_SIGNALS], *roots = &call->inputs[FOURIER_ROOTS];
  const MsdTensor *window = optional_input(call, FOURIER_WINDOW);
  const int64_t length = roots->shape[0], half = length / 2, count = min_i64(x->shape[2], length);
  Vector *samples = (Vector *)scratch;
  load_run(signals, (Run){.step = x->strides[2], .length = count, .gap = 1}, samples);
  for (int64_t i = count; i < length; i++) samples[i] = (Vector){0};
  if (window) {
    const Element *weights = window->data;
    for (int64_t i = 0; i < count; i++) samples[i] *= weights[i];
  }
  Complex *spectra = transform(scratch, scratch + half, half, roots->data, 2);
  untangle_real_spectrum(spectra, half, roots->data);
  return spectra;
}

/* The inverse transform is the conjugate of the transform of the conjugate. */
static const Complex *transform_signals(const MsdCall *call, const Signals *signals,
                                        Complex *scratch) {
  const MsdTensor *x = &call->inputs[FOURIER_SIGNALS], *roots = &call->inputs[FOURIER_ROOTS];
  const MsdTensor *window = optional_input(call, FOURIER_WINDOW);
  const int64_t length = roots->shape[0];
  const int is_half = call->params[FOURIER_IS_HALF_SPECTRUM] != 0;
  const int is_inverse = call->params[FOURIER_IS_INVERSE] != 0;
  const int64_t count = min_i64(x->shape[2], is_half ? length / 2 + 1 : length);
  memset(scratch, 0, (size_t)length * sizeof *scratch);
  Run runs[2];
  const int run_count = runs_of(x, count, runs);
  for (int part = 0; part < run_count; part++)
    load_run(signals, runs[part], (Vector *)scratch + part);
  for (int64_t i = 0; i < count; i++) {
    const Element weight = window ? ((const Element *)window->data)[i] : 1;
    scratch[i].real *= weight;
    scratch[i].imaginary *= is_inverse ? -weight : weight;
  }
  for (int64_t i = 1; is_half && 2 * i < length; i++) {
    scratch[length - i] = (Complex){scratch[i].real, -scratch[i].imaginary};
  }
  Complex *spectra = transform(scratch, scratch + length, length, roots->data, 1);
  /* The highest frequency of a real signal is real, whatever rounding made of it. */
  if (x->shape[3] == 1 && length % 2 == 0) spectra[length / 2].imaginary = (Vector){0};
  const Element scale = 1.0f / (Element)length;
  for (int64_t i = 0; is_inverse && i < length; i++) {
    spectra[i] = (Complex){spectra[i].real * scale, spectra[i].imaginary * -scale};
  }
  return spectra;
}

static void fourier_batches(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor *x = &call->inputs[FOURIER_SIGNALS], *y = &call->outputs[0];
  const int64_t length = call->inputs[FOURIER_ROOTS].shape[0], bins = y->shape[2];
  const int is_real = x->shape[3] == 1 && !call->params[FOURIER_IS_INVERSE] && length % 2 == 0 &&
                      bins == length / 2 + 1;
  Complex *scratch = (Complex *)call->workspace + 2 * length * thread;
  Run runs[2];
  const int run_count = runs_of(y, bins, runs);
  for (int64_t first = begin * WIDTH; first < end * WIDTH; first += WIDTH) {
    const Signals signals = signals_from(x, first), results = signals_from(y, first);
    const Complex *spectra = is_real ? transform_real_signals(call, &signals, scratch)
                                     : transform_signals(call, &signals, scratch);
    for (int part = 0; part < run_count; part++) {
      store_run(&results, runs[part], (const Vector *)spectra + part);
    }
  }
}

static int64_t fourier_workspace(void *state, const MsdCall *call) {
  return call->threads->count * 2 * call->inputs[FOURIER_ROOTS].shape[0] * (int64_t)sizeof(Complex);
}

MSD_INLINE int fourier(MsdCall *call) {
  const int64_t signals = call->outputs[0].shape[0] * call->outputs[0].shape[1];
  const int64_t work = signals * call->inputs[FOURIER_ROOTS].shape[0] * 30 * PASS_WORK;
  for_each_range(call, ceil_div(signals, WIDTH), work, fourier_batches);
  return MSD_OK;
}
