/* Intel's Advanced Matrix Extensions: eight tiles of up to 16 rows of 64 bytes, and their products.
 *
 * A source that includes this names "amx" in its MSD_EXTENSIONS, and that build defines MSD_AMX.
 * With MSD_EXTENSIONS_ONLY it has no other build. Tiles belong to a thread, and other libraries
 * configure them too, so each item of work lies between `amx_configure` and `amx_release`, with no
 * `allow_stop` between them. Tile numbers are constant expressions.
 *
 * With MSD_AMX_MODEL, plain C stands in for the instructions. Only the tests build that. */
#ifndef MSD_SIMD_AMX_H
#define MSD_SIMD_AMX_H

#include "simd/amx_config.h"

#ifdef MSD_AMX_MODEL
#include "simd/amx_model.h"
#else

/* These are spelled out, as GCC's intrinsics do not tell it which memory they read. */

/* Also zeroes every tile. */
static inline void amx_configure(const AmxConfig *config) {
  __asm__ volatile("ldtilecfg %0" : : "m"(*config) : "memory");
}

/* Spares the system 8 KB of state at each switch of threads, and lets the core sleep deeply. */
static inline void amx_release(void) { __asm__ volatile("tilerelease" : : : "memory"); }

#define amx_zero(tile) __asm__ volatile("tilezero %%tmm%c0" : : "i"(tile))

#define AMX_LOAD(instruction, tile, from, stride)                                 \
  __asm__ volatile(instruction " (%1,%2,1), %%tmm%c0"                             \
                   :                                                              \
                   : "i"(tile), "r"((const void *)(from)), "r"((int64_t)(stride)) \
                   : "memory")

/* The rows lie `stride` bytes apart. */
#define amx_load(tile, from, stride) AMX_LOAD("tileloadd", tile, from, stride)
/* The same, for data that should not push other data out of the first-level cache. */
#define amx_stream(tile, from, stride) AMX_LOAD("tileloaddt1", tile, from, stride)

#define amx_store(tile, to, stride)                                       \
  __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)"                       \
                   :                                                      \
                   : "i"(tile), "r"((void *)(to)), "r"((int64_t)(stride)) \
                   : "memory")

#define AMX_PRODUCT(instruction, sums, left, right) \
  __asm__ volatile(instruction " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(left), "i"(right))

/* sums[m][n] += left[m][k] . right[k][n] over all k, in three different tiles. An element has four
 * bytes: a sum, two bfloat16, or four 8-bit integers. */
#define amx_dpbf16ps(sums, left, right) AMX_PRODUCT("tdpbf16ps", sums, left, right)
/* Unsigned bytes on the left, and signed ones on the right. */
#define amx_dpbusd(sums, left, right) AMX_PRODUCT("tdpbusd", sums, left, right)
/* Signed bytes on both sides. */
#define amx_dpbssd(sums, left, right) AMX_PRODUCT("tdpbssd", sums, left, right)

#endif

/* Makes every tile as large as it can be. */
static inline void amx_configure_whole_tiles(void) {
  static const AmxConfig whole = {
      .palette = 1,
      .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
      .rows = {16, 16, 16, 16, 16, 16, 16, 16},
  };
  amx_configure(&whole);
}

#endif
