/* GELU by table, for AVX-512, whose permutes look up 32 floats at the price of one addition. */
#ifndef MSD_SIMD_GELU_TABLE_H
#define MSD_SIMD_GELU_TABLE_H

#include "simd/vector.h"

#if defined(MSD_AVX512)
/* x / 2 + |x| * h(|x|), where h(a) = erf(a / sqrt(2)) / 2 to within 4e-8. Around each multiple of
 * a quarter, h is a quartic that was fitted by least squares at Chebyshev's nodes. */
VECTOR_INLINE vf vf_gelu_by_table(vf x) {
  static const float coefficients[5][32] __attribute__((aligned(64))) = {
      {0.0f,        0.09870633f, 0.19146246f, 0.27337265f, 0.34134474f, 0.39435023f, 0.4331928f,
       0.45994085f, 0.47724986f, 0.48777553f, 0.49379033f, 0.49702024f, 0.4986501f,  0.49942297f,
       0.49976736f, 0.49991158f, 0.49996832f, 0.4999893f,  0.4999966f,  0.499999f,   0.4999997f,
       0.4999999f,  0.49999997f, 0.5f,        0.5f,        0.5f,        0.5f,        0.5f,
       0.5f,        0.5f,        0.5f,        0.5f},
      {0.39894226f,    0.38666746f,    0.35206497f,    0.30113745f,    0.24197103f,
       0.18264954f,    0.12951805f,    0.08627765f,    0.05399114f,    0.031739686f,
       0.01752825f,    0.009093477f,   0.004431764f,   0.0020289822f,  0.00087263854f,
       0.00035256954f, 0.00013381631f, 4.7711907e-05f, 1.5980762e-05f, 5.0282947e-06f,
       1.4862641e-06f, 4.1268885e-07f, 1.0764662e-07f},
      {4.841939e-06f,   -0.04833325f,    -0.088015914f,    -0.11292612f,    -0.12098508f,
       -0.1141556f,     -0.097138286f,   -0.07549284f,     -0.05399115f,    -0.035707243f,
       -0.021910446f,   -0.012503665f,   -0.0066477577f,   -0.003297177f,   -0.00152717f,
       -0.0006610987f,  -0.0002676491f,  -0.000101395875f, -3.5960355e-05f, -1.1943714e-05f,
       -3.7162426e-06f, -1.0835159e-06f, -2.9609694e-07f},
      {-0.066684246f,  -0.060251746f,  -0.043918736f,  -0.0219607f,   -7.85208e-05f,
       0.017006675f,   0.026868386f,   0.029573688f,   0.026951509f,  0.021481285f,
       0.015350196f,   0.009967956f,   0.005930744f,   0.0032506967f, 0.0016475877f,
       0.0007743187f,  0.00033813424f, 0.00013742082f, 5.204278e-05f, 1.8384706e-05f,
       6.0632415e-06f, 1.8681287e-06f, 5.3804206e-07f},
      {0.0024854327f,   0.011786496f,    0.020098573f,    0.022867076f,   0.020117018f,
       0.013661372f,    0.0060864775f,   -0.0003625693f,  -0.004467661f,  -0.0061139353f,
       -0.005922013f,   -0.004751175f,   -0.0033264644f,  -0.0020824089f, -0.0011814402f,
       -0.00061257166f, -0.00029190144f, -0.00012834297f, -5.221982e-05f, -1.9705834e-05f,
       -6.908899e-06f,  -2.2536371e-06f, -6.8472195e-07f},
  };
  const vf magnitude = _mm512_abs_ps(x), clamped = vf_at_most(magnitude, vf_splat(7.0f));
  /* At this size a float counts in quarters, so its last bits number the nearest one. */
  const __m512i piece = (__m512i)(clamped + 0x1.8p21f);
  const vf offset = _mm512_reduce_ps(clamped, 2 << 4 | _MM_FROUND_NO_EXC);
  vf h = vf_zero();
  for (int power = 4; power >= 0; power--) {
    const float *row = coefficients[power];
    const vf coefficient = _mm512_permutex2var_ps(vf_load(row), piece, vf_load(row + LANES));
    h = power == 4 ? coefficient : vf_fma(h, offset, coefficient);
  }
  return vf_fma(magnitude, h, x * 0.5f);
}
#endif

#endif
