/* The arguments of attention, and where its keys and values lie. */
#ifndef MSD_KERNELS_ATTENTION_JOB_H
#define MSD_KERNELS_ATTENTION_JOB_H

#include "kernels/common/lanes.h"
#include "kernels/common/narrow.h"
#include "simd/half.h"

/* Every tensor but the lengths and sinks is [batch, heads, positions, width]. Keys and values may
 * have fewer heads. They may be float16, and if they are float32 and have no new ones beside them,
 * they may have any strides. All else has contiguous rows. Only the first three must be given. */
enum {
  ATTENTION_QUERIES,
  ATTENTION_KEYS,
  ATTENTION_VALUES,
  ATTENTION_KEEP,    /* booleans: a score that is not kept becomes the fill */
  ATTENTION_BIAS,    /* added to the scores after that */
  ATTENTION_LENGTHS, /* int64 [batch]: how many keys are valid; the queries are the last of them */
  /* One for each query. They need lengths, and stand for the keys and values at the queries'
   * positions. A sequence that is shorter than they are many starts with them. */
  ATTENTION_NEW_KEYS,
  ATTENTION_NEW_VALUES,
  ATTENTION_SINKS,       /* [heads]: one more score, which has no value */
  ATTENTION_WINDOW_BIAS, /* added after the bias; its batch is repeated as often as need be */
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

typedef struct AttentionJob {
  const MsdCall *call;
  int64_t heads, key_heads, group, queries, depth, width;
  int64_t keys; /* the most that any query sees */
  float scale, softcap, fill;
  bool has_window, has_new_keys;
} AttentionJob;

/* The keys from `first` up to `end`. */
typedef struct KeyRange {
  int64_t first, end;
} KeyRange;

static AttentionJob attention_job(const MsdCall *call) {
  const int64_t *shape = call->outputs[0].shape, *key_shape = call->inputs[ATTENTION_KEYS].shape;
  const MsdTensor *bias = optional_input(call, ATTENTION_BIAS);
  const bool has_new_keys = optional_input(call, ATTENTION_NEW_KEYS);
  const int64_t keys = key_shape[2] + (has_new_keys ? shape[2] : 0);
  return (AttentionJob){
      .call = call,
      .heads = shape[1],
      .key_heads = key_shape[1],
      .group = shape[1] / key_shape[1],
      .queries = shape[2],
      .depth = key_shape[3],
      .width = shape[3],
      .keys = bias ? min_i64(keys, bias->shape[3]) : keys,
      .scale = (float)real_param(call, ATTENTION_SCALE),
      .softcap = (float)real_param(call, ATTENTION_SOFTCAP),
      .fill = (float)real_param(call, ATTENTION_FILL),
      .has_window =
          call->params[ATTENTION_LEFT_WINDOW] >= 0 || call->params[ATTENTION_RIGHT_WINDOW] >= 0,
      .has_new_keys = has_new_keys,
  };
}

MSD_INLINE void *head_row(const MsdTensor *tensor, int64_t batch, int64_t head, int64_t row) {
  if (!tensor) return NULL;
  const int64_t *strides = tensor->strides;
  const int64_t offset = batch * strides[0] + head * strides[1] + row * strides[2];
  return (char *)tensor->data + offset * item_size(tensor);
}

MSD_INLINE int64_t valid_keys(const MsdTensor *lengths, int64_t batch) {
  const int64_t length = ((const int64_t *)lengths->data)[batch * lengths->strides[0]];
  return max_i64(0, min_i64(length, INT32_MAX));
}

/* Where the first query stands among the keys. */
MSD_INLINE int64_t first_position(const AttentionJob *job, int64_t batch) {
  const MsdTensor *lengths = optional_input(job->call, ATTENTION_LENGTHS);
  if (!lengths) return job->call->params[ATTENTION_FIRST_POSITION];
  const int64_t position = valid_keys(lengths, batch) - job->queries;
  return job->has_new_keys ? max_i64(0, position) : position;
}

/* How many of a sequence's keys come before the new ones. */
MSD_INLINE int64_t earlier_keys(const AttentionJob *job, int64_t batch) {
  return job->has_new_keys ? first_position(job, batch) : job->keys;
}

static KeyRange visible_keys(const AttentionJob *job, int64_t batch, int64_t query) {
  const int64_t *params = job->call->params;
  const MsdTensor *lengths = optional_input(job->call, ATTENTION_LENGTHS);
  const int64_t position = first_position(job, batch) + query;
  KeyRange range = {0, lengths ? min_i64(job->keys, valid_keys(lengths, batch)) : job->keys};
  if (params[ATTENTION_RIGHT_WINDOW] >= 0) {
    range.end = max_i64(0, min_i64(range.end, position + params[ATTENTION_RIGHT_WINDOW] + 1));
  }
  if (params[ATTENTION_LEFT_WINDOW] >= 0) {
    range.first = min_i64(range.end, max_i64(0, position - params[ATTENTION_LEFT_WINDOW]));
  }
  return range;
}

MSD_INLINE bool holds_halves(const MsdTensor *tensor) { return tensor->dtype.bits == 16; }

MSD_INLINE void widen_halves(float *to, const uint16_t *from, int64_t count) {
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) vf_store(to + at, load_float16(from + at));
  for (; at < count; at++) to[at] = half_to_float(from[at]);
}

/* Copies some rows of a head into dense floats. */
static void gather_rows(float *to, const MsdTensor *tensor, int64_t batch, int64_t head,
                        KeyRange rows) {
  const int64_t width = tensor->shape[3];
  for (int64_t row = rows.first; row < rows.end; row++, to += width) {
    const void *from = head_row(tensor, batch, head, row);
    if (holds_halves(tensor)) {
      widen_halves(to, from, width);
    } else {
      memcpy(to, from, (size_t)width * sizeof(float));
    }
  }
}

#endif
