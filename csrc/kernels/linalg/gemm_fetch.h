/* Runs of memory that the tiles of a product or convolution fetch between them, while they compute.
 */
#ifndef MSD_KERNELS_GEMM_FETCH_H
#define MSD_KERNELS_GEMM_FETCH_H

#include "kernels/linalg/gemm_tile.h"

#define MAX_FETCH_RUNS 4
/* Operands of no more floats than this are taken to stay in the second-level cache. */
#define RESIDENT_FLOATS 100000

typedef struct Fetches {
  const char *starts[MAX_FETCH_RUNS], *ends[MAX_FETCH_RUNS];
  int count;
  int64_t bytes; /* of all the runs */
  int64_t step;  /* the bytes to fetch in each step of a tile */
} Fetches;

MSD_INLINE void clear_fetches(Fetches *fetches) {
  fetches->step = fetches->bytes = fetches->count = 0;
}

/* Fetching never faults, so a run may reach beyond its tensor. */
MSD_INLINE void add_fetch(Fetches *fetches, const float *start, int64_t floats) {
  if (floats <= 0) return;
  fetches->starts[fetches->count] = (const char *)start;
  fetches->ends[fetches->count++] = (const char *)(start + floats);
  fetches->bytes += floats * sizeof(float);
}

/* Spreads the runs over that many steps: a little too fast, as each run wastes part of a tile. */
MSD_INLINE void pace_fetches(Fetches *fetches, int64_t steps) {
  fetches->step = min_i64(CACHE_LINE, parts_of(fetches->bytes, steps * 3 / 4 + 1));
}

/* Where the share of so many steps starts, or NULL. The run that was added last goes first. */
MSD_INLINE const char *take_fetches(Fetches *fetches, int64_t steps) {
  const int last = fetches->count - 1;
  if (last < 0) return NULL;
  const char *start = fetches->starts[last];
  fetches->starts[last] += fetches->step * steps;
  if (fetches->starts[last] >= fetches->ends[last]) fetches->count = last;
  return start;
}

MSD_INLINE void deal_fetches(Fetches *fetches, GemmTile *tile) {
  tile->upcoming = take_fetches(fetches, tile->tap_count * tile->depth);
  if (tile->upcoming) tile->upcoming_step = fetches->step;
}

#endif
