/* Stands in for the library of a board's vendor. */
#include <stdint.h>

static inline void board_leaky_relu(const float *x, float *y, int32_t count, float alpha) {
  for (int32_t i = 0; i < count; i++) y[i] = x[i] < 0 ? alpha * x[i] : x[i];
}
