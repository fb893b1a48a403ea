/* Moves tokens between a padded batch and one long sequence. A token is a contiguous row. */
#include "kernels/common/common.h"
#include "kernels/common/token_spans.h"

enum { SPANS_PADDING, SPANS_FLAGS };

/* Of a dense mask (batch, width), into (batch, 3). */
static int token_spans(void *state, MsdCall *call) {
  const MsdTensor *mask = &call->inputs[0];
  TokenSpan *spans = call->outputs[0].data;
  int64_t offset = 0;
  for (int64_t row = 0; row < mask->shape[0]; row++) {
    spans[row] = token_span(mask->dtype, mask->data, row, mask->shape[1],
                            call->params[SPANS_PADDING], call->params[SPANS_FLAGS]);
    spans[row].offset = offset;
    offset += spans[row].length;
  }
  return MSD_OK;
}

MSD_INLINE char *token_at(const MsdTensor *x, int64_t row, int64_t position) {
  return (char *)x->data + (row * x->strides[0] + position * x->strides[1]) * item_size(x);
}

/* Of (batch, width, features) and the spans, into (1, tokens, features). */
static int pack_tokens(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0], *y = &call->outputs[0];
  if (!spans_fit(&call->inputs[1], x->shape[1], y->shape[1])) return fail(call, SPANS_DO_NOT_FIT);
  const TokenSpan *spans = call->inputs[1].data;
  const size_t bytes = (size_t)(x->shape[2] * item_size(x));
  for (int64_t row = 0; row < x->shape[0]; row++) {
    for (int64_t at = 0; at < spans[row].length; at++) {
      memcpy(token_at(y, 0, spans[row].offset + at), token_at(x, row, spans[row].start + at),
             bytes);
    }
  }
  return MSD_OK;
}

/* The reverse, with zeros outside the spans. */
static int unpack_tokens(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[0], *y = &call->outputs[0];
  if (!spans_fit(&call->inputs[1], y->shape[1], x->shape[1])) return fail(call, SPANS_DO_NOT_FIT);
  const TokenSpan *spans = call->inputs[1].data;
  const size_t bytes = (size_t)(x->shape[2] * item_size(x));
  for (int64_t row = 0; row < y->shape[0]; row++) {
    for (int64_t position = 0; position < y->shape[1]; position++) {
      const int64_t at = position - spans[row].start;
      if (at >= 0 && at < spans[row].length) {
        memcpy(token_at(y, row, position), token_at(x, 0, spans[row].offset + at), bytes);
      } else {
        memset(token_at(y, row, position), 0, bytes);
      }
    }
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(token_spans, NULL), MSD_KERNEL(pack_tokens, NULL),
            MSD_KERNEL(unpack_tokens, NULL))
