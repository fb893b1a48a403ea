/* The shallow GEMM: its interface, and its code where no library supplies that. */
#ifndef MSD_KERNELS_SHALLOW_GEMM_H
#define MSD_KERNELS_SHALLOW_GEMM_H

#include "kernels/conv/shallow_gemm_interface.h"

#ifndef MSD_TABLE
#include "kernels/conv/shallow_gemm_loops.h"
#endif

#endif
