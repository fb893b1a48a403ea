/* The two products of attention for a few rows of queries, on keys and values where they lie. */
#ifndef MSD_KERNELS_ATTENTION_PRODUCTS_H
#define MSD_KERNELS_ATTENTION_PRODUCTS_H

#include "kernels/common/lanes.h"

/* A tile has so many rows, of four sums each. */
#define DECODING_ROWS (VECTOR_REGISTERS == 16 ? 3 : 4)
#define FETCHED_BYTES 64
/* Keys and values go in bands of about this size, so that one band and the next, which is fetched
 * meanwhile, stay in the first-level cache. */
#define KEY_BAND_FLOATS 1024

/* Rows of floats. */
typedef struct HeadRows {
  const float *data;
  int64_t count, width, stride;
} HeadRows;

/* The rows that are read next. Fetching them meanwhile keeps memory busy all the time. */
typedef struct UpcomingRows {
  const char *next;
  int64_t count, bytes, stride;
  int64_t pace; /* how many to fetch for every four rows that a tile reads */
} UpcomingRows;

MSD_INLINE void fetch_upcoming(UpcomingRows *upcoming) {
  for (int64_t row = 0; row < upcoming->pace && upcoming->count > 0; row++) {
    for (int64_t byte = 0; byte < upcoming->bytes; byte += FETCHED_BYTES) {
      __builtin_prefetch(upcoming->next + byte);
    }
    upcoming->next += upcoming->stride;
    upcoming->count--;
  }
}

/* Stores the sum of the lanes of each of four vectors. */
MSD_INLINE void store_four_sums(float *to, const vf sums[4]) {
#if defined(MSD_AVX2) || defined(MSD_AVX512)
  __m256 eighths[4];
  UNROLLED for (int i = 0; i < 4; i++) {
#if defined(MSD_AVX512)
    eighths[i] = _mm512_castps512_ps256(sums[i]) + _mm512_extractf32x8_ps(sums[i], 1);
#else
    eighths[i] = sums[i];
#endif
  }
  const __m256 a = eighths[0], b = eighths[1], c = eighths[2], d = eighths[3];
  const __m256 ab = _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
  const __m256 cd = _mm256_shuffle_ps(c, d, 0x44) + _mm256_shuffle_ps(c, d, 0xee);
  const __m256 all = _mm256_shuffle_ps(ab, cd, 0x88) + _mm256_shuffle_ps(ab, cd, 0xdd);
  _mm_storeu_ps(to, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
#elif defined(MSD_NEON)
  vf_store(to, vpaddq_f32(vpaddq_f32(sums[0], sums[1]), vpaddq_f32(sums[2], sums[3])));
#else
  UNROLLED for (int i = 0; i < 4; i++) to[i] = vf_sum_lanes(sums[i]);
#endif
}

MSD_INLINE void add_score_terms(vf sums[][4], const float *const *queries, int rows,
                                const float *const *keys, int64_t at, int count) {
  vf parts[DECODING_ROWS];
  UNROLLED for (int row = 0; row < rows; row++) parts[row] = load_lanes(queries[row] + at, count);
  UNROLLED for (int i = 0; i < 4; i++) {
    const vf key = load_lanes(keys[i] + at, count);
    UNROLLED for (int row = 0; row < rows; row++) {
      sums[row][i] = vf_fma(parts[row], key, sums[row][i]);
    }
  }
}

/* Each query times each key. A row of scores is written up to a multiple of four. */
MSD_INLINE void score_tile(const float *const *queries, int rows, HeadRows keys, float *scores,
                           int64_t stride, UpcomingRows *upcoming) {
  for (int64_t first = 0; first < keys.count; first += 4) {
    const float *four[4];
    vf sums[DECODING_ROWS][4];
    UNROLLED for (int i = 0; i < 4; i++) {
      four[i] = keys.data + min_i64(first + i, keys.count - 1) * keys.stride;
      UNROLLED for (int row = 0; row < rows; row++) sums[row][i] = vf_zero();
    }
    fetch_upcoming(upcoming);
    int64_t at = 0;
    for (; at + LANES <= keys.width; at += LANES) {
      add_score_terms(sums, queries, rows, four, at, LANES);
    }
    if (at < keys.width) add_score_terms(sums, queries, rows, four, at, (int)(keys.width - at));
    UNROLLED for (int row = 0; row < rows; row++) {
      store_four_sums(scores + row * stride + first, sums[row]);
    }
  }
}

/* `vectors` vectors of the weighted sums of the values, of which the last has `count` lanes. */
MSD_INLINE void mix_strip(const float *weights, int64_t stride, int rows, HeadRows values,
                          int vectors, int count, float *out, bool accumulates,
                          UpcomingRows *upcoming) {
  vf sums[DECODING_ROWS][4];
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      const float *from = out + row * values.width + v * LANES;
      sums[row][v] = accumulates ? load_lanes(from, v < vectors - 1 ? LANES : count) : vf_zero();
    }
  }
  for (int64_t key = 0; key < values.count; key++) {
    if (key % 4 == 0) fetch_upcoming(upcoming);
    vf shares[DECODING_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) {
      shares[row] = vf_splat(weights[row * stride + key]);
    }
    UNROLLED for (int v = 0; v < vectors; v++) {
      const float *from = values.data + key * values.stride + v * LANES;
      const vf part = load_lanes(from, v < vectors - 1 ? LANES : count);
      UNROLLED for (int row = 0; row < rows; row++) {
        sums[row][v] = vf_fma(shares[row], part, sums[row][v]);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      float *to = out + row * values.width + v * LANES;
      store_lanes(to, sums[row][v], v < vectors - 1 ? LANES : count);
    }
  }
}

