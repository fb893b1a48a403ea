/* Attention for a few queries, which is bound by reading the keys and values.
 *
 * Each is read once, for all the heads that share it. They go in chunks, each with a softmax of its
 * own, whose results are then merged. So threads can share a head, and their number changes no bit.
 */
#ifndef MSD_KERNELS_ATTENTION_DECODING_H
#define MSD_KERNELS_ATTENTION_DECODING_H

#include "kernels/attention/attention_products.h"
#include "kernels/attention/attention_weights.h"

#define MAX_DECODING_QUERIES 4
/* Packing more keys than a chunk has does not pay for so few either, as a drafted reply has. */
#define MAX_DRAFTED_QUERIES 8
#define KEY_CHUNK 256
/* Whole vectors on every level, with room for a row's last one to start anywhere. */
#define CHUNK_STRIDE (KEY_CHUNK + 16)
/* Reading a float from memory takes about as long as so many multiply-adds. */
#define READING_WORK 8

/* In floats. Each thread has scores, and then rows to widen. Each chunk of each key head has a row
 * of results for each of its queries, then their peaks, and then their totals. */
typedef struct DecodingScratch {
  int64_t widened, per_thread, chunks, per_chunk, total;
} DecodingScratch;

typedef struct Decoding {
  const AttentionJob *job;
  DecodingScratch at;
  int64_t rows;        /* the queries of all heads that share a key head */
  int64_t chunks;      /* of each key head; new keys are the last */
  int64_t count, span; /* of all chunks, and of those in an item of work */
} Decoding;

/* Some keys of one head, as the rows of a tensor. */
typedef struct KeyChunk {
  int64_t batch, head;
  int32_t input; /* that has the keys; the next one has the values */
  KeyRange rows;
  int64_t position; /* of the first row */
} KeyChunk;

MSD_INLINE bool has_contiguous_rows(const MsdTensor *tensor) {
  return tensor->strides[3] == 1 || tensor->shape[3] == 1;
}

static bool is_decoding(const AttentionJob *job) {
  const MsdTensor *inputs = job->call->inputs;
  const int64_t most = job->keys > KEY_CHUNK ? MAX_DRAFTED_QUERIES : MAX_DECODING_QUERIES;
  return job->queries <= most && has_contiguous_rows(&inputs[ATTENTION_KEYS]) &&
         has_contiguous_rows(&inputs[ATTENTION_VALUES]);
}

MSD_INLINE int64_t chunks_for(const AttentionJob *job, int64_t keys) {
  return job->has_new_keys ? ceil_div(keys, KEY_CHUNK) + 1 : max_i64(1, ceil_div(keys, KEY_CHUNK));
}

static DecodingScratch decoding_scratch(const AttentionJob *job) {
  const MsdTensor *keys = &job->call->inputs[ATTENTION_KEYS];
  const int64_t rows = job->group * job->queries, widest = max_i64(job->depth, job->width);
  DecodingScratch at = {.widened = min_i64(rows, QUERY_BLOCK) * CHUNK_STRIDE};
  at.per_thread = at.widened + (holds_halves(keys) ? KEY_CHUNK * widest : 0);
  at.chunks = job->call->threads->count * at.per_thread;
  at.per_chunk = round_up(rows * (job->width + 2), 16);
  const int64_t heads = job->call->outputs[0].shape[0] * job->key_heads;
  at.total = at.chunks + heads * chunks_for(job, keys->shape[2]) * at.per_chunk;
  return at;
}

/* It has only keys that some query sees, and so may be empty. */
static KeyChunk key_chunk(const Decoding *decoding, int64_t index) {
  const AttentionJob *job = decoding->job;
  const int64_t head = index / decoding->chunks, number = index % decoding->chunks;
  const int64_t batch = head / job->key_heads, earlier = earlier_keys(job, batch);
  const bool is_new = job->has_new_keys && number == decoding->chunks - 1;
  const int64_t start = is_new ? earlier : number * KEY_CHUNK, skipped = is_new ? earlier : 0;
  const int64_t limit = is_new ? start + job->queries : min_i64(earlier, start + KEY_CHUNK);
  const int64_t first = max_i64(start, visible_keys(job, batch, 0).first);
  const int64_t end = min_i64(limit, visible_keys(job, batch, job->queries - 1).end);
  KeyChunk chunk = {batch, head % job->key_heads, is_new ? ATTENTION_NEW_KEYS : ATTENTION_KEYS};
  if (first < end) {
    chunk.rows = (KeyRange){first - skipped, end - skipped};
    chunk.position = first;
  }
  return chunk;
}

