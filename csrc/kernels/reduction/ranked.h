/* Elements in the order of their values, and heaps of them. */
#ifndef MSD_KERNELS_RANKED_H
#define MSD_KERNELS_RANKED_H

#include "kernels/common/common.h"
#include "kernels/common/elements.h"
#include "simd/math.h"

typedef struct Ranked {
  int64_t key, index;
} Ranked;

/* A greater key ranks higher, and among equal keys a lower index. */
MSD_INLINE int outranks(Ranked a, Ranked b) {
  return (a.key > b.key) | ((a.key == b.key) & (a.index < b.index));
}

typedef enum HeapRoot { ROOT_IS_WORST, ROOT_IS_BEST } HeapRoot;

MSD_INLINE int belongs_above(HeapRoot root, Ranked a, Ranked b) {
  return root == ROOT_IS_BEST ? outranks(a, b) : outranks(b, a);
}

/* Puts `item` in the place `hole` of a heap, or as far below it as it belongs. */
MSD_INLINE void sift_down(HeapRoot root, Ranked *heap, int64_t count, int64_t hole, Ranked item) {
  for (int64_t child = 2 * hole + 1; child < count; child = 2 * hole + 1) {
    if (child + 1 < count) child += belongs_above(root, heap[child + 1], heap[child]);
    if (!belongs_above(root, heap[child], item)) break;
    heap[hole] = heap[child];
    hole = child;
  }
  heap[hole] = item;
}

MSD_INLINE void make_heap(HeapRoot root, Ranked *heap, int64_t count) {
  for (int64_t at = count / 2 - 1; at >= 0; at--) sift_down(root, heap, count, at, heap[at]);
}

/* Takes the root, leaving a heap of `count - 1`. */
MSD_INLINE Ranked pop_heap(HeapRoot root, Ranked *heap, int64_t count) {
  const Ranked top = heap[0];
  sift_down(root, heap, count - 1, 0, heap[count - 1]);
  return top;
}

/* Most elements of a long row lose to the worst so far, and are dismissed this many at a time. */
#define DISMISSED_BLOCK (2 * LANES)

MSD_INLINE int may_beat(const float *block, float worst, int wants_largest) {
  const vf first = vf_load(block), second = vf_load(block + LANES);
  const vi loses =
      wants_largest ? (first <= worst) & (second <= worst) : (first >= worst) & (second >= worst);
  return vi_any(~loses);
}

#endif
