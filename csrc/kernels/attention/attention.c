/* Scaled dot-product attention, a few queries at a time, so that their scores stay in cache. */
#define MSD_EXTENSIONS "amx"

#include "kernels/attention/attention_decoding.h"
#include "kernels/attention/attention_matrices.h"
#include "kernels/common/stopping.h"
#include "kernels/common/token_spans.h"

/* Where the parts of one thread's workspace start, in floats. */
typedef struct AttentionScratch {
  int64_t score_stride, keys, values, spare, total;
} AttentionScratch;

/* How the queries are shared among items of work. */
typedef struct AttentionSplit {
  const AttentionJob *job;
  AttentionScratch at;
  int64_t heads; /* that an item has; they share their keys, which it packs once */
  int64_t parts, part_size;
} AttentionSplit;

static AttentionScratch attention_scratch(const AttentionJob *job) {
  const int64_t keys = job->keys, depth = job->depth, width = job->width;
  const bool packs = packs_keys(job);
  const int64_t gathered = gathers_keys(job) ? round_up(keys * max_i64(depth, width), PANEL) : 0;
  /* The spare panel lets a row's last vector be whole, and keeps rows out of one cache set. */
  AttentionScratch at = {.score_stride = round_up(keys, PANEL) + PANEL};
  at.keys = min_i64(job->queries, QUERY_BLOCK) * at.score_stride;
  at.values = at.keys + (packs ? head_matrix_floats(job, depth, keys) : 0);
  at.spare = at.values + (packs ? head_matrix_floats(job, keys, width) : 0);
  at.total = at.spare + (packs ? max_i64(gathered, head_product_floats(job))
                               : product_scratch_floats(max_i64(depth, keys)));
  return at;
}

typedef struct AttentionHead {
  int64_t batch, index;
  HeadMatrix keys, values;
  float *scores, *scratch;
  int64_t score_stride;
} AttentionHead;

static void attend_block(const AttentionJob *job, const AttentionHead *head, int64_t first,
                         int64_t count) {
  static const Epilogue unchanged = {0};
  const MsdCall *call = job->call;
  const MsdTensor *queries = &call->inputs[ATTENTION_QUERIES], *out = &call->outputs[0];
  const KeyRange span = {visible_keys(job, head->batch, first).first / KEY_UNIT * KEY_UNIT,
                         visible_keys(job, head->batch, first + count - 1).end};
  const Product scoring = {
      .rows = count,
      .columns = span.end - span.first,
      .depth = job->depth,
      .left = head_row(queries, head->batch, head->index, first),
      .left_stride = queries->strides[2],
      .right = matrix_from(head->keys.floats, 0, span.first),
      .out = head->scores + span.first,
      .out_stride = head->score_stride,
      .epilogue = &unchanged,
      .scratch = head->scratch,
  };
  if (job->depth) {
    multiply_by_head(&scoring, &head->keys, 0, span.first);
  } else { /* the bias has the scores */
    memset(head->scores, 0, (size_t)(count * head->score_stride) * sizeof(float));
  }

  ScoreBlock block;
  block.rows = count;
  block.scores = head->scores;
  block.stride = head->score_stride;
  for (int64_t row = 0; row < count; row++) {
    assign_row(&block, row, call, head->batch, head->index, first + row, 0);
    block.ranges[row] = job->has_window ? visible_keys(job, head->batch, first + row) : span;
  }
  weigh_scores(job, &block, span, (Undefined)call->params[ATTENTION_UNDEFINED]);

  const Product mixing = {
      .rows = count,
      .columns = job->width,
      .depth = span.end - span.first,
      .left = head->scores + span.first,
      .left_stride = head->score_stride,
      .right = matrix_from(head->values.floats, span.first, 0),
      .out = head_row(out, head->batch, head->index, first),
      .out_stride = out->strides[2],
      .epilogue = &unchanged,
      .scratch = head->scratch,
  };
  multiply_by_head(&mixing, &head->values, span.first, 0);
  allow_stop(call);
  if (apply_factors(&block, mixing.out, mixing.out_stride, job->width)) return;
  /* Very large values may overflow only because the weights were not normalised first. */
  apply_factors(&block, block.scores + span.first, block.stride, mixing.depth);
  multiply(&mixing);
}

