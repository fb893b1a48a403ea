/* Puts new positions into a cache of keys or values.
 *
 * Caches and new positions are [batch, heads, positions, width], of any one type, with contiguous
 * rows. Lengths are int64 [batch]. Each sequence's new positions are its last, or its first where
 * it is shorter than they are many. With no lengths they are the last of the cache. */
#include <stdbool.h>

#include "kernels/common/common.h"

#define NOT_STAGED -1

MSD_INLINE char *cache_position(const MsdTensor *cache, int64_t batch, int64_t head, int64_t at) {
  const int64_t *strides = cache->strides;
  const int64_t offset = batch * strides[0] + head * strides[1] + at * strides[2];
  return (char *)cache->data + offset * item_size(cache);
}

/* Writes one sequence from `start` on: `count` positions of `source`, and then zeros up to `end`.
 */
static void write_positions(const MsdTensor *cache, int64_t batch, int64_t start,
                            const MsdTensor *source, int64_t count, int64_t end) {
  const int64_t width = cache->shape[3], bytes = width * item_size(cache);
  const int64_t run = source->strides[2] == width ? count : 1;
  for (int64_t head = 0; head < cache->shape[1]; head++) {
    char *to = cache_position(cache, batch, head, start);
    for (int64_t at = 0; at < count; at += run) {
      memcpy(to + at * bytes, cache_position(source, batch, head, at), (size_t)(run * bytes));
    }
    if (start + count < end) memset(to + count * bytes, 0, (size_t)((end - start - count) * bytes));
  }
}

MSD_INLINE int64_t first_new_position(const MsdTensor *lengths, int64_t batch, int64_t count,
                                      const MsdTensor *cache) {
  if (!lengths) return cache->shape[2] - count;
  return max_i64(count, ((const int64_t *)lengths->data)[batch * lengths->strides[0]]) - count;
}

enum { JOIN_PAST, JOIN_NEW, JOIN_LENGTHS };

/* A new cache: each sequence's past, its new positions, and zeros. The one param, how long the
 * longest sequence may be, is for whoever restates the task. */
static int cache_join(void *state, MsdCall *call) {
  const MsdTensor *past = &call->inputs[JOIN_PAST], *latest = &call->inputs[JOIN_NEW];
  const MsdTensor *lengths = optional_input(call, JOIN_LENGTHS), *cache = &call->outputs[0];
  const int64_t count = latest->shape[2];
  for (int64_t batch = 0; batch < cache->shape[0]; batch++) {
    const int64_t start = first_new_position(lengths, batch, count, cache);
    if (start > past->shape[2] || start > cache->shape[2] - count) {
      return fail(call, "a sequence's length is out of range for the cache");
    }
    write_positions(cache, batch, 0, past, start, 0);
    write_positions(cache, batch, start, latest, count, cache->shape[2]);
  }
  return MSD_OK;
}

enum { APPEND_NEW, APPEND_LENGTHS };
enum { APPEND_CACHE, APPEND_STAGED, APPEND_STARTS };
enum { APPEND_COMMITTED, APPEND_ZEROS_END };

/* Writes new positions in place, unless they start among the committed ones, which a step that may
 * yet fail must not change. Those are staged for cache_commit, with their start. Without lengths
 * none are, and the cache is the only output. */
static int cache_append(void *state, MsdCall *call) {
  const MsdTensor *latest = &call->inputs[APPEND_NEW], *cache = &call->outputs[APPEND_CACHE];
  const MsdTensor *lengths = optional_input(call, APPEND_LENGTHS);
  const int64_t count = latest->shape[2], committed = call->params[APPEND_COMMITTED];
  for (int64_t batch = 0; batch < cache->shape[0]; batch++) {
    const int64_t start = first_new_position(lengths, batch, count, cache);
    if (start > committed || start > cache->shape[2] - count) {
      return fail(call, "the step goes past the end of the cache");
    }
    const bool is_staged = start < committed;
    if (is_staged) {
      write_positions(&call->outputs[APPEND_STAGED], batch, 0, latest, count, 0);
    } else {
      write_positions(cache, batch, start, latest, count, call->params[APPEND_ZEROS_END]);
    }
    if (!lengths) continue;
    ((int64_t *)call->outputs[APPEND_STARTS].data)[batch] = is_staged ? start : NOT_STAGED;
  }
  return MSD_OK;
}

/* After a step back, clears the positions from `first` on that a longer sequence left. It stops at
 * one that is clear already, since a cache may have far more than were ever used. */
static void clear_leftovers(const MsdTensor *cache, int64_t batch, int64_t first) {
  const size_t bytes = (size_t)(cache->shape[3] * item_size(cache));
  for (int64_t head = 0; head < cache->shape[1]; head++) {
    for (int64_t at = first; at < cache->shape[2]; at++) {
      char *position = cache_position(cache, batch, head, at);
      if (position[0] == 0 && memcmp(position, position + 1, bytes - 1) == 0) break;
      memset(position, 0, bytes);
    }
  }
}

/* Writes what was staged into each output. It has two inputs for each, the positions and their
 * starts, and a param, where the zeros after them end, or 0 for none. It can neither fail nor be
 * stopped. */
static int cache_commit(void *state, MsdCall *call) {
  for (int32_t index = 0; index < call->output_count; index++) {
    const MsdTensor *cache = &call->outputs[index], *staged = &call->inputs[2 * index];
    const int64_t *starts = call->inputs[2 * index + 1].data;
    for (int64_t batch = 0; batch < cache->shape[0]; batch++) {
      if (starts[batch] == NOT_STAGED || cache->shape[3] == 0) continue;
      const int64_t count = staged->shape[2], zeros_end = call->params[index];
      write_positions(cache, batch, starts[batch], staged, count, zeros_end);
      if (zeros_end > 0) clear_leftovers(cache, batch, max_i64(starts[batch] + count, zeros_end));
    }
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(cache_join, NULL), MSD_KERNEL(cache_append, NULL),
            MSD_KERNEL(cache_commit, NULL))
