/* The shapes of AMX's tiles, as the instruction LDTILECFG reads them. */
#ifndef MSD_SIMD_AMX_CONFIG_H
#define MSD_SIMD_AMX_CONFIG_H

#include <stdint.h>

/* The limits of palette 1. */
#define AMX_TILES 8
#define AMX_ROWS 16
#define AMX_ROW_BYTES 64

/* All that is not set must be zero. A tile with neither rows nor bytes cannot be used. */
typedef struct AmxConfig {
  _Alignas(64) uint8_t palette; /* 1 */
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} AmxConfig;

_Static_assert(sizeof(AmxConfig) == 64, "LDTILECFG reads 64 bytes");

#endif
