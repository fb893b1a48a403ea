/* Vectors at the end of a run, which may be only partly filled. */
#ifndef MSD_KERNELS_LANES_H
#define MSD_KERNELS_LANES_H

#include <stdbool.h>

#include "kernels/common/common.h"
#include "simd/vector.h"

/* How many lanes the vector at `index` has, in a run of `size`. */
MSD_INLINE int lanes_left(int64_t index, int64_t size) { return (int)min_i64(LANES, size - index); }

/* Whether to branch round a mask: only AVX-512 masks for free. */
MSD_INLINE bool skips_mask(int count) {
#if defined(MSD_AVX512)
  return __builtin_constant_p(count) && count == LANES;
#else
  return __builtin_expect(count == LANES, 1);
#endif
}

/* The first `count` lanes, where `count` is most often LANES. Every bit is kept, so these serve
 * any 32-bit elements. */
MSD_INLINE vf load_lanes(const void *from, int count) {
  return skips_mask(count) ? vf_load(from) : vf_load_partial(from, count);
}

MSD_INLINE void store_lanes(void *to, vf x, int count) {
  if (skips_mask(count)) {
    vf_store(to, x);
  } else {
    vf_store_partial(to, x, count);
  }
}

#endif