MSD_INLINE void mix_tile(const float *weights, int64_t stride, int rows, HeadRows values,
                         float *out, bool accumulates, UpcomingRows *upcoming) {
  for (int64_t left = values.width; left > 0;) {
    const int64_t columns = left >= 4 * LANES   ? 4 * LANES
                            : left >= 2 * LANES ? 2 * LANES
                                                : min_i64(left, LANES);
    if (columns == 4 * LANES) {
      mix_strip(weights, stride, rows, values, 4, LANES, out, accumulates, upcoming);
    } else if (columns == 2 * LANES) {
      mix_strip(weights, stride, rows, values, 2, LANES, out, accumulates, upcoming);
    } else {
      mix_strip(weights, stride, rows, values, 1, (int)columns, out, accumulates, upcoming);
    }
    values.data += columns;
    out += columns;
    left -= columns;
  }
}

MSD_INLINE int64_t rows_per_band(HeadRows all) {
  return max_i64(8, KEY_BAND_FLOATS / 4 / max_i64(1, all.width) * 4);
}

MSD_INLINE HeadRows band_from(HeadRows all, int64_t first, int64_t most) {
  return (HeadRows){all.data + first * all.stride, min_i64(most, all.count - first), all.width,
                    all.stride};
}

/* The band from `first` on, which after the last one is the start of what comes `afterwards`. */
MSD_INLINE UpcomingRows upcoming_band(HeadRows all, int64_t first, int64_t most,
                                      UpcomingRows afterwards, int64_t pace) {
  UpcomingRows band = afterwards;
  if (first < all.count) {
    const int64_t size = sizeof(float);
    band = (UpcomingRows){(const char *)(all.data + first * all.stride), all.count - first,
                          all.width * size, all.stride * size};
  }
  band.count = min_i64(band.count, most);
  band.pace = pace;
  return band;
}

/* scores[row][key], in rows that lie `stride` apart, is queries[row] times that key. */
static void score_keys(const float *const *queries, int64_t rows, HeadRows keys, float *scores,
                       int64_t stride, UpcomingRows afterwards) {
  const int64_t height = even_share(rows, DECODING_ROWS), most = rows_per_band(keys);
  const int64_t pace = parts_of(4, parts_of(rows, height));
  for (int64_t first = 0; first < keys.count; first += most) {
    const HeadRows band = band_from(keys, first, most);
    UpcomingRows upcoming = upcoming_band(keys, first + most, most, afterwards, pace);
    for (int64_t row = 0; row < rows; row += height) {
      UNROLLED for (int count = 1; count <= DECODING_ROWS; count++) {
        if (count != min_i64(height, rows - row)) continue;
        score_tile(queries + row, count, band, scores + row * stride + first, stride, &upcoming);
      }
    }
  }
}

/* Each dense row of `out` is the sum of the values under a row of weights. */
static void mix_values(const float *weights, int64_t stride, int64_t rows, HeadRows values,
                       float *out, UpcomingRows afterwards) {
  const int64_t height = even_share(rows, DECODING_ROWS), most = rows_per_band(values);
  const int64_t pace = parts_of(4, parts_of(rows, height) * parts_of(values.width, 4 * LANES));
  for (int64_t first = 0; first < max_i64(1, values.count); first += most) {
    const HeadRows band = band_from(values, first, most);
    UpcomingRows upcoming = upcoming_band(values, first + most, most, afterwards, pace);
    for (int64_t row = 0; row < rows; row += height) {
      UNROLLED for (int count = 1; count <= DECODING_ROWS; count++) {
        if (count != min_i64(height, rows - row)) continue;
        mix_tile(weights + row * stride + first, stride, count, band, out + row * values.width,
                 first > 0, &upcoming);
      }
    }
  }
}

#endif
