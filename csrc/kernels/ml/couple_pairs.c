/* Class probabilities from those of each pair of classes, as libsvm iterates towards them. */
#include "kernels/common/common.h"

enum { COUPLING_ROUNDS = 100 };
#define LEAST_PROBABILITY 1e-7f
#define COUPLING_TOLERANCE 0.005

/* The matrix Q, of which the probabilities p minimise p'Qp. */
static void coupling_matrix(const float *pairwise, int64_t classes, double *q) {
  memset(q, 0, (size_t)(classes * classes) * sizeof(double));
  for (int64_t first = 0; first < classes; first++) {
    for (int64_t second = first + 1; second < classes; second++) {
      float chance = *pairwise++;
      if (chance < LEAST_PROBABILITY) chance = LEAST_PROBABILITY;
      if (chance > 1 - LEAST_PROBABILITY) chance = 1 - LEAST_PROBABILITY;
      const double wins = chance, loses = 1 - wins;
      q[first * classes + second] = q[second * classes + first] = -wins * loses;
      q[first * classes + first] += loses * loses;
      q[second * classes + second] += wins * wins;
    }
  }
}

/* Sets `gradient` to Qp, and returns p'Qp. */
static double coupling_gradient(const double *q, const double *p, int64_t classes,
                                double *gradient) {
  double objective = 0;
  for (int64_t i = 0; i < classes; i++) {
    gradient[i] = 0;
    for (int64_t j = 0; j < classes; j++) gradient[i] += q[i * classes + j] * p[j];
    objective += p[i] * gradient[i];
  }
  return objective;
}

static void couple_row(const double *q, int64_t classes, double *p, double *gradient) {
  for (int64_t i = 0; i < classes; i++) p[i] = 1.0 / (double)classes;
  for (int round = 0; round < COUPLING_ROUNDS; round++) {
    double objective = coupling_gradient(q, p, classes, gradient);
    int is_settled = 1;
    for (int64_t i = 0; i < classes; i++) {
      is_settled &= __builtin_fabs(objective - gradient[i]) < COUPLING_TOLERANCE / (double)classes;
    }
    if (is_settled) return;
    for (int64_t i = 0; i < classes; i++) {
      const double *row = q + i * classes;
      const double step = (objective - gradient[i]) / row[i], scale = 1 / (1 + step);
      p[i] += step;
      objective = (objective + step * (step * row[i] + 2 * gradient[i])) * scale * scale;
      for (int64_t j = 0; j < classes; j++) {
        gradient[j] = (gradient[j] + step * row[j]) * scale;
        p[j] *= scale;
      }
    }
  }
}

static int64_t couple_pairs_workspace(void *state, const MsdCall *call) {
  const int64_t classes = call->outputs[0].shape[1];
  return classes * (classes + 2) * (int64_t)sizeof(double);
}

/* Dense (rows, pairs) in, dense (rows, classes) out. */
static int couple_pairs_f32(void *state, MsdCall *call) {
  const int64_t classes = call->outputs[0].shape[1], pairs = call->inputs[0].shape[1];
  const float *pairwise = call->inputs[0].data;
  float *y = call->outputs[0].data;
  double *q = call->workspace, *p = q + classes * classes, *gradient = p + classes;
  for (int64_t row = 0; row < call->outputs[0].shape[0]; row++) {
    coupling_matrix(pairwise + row * pairs, classes, q);
    couple_row(q, classes, p, gradient);
    for (int64_t i = 0; i < classes; i++) y[row * classes + i] = (float)p[i];
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(couple_pairs_f32, couple_pairs_workspace))