/* The first `count` keys or values of a head, a row for each. They may be gathered in `spare`. */
static RightMatrix head_matrix(const AttentionJob *job, int32_t input, int64_t batch, int64_t head,
                               int64_t count, float *spare) {
  const MsdTensor *tensor = &job->call->inputs[input];
  if (!gathers_keys(job)) {
    return plain_matrix(head_row(tensor, batch, head, 0), tensor->strides[2], tensor->strides[3]);
  }
  const int64_t earlier = min_i64(count, earlier_keys(job, batch)), width = tensor->shape[3];
  gather_rows(spare, tensor, batch, head, (KeyRange){0, earlier});
  if (earlier < count) {
    const MsdTensor *latest = tensor + (ATTENTION_NEW_KEYS - ATTENTION_KEYS);
    gather_rows(spare + earlier * width, latest, batch, head, (KeyRange){0, count - earlier});
  }
  return plain_matrix(spare, width, 1);
}

static void attend_in(float *workspace, const AttentionSplit *split, int64_t item) {
  const AttentionJob *job = split->job;
  const AttentionScratch at = split->at;
  const int64_t first_head = item / split->parts * split->heads;
  /* Under a causal mask the last part is the longest, so it starts first. */
  const int64_t first = (split->parts - 1 - item % split->parts) * split->part_size;
  const int64_t end = min_i64(first + split->part_size, job->queries);
  AttentionHead head = {
      .batch = first_head / job->heads,
      .index = first_head % job->heads,
      .scores = workspace,
      .scratch = workspace + at.spare,
      .score_stride = at.score_stride,
  };
  const int64_t shared = head.index / job->group;
  const int64_t used = visible_keys(job, head.batch, end - 1).end;
  const RightMatrix keys = head_matrix(job, ATTENTION_KEYS, head.batch, shared, used, head.scratch);
  head.keys.floats = plain_matrix(keys.data, keys.column_stride, keys.depth_stride);
  if (packs_keys(job)) {
    head.keys = pack_head(job, workspace + at.keys, head.keys.floats, job->depth, used);
  }
  head.values.floats = head_matrix(job, ATTENTION_VALUES, head.batch, shared, used, head.scratch);
  if (packs_keys(job)) {
    head.values = pack_head(job, workspace + at.values, head.values.floats, used, job->width);
  }
  for (int64_t done = 0; done < split->heads; done++, head.index++) {
    for (int64_t query = first; query < end; query += QUERY_BLOCK) {
      attend_block(job, &head, query, min_i64(QUERY_BLOCK, end - query));
    }
  }
}

static void attend_part(void *context, int64_t item, int32_t thread) {
  const AttentionSplit *split = context;
  attend_in((float *)split->job->call->workspace + thread * split->at.total, split, item);
}

MSD_INLINE bool shares_evenly(int64_t items, int32_t threads) {
  return items >= 4 * threads || items % threads == 0;
}

static void attend_in_blocks(const AttentionJob *job) {
  const int64_t heads = job->call->outputs[0].shape[0] * job->heads;
  const int64_t work = heads * (job->queries + 8) * job->keys * (job->depth + job->width + 32);
  const int32_t threads = useful_threads(job->call, work);
  AttentionSplit split = {job, attention_scratch(job), 1, 1, job->queries};
  if (shares_evenly(heads / job->group, threads)) {
    split.heads = job->group;
  } else if (!shares_evenly(heads, threads)) {
    split.part_size = round_up(ceil_div(job->queries, threads), QUERY_BLOCK);
    split.parts = ceil_div(job->queries, split.part_size);
  }
  for_each_item(job->call, heads / split.heads * split.parts, work, attend_part, &split);
}

static int attention_f32(void *state, MsdCall *call) {
  const AttentionJob job = attention_job(call);
  for (int64_t batch = 0; job.has_new_keys && batch < call->outputs[0].shape[0]; batch++) {
    if (first_position(&job, batch) > call->inputs[ATTENTION_KEYS].shape[2]) {
      return fail(call, "a sequence's length is out of range for the cache");
    }
  }
  if (is_decoding(&job)) {
    decode(&job);
  } else {
    attend_in_blocks(&job);
  }
  return MSD_OK;
}

static int64_t attention_f32_workspace(void *state, const MsdCall *call) {
  const AttentionJob job = attention_job(call);
  const int64_t floats = is_decoding(&job) ? decoding_scratch(&job).total
                                           : call->threads->count * attention_scratch(&job).total;
  return floats * (int64_t)sizeof(float);
}

/* Ragged attention: the queries, keys and values of all rows lie in one long sequence, and the
 * masks are those of the padded batch. Its spans stand in the place of the lengths. */
enum { RAGGED_SPANS = ATTENTION_LENGTHS };
enum { RAGGED_WIDTH = ATTENTION_UNDEFINED + 1 };

