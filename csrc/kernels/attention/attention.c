/* Scaled dot-product attention, a few queries at a time, so that their scores stay in cache. */
#include "kernels/common/stopping.h"
#include "kernels/linalg/gemm_product.h"

/* Every tensor but the lengths is [batch, heads, positions, width]. Keys and values may have fewer
 * heads, and any strides; the others have contiguous rows. The last three may be left out. */
enum {
  ATTENTION_QUERIES,
  ATTENTION_KEYS,
  ATTENTION_VALUES,
  ATTENTION_KEEP,    /* booleans: a score that is not kept becomes the fill */
  ATTENTION_BIAS,    /* added to the scores after that */
  ATTENTION_LENGTHS, /* int64 [batch]: how many keys are valid; the queries are the last of them */
};

enum {
  ATTENTION_SCALE,
  ATTENTION_SOFTCAP, /* 0 for none */
  ATTENTION_FILL,
  ATTENTION_FIRST_POSITION, /* of the queries among the keys, where there are no lengths */
  ATTENTION_LEFT_WINDOW,    /* how many earlier keys a query sees; negative for all */
  ATTENTION_RIGHT_WINDOW,   /* how many later ones */
  ATTENTION_UNDEFINED,
};

/* What becomes of weights that the softmax leaves undefined. */
typedef enum Undefined {
  UNDEFINED_STAYS_NAN,
  UNDEFINED_ZERO_IF_BLIND, /* zeros where every score is minus infinity */
  UNDEFINED_ZERO,
} Undefined;

/* A multiple of the height of every tile that is often used. */
#define QUERY_BLOCK 30
/* Until they are normalised, weights are 2 to this power too large. That keeps the least of them,
 * and its products, from being subnormal, which is very slow on some processors. */
#define WEIGHT_LIFT 35

typedef struct AttentionJob {
  const MsdCall *call;
  int64_t heads, group, queries, keys, depth, width;
  int64_t parts, part_size; /* how the queries of a head are shared among threads */
  float scale, softcap, fill;
  bool has_window;
} AttentionJob;

/* The keys from `first` up to `end`. */
typedef struct KeyRange {
  int64_t first, end;
} KeyRange;

/* Where the parts of one thread's workspace start, in floats. */
typedef struct AttentionScratch {
  int64_t score_stride, keys, values, product, total;
} AttentionScratch;

static AttentionScratch attention_scratch(const MsdCall *call) {
  const int64_t *shape = call->inputs[ATTENTION_KEYS].shape;
  const int64_t queries = call->outputs[0].shape[2], width = call->outputs[0].shape[3];
  const int64_t keys = shape[2], depth = shape[3];
  const bool packs = queries > DOT_PRODUCT_WIDTH;
  /* The spare panel lets a row's last vector be whole, and keeps rows out of one cache set. */
  AttentionScratch at = {.score_stride = round_up(keys, PANEL) + PANEL};
  at.keys = min_i64(queries, QUERY_BLOCK) * at.score_stride;
  at.values = at.keys + (packs ? packed_floats(depth, keys) : 0);
  at.product = at.values + (packs ? packed_floats(keys, width) : 0);
  at.total = at.product + (packs ? 0 : product_scratch_floats(max_i64(depth, keys)));
  return at;
}

MSD_INLINE void *head_row(const MsdTensor *tensor, int64_t batch, int64_t head, int64_t row) {
  if (!tensor) return NULL;
  const int64_t *strides = tensor->strides;
  const int64_t offset = batch * strides[0] + head * strides[1] + row * strides[2];
  return (char *)tensor->data + offset * item_size(tensor);
}

static KeyRange visible_keys(const AttentionJob *job, int64_t batch, int64_t query) {
  const int64_t *params = job->call->params;
  const MsdTensor *lengths = optional_input(job->call, ATTENTION_LENGTHS);
  int64_t position = params[ATTENTION_FIRST_POSITION] + query;
  KeyRange range = {0, job->keys};
  if (lengths) {
    const int64_t length = ((const int64_t *)lengths->data)[batch * lengths->strides[0]];
    const int64_t bounded = max_i64(0, min_i64(length, INT32_MAX));
    position = bounded - job->queries + query;
    range.end = min_i64(range.end, bounded);
  }
  if (params[ATTENTION_RIGHT_WINDOW] >= 0) {
    range.end = max_i64(0, min_i64(range.end, position + params[ATTENTION_RIGHT_WINDOW] + 1));
  }
  if (params[ATTENTION_LEFT_WINDOW] >= 0) {
    range.first = min_i64(range.end, max_i64(0, position - params[ATTENTION_LEFT_WINDOW]));
  }
  return range;
}

