/* Plain C functions for from_pointer. */
#include <stdint.h>

void axpy(const double *x, const double *y, double *out, int64_t n) {
  for (int64_t i = 0; i < n; i++) out[i] = 2 * x[i] + y[i];
}

void affine(const double *x, double *out, int64_t n, double gain, int64_t shift) {
  for (int64_t i = 0; i < n; i++) out[i] = gain * x[i] + shift;
}

void narrow_affine(const double *x, double *out, int64_t n, float gain, int32_t shift) {
  affine(x, out, n, gain, shift);
}

void row_ends(const double *x, double *first, double *last, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row++) {
    first[row] = x[row * columns];
    last[row] = x[row * columns + columns - 1];
  }
}

void maybe_add(const double *x, const double *y, double *out, int64_t n) {
  for (int64_t i = 0; i < n; i++) out[i] = x[i] + (y ? y[i] : 0);
}

/* More of each kind than any calling convention has registers for. */
void echo(int64_t i0, double d0, int64_t i1, double d1, int64_t i2, double d2, int64_t i3,
          double d3, int64_t i4, double d4, int64_t i5, double d5, int64_t i6, double d6,
          int64_t i7, double d7, int64_t i8, double d8, int64_t i9, double d9, const double *x,
          double *out) {
  const double all[] = {i0, d0, i1, d1, i2, d2, i3, d3, i4, d4,
                        i5, d5, i6, d6, i7, d7, i8, d8, i9, d9};
  for (int i = 0; i < 20; i++) out[i] = all[i] + x[i];
}
