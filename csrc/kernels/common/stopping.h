/* Lets Ctrl-C and RunOptions.terminate end a kernel whose items can each take long. */
#ifndef MSD_KERNELS_STOPPING_H
#define MSD_KERNELS_STOPPING_H

#include "kernels/common/common.h"

/* Does not return if the run has been stopped. The executor looks whenever it is given a loop, and
 * this one is empty. Call it every 10 microseconds to 10 milliseconds of work. */
MSD_INLINE void allow_stop(const MsdCall *call) {
#ifdef MSD_TABLE
  if (call->threads->parallel_for) call->threads->parallel_for(call->threads->pool, 0, NULL, NULL);
#else
  (void)call;
#endif
}

#endif