MSD_INLINE vi load_booleans(const uint8_t *from, int count) {
#if defined(MSD_AVX512)
  return (vi)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((__mmask16)((1u << count) - 1), from)) != 0;
#else
  vi lanes = {0};
  if (count == LANES) {
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = from[lane];
  } else {
    for (int lane = 0; lane < count; lane++) lanes[lane] = from[lane];
  }
  return lanes != 0;
#endif
}

/* Quicker than vf_max_lanes, as it may overlook a NaN. */
MSD_INLINE float largest_lane(vf x) {
#if defined(MSD_AVX512)
  return _mm512_reduce_max_ps(x);
#else
  float largest = x[0];
  for (int lane = 1; lane < LANES; lane++) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
#endif
}

/* The scores of a block of queries. Each pass over them finishes all rows before the next starts,
 * so that one row's reduction across lanes overlaps the work on the next. */
typedef struct ScoreBlock {
  int64_t rows;
  float *scores;
  const uint8_t *keep;
  const float *bias;
  int64_t stride, keep_stride, bias_stride;
  KeyRange ranges[QUERY_BLOCK];
  float peaks[QUERY_BLOCK];
  float factors[QUERY_BLOCK]; /* what normalises each row's weights */
} ScoreBlock;

/* What is done to a row's scores. Each pointer is NULL where there is no such mask. */
typedef struct RowMasks {
  float scale, softcap, fill;
  const uint8_t *keep;
  const float *bias;
} RowMasks;

MSD_INLINE vf masked_scores(const RowMasks *masks, const float *scores, int64_t key, int count) {
  vf x = vf_load(scores + key) * masks->scale;
  if (masks->softcap != 0) x = vf_tanh(x / masks->softcap) * masks->softcap;
  if (masks->keep) x = vf_select(load_booleans(masks->keep + key, count), x, vf_splat(masks->fill));
  return masks->bias ? x + load_lanes(masks->bias + key, count) : x;
}

/* Scales and masks the scores, and finds each row's peak. A NaN may be missing from that, but it
 * reaches the total. A row's last vector is filled up with minus infinity. */
MSD_INLINE void mask_scores(const AttentionJob *job, ScoreBlock *block, bool is_capped,
                            bool has_keep, bool has_bias) {
  const vf lowest = vf_splat(-INFINITY);
  RowMasks masks = {
      .scale = job->scale, .softcap = is_capped ? job->softcap : 0, .fill = job->fill};
  for (int64_t row = 0; row < block->rows; row++) {
    float *scores = block->scores + row * block->stride;
    if (has_keep) masks.keep = block->keep + row * block->keep_stride;
    if (has_bias) masks.bias = block->bias + row * block->bias_stride;
    const KeyRange range = block->ranges[row];
    vf peaks = lowest;
    int64_t key = range.first;
    for (; key + LANES <= range.end; key += LANES) {
      const vf x = masked_scores(&masks, scores, key, LANES);
      vf_store(scores + key, x);
      peaks = vf_at_least(peaks, x);
    }
    if (key < range.end) {
      const int count = (int)(range.end - key);
      const vf x =
          vf_select(vi_first_lanes(count), masked_scores(&masks, scores, key, count), lowest);
      vf_store(scores + key, x);
      peaks = vf_at_least(peaks, x);
    }
    block->peaks[row] = largest_lane(peaks);
  }
}

/* exp(below_peak), lifted. */
MSD_INLINE vf weight_of(vf below_peak) {
  vf shifted;
#if defined(MSD_AVX512)
  const vf fraction = vf_exp_fraction(below_peak, (float)(1LL << WEIGHT_LIFT), &shifted);
  const vf weight = _mm512_scalef_ps(fraction, shifted - ROUNDING_SHIFT);
#else
  const vf fraction = vf_exp_fraction(below_peak, 1.0f, &shifted);
  const vf weight = fraction * (vf)(((vu)shifted + 127 + WEIGHT_LIFT) << 23);
#endif
  return vf_select_below(below_peak, VANISHING_EXPONENT, vf_zero(), weight);
}

