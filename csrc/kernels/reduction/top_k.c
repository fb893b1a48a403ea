/* TopK: with a heap for a few elements, and by radix sort for many. */
#include "kernels/common/lines.h"
#include "kernels/reduction/ranked.h"

enum { TOP_K_WANTS_LARGEST };
enum { TOP_K_VALUES, TOP_K_INDICES };

/* From this `k` on, sorting beats the heap. */
#define SORTED_FROM 128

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

/* Leaves the `k` best elements in `heap`, best first. */
MSD_INLINE void select_by_heap(Field field, int64_t k, Ranked *heap) {
  for (int64_t i = 0; i < k; i++) heap[i] = ranked_at(field, i);
  make_heap(ROOT_IS_WORST, heap, k);
  for (int64_t first = k; first < field.length; first += DISMISSED_BLOCK) {
    if (is_dismissed(field, first, heap[0])) continue;
    for (int64_t i = first; i < min_i64(first + DISMISSED_BLOCK, field.length); i++) {
      const Ranked item = ranked_at(field, i);
      if (item.key > heap[0].key) sift_down(ROOT_IS_WORST, heap, k, 0, item);
    }
  }
  for (int64_t left = k; left > 0; left--) heap[left - 1] = pop_heap(ROOT_IS_WORST, heap, left);
}

/* A byte of a number that falls as the key rises. */
MSD_INLINE uint8_t digit_of(Ranked item, int shift) {
  return (uint8_t)((uint64_t)(item.key ^ INT64_MAX) >> shift);
}

/* Sorts by falling keys, and keeps the order of equal ones. `spare` has room for as many. */
static void sort_by_key(Ranked *items, Ranked *spare, int64_t count) {
  uint64_t varying = 0;
  for (int64_t i = 0; i < count; i++) varying |= (uint64_t)(items[i].key ^ items[0].key);
  Ranked *from = items, *to = spare;
  for (int shift = 0; shift < 64; shift += 8) {
    if ((uint8_t)(varying >> shift) == 0) continue;
    int64_t places[256] = {0};
    for (int64_t i = 0; i < count; i++) places[digit_of(from[i], shift)]++;
    for (int64_t digit = 0, start = 0; digit < 256; digit++) {
      const int64_t end = start + places[digit];
      places[digit] = start;
      start = end;
    }
    for (int64_t i = 0; i < count; i++) to[places[digit_of(from[i], shift)]++] = from[i];
    Ranked *const sorted = to;
    to = from, from = sorted;
  }
  if (from != items) memcpy(items, from, (size_t)count * sizeof *items);
}

/* The most candidates that `select_by_sorting` holds. */
MSD_INLINE int64_t room_to_sort(int64_t k) { return 2 * k + DISMISSED_BLOCK; }

/* As select_by_heap. Whenever `k` more candidates have beaten the worst, it keeps the best `k`. */
MSD_INLINE void select_by_sorting(Field field, int64_t k, Ranked *best) {
  int64_t first = min_i64(2 * k, field.length), count = first;
  for (int64_t i = 0; i < count; i++) best[i] = ranked_at(field, i);
  do {
    sort_by_key(best, best + room_to_sort(k), count);
    const Ranked worst = best[k - 1];
    for (count = k; count < 2 * k && first < field.length; first += DISMISSED_BLOCK) {
      if (is_dismissed(field, first, worst)) continue;
      for (int64_t i = first; i < min_i64(first + DISMISSED_BLOCK, field.length); i++) {
        best[count] = ranked_at(field, i);
        count += best[count].key > worst.key;
      }
    }
  } while (count > k);
}

MSD_INLINE void select_best(Field field, int64_t k, Ranked *best) {
  if (k < SORTED_FROM) {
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
