/* AMX's instructions in plain C, after Intel's manual, so that tests can run the kernels anywhere.
 * Where the processor would fault, this aborts. It also does where a kernel forgets to release. */
#ifndef MSD_SIMD_AMX_MODEL_H
#define MSD_SIMD_AMX_MODEL_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "simd/amx_config.h"
#include "simd/vector.h"

typedef union AmxModelRow {
  uint8_t bytes[AMX_ROW_BYTES];
  uint32_t words[AMX_ROW_BYTES / 4];
  vu vectors[AMX_ROW_BYTES / VECTOR_BYTES];
} AmxModelRow;

static _Thread_local struct {
  AmxConfig config;
  AmxModelRow tiles[AMX_TILES][AMX_ROWS];
} amx_model;

/* Whoever stands in for the operating system sets this. */
__attribute__((weak, visibility("default"))) int msd_amx_model_is_permitted;

static inline void amx_model_require(bool holds, const char *rule) {
  if (holds) return;
  fprintf(stderr, "AMX fault: %s\n", rule);
  abort();
}

static inline void amx_release(void) { memset(&amx_model, 0, sizeof amx_model); }

static inline void amx_configure(const AmxConfig *config) {
  amx_model_require(!amx_model.config.palette, "the last configuration must be released");
  amx_model_require(config->palette == 1 && !config->start_row, "palette 1 starts at row 0");
  for (size_t at = 0; at < sizeof config->reserved; at++) {
    amx_model_require(!config->reserved[at], "reserved bytes must be zero");
  }
  for (size_t tile = 0; tile < sizeof config->rows; tile++) {
    const int rows = config->rows[tile], bytes = config->row_bytes[tile];
    amx_model_require(rows <= (tile < AMX_TILES ? AMX_ROWS : 0) && bytes <= AMX_ROW_BYTES,
                      "a tile must fit the palette");
    amx_model_require(!rows == !bytes, "a tile has both rows and bytes, or neither");
  }
  amx_release();
  amx_model.config = *config;
}

static inline AmxModelRow *amx_model_tile(int tile) {
  amx_model_require(msd_amx_model_is_permitted, "the process must ask for the tiles");
  amx_model_require(tile >= 0 && tile < AMX_TILES && amx_model.config.rows[tile],
                    "this thread must configure the tile");
  amx_model_require(amx_model.config.row_bytes[tile] % 4 == 0, "a row has whole elements");
  return amx_model.tiles[tile];
}

static inline void amx_zero(int tile) { memset(amx_model_tile(tile), 0, AMX_ROWS * AMX_ROW_BYTES); }

static inline void amx_load(int tile, const void *from, int64_t stride) {
  amx_zero(tile);
  for (int row = 0; row < amx_model.config.rows[tile]; row++) {
    memcpy(&amx_model.tiles[tile][row], (const char *)from + row * stride,
           amx_model.config.row_bytes[tile]);
  }
}

#define amx_stream amx_load

static inline void amx_store(int tile, void *to, int64_t stride) {
  const AmxModelRow *rows = amx_model_tile(tile);
  for (int row = 0; row < amx_model.config.rows[tile]; row++) {
    memcpy((char *)to + row * stride, &rows[row], amx_model.config.row_bytes[tile]);
  }
}

typedef struct AmxModelProduct {
  AmxModelRow *sums;
  const AmxModelRow *left, *right;
  int rows, depth, columns;
} AmxModelProduct;

static inline AmxModelProduct amx_model_product(int sums, int left, int right) {
  const AmxConfig *config = &amx_model.config;
  amx_model_require(sums != left && sums != right && left != right, "the tiles must differ");
  const AmxModelProduct product = {
      amx_model_tile(sums), amx_model_tile(left), amx_model_tile(right),
      config->rows[sums],   config->rows[right],  config->row_bytes[sums] / 4,
  };
  amx_model_require(config->rows[left] == product.rows &&
                        config->row_bytes[left] == 4 * product.depth &&
                        config->row_bytes[right] == 4 * product.columns,
                    "the shapes of the tiles must fit");
  return product;
}

/* Subnormal operands and results are zeros, whatever the thread's mode. */
VECTOR_INLINE vf amx_model_flushed(vf x) {
  return vf_select(((vu)x & 0x7f800000) == 0, (vf)((vu)x & 0x80000000), x);
}

/* The even and the odd terms are summed apart, then added, and then added to the sums. */
static __attribute__((unused)) void amx_dpbf16ps(int sums, int left, int right) {
  const AmxModelProduct p = amx_model_product(sums, left, right);
  for (int part = 0; part * LANES < p.columns; part++) {
    vf even[AMX_ROWS] = {{0}}, odd[AMX_ROWS] = {{0}};
    for (int k = 0; k < p.depth; k++) {
      const vu b = p.right[k].vectors[part];
      const vf b_even = amx_model_flushed((vf)(b << 16));
      const vf b_odd = amx_model_flushed((vf)(b & 0xffff0000));
      for (int m = 0; m < p.rows; m++) {
        const vu a = (vu){0} + p.left[m].words[k];
        const vf a_even = amx_model_flushed((vf)(a << 16));
        const vf a_odd = amx_model_flushed((vf)(a & 0xffff0000));
        even[m] = amx_model_flushed(vf_fma(a_even, b_even, even[m]));
        odd[m] = amx_model_flushed(vf_fma(a_odd, b_odd, odd[m]));
      }
    }
    for (int m = 0; m < p.rows; m++) {
      vu *sum = &p.sums[m].vectors[part];
      const vf terms = amx_model_flushed(even[m] + odd[m]);
      *sum = (vu)amx_model_flushed(amx_model_flushed((vf)*sum) + terms);
    }
  }
}

/* The sums wrap round. */
static __attribute__((unused)) void amx_model_multiply_bytes(AmxModelProduct p,
                                                             bool is_left_signed) {
  for (int m = 0; m < p.rows; m++) {
    for (int k = 0; k < 4 * p.depth; k++) {
      const int32_t a = is_left_signed ? (int8_t)p.left[m].bytes[k] : p.left[m].bytes[k];
      for (int part = 0; part * LANES < p.columns; part++) {
        const vi b = (vi)(p.right[k / 4].vectors[part] << (24 - k % 4 * 8)) >> 24;
        p.sums[m].vectors[part] += (vu)(b * a);
      }
    }
  }
}

static inline void amx_dpbusd(int sums, int left, int right) {
  amx_model_multiply_bytes(amx_model_product(sums, left, right), false);
}

static inline void amx_dpbssd(int sums, int left, int right) {
  amx_model_multiply_bytes(amx_model_product(sums, left, right), true);
}

#endif