/* Turns scores into weights that are not yet normalised, and finds the factors that will be. */
static void weigh_scores(const AttentionJob *job, ScoreBlock *block) {
  if (job->softcap != 0 || block->keep) {
    mask_scores(job, block, job->softcap != 0, block->keep, block->bias);
  } else if (block->bias) {
    mask_scores(job, block, false, false, true);
  } else {
    mask_scores(job, block, false, false, false);
  }
  const Undefined undefined = (Undefined)job->call->params[ATTENTION_UNDEFINED];
  for (int64_t row = 0; row < block->rows; row++) {
    float *scores = block->scores + row * block->stride;
    const KeyRange range = block->ranges[row];
    const bool may_be_blind = block->peaks[row] == -INFINITY && undefined != UNDEFINED_STAYS_NAN;
    const vf shift = vf_splat(may_be_blind ? 0.0f : block->peaks[row]);
    vf totals = vf_zero();
    for (int64_t key = range.first; key < range.end; key += LANES) {
      const vf weight = weight_of(vf_load(scores + key) - shift);
      vf_store(scores + key, weight);
      totals += weight;
    }
    block->factors[row] = vf_sum_lanes(totals);
  }
  for (int64_t row = 0; row < block->rows; row++) {
    const float total = block->factors[row];
    const bool is_dropped = total == 0 || (total != total && undefined == UNDEFINED_ZERO);
    block->factors[row] = is_dropped ? 0.0f : 1.0f / total;
    if (is_dropped) block->ranges[row].end = block->ranges[row].first;
  }
}

/* Multiplies each row by its factor, and tells whether all the results are finite. */
static bool apply_factors(const ScoreBlock *block, float *rows, int64_t stride, int64_t width) {
  vf zeros = vf_zero(); /* until an infinity or a NaN makes them NaN */
  for (int64_t row = 0; row < block->rows; row++) {
    const float factor = block->factors[row];
    vf own = vf_zero();
    for (int64_t column = 0; column < width; column += LANES) {
      const int count = (int)min_i64(LANES, width - column);
      float *at = rows + row * stride + column;
      const vf scaled = load_lanes(at, count) * factor;
      store_lanes(at, scaled, count);
      own = vf_fma(scaled, vf_zero(), own);
    }
    zeros += own;
  }
  return !vi_any(zeros != zeros);
}

typedef struct AttentionHead {
  int64_t batch, index;
  RightMatrix keys, values;
  float *scores, *scratch;
  int64_t score_stride;
} AttentionHead;

static void attend_block(const AttentionJob *job, const AttentionHead *head, int64_t first,
                         int64_t count) {
  static const Epilogue unchanged = {0};
  const MsdCall *call = job->call;
  const MsdTensor *queries = &call->inputs[ATTENTION_QUERIES], *out = &call->outputs[0];
  const MsdTensor *keep = optional_input(call, ATTENTION_KEEP);
  const MsdTensor *bias = optional_input(call, ATTENTION_BIAS);
  const KeyRange span = {visible_keys(job, head->batch, first).first / PANEL * PANEL,
                         visible_keys(job, head->batch, first + count - 1).end};
  const Product scoring = {
      .rows = count,
      .columns = span.end - span.first,
      .depth = job->depth,
      .left = head_row(queries, head->batch, head->index, first),
      .left_stride = queries->strides[2],
      .right = matrix_from(head->keys, 0, span.first),
      .out = head->scores + span.first,
      .out_stride = head->score_stride,
      .epilogue = &unchanged,
      .scratch = head->scratch,
  };
  multiply(&scoring);

  ScoreBlock block;
  block.rows = count;
  block.scores = head->scores;
  block.stride = head->score_stride;
  block.keep = head_row(keep, head->batch, head->index, first);
  block.keep_stride = keep ? keep->strides[2] : 0;
  block.bias = head_row(bias, head->batch, head->index, first);
  block.bias_stride = bias ? bias->strides[2] : 0;
  for (int64_t row = 0; row < count; row++) {
    block.ranges[row] = job->has_window ? visible_keys(job, head->batch, first + row) : span;
  }
  weigh_scores(job, &block);
  for (int64_t row = 0; row < count; row++) {
    float *weights = block.scores + row * block.stride;
    for (int64_t key = span.first; key < block.ranges[row].first; key++) weights[key] = 0;
    for (int64_t key = block.ranges[row].end; key < span.end; key++) weights[key] = 0;
  }

  const Product mixing = {
      .rows = count,
      .columns = job->width,
      .depth = span.end - span.first,
      .left = head->scores + span.first,
      .left_stride = head->score_stride,
      .right = matrix_from(head->values, span.first, 0),
      .out = head_row(out, head->batch, head->index, first),
      .out_stride = out->strides[2],
      .epilogue = &unchanged,
      .scratch = head->scratch,
  };
  multiply(&mixing);
  allow_stop(call);
  if (apply_factors(&block, mixing.out, mixing.out_stride, job->width)) return;
  /* Very large values may overflow only because the weights were not normalised first. */
  apply_factors(&block, block.scores + span.first, block.stride, mixing.depth);
  multiply(&mixing);
}

