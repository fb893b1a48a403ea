/* Discrete Fourier transforms of float64 signals. */
#include "simd/transpose64.h"

#define Element double
#define Vector vd
#define VECTOR(function) vd_##function
#include "kernels/signal/fourier_loops.h"

static int fourier_f64(void *state, MsdCall *call) { return fourier(call); }

MSD_KERNELS(MSD_KERNEL(fourier_f64, fourier_workspace))
