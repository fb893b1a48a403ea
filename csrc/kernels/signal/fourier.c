/* Discrete Fourier transforms of float32 signals. */
#include "simd/transpose.h"

#define Element float
#define Vector vf
#define VECTOR(function) vf_##function
#include "kernels/signal/fourier_loops.h"

static int fourier_f32(void *state, MsdCall *call) { return fourier(call); }

MSD_KERNELS(MSD_KERNEL(fourier_f32, fourier_workspace))
