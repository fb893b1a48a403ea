/* TopK and non-maximum suppression, which both order elements with a binary heap. */
#include <math.h>

#include "kernels/common.h"
#include "kernels/elements.h"
#include "kernels/folds.h"
#include "kernels/lines.h"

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

enum { TOP_K_WANTS_LARGEST };
enum { TOP_K_VALUES, TOP_K_INDICES };

/* Most elements of a long row lose to the worst so far, and are dismissed this many at a time. */
#define TOP_K_BLOCK (2 * LANES)

MSD_INLINE int may_beat(const float *block, float worst, int wants_largest) {
  const vf first = vf_load(block), second = vf_load(block + LANES);
  const vi loses =
      wants_largest ? (first <= worst) & (second <= worst) : (first >= worst) & (second >= worst);
  return vf_sum_lanes(vf_select(loses, vf_zero(), vf_splat(1))) != 0;
}

/* Leaves the `k` best elements of the line at `start` in `heap`. */
MSD_INLINE void select_best(const void *x, MsdDType dtype, int64_t start, Lines lines, int64_t k,
                            int wants_largest, Ranked *heap) {
  const int64_t flip = wants_largest ? 0 : -1;
  const int is_float_row = dtype.code == MSD_FLOAT && dtype.bits == 32 && lines.step == 1;
  for (int64_t i = 0; i < k; i++) {
    heap[i] = (Ranked){order_key(dtype, x, start + i * lines.step) ^ flip, i};
  }
  make_heap(ROOT_IS_WORST, heap, k);
  for (int64_t first = k; first < lines.length; first += TOP_K_BLOCK) {
    const int64_t end = min_i64(first + TOP_K_BLOCK, lines.length);
    if (is_float_row && end - first == TOP_K_BLOCK) {
      const float *row = (const float *)x + start;
      if (!may_beat(row + first, row[heap[0].index], wants_largest)) continue;
    }
    for (int64_t i = first; i < end; i++) {
      const Ranked item = {order_key(dtype, x, start + i * lines.step) ^ flip, i};
      if (item.key > heap[0].key) sift_down(ROOT_IS_WORST, heap, k, 0, item);
    }
  }
}

static void top_k_lines(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor x = call->inputs[0];
  const Lines lines = lines_of(&x), results = lines_of(&call->outputs[TOP_K_VALUES]);
  const int64_t k = results.length, size = item_size(&x);
  const int wants_largest = call->params[TOP_K_WANTS_LARGEST] != 0;
  char *values = call->outputs[TOP_K_VALUES].data;
  int64_t *indices = call->outputs[TOP_K_INDICES].data;
  Ranked *heap = (Ranked *)call->workspace + thread * k;
  for (int64_t line = begin; line < end; line++) {
    const int64_t from = line_start(lines, line), to = line_start(results, line);
    if (x.dtype.code == MSD_FLOAT && x.dtype.bits == 32) {
      const MsdDType float32 = {.code = MSD_FLOAT, .bits = 32};
      select_best(x.data, float32, from, lines, k, wants_largest, heap);
    } else {
      select_best(x.data, x.dtype, from, lines, k, wants_largest, heap);
    }
    for (int64_t left = k; left > 0; left--) {
      const int64_t index = pop_heap(ROOT_IS_WORST, heap, left).index;
      const int64_t at = to + (left - 1) * results.step;
      indices[at] = index;
      copy_element(values + at * size, (const char *)x.data + (from + index * lines.step) * size,
                   size);
    }
  }
}

static int64_t top_k_workspace(void *state, const MsdCall *call) {
  return call->threads->count * call->outputs[TOP_K_VALUES].shape[1] * (int64_t)sizeof(Ranked);
}

/* Of (outer, length, inner), into dense values and indices (outer, k, inner), best first. */
static int top_k(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0];
  const int64_t work = (element_count(x) * 4 + element_count(&call->outputs[0]) * 200) * PASS_WORK;
  for_each_range(call, x->shape[0] * x->shape[2], work, top_k_lines);
  return MSD_OK;
}

enum { NMS_BOXES, NMS_SCORES, NMS_IOU_THRESHOLD, NMS_SCORE_THRESHOLD };
enum { NMS_SELECTED, NMS_COUNT };
enum { NMS_HAS_CENTRES, NMS_MOST_PER_CLASS };

typedef struct Rectangle {
  float low[2], high[2], area;
} Rectangle;

/* LANES rectangles that were selected. An unused lane is empty, and so overlaps nothing. */
typedef struct Rectangles {
  vf low[2], high[2], area;
} Rectangles;

MSD_INLINE Rectangle rectangle_of(const float *box, int64_t step, int has_centres) {
  Rectangle result;
  for (int axis = 0; axis < 2; axis++) {
    const float first = box[axis * step], second = box[(axis + 2) * step];
    result.low[axis] = has_centres ? first - second / 2 : first < second ? first : second;
    result.high[axis] = has_centres ? first + second / 2 : first < second ? second : first;
  }
  result.area = (result.high[0] - result.low[0]) * (result.high[1] - result.low[1]);
  return result;
}

