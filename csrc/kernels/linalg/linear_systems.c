/* Solutions, Cholesky factors and determinants for batches of small float64 matrices.
 * Every tensor is dense, and has one batch axis. */
#include "kernels/linalg/factorizations.h"

enum { SOLVE_MATRICES, SOLVE_RIGHT_SIDES };
enum { LOG_DET_SIGNS, LOG_DET_LOGARITHMS };

typedef struct Factors {
  double *lu, *scales;
  int64_t *pivots;
} Factors;

static int64_t factors_workspace(void *state, const MsdCall *call) {
  const int64_t n = call->inputs[0].shape[1];
  return (n * n + 2 * n) * (int64_t)sizeof(double);
}

/* The workspace, with a copy of matrix number `index` in it. */
MSD_INLINE Factors staged(const MsdCall *call, int64_t index, int64_t n) {
  double *lu = call->workspace;
  const double *matrix = (const double *)call->inputs[0].data + index * n * n;
  for (int64_t i = 0; i < n * n; i++) lu[i] = matrix[i];
  return (Factors){lu, lu + n * n, (int64_t *)(lu + n * n + n)};
}

MSD_INLINE int solve_each(MsdCall *call, int64_t n, int64_t columns) {
  const double *b = call->inputs[SOLVE_RIGHT_SIDES].data;
  double *x = call->outputs[0].data;
  for (int64_t index = 0; index < call->outputs[0].shape[0]; index++) {
    const Factors factors = staged(call, index, n);
    if (!lu_factor(factors.lu, n, factors.pivots, factors.scales)) {
      return fail(call, "a matrix is singular to working precision");
    }
    for (int64_t i = 0; i < n * columns; i++) x[i] = b[i];
    lu_solve(factors.lu, n, factors.pivots, x, columns);
    b += n * columns;
    x += n * columns;
  }
  return MSD_OK;
}

static int solve_f64(void *state, MsdCall *call) {
  const int64_t n = call->outputs[0].shape[1], columns = call->outputs[0].shape[2];
  /* The plane and space compile loops of their own. */
  if (n == 2) return columns == 1 ? solve_each(call, 2, 1) : solve_each(call, 2, columns);
  if (n == 3) return columns == 1 ? solve_each(call, 3, 1) : solve_each(call, 3, columns);
  return columns == 1 ? solve_each(call, n, 1) : solve_each(call, n, columns);
}

static int cholesky_f64(void *state, MsdCall *call) {
  const int64_t n = call->inputs[0].shape[1], count = element_count(&call->inputs[0]);
  const double *matrices = call->inputs[0].data;
  double *factors = call->outputs[0].data;
  for (int64_t i = 0; i < count; i++) factors[i] = matrices[i];
  for (int64_t start = 0; start < count; start += n * n) {
    if (!cholesky_factor(factors + start, n, call->workspace)) {
      return fail(call, "a matrix is not positive definite to working precision");
    }
  }
  return MSD_OK;
}

static int log_det_f64(void *state, MsdCall *call) {
  const int64_t n = call->inputs[0].shape[1];
  double *signs = call->outputs[LOG_DET_SIGNS].data;
  double *logarithms = call->outputs[LOG_DET_LOGARITHMS].data;
  for (int64_t index = 0; index < call->inputs[0].shape[0]; index++) {
    const Factors factors = staged(call, index, n);
    lu_factor(factors.lu, n, factors.pivots, factors.scales);
    double sign = 1, logarithm = 0;
    for (int64_t k = 0; k < n && sign != 0; k++) {
      const double pivot = factors.lu[k * n + k];
      if ((pivot < 0) != (factors.pivots[k] != k)) sign = -sign;
      if (pivot == 0) sign = 0;
      logarithm += log(fabs(pivot));
    }
    signs[index] = sign;
    logarithms[index] = sign == 0 ? -INFINITY : logarithm;
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(solve_f64, factors_workspace), MSD_KERNEL(cholesky_f64, factors_workspace),
            MSD_KERNEL(log_det_f64, factors_workspace))
