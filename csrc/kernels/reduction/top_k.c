/* TopK: with a heap for a few elements, and by radix sort for many. */
#include <stdbool.h>

#include "kernels/common/lines.h"
#include "kernels/reduction/sorting.h"

enum { TOP_K_WANTS_LARGEST };
enum { TOP_K_VALUES, TOP_K_INDICES };

/* From this `k` on, sorting beats the heap. */
#define SORTED_FROM 32
/* Up to so many of up to so many, passes over the line beat it. */
#define MOST_PASSES 8
#define MOST_PASSED 64

/* The elements that compete. */
typedef struct Field {
  const char *data;
  MsdDType dtype;
  int64_t length, step;
  int wants_largest;
} Field;

MSD_INLINE Ranked ranked_at(Field field, int64_t index) {
  const int64_t key = order_key(field.dtype, field.data, index * field.step);
  return (Ranked){field.wants_largest ? key : ~key, index};
}

/* Whether it is quickly seen that no element of the block at `first` outranks `worst`. */
MSD_INLINE int is_dismissed(Field field, int64_t first, Ranked worst) {
  const float *row = (const float *)field.data;
  return field.dtype.code == MSD_FLOAT && field.dtype.bits == 32 && field.step == 1 &&
         first + DISMISSED_BLOCK <= field.length &&
         !may_beat(row + first, row[worst.index], field.wants_largest);
}

/* Leaves the `k` best elements in `heap`, with the worst of them at its root. */
MSD_INLINE void keep_in_heap(Field field, int64_t k, Ranked *heap) {
  for (int64_t i = 0; i < k; i++) heap[i] = ranked_at(field, i);
  make_heap(ROOT_IS_WORST, heap, k);
  for (int64_t first = k; first < field.length; first += DISMISSED_BLOCK) {
    if (is_dismissed(field, first, heap[0])) continue;
    for (int64_t i = first; i < min_i64(first + DISMISSED_BLOCK, field.length); i++) {
      const Ranked item = ranked_at(field, i);
      if (item.key > heap[0].key) sift_down(ROOT_IS_WORST, heap, k, 0, item);
    }
  }
}

/* The same, best first. */
MSD_INLINE void select_by_heap(Field field, int64_t k, Ranked *heap) {
  keep_in_heap(field, k, heap);
  for (int64_t left = k; left > 0; left--) heap[left - 1] = pop_heap(ROOT_IS_WORST, heap, left);
}

/* The most candidates that `select_by_sorting` holds. */
MSD_INLINE int64_t room_to_sort(int64_t k) { return 3 * k + DISMISSED_BLOCK; }

/* Whether an element may outrank `worst`. Floats need no key for that. */
MSD_INLINE bool may_outrank(Field field, int64_t index, Ranked worst, double worst_value) {
  if (field.dtype.code != MSD_FLOAT) return ranked_at(field, index).key > worst.key;
  const double value = load_real(field.dtype, field.data, index * field.step);
  return field.wants_largest ? !(value <= worst_value) : !(value >= worst_value);
}

/* Adds the elements from `first` on that may outrank `worst` to the `count` in `best`, and keeps
 * the best `k` whenever that is full. Gives how many it kept, which are sorted. */
MSD_INLINE int64_t sift_field(Field field, int64_t first, Ranked worst, int64_t k, Ranked *best,
                              int64_t count) {
  /* Where most blocks hold a candidate, the test for none would only be mispredicted. */
  const bool are_sparse = field.length > 2 * DISMISSED_BLOCK * k;
  while (first < field.length) {
    const int64_t kept = count;
    const double worst_value = field.dtype.code == MSD_FLOAT
                                   ? load_real(field.dtype, field.data, worst.index * field.step)
                                   : 0;
    for (; count < 3 * k && first < field.length; first += DISMISSED_BLOCK) {
      if (are_sparse && is_dismissed(field, first, worst)) continue;
      const int64_t end = min_i64(first + DISMISSED_BLOCK, field.length);
      _Pragma("GCC unroll 4") for (int64_t i = first; i < end; i++) {
        best[count].index = i;
        count += may_outrank(field, i, worst, worst_value);
      }
    }
    for (int64_t i = kept; i < count; i++) best[i] = ranked_at(field, best[i].index);
    if (count > kept) sort_by_key(best, best + room_to_sort(k), count, k);
    count = min_i64(count, k);
    if (count == k && best[k - 1].key > worst.key) worst = best[k - 1];
  }
  return count;
}

