/* depthwise_f32.h, on Helium where the compiler has it. */
#include "embedded/helium.h"

#if HAS_HELIUM_FLOAT
#include "embedded/window.h"

/* y += x * w, element by element. */
DSP_INLINE void add_tap(const float *x, const float *w, float *y, int32_t count) {
  float32x4_t values, factors, sums;
  __asm__ volatile(HELIUM_LOOP(32, "%[count]",
                               "vldrw.32 %q[values], [%[x]], #16\n"
                               "vldrw.32 %q[factors], [%[w]], #16\n"
                               "vldrw.32 %q[sums], [%[y]]\n"
                               "vfma.f32 %q[sums], %q[values], %q[factors]\n"
                               "vstrw.32 %q[sums], [%[y]], #16\n")
                   : [values] "=&w"(values), [factors] "=&w"(factors), [sums] "=&w"(sums),
                     [x] "+&r"(x), [w] "+&r"(w), [y] "+&r"(y)
                   : [count] "r"(count)
                   : "lr", "memory");
}

DSP_OUTLINE void depthwise_f32_cortex_m(const Window *window, const Band *band, const float *x,
                                        const float *weights, const float *bias, float *y) {
  const int32_t channels = window->groups;
  for (int32_t pixel = 0; pixel < pixels_in(window, band); pixel++, y += channels) {
    const Place place = place_of(window, band, pixel);
    for (int32_t i = 0; i < channels; i += 4) {
      const mve_pred16_t lanes = vctp32q((uint32_t)(channels - i));
      vstrwq_p_f32(y + i, bias ? vldrwq_z_f32(bias + i, lanes) : vdupq_n_f32(0), lanes);
    }
    for (int32_t row = place.rows.first; row < place.rows.end; row++) {
      const float *taps = weights + row * window->columns.kernel * channels;
      for (int32_t column = place.columns.first; column < place.columns.end; column++) {
        add_tap(x + tap_index(window, &place, row, column), taps + column * channels, y, channels);
      }
    }
  }
}
#else
#include "embedded/depthwise_f32.h"
#define depthwise_f32_cortex_m depthwise_f32
#endif