/* The call of ordinary attention on one row. The output is the last of its tensors. */
typedef struct RaggedRow {
  MsdCall call;
  MsdTensor tensors[RAGGED_SPANS + 1];
  int64_t shapes[RAGGED_SPANS + 1][4];
} RaggedRow;

static AttentionJob ragged_job(RaggedRow *row, const MsdCall *call, int64_t batch, TokenSpan span) {
  for (int32_t index = 0; index <= RAGGED_SPANS; index++) {
    const MsdTensor *whole = index == RAGGED_SPANS ? &call->outputs[0] : &call->inputs[index];
    MsdTensor *part = &row->tensors[index];
    *part = *whole;
    if (whole->ndim < 0) continue;
    const bool is_mask = index == ATTENTION_KEEP || index == ATTENTION_BIAS;
    int64_t *shape = row->shapes[index];
    shape[0] = 1;
    shape[1] = whole->shape[1];
    shape[2] = span.length;
    shape[3] = is_mask ? span.length : whole->shape[3];
    part->shape = shape;
    if (!whole->data) continue; /* as when the workspace is sized */
    part->data = is_mask
                     ? (char *)head_row(whole, batch, 0, span.start) + span.start * item_size(whole)
                     : head_row(whole, 0, 0, span.offset);
  }
  row->call = *call;
  row->call.inputs = row->tensors;
  row->call.input_count = RAGGED_SPANS;
  row->call.outputs = &row->tensors[RAGGED_SPANS];
  return attention_job(&row->call);
}

/* The floats that a thread needs for a row of any length. The shortest are not packed. */
static int64_t ragged_scratch(const MsdCall *call) {
  const int64_t lengths[] = {DOT_PRODUCT_WIDTH, call->params[RAGGED_WIDTH]};
  int64_t most = 0;
  for (int index = 0; index < 2; index++) {
    RaggedRow row;
    const AttentionJob job = ragged_job(&row, call, 0, (TokenSpan){0, lengths[index], 0});
    most = max_i64(most, attention_scratch(&job).total);
  }
  return most;
}

typedef struct RaggedSplit {
  const MsdCall *call;
  int64_t heads, parts, scratch;
} RaggedSplit;

static void attend_ragged_part(void *context, int64_t item, int32_t thread) {
  const RaggedSplit *ragged = context;
  const MsdCall *call = ragged->call;
  const int64_t per_row = ragged->heads * ragged->parts, batch = item / per_row;
  const TokenSpan span = ((const TokenSpan *)call->inputs[RAGGED_SPANS].data)[batch];
  const int64_t part_size = round_up(ceil_div(span.length, ragged->parts), QUERY_BLOCK);
  if ((ragged->parts - 1 - item % ragged->parts) * part_size >= span.length) return;
  RaggedRow row;
  const AttentionJob job = ragged_job(&row, call, batch, span);
  const AttentionSplit split = {&job, attention_scratch(&job), 1, ragged->parts, part_size};
  attend_in((float *)call->workspace + thread * ragged->scratch, &split, item % per_row);
}

static int ragged_attention_f32(void *state, MsdCall *call) {
  const MsdTensor *spans = &call->inputs[RAGGED_SPANS];
  const int64_t *shape = call->outputs[0].shape, heads = spans->shape[0] * shape[1];
  if (!spans_fit(spans, call->params[RAGGED_WIDTH], shape[2])) return fail(call, SPANS_DO_NOT_FIT);
  int64_t scores = 0;
  for (int64_t row = 0; row < spans->shape[0]; row++) {
    const int64_t length = ((const TokenSpan *)spans->data)[row].length;
    scores += shape[1] * (length + 8) * length;
  }
  const int64_t work = scores * (call->inputs[ATTENTION_KEYS].shape[3] + shape[3] + 32);
  const int32_t threads = useful_threads(call, work);
  const int64_t parts = shares_evenly(heads, threads) ? 1 : threads;
  RaggedSplit ragged = {call, shape[1], parts, ragged_scratch(call)};
  for_each_item(call, heads * parts, work, attend_ragged_part, &ragged);
  return MSD_OK;
}

static int64_t ragged_attention_f32_workspace(void *state, const MsdCall *call) {
  return call->threads->count * ragged_scratch(call) * (int64_t)sizeof(float);
}

MSD_KERNELS(MSD_KERNEL(attention_f32, attention_f32_workspace),
            MSD_KERNEL(ragged_attention_f32, ragged_attention_f32_workspace))
