/* conv_f32.h, on Helium where the compiler has it. */
#include "embedded/conv_f32.h"
#include "embedded/helium.h"

#if HAS_HELIUM_FLOAT
#define ADD_FOUR(sums, offset)             \
  "vldrw.32 %q[factors], [%[w], #" #offset \
  "]\n"                                    \
  "vfma.f32 %q[" #sums "], %q[factors], %[value]\n"

/* Adds a run of x, times `w`, to the sums that `additions` names. */
#define ADD_RUN(additions, ...)                                                                   \
  __asm__(COUNTED_LOOP("%[length]", "ldr %[value], [%[x]], #4\n" additions "add %[w], %[step]\n") \
          : [factors] "=&w"(factors), [value] "=&r"(value), [x] "+&r"(x), [w] "+&r"(w),           \
            __VA_ARGS__                                                                           \
          : [length] "r"(runs->length), [step] "r"(group->step * 4)                               \
          : "lr", "memory")

DSP_INLINE void store_biased(const FilterGroup *group, int32_t first, float32x4_t sums) {
  if (group->bias) sums = vaddq_f32(sums, vldrwq_f32(group->bias + first));
  vstrwq_f32(group->y + first, sums);
}

/* The results of `count` filters: 4, 8 or 16. */
DSP_INLINE void apply_in_lanes(const int count, const FilterGroup *group, int32_t first) {
  const Runs *runs = &group->runs;
  float32x4_t a = vdupq_n_f32(0), b = a, c = a, d = a, factors;
  uint32_t value;
  for (int32_t row = 0; row < runs->rows; row++) {
    for (int32_t column = 0; column < runs->columns; column++) {
      const float *x = group->x + run_index(runs, row, column);
      const float *w = group->weights + run_term(runs, row, column) * group->step + first;
      if (count == 4) {
        ADD_RUN(ADD_FOUR(a, 0), [a] "+&w"(a));
      } else if (count == 8) {
        ADD_RUN(ADD_FOUR(a, 0) ADD_FOUR(b, 16), [a] "+&w"(a), [b] "+&w"(b));
      } else {
        ADD_RUN(ADD_FOUR(a, 0) ADD_FOUR(b, 16) ADD_FOUR(c, 32) ADD_FOUR(d, 48), [a] "+&w"(a),
                [b] "+&w"(b), [c] "+&w"(c), [d] "+&w"(d));
      }
    }
  }
  store_biased(group, first, a);
  if (count > 4) store_biased(group, first + 4, b);
  if (count > 8) store_biased(group, first + 8, c);
  if (count > 8) store_biased(group, first + 12, d);
}

DSP_OUTLINE void apply_filters_in_lanes(const FilterGroup *group) {
  const int32_t filters = group->filters;
  int32_t first = 0;
  if (filters < 4 || group->runs.length == 0) {
    apply_float_filters(group);
    return;
  }
  for (; first + 16 <= filters; first += 16) apply_in_lanes(16, group, first);
  for (; first + 8 <= filters; first += 8) apply_in_lanes(8, group, first);
  /* The last four may overlap the others. */
  for (; first < filters; first += 4)
    apply_in_lanes(4, group, first + 4 < filters ? first : filters - 4);
}

static void conv_f32_cortex_m(const Window *window, const Band *band, const float *x,
                              const float *weights, const float *bias, float *y) {
  for_each_filter_group(apply_filters_in_lanes, window, band, x, weights, bias, y);
}
#else
#define conv_f32_cortex_m conv_f32
#endif
