/* rescale.h for four sums at a time, with the same results. */
#ifndef MSD_EMBEDDED_RESCALE_HELIUM_H
#define MSD_EMBEDDED_RESCALE_HELIUM_H

#include "embedded/helium.h"
#include "embedded/rescale.h"

/* A word of the first `count` of four filters, whose words are at `places`. */
DSP_INLINE int32x4_t gather_words(const int32_t *word, uint32x4_t places, int32_t count) {
  if (count >= 4) return vldrwq_gather_shifted_offset_s32(word, places);
  return vldrwq_gather_shifted_offset_z_s32(word, places, vctp32q((uint32_t)count));
}

/* A vector shift reads only the lowest byte of its count, as a signed number. */
DSP_INLINE int32x4_t scaled_lanes(int32x4_t values, int32x4_t multipliers, int32x4_t shifts) {
  const int32x4_t high = vmulhq_s32(vshlq_s32(values, vshrq_n_s32(shifts, 8)), multipliers);
  return vrshlq_s32(high, vmvnq_s32(shifts));
}

/* Writes the first `count` of four results. */
DSP_INLINE void store_in_range(uint8_t *to, int32x4_t steps, Range range, int32_t count) {
  int32x4_t values = vaddq_n_s32(steps, range.zero);
  values = vminq_s32(vmaxq_s32(values, vdupq_n_s32(range.low)), vdupq_n_s32(range.high));
  if (count >= 4) {
    vstrbq_s32((int8_t *)to, values);
  } else {
    vstrbq_p_s32((int8_t *)to, values, vctp32q((uint32_t)count));
  }
}

/* The first `count` of eight bytes. */
DSP_INLINE uint16x8_t load_eight(const uint8_t *from, int32_t count) {
  return count >= 8 ? vldrbq_u16(from) : vldrbq_z_u16(from, vctp16q((uint32_t)count));
}

/* Writes the first `count` of eight results, which `even` and `odd` hold in turns. */
DSP_INLINE void store_eight_in_range(uint8_t *to, int32x4_t even, int32x4_t odd, Range range,
                                     int32_t count) {
  int16x8_t values = vqmovntq_s32(vqmovnbq_s32(vreinterpretq_s16_s32(even), even), odd);
  values = vqaddq_n_s16(values, (int16_t)range.zero);
  values = vmaxq_s16(values, vdupq_n_s16((int16_t)range.low));
  values = vminq_s16(values, vdupq_n_s16((int16_t)range.high));
  if (count >= 8) {
    vstrbq_s16((int8_t *)to, values);
  } else {
    vstrbq_p_s16((int8_t *)to, values, vctp16q((uint32_t)count));
  }
}

#endif
