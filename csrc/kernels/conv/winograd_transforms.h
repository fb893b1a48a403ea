/* The one-dimensional transforms of Winograd's minimal filtering, on vectors of channels.
 *
 * A transform of n points evaluates at 0, at (n - 2) / 2 pairs +r and -r, and at infinity, in that
 * order. ms_dispatch/operators/conv/_winograd.py transforms the filters with the same roots.
 * `points` and `outputs` are compile-time constants, so every coefficient folds to a literal. */
#ifndef MSD_KERNELS_WINOGRAD_TRANSFORMS_H
#define MSD_KERNELS_WINOGRAD_TRANSFORMS_H

#include "kernels/linalg/gemm_tile.h"

#define MAX_POINTS 8
#define MAX_PAIRS 3

/* Roots on both sides of 1 keep the rounding error low. All are exact in binary. */
MSD_INLINE float root_of(int points, int pair) {
  const float roots[MAX_PAIRS][MAX_PAIRS] = {{1.0f}, {0.625f, 1.5f}, {0.5f, 1.0f, 2.0f}};
  return roots[points / 2 - 2][pair];
}

/* The sum of terms[2i] times the coefficient of t^i in the product of (t - r^2) over the pairs
 * other than `skipped`. */
MSD_INLINE vf combine_terms(const vf *terms, int points, int skipped) {
  float coefficients[MAX_PAIRS + 1] = {1.0f, 0.0f, 0.0f, 0.0f};
  int degree = 0;
  UNROLLED for (int pair = 0; pair < points / 2 - 1; pair++) {
    if (pair == skipped) continue;
    const float square = root_of(points, pair) * root_of(points, pair);
    UNROLLED for (int i = MAX_PAIRS; i >= 0; i--) {
      coefficients[i] = (i ? coefficients[i - 1] : 0.0f) - square * coefficients[i];
    }
    degree++;
  }
  vf sum = terms[2 * degree];
  UNROLLED for (int i = 0; i < MAX_PAIRS; i++) {
    if (i < degree) sum = vf_fma(terms[2 * i], vf_splat(coefficients[i]), sum);
  }
  return sum;
}

/* Takes `points` inputs to as many points. */
MSD_INLINE void transform_inputs(const vf *inputs, vf *values, int points) {
  if (points == 1) {
    values[0] = inputs[0];
    return;
  }
  values[0] = combine_terms(inputs, points, -1);
  values[points - 1] = combine_terms(inputs + 1, points, -1);
  UNROLLED for (int pair = 0; pair < points / 2 - 1; pair++) {
    const vf even = combine_terms(inputs + 2, points, pair);
    const vf odd = combine_terms(inputs + 1, points, pair);
    values[1 + 2 * pair] = vf_fma(odd, vf_splat(root_of(points, pair)), even);
    values[2 + 2 * pair] = vf_fma(odd, vf_splat(-root_of(points, pair)), even);
  }
}

/* Takes the products at `points` points to `outputs` outputs. */
MSD_INLINE void transform_products(const vf *products, vf *results, int points, int outputs) {
  results[0] = products[0];
  if (points == 1) return;
  results[outputs - 1] = products[points - 1];
  UNROLLED for (int pair = 0; pair < points / 2 - 1; pair++) {
    const vf plus = products[1 + 2 * pair], minus = products[2 + 2 * pair];
    const vf sum = plus + minus, difference = plus - minus;
    float power = 1.0f;
    UNROLLED for (int i = 0; i < outputs; i++, power *= root_of(points, pair)) {
      const vf term = i % 2 ? difference : sum;
      const bool is_first_term = pair == 0 && i > 0 && i < outputs - 1;
      results[i] = is_first_term ? term * power : vf_fma(term, vf_splat(power), results[i]);
    }
  }
}

#endif
