/* conv_f32.h, on Helium where the compiler has it. */
#include "embedded/dot_f32_cortex_m.h"

#if HAS_HELIUM_FLOAT
#include "embedded/filter_blocks.h"

#define ADD_FILTER(filter, sums) \
  "vldrw.32 %q[w], [%[" filter   \
  "]], #16\n"                    \
  "vfma.f32 %q[" sums "], %q[w], %q[values]\n"

static inline void apply_block_in_lanes(const Runs *runs, const float *x,
                                        const float *const *filters, const float *bias,
                                        int32_t count, float *y) {
  float32x4_t s0 = vdupq_n_f32(0), s1 = s0, s2 = s0, s3 = s0, values, w;
  for (int32_t column = 0; column < runs->columns; column++) {
    for (int32_t row = 0; row < runs->rows; row++) {
      const int32_t term = run_term(runs, row, column);
      const float *from = x + run_index(runs, row, column);
      const float *a = filters[0] + term, *b = filters[1] + term;
      const float *c = filters[2] + term, *d = filters[3] + term;
      __asm__(
          HELIUM_LOOP(32, "%[length]",
                      "vldrw.32 %q[values], [%[from]], #16\n" ADD_FILTER("a", "s0")
                          ADD_FILTER("b", "s1") ADD_FILTER("c", "s2") ADD_FILTER("d", "s3"))
          : [s0] "+&w"(s0), [s1] "+&w"(s1), [s2] "+&w"(s2), [s3] "+&w"(s3), [values] "=&w"(values),
            [w] "=&w"(w), [from] "+&r"(from), [a] "+&r"(a), [b] "+&r"(b), [c] "+&r"(c), [d] "+&r"(d)
          : [length] "r"(runs->length)
          : "lr", "memory");
    }
  }
  const mve_pred16_t lanes = vctp32q((uint32_t)count);
  float32x4_t results = {sum_of_lanes(s0), sum_of_lanes(s1), sum_of_lanes(s2), sum_of_lanes(s3)};
  if (bias) results = vaddq_f32(results, vldrwq_z_f32(bias, lanes));
  vstrwq_p_f32(y, results, lanes);
}

DSP_OUTLINE void conv_f32_cortex_m(const Window *window, const Band *band, const float *x,
                                   const float *weights, const float *bias, float *y) {
  for_each_filter_block(apply_block_in_lanes, window, band, x, weights, bias, y);
}
#else
#include "embedded/conv_f32.h"
#define conv_f32_cortex_m conv_f32
#endif