static HeadRows chunk_rows(const MsdTensor *tensor, const KeyChunk *chunk, float *widened) {
  const int64_t count = chunk->rows.end - chunk->rows.first, width = tensor->shape[3];
  if (holds_halves(tensor)) {
    gather_rows(widened, tensor, chunk->batch, chunk->head, chunk->rows);
    return (HeadRows){widened, count, width, width};
  }
  const float *data = head_row(tensor, chunk->batch, chunk->head, chunk->rows.first);
  return (HeadRows){data, count, width, tensor->strides[2]};
}

static UpcomingRows upcoming_rows(const MsdTensor *tensor, const KeyChunk *chunk) {
  return (UpcomingRows){
      .next = head_row(tensor, chunk->batch, chunk->head, chunk->rows.first),
      .count = chunk->rows.end - chunk->rows.first,
      .bytes = tensor->shape[3] * item_size(tensor),
      .stride = tensor->strides[2] * item_size(tensor),
  };
}

MSD_INLINE float *chunk_results(const Decoding *decoding, int64_t index) {
  float *workspace = decoding->job->call->workspace;
  return workspace + decoding->at.chunks + index * decoding->at.per_chunk;
}

/* Attends to one chunk with a block of its rows, from `first` on. */
static void attend_chunk(const Decoding *decoding, int64_t index, int64_t first, float *scratch,
                         UpcomingRows next_keys) {
  const AttentionJob *job = decoding->job;
  const MsdCall *call = job->call;
  const KeyChunk chunk = key_chunk(decoding, index);
  const MsdTensor *keys = &call->inputs[chunk.input], *values = keys + 1;
  const int64_t count = chunk.rows.end - chunk.rows.first;
  const float *queries[QUERY_BLOCK];
  ScoreBlock block;
  block.rows = min_i64(QUERY_BLOCK, decoding->rows - first);
  block.scores = scratch;
  block.stride = CHUNK_STRIDE;
  for (int64_t row = 0; row < block.rows; row++) {
    const int64_t head = chunk.head * job->group + (first + row) / job->queries;
    const int64_t query = (first + row) % job->queries;
    const KeyRange seen = visible_keys(job, chunk.batch, query);
    const int64_t end = max_i64(0, min_i64(count, seen.end - chunk.position));
    queries[row] = head_row(&call->inputs[ATTENTION_QUERIES], chunk.batch, head, query);
    assign_row(&block, row, call, chunk.batch, head, query, chunk.position);
    block.ranges[row] = (KeyRange){min_i64(end, max_i64(0, seen.first - chunk.position)), end};
    if (index % decoding->chunks != 0) block.sinks[row] = -INFINITY;
  }
  float *widened = scratch + decoding->at.widened;
  score_keys(queries, block.rows, chunk_rows(keys, &chunk, widened), block.scores, block.stride,
             upcoming_rows(values, &chunk));
  /* A row that is blind here may see keys in another chunk. */
  const bool drops_nan = call->params[ATTENTION_UNDEFINED] == UNDEFINED_ZERO;
  weigh_scores(job, &block, (KeyRange){0, count},
               drops_nan ? UNDEFINED_ZERO : UNDEFINED_ZERO_IF_BLIND);

  float *results = chunk_results(decoding, index), *out = results + first * job->width;
  float *peaks = results + decoding->rows * job->width, *totals = peaks + decoding->rows;
  for (int64_t row = 0; row < block.rows; row++) {
    peaks[first + row] = block.peaks[row];
    totals[first + row] = block.totals[row];
  }
  const HeadRows mixed = chunk_rows(values, &chunk, widened);
  mix_values(block.scores, block.stride, block.rows, mixed, out, next_keys);
  if (apply_factors(&block, out, job->width, job->width)) return;
  /* Very large values may overflow only because the weights were not normalised first. */
  apply_factors(&block, block.scores, block.stride, count);
  mix_values(block.scores, block.stride, block.rows, mixed, out, (UpcomingRows){0});
}

