/* Rows of 4-, 8- or 16-bit weights. A weight is (code - zero) * scale, with a scale and a zero for
 * each block of a row. A 4-bit code is stored plus 8, the first of a byte in its low half, and each
 * row starts a byte. */
#ifndef MSD_EMBEDDED_PACKED_ROWS_H
#define MSD_EMBEDDED_PACKED_ROWS_H

#include <stdint.h>

typedef struct Packing {
  int32_t bits, depth, block;
  int32_t shares_scale; /* whether one scale serves all blocks */
} Packing;

typedef struct PackedRows {
  const Packing *packing;
  const void *codes;
  const float *scales;
  const int8_t *zeros; /* may be NULL */
} PackedRows;

static inline const void *row_codes(const Packing *packing, const void *codes, int32_t row) {
  return (const uint8_t *)codes + row * ((packing->depth * packing->bits + 7) / 8);
}

static inline int32_t code_at(int32_t bits, const void *row, int32_t index) {
  if (bits == 4) return (((const uint8_t *)row)[index >> 1] >> 4 * (index & 1) & 15) - 8;
  return bits == 8 ? ((const int8_t *)row)[index] : ((const int16_t *)row)[index];
}

static inline int32_t first_block(const Packing *packing, int32_t row) {
  return row * ((packing->depth + packing->block - 1) / packing->block);
}

static inline float scale_of(const PackedRows *rows, int32_t block) {
  return rows->scales[rows->packing->shares_scale ? 0 : block];
}

/* `bits` is a constant where this is inlined. */
static inline float dot_codes(const int32_t bits, const void *row, int32_t zero, const float *x,
                              int32_t first, int32_t end) {
  float sum = 0;
  for (int32_t k = first; k < end; k++) sum += x[k] * (float)(code_at(bits, row, k) - zero);
  return sum;
}

static inline float dot_packed(const PackedRows *rows, int32_t index, const float *x) {
  const Packing *packing = rows->packing;
  const void *row = row_codes(packing, rows->codes, index);
  int32_t block = first_block(packing, index);
  float total = 0;
  for (int32_t first = 0; first < packing->depth; first += packing->block, block++) {
    const int32_t zero = rows->zeros ? rows->zeros[block] : 0, rest = packing->depth - first;
    const int32_t end = first + (rest < packing->block ? rest : packing->block);
    const float sum = packing->bits == 4   ? dot_codes(4, row, zero, x, first, end)
                      : packing->bits == 8 ? dot_codes(8, row, zero, x, first, end)
                                           : dot_codes(16, row, zero, x, first, end);
    total += scale_of(rows, block) * sum;
  }
  return total;
}

static inline void unpack_row(const PackedRows *rows, int32_t index, float *y) {
  const Packing *packing = rows->packing;
  const void *row = row_codes(packing, rows->codes, index);
  for (int32_t k = 0; k < packing->depth; k++) {
    const int32_t block = first_block(packing, index) + k / packing->block;
    const int32_t zero = rows->zeros ? rows->zeros[block] : 0;
    y[k] = (float)(code_at(packing->bits, row, k) - zero) * scale_of(rows, block);
  }
}

#endif
