/* LU and Cholesky factors of small, dense, row-major matrices of doubles. */
#ifndef MSD_KERNELS_FACTORIZATIONS_H
#define MSD_KERNELS_FACTORIZATIONS_H

#include <math.h>
#include <stdbool.h>

#include "kernels/common/common.h"

/* A pivot that is this small a part of the numbers behind it may be rounding error alone. */
#define LOST_PIVOT 0x1p-44

MSD_INLINE void subtract_multiple(double *restrict row, double factor, const double *restrict other,
                                  int64_t count) {
  for (int64_t i = 0; i < count; i++) row[i] -= factor * other[i];
}

MSD_INLINE void swap_doubles(double *restrict a, double *restrict b, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const double kept = a[i];
    a[i] = b[i];
    b[i] = kept;
  }
}

MSD_INLINE double largest_magnitude(const double *x, int64_t count) {
  double largest = 0;
  for (int64_t i = 0; i < count; i++) largest = fabs(x[i]) > largest ? fabs(x[i]) : largest;
  return largest;
}

/* Overwrites `a` with its factors, by partial pivoting: step k exchanges the rows k and
 * `pivots[k]`. `scales` is scratch for `n` doubles. Gives false if a pivot is lost or not finite.
 */
MSD_INLINE bool lu_factor(double *a, int64_t n, int64_t *pivots, double *scales) {
  bool is_regular = true;
  for (int64_t row = 0; row < n; row++) scales[row] = largest_magnitude(a + row * n, n);
  for (int64_t k = 0; k < n; k++) {
    int64_t best = k;
    for (int64_t row = k + 1; row < n; row++) {
      if (fabs(a[row * n + k]) > fabs(a[best * n + k])) best = row;
    }
    pivots[k] = best;
    if (best != k) {
      swap_doubles(a + k * n, a + best * n, n);
      swap_doubles(scales + k, scales + best, 1);
    }
    const double pivot = a[k * n + k];
    is_regular &= fabs(pivot) > LOST_PIVOT * scales[k];
    for (int64_t row = k + 1; row < n && pivot != 0; row++) {
      const double factor = a[row * n + k] /= pivot, inherited = fabs(factor) * scales[k];
      subtract_multiple(a + row * n + k + 1, factor, a + k * n + k + 1, n - k - 1);
      scales[row] = inherited > scales[row] ? inherited : scales[row];
    }
  }
  return is_regular;
}

/* Overwrites the `n` rows of `b` with the solution. */
MSD_INLINE void lu_solve(const double *lu, int64_t n, const int64_t *pivots, double *restrict b,
                         int64_t columns) {
  for (int64_t k = 0; k < n; k++) {
    if (pivots[k] != k) swap_doubles(b + k * columns, b + pivots[k] * columns, columns);
  }
  for (int64_t k = 0; k < n; k++) {
    for (int64_t row = k + 1; row < n; row++) {
      subtract_multiple(b + row * columns, lu[row * n + k], b + k * columns, columns);
    }
  }
  for (int64_t k = n - 1; k >= 0; k--) {
    for (int64_t i = 0; i < columns; i++) b[k * columns + i] /= lu[k * n + k];
    for (int64_t row = 0; row < k; row++) {
      subtract_multiple(b + row * columns, lu[row * n + k], b + k * columns, columns);
    }
  }
}

/* Overwrites `a`, of which only the lower triangle is read, with its lower factor. Gives false
 * unless it is clearly positive definite. `column` is scratch for `n` doubles. */
MSD_INLINE bool cholesky_factor(double *a, int64_t n, double *restrict column) {
  for (int64_t k = 0; k < n; k++) {
    const double pivot = a[k * n + k];
    double original = pivot;
    for (int64_t i = 0; i < k; i++) original += a[k * n + i] * a[k * n + i];
    if (!(pivot > LOST_PIVOT * fabs(original))) return false;
    const double root = a[k * n + k] = sqrt(pivot);
    for (int64_t row = k + 1; row < n; row++) {
      column[row] = a[row * n + k] /= root;
      a[k * n + row] = 0;
    }
    for (int64_t row = k + 1; row < n; row++) {
      subtract_multiple(a + row * n + k + 1, column[row], column + k + 1, row - k);
    }
  }
  return true;
}

#endif
