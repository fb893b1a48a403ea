/* Non-maximum suppression of boxes. */
#include "kernels/reduction/ranked.h"

enum { NMS_BOXES, NMS_SCORES, NMS_IOU_THRESHOLD, NMS_SCORE_THRESHOLD };
enum { NMS_SELECTED, NMS_COUNT };
enum { NMS_HAS_CENTRES, NMS_MAX_PER_CLASS };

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
    if (vi_any(hits)) return 1;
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
  for (int64_t first = 0; first < boxes; first += DISMISSED_BLOCK) {
    const int64_t end = min_i64(first + DISMISSED_BLOCK, boxes);
    const int can_skip = threshold && step == 1 && end - first == DISMISSED_BLOCK;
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
  return round_up(call->params[NMS_MAX_PER_CLASS], 16) * (int64_t)sizeof(Rectangle);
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
  const int64_t most = call->params[NMS_MAX_PER_CLASS];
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

MSD_KERNELS(MSD_KERNEL(non_max_suppression, suppression_workspace))
