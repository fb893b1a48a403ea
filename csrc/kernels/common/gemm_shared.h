/* Lets the functions that many kernels call, and that take long to compile, be compiled once.
 *
 * In the library, gemm.c defines them for each ISA level, and other sources see their prototypes.
 * Where sources are included without a kernel table, as in exported C, they are static. */
#ifndef MSD_KERNELS_GEMM_SHARED_H
#define MSD_KERNELS_GEMM_SHARED_H

#include "simd/vector.h"

#if defined(MSD_AVX512)
#define SHARED_SYMBOL(name) "msd_" #name "_avx512"
#elif defined(MSD_AVX2)
#define SHARED_SYMBOL(name) "msd_" #name "_avx2"
#else
#define SHARED_SYMBOL(name) "msd_" #name
#endif

/* A prototype is `SHARED type name(...) SHARED_AS(name);`. The symbols are weak because compiler
 * flags from the environment can make two levels the same. */
#ifdef MSD_TABLE
#ifdef DEFINES_SHARED_FUNCTIONS
#define SHARED __attribute__((weak))
#else
#define SHARED extern
#endif
#define SHARED_AS(name) __asm__(SHARED_SYMBOL(name))
#else
#define SHARED static __attribute__((unused))
#define SHARED_AS(name)
#define DEFINES_SHARED_FUNCTIONS 1
#endif

#endif
