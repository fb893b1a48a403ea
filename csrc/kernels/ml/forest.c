/* Ensembles of decision trees, from the tables that operators/ml/_forest.py describes. */
#include "kernels/common/common.h"

enum { FOREST_X, FOREST_NODES, FOREST_THRESHOLDS, FOREST_ROOTS, FOREST_VOTES, FOREST_WEIGHTS };
enum { FOREST_AGGREGATE };
enum { FOREST_SUM, FOREST_MIN, FOREST_MAX };

/* Trees that are walked side by side, so that their loads overlap and no branch is mispredicted;
 * rows that share those trees while they are in the cache; and one walk's cost in multiply-adds. */
enum { FOREST_LANES = 8, FOREST_ROWS = 64, FOREST_WALK_WORK = 200 };

/* A leaf is its own child three times over. */
typedef struct ForestNode {
  int32_t feature;
  int32_t tests_equality;
  int32_t children[3]; /* where the test fails, where it holds, and for NaN */
  int32_t first_vote;
  int32_t vote_count;
} ForestNode;

/* Moves each of `at` from a root to its leaf. */
MSD_INLINE void forest_descend(const MsdCall *call, int64_t row, int32_t *at, int is_double) {
  const MsdTensor *x = &call->inputs[FOREST_X];
  const ForestNode *nodes = call->inputs[FOREST_NODES].data;
  const double *thresholds = call->inputs[FOREST_THRESHOLDS].data;
  const int64_t start = row * x->shape[1];
  for (int32_t moved = 1; moved;) {
    moved = 0;
    for (int lane = 0; lane < FOREST_LANES; lane++) {
      const ForestNode *node = &nodes[at[lane]];
      const double threshold = thresholds[at[lane]];
      const double value = is_double ? ((const double *)x->data)[start + node->feature]
                                     : (double)((const float *)x->data)[start + node->feature];
      const int holds = (value <= threshold) & ((node->tests_equality ^ 1) | (value >= threshold));
      const int32_t next = node->children[holds + 2 * (value != value)];
      moved |= next ^ at[lane];
      at[lane] = next;
    }
  }
}

MSD_INLINE void forest_vote(const MsdCall *call, int32_t leaf, double *scores) {
  const ForestNode *node = (const ForestNode *)call->inputs[FOREST_NODES].data + leaf;
  const int32_t *targets = call->inputs[FOREST_VOTES].data;
  const double *weights = call->inputs[FOREST_WEIGHTS].data;
  const int64_t aggregate = call->params[FOREST_AGGREGATE];
  for (int32_t vote = node->first_vote; vote < node->first_vote + node->vote_count; vote++) {
    double *score = &scores[targets[vote]];
    const double weight = weights[vote];
    if (aggregate == FOREST_SUM) {
      *score += weight;
    } else if (aggregate == FOREST_MIN ? !(weight >= *score) : !(weight <= *score)) {
      *score = weight;
    }
  }
}

static void forest_rows(void *context, int64_t block, int32_t thread) {
  const MsdCall *call = context;
  const int32_t *roots = call->inputs[FOREST_ROOTS].data;
  const int64_t trees = call->inputs[FOREST_ROOTS].shape[0];
  const int64_t targets = call->outputs[0].shape[1];
  const int64_t first = block * FOREST_ROWS;
  const int64_t end = min_i64(first + FOREST_ROWS, call->outputs[0].shape[0]);
  double *scores = call->outputs[0].data;

  /* A minimum or a maximum is NaN until its first vote, and 0 if none comes. */
  const int sums = call->params[FOREST_AGGREGATE] == FOREST_SUM;
  for (int64_t i = first * targets; i < end * targets; i++) {
    scores[i] = sums ? 0 : __builtin_nan("");
  }
  for (int64_t tree = 0; tree < trees; tree += FOREST_LANES) {
    const int64_t lanes = min_i64(FOREST_LANES, trees - tree);
    for (int64_t row = first; row < end; row++) {
      int32_t at[FOREST_LANES];
      for (int lane = 0; lane < FOREST_LANES; lane++) {
        at[lane] = roots[tree + min_i64(lane, lanes - 1)];
      }
      if (item_size(&call->inputs[FOREST_X]) == sizeof(double)) {
        forest_descend(call, row, at, 1);
      } else {
        forest_descend(call, row, at, 0);
      }
      for (int lane = 0; lane < lanes; lane++) forest_vote(call, at[lane], scores + row * targets);
    }
  }
  for (int64_t i = first * targets; !sums && i < end * targets; i++) {
    if (scores[i] != scores[i]) scores[i] = 0;
  }
}

/* Dense float32 or float64 rows in, float64 scores out. */
static int forest(void *state, MsdCall *call) {
  const int64_t rows = call->outputs[0].shape[0];
  const int64_t work = rows * call->inputs[FOREST_ROOTS].shape[0] * FOREST_WALK_WORK;
  for_each_item(call, ceil_div(rows, FOREST_ROWS), work, forest_rows, call);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(forest, NULL))