/* An element that a little over `k` are likely to outrank, going by a sample. */
MSD_INLINE Ranked likely_loser(Field field, int64_t k, Ranked *heap) {
  const int64_t expected = min_i64(32, k / 8), rank = expected + 3 + expected / 3;
  const int64_t stride = k / expected | 1;
  Field sample = field;
  sample.step *= stride;
  sample.length /= stride;
  keep_in_heap(sample, rank, heap);
  return (Ranked){heap[0].key, heap[0].index * stride};
}

/* As select_by_heap. */
MSD_INLINE void select_by_sorting(Field field, int64_t k, Ranked *best) {
  /* The first try sifts by a guess. If too few outrank that, the second starts from the front. */
  for (bool guesses = field.length > 3 * k;; guesses = false) {
    const int64_t first = guesses ? 0 : min_i64(3 * k, field.length);
    for (int64_t i = 0; i < first; i++) best[i] = ranked_at(field, i);
    sort_by_key(best, best + room_to_sort(k), first, k);
    const Ranked worst = guesses ? likely_loser(field, k, best) : best[k - 1];
    const int64_t count = sift_field(field, first, worst, k, best, guesses ? 0 : k);
    if (!guesses || (count == k && best[k - 1].key > worst.key)) return;
  }
}

/* As select_by_heap, for a few of a short line of float32, as when a token picks its experts. A key
 * of a float32 leaves room for the index, and a pass for each rank then needs no branch. */
MSD_INLINE void select_by_passes(Field field, int64_t k, Ranked *best) {
  int64_t keys[MOST_PASSED], above = INT64_MAX;
  for (int64_t i = 0; i < field.length; i++) {
    keys[i] = (ranked_at(field, i).key & -2 * MOST_PASSED) | (MOST_PASSED - 1 - i);
  }
  for (int64_t rank = 0; rank < k; rank++) {
    /* Keys that are taken wrap round to the largest distances. */
    uint64_t nearest = UINT64_MAX;
    for (int64_t i = 0; i < field.length; i++) {
      const uint64_t distance = (uint64_t)above - 1 - (uint64_t)keys[i];
      nearest = distance < nearest ? distance : nearest;
    }
    above = (int64_t)((uint64_t)above - 1 - nearest);
    best[rank].index = MOST_PASSED - 1 - (above & (MOST_PASSED - 1));
  }
}

MSD_INLINE void select_best(Field field, int64_t k, Ranked *best) {
  const bool is_float32 = field.dtype.code == MSD_FLOAT && field.dtype.bits == 32;
  if (is_float32 && field.length <= MOST_PASSED && k <= MOST_PASSES) {
    select_by_passes(field, k, best);
  } else if (k < SORTED_FROM) {
    select_by_heap(field, k, best);
  } else {
    select_by_sorting(field, k, best);
  }
}

MSD_INLINE int64_t scratch_items(int64_t k) { return k < SORTED_FROM ? k : 2 * room_to_sort(k); }

static void top_k_lines(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor x = call->inputs[0];
  const Lines lines = lines_of(&x), results = lines_of(&call->outputs[TOP_K_VALUES]);
  const int64_t k = results.length, size = item_size(&x);
  char *values = call->outputs[TOP_K_VALUES].data;
  int64_t *indices = call->outputs[TOP_K_INDICES].data;
  Ranked *best = (Ranked *)call->workspace + thread * scratch_items(k);
  for (int64_t line = begin; line < end; line++) {
    Field field = {.data = (const char *)x.data + line_start(lines, line) * size,
                   .dtype = x.dtype,
                   .length = lines.length,
                   .step = lines.step,
                   .wants_largest = call->params[TOP_K_WANTS_LARGEST] != 0};
    if (x.dtype.code == MSD_FLOAT && x.dtype.bits == 32) {
      field.dtype = (MsdDType){.code = MSD_FLOAT, .bits = 32}; /* compiles loops of its own */
      select_best(field, k, best);
    } else {
      select_best(field, k, best);
    }
    for (int64_t rank = 0, at = line_start(results, line); rank < k; rank++, at += results.step) {
      indices[at] = best[rank].index;
      copy_element(values + at * size, field.data + best[rank].index * lines.step * size, size);
    }
  }
}

static int64_t top_k_workspace(void *state, const MsdCall *call) {
  const int64_t items = scratch_items(call->outputs[TOP_K_VALUES].shape[1]);
  return call->threads->count * items * (int64_t)sizeof(Ranked);
}

/* Of (outer, length, inner), into dense values and indices (outer, k, inner), best first. */
static int top_k(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0];
  const int64_t work = (element_count(x) * 4 + element_count(&call->outputs[0]) * 200) * PASS_WORK;
  for_each_range(call, x->shape[0] * x->shape[2], work, top_k_lines);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(top_k, top_k_workspace))