static void attend_part(void *context, int64_t item, int32_t thread) {
  const AttentionJob *job = context;
  const MsdTensor *keys = &job->call->inputs[ATTENTION_KEYS];
  const MsdTensor *values = &job->call->inputs[ATTENTION_VALUES];
  const AttentionScratch at = attention_scratch(job->call);
  float *workspace = (float *)job->call->workspace + thread * at.total;
  const int64_t batch = item / job->parts / job->heads, index = item / job->parts % job->heads;
  const int64_t shared = index / job->group;
  AttentionHead head = {
      .batch = batch,
      .index = index,
      .keys = plain_matrix(head_row(keys, batch, shared, 0), keys->strides[3], keys->strides[2]),
      .values =
          plain_matrix(head_row(values, batch, shared, 0), values->strides[2], values->strides[3]),
      .scores = workspace,
      .scratch = workspace + at.product,
      .score_stride = at.score_stride,
  };
  const int64_t first = item % job->parts * job->part_size;
  const int64_t end = min_i64(first + job->part_size, job->queries);
  if (job->queries > DOT_PRODUCT_WIDTH) {
    const int64_t used = visible_keys(job, batch, end - 1).end;
    head.keys = pack_matrix(workspace + at.keys, &head.keys, job->depth, used);
    head.values = pack_matrix(workspace + at.values, &head.values, used, job->width);
  }
  for (int64_t query = first; query < end; query += QUERY_BLOCK) {
    attend_block(job, &head, query, min_i64(QUERY_BLOCK, end - query));
  }
}

static int attention_f32(void *state, MsdCall *call) {
  const int64_t *shape = call->outputs[0].shape, *key_shape = call->inputs[ATTENTION_KEYS].shape;
  AttentionJob job = {
      .call = call,
      .heads = shape[1],
      .group = shape[1] / key_shape[1],
      .queries = shape[2],
      .keys = key_shape[2],
      .depth = key_shape[3],
      .width = shape[3],
      .parts = 1,
      .part_size = shape[2],
      .scale = (float)real_param(call, ATTENTION_SCALE),
      .softcap = (float)real_param(call, ATTENTION_SOFTCAP),
      .fill = (float)real_param(call, ATTENTION_FILL),
      .has_window =
          call->params[ATTENTION_LEFT_WINDOW] >= 0 || call->params[ATTENTION_RIGHT_WINDOW] >= 0,
  };
  const int64_t heads = shape[0] * job.heads;
  const int64_t work = heads * (job.queries + 8) * job.keys * (job.depth + job.width + 32);
  const int32_t threads = useful_threads(call, work);
  if (heads < 4 * threads && heads % threads != 0) {
    job.part_size = round_up(ceil_div(job.queries, threads), QUERY_BLOCK);
    job.parts = ceil_div(job.queries, job.part_size);
  }
  for_each_item(call, heads * job.parts, work, attend_part, &job);
  return MSD_OK;
}

static int64_t attention_f32_workspace(void *state, const MsdCall *call) {
  return call->threads->count * attention_scratch(call).total * (int64_t)sizeof(float);
}

MSD_KERNELS(MSD_KERNEL(attention_f32, attention_f32_workspace))
