/* One instruction of AMX on tiles that the caller fills. */
#include "simd/amx.h"

enum { SUMS = 7, LEFT = 0, RIGHT = 3 };

void multiply(int instruction, void *sums, const void *left, const void *right, int rows, int depth,
              int columns) {
  AmxConfig config = {.palette = 1};
  config.rows[SUMS] = config.rows[LEFT] = (uint8_t)rows;
  config.rows[RIGHT] = (uint8_t)depth;
  config.row_bytes[SUMS] = config.row_bytes[RIGHT] = (uint16_t)(4 * columns);
  config.row_bytes[LEFT] = (uint16_t)(4 * depth);
  amx_configure(&config);
  amx_load(SUMS, sums, 4 * columns);
  amx_stream(LEFT, left, 4 * depth);
  amx_load(RIGHT, right, 4 * columns);
  if (instruction == 0) amx_dpbf16ps(SUMS, LEFT, RIGHT);
  if (instruction == 1) amx_dpbusd(SUMS, LEFT, RIGHT);
  if (instruction == 2) amx_dpbssd(SUMS, LEFT, RIGHT);
  amx_store(SUMS, sums, 4 * columns);
  amx_release();
}

void zero_after_release(void) {
  amx_configure_whole_tiles();
  amx_release();
  amx_zero(SUMS);
}
