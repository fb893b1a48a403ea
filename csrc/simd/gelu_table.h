/* GELU by table, for the processors whose permutes look up floats at the price of one addition. */
#ifndef MSD_SIMD_GELU_TABLE_H
#define MSD_SIMD_GELU_TABLE_H

#include "simd/vector.h"

#if defined(MSD_AVX512)
/* Around each multiple of a quarter, the tail of the normal distribution is a quartic, fitted for
 * relative error at Chebyshev's nodes. Beyond 6.125 it is zero. */
VECTOR_INLINE vf vf_gelu_by_table(vf x) {
  static const float coefficients[5][32] __attribute__((aligned(64))) = {
      {0.5f,
       0.401293665f,
       0.308537543f,
       0.22662735f,
       0.158655256f,
       0.105649777f,
       0.066807203f,
       0.0400591604f,
       0.0227501336f,
       0.0122244731f,
       0.00620966498f,
       0.00297976239f,
       0.00134989724f,
       0.000577024359f,
       0.000232628605f,
       8.84169858e-05f,
       3.16710757e-05f,
       1.06884427e-05f,
       3.3976346e-06f,
       1.01706701e-06f,
       2.86645246e-07f,
       7.60473213e-08f,
       1.89888034e-08f,
       4.46193837e-09f,
       9.86520643e-10f},
      {-0.398942262f,    -0.38666746f,     -0.352064967f,    -0.301137447f,    -0.241971031f,
       -0.182649538f,    -0.129518032f,    -0.0862776414f,   -0.0539911352f,   -0.0317396857f,
       -0.0175282527f,   -0.00909348112f,  -0.00443176785f,  -0.00202898565f,  -0.000872641278f,
       -0.000352571398f, -0.000133817433f, -4.77125104e-05f, -1.5981057e-05f,  -5.02842749e-06f,
       -1.48631898e-06f, -4.12709682e-07f, -1.07653939e-07f, -2.63795581e-08f, -6.07235551e-09f},
      {-4.84193697e-06f, 0.0483342446f,   0.0880165473f,   0.112926096f,    0.120984338f,
       0.114154339f,     0.0971369073f,   0.075491704f,    0.0539905056f,   0.0357071012f,
       0.0219106749f,    0.0125040794f,   0.0066481973f,   0.00329754432f,  0.00152743177f,
       0.00066126301f,   0.000267741532f, 0.000101442987f, 3.59822698e-05f, 1.1953065e-05f,
       3.71991587e-06f,  1.08484778e-06f, 2.96543732e-07f, 7.59944498e-08f, 1.82610602e-08f},
      {0.0666842461f,    0.0602518953f,    0.0439188667f,    0.0219606925f,    7.82838324e-05f,
       -0.0170071442f,   -0.0268689822f,   -0.0295742378f,   -0.0269518625f,   -0.0214813724f,
       -0.0153500419f,   -0.00996765308f,  -0.00593039673f,  -0.003250384f,    -0.00164734886f,
       -0.000774158631f, -0.000338038459f, -0.000137369047f, -5.20173089e-05f, -1.837325e-05f,
       -6.05850846e-06f, -1.86632769e-06f, -5.37409278e-07f, -1.44721042e-07f, -3.64628718e-08f},
      {-0.00248543266f, -0.0118500199f,  -0.0201392155f,  -0.0228654481f,  -0.0200690422f,
       -0.0135807376f,  -0.00599789666f, 0.000434824673f, 0.00450918265f,  0.00612323266f,
       0.0059073423f,   0.0047244872f,   0.00329814269f,  0.00205871509f,  0.00116454519f,
       0.000601958192f, 0.000285923219f, 0.000125291335f, 5.07981022e-05f, 1.90982955e-05f,
       6.66988853e-06f, 2.16682838e-06f, 6.55549286e-07f, 1.84870956e-07f, 4.86358154e-08f},
  };
  enum { LESSER_MAGNITUDE = 0xA, QUARTERS = 2 << 4 };
  const vf distance = _mm512_range_ps(x, vf_splat(7.0f), LESSER_MAGNITUDE);
  /* At this size a float counts in quarters, so its last bits number the nearest one. */
  const __m512i piece = (__m512i)(distance + 0x1.8p21f);
  const vf offset = _mm512_reduce_ps(distance, QUARTERS | _MM_FROUND_NO_EXC);
  vf tail = vf_zero();
  for (int power = 4; power >= 0; power--) {
    const float *row = coefficients[power];
    const vf coefficient = _mm512_permutex2var_ps(vf_load(row), piece, vf_load(row + LANES));
    tail = power == 4 ? coefficient : vf_fma(tail, offset, coefficient);
  }
  const __mmask16 is_positive = _mm512_cmp_ps_mask(x, vf_zero(), _CMP_GT_OQ);
  return x * _mm512_mask_sub_ps(tail, is_positive, vf_splat(1.0f), tail);
}
#endif

#endif
