/* Sums of decision trees over float32 rows, from the tables of operators/ml/_ranges.py.
 *
 * Each feature becomes an unsigned key of the same order, with 0 for NaN. Every test, and where it
 * sends NaN, is then one range of keys. */
#include "kernels/common/common.h"
#include "simd/vector.h"

enum { RANGES_X, RANGES_NODES, RANGES_TREES, RANGES_LISTED, RANGES_VOTES };
enum { RANGES_FEATURES };

enum {
  RANGES_LANES = 8,          /* walks that go side by side, so that their loads overlap */
  RANGES_GROUP = 32,         /* rows whose keys lie together for each feature */
  RANGES_BLOCK_KEYS = 32768, /* keys of the rows that share a tree while it is in the cache */
  RANGES_MAX_GROUPS = 16,
  RANGES_WALK_WORK = 60, /* one walk's cost in multiply-adds */
};

/* Keys from `low` to `low + span` go to `child`, and others to the node after it. A leaf takes all
 * keys, is its own child, and has its first vote in `low`. */
typedef struct RangeNode {
  uint32_t low, span, feature, child;
} RangeNode;

/* A small tree also lists its tests, each after those that lead to it. */
typedef struct RangeTree {
  int32_t root, first_listed, listed, depth;
} RangeTree;

typedef struct RangeVote {
  double weight;
  int32_t target, is_last;
} RangeVote;

typedef struct RangeForest {
  const float *x;
  const RangeNode *nodes;
  const RangeTree *trees;
  const uint32_t *listed;
  const RangeVote *votes;
  double *scores;
  uint32_t *keys;
  int64_t rows, width, features, tree_count, targets, block_rows;
} RangeForest;

MSD_INLINE uint32_t key_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  const uint32_t size = bits & 0x7FFFFFFFu;
  const uint32_t key = bits >> 31 ? 0x80000000u - size : 0x80000000u + size;
  return size > 0x7F800000u ? 0 : key;
}

/* Moves each of `at` down to its leaf. The strides are those between the keys of two features, and
 * of two lanes. */
MSD_INLINE void walk_ranges(const RangeNode *nodes, const uint32_t *keys, uint64_t feature_stride,
                            int lane_stride, uint32_t *at) {
  for (;;) {
    uint32_t spans = UINT32_MAX;
    UNROLLED for (int lane = 0; lane < RANGES_LANES; lane++) spans &= nodes[at[lane]].span;
    if (spans == UINT32_MAX) return;
    for (int step = 0; step < 3; step++) {
      UNROLLED for (int lane = 0; lane < RANGES_LANES; lane++) {
        const RangeNode *node = &nodes[at[lane]];
        const uint32_t key = keys[node->feature * feature_stride + lane * lane_stride];
        at[lane] = node->child + (key - node->low > node->span);
        OPAQUE(at[lane]); /* or GCC makes vectors of the lanes, element by element */
      }
    }
  }
}

/* Puts every test of a tree to all rows of a group, and moves those that stand at it. */
MSD_INLINE void test_all_ranges(const RangeForest *forest, const RangeTree *tree,
                                const uint32_t *keys, uint32_t *leaves) {
  enum { VECTORS = RANGES_GROUP / LANES };
  vu at[VECTORS];
  UNROLLED for (int i = 0; i < VECTORS; i++) at[i] = (vu){0} + (uint32_t)tree->root;
  for (int32_t test = 0; test < tree->listed; test++) {
    const uint32_t place = forest->listed[tree->first_listed + test];
    const RangeNode node = forest->nodes[place];
    const vu *column = (const vu *)(keys + (uint64_t)node.feature * RANGES_GROUP);
    /* Most vector units compare only signed numbers. */
    const uint32_t low = node.low ^ 0x80000000u;
    const int32_t span = (int32_t)(node.span ^ 0x80000000u);
    UNROLLED for (int i = 0; i < VECTORS; i++) {
      const vu distance = node.child - place - (vu)((vi)(column[i] - low) > span);
      at[i] += distance & (vu)(at[i] == place);
    }
  }
  memcpy(leaves, at, sizeof at);
}

MSD_INLINE int is_cheaper_to_test_all(const RangeTree *tree) {
  const int cycles_per_test = 2 + 3 * RANGES_GROUP / LANES / 2;
  return tree->listed >= 0 && tree->listed * cycles_per_test <= tree->depth * 2 * RANGES_GROUP;
}

MSD_INLINE void add_votes(const RangeForest *forest, uint32_t leaf, double *scores) {
  const RangeVote *vote = &forest->votes[forest->nodes[leaf].low];
  do {
    scores[vote->target] += vote->weight;
  } while (!vote++->is_last);
}

/* Too few rows to fill the lanes: those take different trees. */
static void score_row(const RangeForest *forest, int64_t row, uint32_t *keys) {
  const float *x = forest->x + row * forest->width;
  for (int64_t feature = 0; feature < forest->features; feature++) {
    keys[feature] = key_of(x[feature]);
  }
  for (int64_t tree = 0; tree < forest->tree_count; tree += RANGES_LANES) {
    const int64_t lanes = min_i64(RANGES_LANES, forest->tree_count - tree);
    uint32_t at[RANGES_LANES];
    UNROLLED for (int lane = 0; lane < RANGES_LANES; lane++) {
      at[lane] = (uint32_t)forest->trees[tree + min_i64(lane, lanes - 1)].root;
    }
    walk_ranges(forest->nodes, keys, 1, 0, at);
    UNROLLED for (int lane = 0; lane < RANGES_LANES; lane++) {
      if (lane < lanes) add_votes(forest, at[lane], forest->scores + row * forest->targets);
    }
  }
}

