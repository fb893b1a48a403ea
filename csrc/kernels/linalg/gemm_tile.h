/* The register tile: its interface, and its code in a source that defines that. */
#ifndef MSD_KERNELS_GEMM_TILE_H
#define MSD_KERNELS_GEMM_TILE_H

#include "kernels/linalg/gemm_tile_interface.h"

#ifdef DEFINES_SHARED_FUNCTIONS
#include "kernels/linalg/gemm_tile_loops.h"
#endif

#endif