/* The next keys from `index` on that have to come from memory, as new ones do not. */
static UpcomingRows keys_from(const Decoding *decoding, int64_t index, int64_t end) {
  if (decoding->job->has_new_keys && (index + 1) % decoding->chunks == 0) index++;
  if (index >= end) return (UpcomingRows){0};
  const KeyChunk chunk = key_chunk(decoding, index);
  return upcoming_rows(&decoding->job->call->inputs[chunk.input], &chunk);
}

static void attend_chunks(void *context, int64_t item, int32_t thread) {
  const Decoding *decoding = context;
  float *scratch = (float *)decoding->job->call->workspace + thread * decoding->at.per_thread;
  const int64_t end = min_i64(decoding->count, (item + 1) * decoding->span);
  for (int64_t index = item * decoding->span; index < end; index++) {
    const UpcomingRows next_keys = keys_from(decoding, index + 1, end);
    for (int64_t first = 0; first < decoding->rows; first += QUERY_BLOCK) {
      attend_chunk(decoding, index, first, scratch, next_keys);
    }
  }
}

/* One query's result: those of its chunks, each by its share of all the weights. */
static void merge_chunks(const Decoding *decoding, int64_t first_chunk, int64_t row, float *out) {
  const int64_t width = decoding->job->width, stride = decoding->at.per_chunk;
  float *results = chunk_results(decoding, first_chunk);
  float *peaks = results + decoding->rows * width + row, *totals = peaks + decoding->rows;
  float peak = -INFINITY, total = 0;
  for (int64_t at = 0; at < decoding->chunks * stride; at += stride) {
    if (peaks[at] > peak) peak = peaks[at];
  }
  for (int64_t at = 0; at < decoding->chunks * stride; at += stride) {
    totals[at] *= weight_of(vf_splat(peaks[at] == peak ? 0 : peaks[at] - peak))[0];
    total += totals[at];
  }
  const Undefined undefined = (Undefined)decoding->job->call->params[ATTENTION_UNDEFINED];
  const bool is_dropped = total == 0 ? undefined != UNDEFINED_STAYS_NAN || decoding->job->keys == 0
                                     : total != total && undefined == UNDEFINED_ZERO;
  for (int64_t at = 0; at < decoding->chunks * stride; at += stride) {
    const vf share = vf_splat(is_dropped ? 0 : totals[at] / total);
    for (int64_t column = 0; column < width; column += LANES) {
      const int count = lanes_left(column, width);
      const vf part = load_lanes(results + at + row * width + column, count);
      const vf sum = at ? load_lanes(out + column, count) : vf_zero();
      store_lanes(out + column, vf_fma(part, share, sum), count);
    }
  }
}

static void decode(const AttentionJob *job) {
  const MsdTensor *out = &job->call->outputs[0];
  const int64_t heads = out->shape[0] * job->key_heads;
  int64_t longest = 0;
  for (int64_t batch = 0; batch < out->shape[0]; batch++) {
    const int64_t seen = visible_keys(job, batch, job->queries - 1).end;
    longest = max_i64(longest, min_i64(seen, earlier_keys(job, batch)));
  }
  Decoding decoding = {job, decoding_scratch(job), job->group * job->queries};
  decoding.chunks = chunks_for(job, longest);
  decoding.count = heads * decoding.chunks;
  const int64_t work = heads * longest * (job->depth + job->width) * (decoding.rows + READING_WORK);
  decoding.span = ceil_div(decoding.count, useful_items(job->call, work, 2));
  for_each_item(job->call, ceil_div(decoding.count, decoding.span), work, attend_chunks, &decoding);
  for (int64_t shared = 0; shared < heads; shared++) {
    for (int64_t row = 0; row < decoding.rows; row++) {
      const int64_t head = shared % job->key_heads * job->group + row / job->queries;
      float *result = head_row(out, shared / job->key_heads, head, row % job->queries);
      merge_chunks(&decoding, shared * decoding.chunks, row, result);
    }
  }
}

#endif