MSD_INLINE int is_suppressed(Rectangle box, const Rectangles *kept, int64_t count, float limit) {
  for (int64_t block = 0; block * LANES < count; block++) {
    vf sides[2];
    for (int axis = 0; axis < 2; axis++) {
      sides[axis] = vf_min(kept[block].high[axis], vf_splat(box.high[axis])) -
                    vf_max(kept[block].low[axis], vf_splat(box.low[axis]));
    }
    const vf shared = sides[0] * sides[1], covered = kept[block].area + box.area - shared;
    const vi hits = (sides[0] > 0) & (sides[1] > 0) & (shared / covered > limit);
    if (vf_sum_lanes(vf_select(hits, vf_splat(1), vf_zero())) != 0) return 1;
  }
  return 0;
}

MSD_INLINE void keep_rectangle(Rectangles *kept, int64_t at, Rectangle box) {
  Rectangles *block = &kept[at / LANES];
  if (at % LANES == 0) memset(block, 0, sizeof *block);
  for (int axis = 0; axis < 2; axis++) {
    block->low[axis][at % LANES] = box.low[axis];
    block->high[axis][at % LANES] = box.high[axis];
  }
  block->area[at % LANES] = box.area;
}

/* Fills `heap` with the boxes whose score is above the threshold, and gives their number. */
static int64_t gather_candidates(const MsdCall *call, const float *scores, Ranked *heap) {
  const MsdTensor *threshold = optional_input(call, NMS_SCORE_THRESHOLD);
  const MsdTensor *all = &call->inputs[NMS_SCORES];
  const MsdDType float32 = {.code = MSD_FLOAT, .bits = 32};
  const float least = threshold ? *(const float *)threshold->data : 0;
  const int64_t boxes = all->shape[2], step = all->strides[2];
  int64_t count = 0;
  for (int64_t first = 0; first < boxes; first += TOP_K_BLOCK) {
    const int64_t end = min_i64(first + TOP_K_BLOCK, boxes);
    const int can_skip = threshold && step == 1 && end - first == TOP_K_BLOCK;
    if (can_skip && !may_beat(scores + first, least, 1)) continue;
    for (int64_t i = first; i < end; i++) {
      if (threshold && !(scores[i * step] > least)) continue;
      heap[count++] = (Ranked){order_key(float32, scores, i * step), i};
    }
  }
  make_heap(ROOT_IS_BEST, heap, count);
  return count;
}

/* The same on every ISA level: room for whole blocks of the widest vectors. */
static int64_t kept_bytes(const MsdCall *call) {
  return round_up(call->params[NMS_MOST_PER_CLASS], 16) * (int64_t)sizeof(Rectangle);
}

static int64_t suppression_workspace(void *state, const MsdCall *call) {
  return kept_bytes(call) + call->inputs[NMS_SCORES].shape[2] * (int64_t)sizeof(Ranked);
}

/* Of boxes and scores with any strides. Writes the first rows of its result, and their number. */
static int non_max_suppression(void *state, MsdCall *call) {
  const MsdTensor *boxes = &call->inputs[NMS_BOXES], *scores = &call->inputs[NMS_SCORES];
  const MsdTensor *threshold = optional_input(call, NMS_IOU_THRESHOLD);
  const float limit = threshold ? *(const float *)threshold->data : 0;
  if (!(limit >= 0 && limit <= 1)) return fail(call, "iou_threshold must be between 0 and 1");
  const int64_t most = call->params[NMS_MOST_PER_CLASS];
  Rectangles *kept = call->workspace;
  Ranked *heap = (Ranked *)((char *)call->workspace + kept_bytes(call));
  int64_t *selected = call->outputs[NMS_SELECTED].data, total = 0;
  for (int64_t batch = 0; batch < scores->shape[0] && most > 0; batch++) {
    const float *corners = (const float *)boxes->data + batch * boxes->strides[0];
    for (int64_t kind = 0; kind < scores->shape[1]; kind++) {
      const int64_t row = batch * scores->strides[0] + kind * scores->strides[1];
      int64_t left = gather_candidates(call, (const float *)scores->data + row, heap);
      for (int64_t count = 0; left > 0 && count < most; left--) {
        const int64_t index = pop_heap(ROOT_IS_BEST, heap, left).index;
        const Rectangle box = rectangle_of(corners + index * boxes->strides[1], boxes->strides[2],
                                           call->params[NMS_HAS_CENTRES] != 0);
        if (is_suppressed(box, kept, count, limit)) continue;
        keep_rectangle(kept, count++, box);
        memcpy(selected + 3 * total++, (int64_t[]){batch, kind, index}, 3 * sizeof(int64_t));
      }
    }
  }
  *(int64_t *)call->outputs[NMS_COUNT].data = total;
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(top_k, top_k_workspace),
            MSD_KERNEL(non_max_suppression, suppression_workspace))
