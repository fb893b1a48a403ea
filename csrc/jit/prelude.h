/* What all the machine code of captured functions is written with. */
#ifndef MSD_JIT_PRELUDE_H
#define MSD_JIT_PRELUDE_H

#include <math.h>
#include <stddef.h>
#include <string.h>

#include "jit/run.h"
#include "simd/half.h"

#define JIT_INLINE static inline __attribute__((always_inline))
#define JIT_ALIGNED __attribute__((aligned(64)))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#define REQUIRE(condition) \
  if (UNLIKELY(!(condition))) return MSD_FAILED
#define TRY(status) REQUIRE((status) == MSD_OK)

/* These precede a loop whose trips may run in any order. GCC unrolls it after vectorising it,
 * which keeps a few vectors in registers, unless it has no more trips than the pragma says. Then it
 * would be unrolled first, and stay scalar. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define INDEPENDENT_UNROLLED INDEPENDENT
#define JIT_FUNCTION static __attribute__((noinline))
#else
#define INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#define INDEPENDENT_UNROLLED _Pragma("GCC ivdep") _Pragma("GCC unroll 4")
/* GCC would make a short copy or fill a string instruction, which is slow to start. */
#define JIT_FUNCTION static __attribute__((noinline, optimize("no-tree-loop-distribute-patterns")))
#endif

/* The work between two polls, in elements. */
#define FULL_FUEL (1 << 20)
#define STRIP_TRIPS (1 << 14)
#define POLL_IF_OUT_OF(fuel) \
  if (UNLIKELY(fuel < 0)) {  \
    TRY(run->poll(run));     \
    fuel = FULL_FUEL;        \
  }

/* Complex numbers are only moved. */
typedef struct {
  float parts[2];
} __attribute__((may_alias)) complex64_t;
typedef struct {
  double parts[2];
} __attribute__((may_alias)) complex128_t;

JIT_INLINE int64_t dim_min(int64_t a, int64_t b) { return a < b ? a : b; }
JIT_INLINE int64_t dim_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* These two round as Python does. A divisor of 0 has been refused before their result is used. */
JIT_INLINE int64_t dim_mod(int64_t a, int64_t b) {
  const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

JIT_INLINE int64_t dim_floordiv(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return a * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

JIT_INLINE int64_t from_front(int64_t index, int64_t size) {
  return index < 0 ? index + size : index;
}

JIT_INLINE int is_inside(int64_t index, int64_t size) { return (uint64_t)index < (uint64_t)size; }

/* As a branch, this keeps the rare negative index out of the way of the address. */
#define WRAP_OR_RETURN(index, size)            \
  if (UNLIKELY(!is_inside(index, size))) {     \
    REQUIRE(index < 0 && index + (size) >= 0); \
    index += size;                             \
  }

/* Whether `length` indices, from `start` on and `step` apart, all lie within `size`. */
JIT_INLINE int is_slice_inside(int64_t start, int64_t length, int64_t step, int64_t size) {
  if (length == 0) return 1;
  if (length < 0 || !is_inside(start, size)) return 0;
  return length - 1 <= (step > 0 ? (size - 1 - start) / step : start / -step);
}

/* A size in bytes times a dim. It is -1 from the first negative dim or overflow on. */
JIT_INLINE int64_t bytes_times(int64_t bytes, int64_t dim) {
  int64_t product;
  return (bytes | dim) < 0 || __builtin_mul_overflow(bytes, dim, &product) ? -1 : product;
}

JIT_INLINE int reserve(JitRun *run, JitSlot *slot, int64_t bytes, int64_t kept) {
  return UNLIKELY(!is_inside(bytes, slot->capacity)) ? run->grow(run, slot, bytes, kept) : MSD_OK;
}

JIT_INLINE void swap_slots(JitSlot *a, JitSlot *b) {
  const JitSlot held = *a;
  *a = *b;
  *b = held;
}

JIT_INLINE int save(JitRun *run, int32_t input, int64_t first, int64_t count) {
  bool *const marks = run->marks[input];
  if (UNLIKELY(!marks)) return run->save(run, input, first, count);
  for (int64_t i = 0; i < count; i++) marks[first + i] = true;
  return MSD_OK;
}

#define JIT_PLUGIN(function)                                                                   \
  const MsdKernel *msd_plugin_kernels(int32_t *count) {                                        \
    static const MsdKernel kernel = {MSD_ABI_VERSION, sizeof(MsdKernel), "captured", function, \
                                     .op = "Captured"};                                        \
    *count = 1;                                                                                \
    return &kernel;                                                                            \
  }

#endif
