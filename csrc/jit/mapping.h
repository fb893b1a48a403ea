/* Applies the vector functions of csrc/simd to arrays. */
#ifndef MSD_JIT_MAPPING_H
#define MSD_JIT_MAPPING_H

#include "simd/logarithms.h"
#include "simd/math.h"
#include "simd/math64.h"

/* Defines `map_<prefix>_<name>(from, to, count)`. The two arrays may be one. */
#define DEFINE_MAP(type, prefix, name)                                                       \
  static __attribute__((noinline)) void map_##prefix##_##name(const type *from, type *to,    \
                                                              int64_t count) {               \
    const int lanes = VECTOR_BYTES / sizeof(type);                                           \
    int64_t at = 0;                                                                          \
    for (; at + lanes <= count; at += lanes) {                                               \
      prefix##_store(to + at, prefix##_##name(prefix##_load(from + at)));                    \
    }                                                                                        \
    if (at == count) return;                                                                 \
    const int rest = count - at;                                                             \
    prefix##_store_partial(to + at, prefix##_##name(prefix##_load_partial(from + at, rest)), \
                           rest);                                                            \
  }

#endif