/* Keys as [group][feature][row of the group]. The last row fills up its group. */
static void gather_keys(const RangeForest *forest, int64_t first, int64_t rows, uint32_t *keys) {
  for (int64_t group = 0; group < rows; group += RANGES_GROUP) {
    const float *starts[RANGES_GROUP];
    for (int row = 0; row < RANGES_GROUP; row++) {
      starts[row] = forest->x + (first + min_i64(group + row, rows - 1)) * forest->width;
    }
    for (int64_t feature = 0; feature < forest->features; feature++, keys += RANGES_GROUP) {
      float column[RANGES_GROUP];
      for (int row = 0; row < RANGES_GROUP; row++) column[row] = starts[row][feature];
      for (int row = 0; row < RANGES_GROUP; row++) keys[row] = key_of(column[row]);
    }
  }
}

static void find_leaves(const RangeForest *forest, const RangeTree *tree, const uint32_t *keys,
                        int64_t rows, uint32_t *leaves) {
  if (is_cheaper_to_test_all(tree)) {
    test_all_ranges(forest, tree, keys, leaves);
    return;
  }
  for (int64_t row = 0; row < rows; row += RANGES_LANES) {
    uint32_t at[RANGES_LANES];
    UNROLLED for (int lane = 0; lane < RANGES_LANES; lane++) at[lane] = (uint32_t)tree->root;
    walk_ranges(forest->nodes, keys + row, RANGES_GROUP, 1, at);
    UNROLLED for (int lane = 0; lane < RANGES_LANES; lane++) leaves[row + lane] = at[lane];
  }
}

/* Each row adds its votes in the order of the trees, so its score does not depend on the batch. */
static void score_block(void *context, int64_t block, int32_t thread) {
  const RangeForest forest = *(const RangeForest *)context;
  const int64_t first = block * forest.block_rows;
  const int64_t rows = min_i64(forest.block_rows, forest.rows - first);
  uint32_t *keys = forest.keys + thread * forest.block_rows * forest.features;
  double *scores = forest.scores + first * forest.targets;
  memset(scores, 0, (size_t)(rows * forest.targets) * sizeof(double));
  if (rows < RANGES_LANES) {
    for (int64_t row = 0; row < rows; row++) score_row(&forest, first + row, keys);
    return;
  }
  gather_keys(&forest, first, rows, keys);
  for (int64_t tree = 0; tree < forest.tree_count; tree++) {
    for (int64_t group = 0; group < rows; group += RANGES_GROUP) {
      const int64_t count = min_i64(RANGES_GROUP, rows - group);
      uint32_t leaves[RANGES_GROUP];
      find_leaves(&forest, &forest.trees[tree], keys + group * forest.features, count, leaves);
      for (int64_t row = 0; row < count; row++) {
        add_votes(&forest, leaves[row], scores + (group + row) * forest.targets);
      }
    }
  }
}

static int64_t forest_ranges_work(const MsdCall *call) {
  return call->outputs[0].shape[0] * call->inputs[RANGES_TREES].shape[0] * RANGES_WALK_WORK;
}

static int64_t rows_of_block(const MsdCall *call) {
  const int64_t fitting = RANGES_BLOCK_KEYS / RANGES_GROUP / call->params[RANGES_FEATURES];
  const int64_t items = useful_items(call, forest_ranges_work(call), 2);
  const int64_t share = ceil_div(call->outputs[0].shape[0], items * RANGES_GROUP);
  return RANGES_GROUP * max_i64(1, min_i64(min_i64(fitting, RANGES_MAX_GROUPS), share));
}

static int64_t forest_ranges_workspace(void *state, const MsdCall *call) {
  const int64_t keys = rows_of_block(call) * call->params[RANGES_FEATURES];
  return call->threads->count * keys * (int64_t)sizeof(uint32_t);
}

/* Dense rows in, float64 scores out. */
static int forest_ranges(void *state, MsdCall *call) {
  RangeForest forest = {
      .x = call->inputs[RANGES_X].data,
      .nodes = call->inputs[RANGES_NODES].data,
      .trees = call->inputs[RANGES_TREES].data,
      .listed = call->inputs[RANGES_LISTED].data,
      .votes = call->inputs[RANGES_VOTES].data,
      .scores = call->outputs[0].data,
      .keys = call->workspace,
      .rows = call->outputs[0].shape[0],
      .width = call->inputs[RANGES_X].shape[1],
      .features = call->params[RANGES_FEATURES],
      .tree_count = call->inputs[RANGES_TREES].shape[0],
      .targets = call->outputs[0].shape[1],
      .block_rows = rows_of_block(call),
  };
  const int64_t blocks = parts_of(forest.rows, forest.block_rows);
  for_each_item(call, blocks, forest_ranges_work(call), score_block, &forest);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(forest_ranges, forest_ranges_workspace))
