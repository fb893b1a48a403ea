/* Whether the compiler has Helium, the vector instructions of the Cortex-M55 and M85.
 *
 * GCC 12 may move a scalar store past a vector load of the same memory. So a function that loads or
 * stores vectors is kept out of line, and does not touch that memory in any other way. */
#ifndef MSD_EMBEDDED_HELIUM_H
#define MSD_EMBEDDED_HELIUM_H

#include "embedded/dsp.h"

#if defined(__ARM_FEATURE_MVE) && defined(__GNUC__)
#include <arm_mve.h>
#define HAS_HELIUM 1
#define HAS_HELIUM_FLOAT (__ARM_FEATURE_MVE & 2)
#else
#define HAS_HELIUM 0
#define HAS_HELIUM_FLOAT 0
#endif

/* A loop of `count` > 0 trips, with no overhead. It takes lr. */
#define COUNTED_LOOP(count, body) "dls lr, " count "\n1:\n" body "le lr, 1b\n"

/* A loop over `count` > 0 lanes of that many bits, whose last trip leaves out the lanes too many.
 * GCC does not make these of C. It takes lr. */
#define HELIUM_LOOP(bits, count, body) "dlstp." #bits " lr, " count "\n1:\n" body "letp lr, 1b\n"

#endif
