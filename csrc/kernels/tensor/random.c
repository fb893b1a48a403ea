/* Uniform and normal random floats. A number is a hash of a key and a running count, so any
 * thread can make any part of a tensor, and runs that overlap draw different numbers. */
#include <math.h>

#include "kernels/common/common.h"
#include "kernels/common/lanes.h"
#include "simd/math.h"

enum { RANDOM_IS_NORMAL, RANDOM_ADVANCES, RANDOM_OFFSET, RANDOM_SCALE };
enum { STREAM_KEY, STREAM_DRAWN };

/* The SplitMix64 generator's number `count` after the seed `key`. */
MSD_INLINE uint64_t random_bits(uint64_t key, uint64_t count) {
  uint64_t bits = key + (count + 1) * 0x9E3779B97F4A7C15u;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBu;
  return bits ^ (bits >> 31);
}

/* Numbers from the standard distribution. A normal one comes by Box and Muller's method. */
MSD_INLINE vf random_vector(uint64_t key, uint64_t first, int is_normal) {
  int32_t high[LANES], low[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    const uint64_t bits = random_bits(key, first + (uint64_t)lane);
    high[lane] = (int32_t)(bits >> 40), low[lane] = (int32_t)(bits & 0xFFFFFF);
  }
  vi whole[2];
  memcpy(&whole[0], high, sizeof high);
  memcpy(&whole[1], low, sizeof low);
  const vf uniform = __builtin_convertvector(whole[0], vf) * 0x1p-24f;
  if (!is_normal) return uniform;
  vf radius = -2.0f * vf_log(1.0f - uniform);
  for (int lane = 0; lane < LANES; lane++) radius[lane] = sqrtf(radius[lane]);
  return radius * vf_cos(__builtin_convertvector(whole[1], vf) * (6.28318531f * 0x1p-24f));
}

/* The input is a stream, which all the plans of a node share, and which the kernel moves on. */
static int random_f32(void *state, MsdCall *call) {
  const int64_t count = element_count(&call->outputs[0]);
  uint64_t *stream = call->inputs[0].data;
  const uint64_t key = stream[STREAM_KEY];
  const int is_normal = call->params[RANDOM_IS_NORMAL] != 0;
  const float offset = (float)real_param(call, RANDOM_OFFSET);
  const float scale = (float)real_param(call, RANDOM_SCALE);
  uint64_t drawn = 0;
  if (call->params[RANDOM_ADVANCES]) {
    drawn = __atomic_fetch_add(&stream[STREAM_DRAWN], (uint64_t)count, __ATOMIC_RELAXED);
  }
  float *y = call->outputs[0].data;
  for (int64_t i = 0; i < count; i += LANES) {
    const vf standard = random_vector(key, drawn + (uint64_t)i, is_normal);
    vf_store_partial(y + i, standard * scale + offset, lanes_left(i, count));
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(random_f32, NULL))
