/* What a mixture of experts does around its products: it sorts the tokens by expert, gates the
 * hidden rows, and mixes the results. A slot is one token's visit to one expert. */
#include <math.h>

#include "kernels/common/epilogue.h"

/* The tokens are [tokens, width], and the scores and the given shares [tokens, experts]. */
enum { ROUTE_TOKENS, ROUTE_SCORES, ROUTE_GIVEN_SHARES };
/* The sorted tokens are [slots, width], and those of expert e start at starts[e]. The slots and
 * the shares are [tokens, k]. */
enum { ROUTE_SORTED, ROUTE_STARTS, ROUTE_SLOTS, ROUTE_SHARES };
enum { ROUTE_NORMALIZES };

/* Whether expert `a` comes before `b`: NaN first, and of equal scores the last. */
MSD_INLINE bool is_preferred(const float *scores, int64_t a, int64_t b) {
  if (isnan(scores[a]) != isnan(scores[b])) return isnan(scores[a]);
  return scores[a] > scores[b] || (!(scores[a] < scores[b]) && a > b);
}

static inline void choose_experts(const float *scores, int64_t experts, int64_t k,
                                  int64_t *chosen) {
  for (int64_t expert = 0; expert < experts; expert++) {
    int64_t rank = min_i64(expert, k);
    for (; rank > 0 && is_preferred(scores, expert, chosen[rank - 1]); rank--) {
      if (rank < k) chosen[rank] = chosen[rank - 1];
    }
    if (rank < k) chosen[rank] = expert;
  }
}

static inline void share_out(const MsdCall *call, int64_t token, const int64_t *chosen,
                             float *shares) {
  const int64_t experts = call->inputs[ROUTE_SCORES].shape[1];
  const int64_t k = call->outputs[ROUTE_SHARES].shape[1];
  const float *scores = (const float *)call->inputs[ROUTE_SCORES].data + token * experts;
  const float *given = optional_floats(call, ROUTE_GIVEN_SHARES), best = scores[chosen[0]];
  float total = 0;
  for (int64_t rank = 0; rank < k; rank++) {
    const int64_t expert = chosen[rank];
    total += shares[rank] = given ? given[token * experts + expert] : expf(scores[expert] - best);
  }
  if (!call->params[ROUTE_NORMALIZES]) {
    total = 0;
    for (int64_t expert = 0; !given && expert < experts; expert++) {
      total += expf(scores[expert] - best);
    }
  }
  for (int64_t rank = 0; total != 0 && rank < k; rank++) shares[rank] /= total;
}

static int route_to_experts(void *state, MsdCall *call) {
  const MsdTensor *x = &call->inputs[ROUTE_TOKENS], *scores = &call->inputs[ROUTE_SCORES];
  const int64_t tokens = x->shape[0], width = x->shape[1], experts = scores->shape[1];
  const int64_t k = call->outputs[ROUTE_SLOTS].shape[1];
  int64_t *starts = call->outputs[ROUTE_STARTS].data, *slots = call->outputs[ROUTE_SLOTS].data;
  float *sorted = call->outputs[ROUTE_SORTED].data, *shares = call->outputs[ROUTE_SHARES].data;
  memset(starts, 0, (size_t)(experts + 1) * sizeof *starts);
  for (int64_t token = 0; token < tokens; token++) {
    int64_t *chosen = slots + token * k;
    choose_experts((const float *)scores->data + token * experts, experts, k, chosen);
    share_out(call, token, chosen, shares + token * k);
    for (int64_t rank = 0; rank < k; rank++) starts[chosen[rank]]++;
  }
  /* Each expert's slots are dealt from its end, which leaves `starts` at their beginnings. */
  for (int64_t expert = 0; expert < experts; expert++) starts[expert + 1] += starts[expert];
  for (int64_t visit = tokens * k - 1; visit >= 0; visit--) {
    slots[visit] = --starts[slots[visit]];
    memcpy(sorted + slots[visit] * width, (const float *)x->data + visit / k * width,
           (size_t)width * sizeof(float));
  }
  return MSD_OK;
}

enum { SWIGLU_ALPHA, SWIGLU_BETA, SWIGLU_LIMIT };

MSD_INLINE vf load_strided(const float *from, int64_t stride, int count) {
  if (stride == 1) return load_lanes(from, count);
  vf lanes = vf_zero();
  for (int lane = 0; lane < count; lane++) lanes[lane] = from[lane * stride];
  return lanes;
}

/* The gates and the linear parts are matrices of equal strides. */
static int swiglu_f32(void *state, MsdCall *call) {
  const MsdTensor *gates = &call->inputs[0];
  const int64_t columns = gates->shape[1], step = gates->strides[1];
  const vf alpha = vf_splat((float)real_param(call, SWIGLU_ALPHA));
  const vf beta = vf_splat((float)real_param(call, SWIGLU_BETA));
  const vf limit = vf_splat((float)real_param(call, SWIGLU_LIMIT));
  for (int64_t row = 0; row < gates->shape[0]; row++) {
    for (int64_t column = 0; column < columns; column += LANES) {
      const int count = lanes_left(column, columns);
      const int64_t at = row * gates->strides[0] + column * step;
      const vf gate = vf_at_most(load_strided((const float *)gates->data + at, step, count), limit);
      const vf linear = load_strided((const float *)call->inputs[1].data + at, step, count);
      const vf gated = activate_vector(ACTIVATION_SILU, gate, alpha, beta);
      store_lanes((float *)call->outputs[0].data + row * columns + column,
                  gated * (clip_vector(linear, -limit, limit) + beta), count);
    }
  }
  return MSD_OK;
}

enum { MIX_RESULTS, MIX_SLOTS, MIX_SHARES };

static int mix_experts(void *state, MsdCall *call) {
  const int64_t width = call->outputs[0].shape[1], k = call->inputs[MIX_SLOTS].shape[1];
  const int64_t *slots = call->inputs[MIX_SLOTS].data;
  const float *results = call->inputs[MIX_RESULTS].data, *shares = call->inputs[MIX_SHARES].data;
  for (int64_t token = 0; token < call->outputs[0].shape[0]; token++) {
    float *restrict y = (float *)call->outputs[0].data + token * width;
    memset(y, 0, (size_t)width * sizeof(float));
    for (int64_t visit = token * k; visit < (token + 1) * k; visit++) {
      const float *result = results + slots[visit] * width;
      for (int64_t column = 0; column < width; column++) {
        y[column] += shares[visit] * result[column];
      }
    }
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(route_to_experts, NULL), MSD_KERNEL(swiglu_f32, NULL),
            MSD_KERNEL(mix_experts, NULL))
