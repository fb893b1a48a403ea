/* A reduction goes along the middle axis of (outer, length, inner), into a dense (outer, inner). */
#ifndef MSD_KERNELS_REDUCE_H
#define MSD_KERNELS_REDUCE_H

/* REDUCE_COUNT is the divisor of a mean, which may cover earlier passes over other axes. */
enum { REDUCE_FOLD, REDUCE_FINISH, REDUCE_COUNT };

/* What is done to a folded value. */
enum { FINISH_NOTHING, FINISH_MEAN, FINISH_ROOT, FINISH_LOG };

#endif
