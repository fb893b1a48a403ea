/* Looks whole vectors of bytes up in a table of 256. */
#ifndef MSD_KERNELS_BYTE_TABLE_H
#define MSD_KERNELS_BYTE_TABLE_H

#include "kernels/quantized/integer.h"

#define TABLE_BYTES 256

#if defined(MSD_AVX512) || defined(MSD_AVX2)

/* A shuffle picks from one row of 16 bytes, and gives zero for a negative index. An index that
 * drops by 16 from row to row thus picks from the rows up to its own, in either half of the table.
 * Each row is kept as its difference from the one before, so that those picks leave the last. */
#define ROW_BYTES 16
#define HALF_ROWS (TABLE_BYTES / 2 / ROW_BYTES)

typedef int8_t SignedBytes __attribute__((vector_size(VECTOR_BYTES)));

typedef struct ByteTable {
  vb differences[2][HALF_ROWS];
} ByteTable;

MSD_INLINE vb shuffle_row(vb row, vb index) {
#if defined(MSD_AVX512)
  return (vb)_mm512_shuffle_epi8((__m512i)row, (__m512i)index);
#else
  return (vb)_mm256_shuffle_epi8((__m256i)row, (__m256i)index);
#endif
}

MSD_INLINE void read_byte_table(ByteTable *table, const uint8_t *entries) {
  for (int half = 0; half < 2; half++) {
    vb before = {0}, row;
    for (int i = 0; i < HALF_ROWS; i++, entries += ROW_BYTES, before = row) {
      for (int at = 0; at < VECTOR_BYTES; at += ROW_BYTES) {
        memcpy((uint8_t *)&row + at, entries, ROW_BYTES);
      }
      table->differences[half][i] = row ^ before;
    }
  }
}

MSD_INLINE vb look_up(const ByteTable *table, vb x) {
  vb low = {0}, high = {0}, index = x & INT8_MAX;
  UNROLLED for (int i = 0; i < HALF_ROWS; i++, index -= ROW_BYTES) {
    low ^= shuffle_row(table->differences[0][i], index);
    high ^= shuffle_row(table->differences[1][i], index);
  }
  const vb is_high = (vb)((SignedBytes)x < 0);
  return (high & is_high) | (low & ~is_high);
}

#elif defined(MSD_NEON)

/* An instruction picks from a quarter of the table, and passes over an index beyond that. */
#define QUARTER_BYTES (TABLE_BYTES / 4)

typedef struct ByteTable {
  uint8x16x4_t quarters[4];
} ByteTable;

MSD_INLINE void read_byte_table(ByteTable *table, const uint8_t *entries) {
  for (int i = 0; i < 4; i++) table->quarters[i] = vld1q_u8_x4(entries + i * QUARTER_BYTES);
}

MSD_INLINE vb look_up(const ByteTable *table, vb x) {
  uint8x16_t y = vdupq_n_u8(0);
  UNROLLED for (int i = 0; i < 4; i++, x -= QUARTER_BYTES) {
    y = vqtbx4q_u8(y, table->quarters[i], (uint8x16_t)x);
  }
  return (vb)y;
}

#endif

/* y[i] = entries[x[i]]. `y` may be `x`. */
MSD_INLINE void look_up_run(const uint8_t *entries, const uint8_t *x, uint8_t *y, int64_t count) {
  int64_t at = 0;
#if defined(MSD_AVX512) || defined(MSD_AVX2) || defined(MSD_NEON)
  if (count >= 2 * VECTOR_BYTES) {
    ByteTable table;
    read_byte_table(&table, entries);
    for (; at + VECTOR_BYTES <= count; at += VECTOR_BYTES) {
      *(vb *)(y + at) = look_up(&table, *(const vb *)(x + at));
    }
  }
#endif
  for (; at < count; at++) y[at] = entries[x[at]];
}

#endif
